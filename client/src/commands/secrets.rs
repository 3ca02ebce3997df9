use crate::{
    Client, Usage,
    terminal::{Format, remark, time},
};
use anyhow::Result;
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};
use ranq_proto::v1::{ListSecretsRequest, SecretName, SetSecretRequest, secret_name::Owner};
use std::{
    fs,
    io::{self, Read},
    path::Path,
};

/// A little more than the scheduler takes, so that it is the one to refuse.
const MOST_BYTES: u64 = 128 << 10;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set a secret, with its value from stdin; jobs that name it get it as a variable
    Set(Name),
    /// List the secrets that your jobs can name, without their values
    List(Format),
    /// Remove a secret
    Remove(Name),
}

#[derive(clap::Args)]
pub struct Name {
    name: String,
    /// For admins: one that every user's jobs may name
    #[arg(long, conflicts_with = "user")]
    shared: bool,
    /// For admins: another user's
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

impl Name {
    fn checked(self) -> Result<SecretName, Usage> {
        ranq_spec::check_secret_name(&self.name).map_err(Usage)?;
        Ok(SecretName {
            name: self.name,
            owner: self.user.map(Owner::User).or(self.shared.then_some(Owner::Shared(true))),
        })
    }
}

impl Command {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let mut cluster = client.connection.cluster();
        match self {
            Self::Set(name) => {
                let secret = name.checked()?;
                let (name, value) = (secret.name.clone(), read_hidden("-".as_ref(), "the value")?);
                cluster.set_secret(SetSecretRequest { secret: Some(secret), value }).await?;
                remark(&format!("saved; give it to a job with `secrets: [{name}]`"));
                Ok(())
            }
            Self::Remove(name) => Ok(cluster.remove_secret(name.checked()?).await.map(drop)?),
            Self::List(format) => {
                let secrets =
                    cluster.list_secrets(ListSecretsRequest {}).await?.into_inner().secrets;
                format.list(&secrets, "NAME FOR SET", |secret| {
                    vec![
                        secret.name.clone(),
                        secret.user.clone().unwrap_or("everyone".into()),
                        time(secret.set_at),
                    ]
                })
            }
        }
    }
}

/// From a file, or with `-` from stdin. The one line end that an editor or `echo` adds is dropped.
pub fn read_hidden(file: &Path, what: &str) -> Result<String, Usage> {
    let mut bytes = Vec::new();
    let read = match (file == Path::new("-"), tcgetattr(io::stdin())) {
        (true, Ok(usual)) => {
            let mut quiet = usual.clone();
            quiet.local_flags.set(LocalFlags::ECHO, false);
            quiet.local_flags.set(LocalFlags::ECHONL, true);
            let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &quiet);
            crate::say(&format!("type {what}, which is not shown, and press Enter"));
            let read = io::BufRead::read_until(&mut io::stdin().lock(), b'\n', &mut bytes);
            let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &usual);
            read
        }
        (true, Err(_)) => io::stdin().take(MOST_BYTES).read_to_end(&mut bytes),
        (false, _) => {
            fs::File::open(file).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes))
        }
    };
    read.map_err(|error| Usage(format!("cannot read {what} from {}: {error}", file.display())))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        return Err(Usage(format!("{what} is not UTF-8 text; encode it first, as with `base64`")));
    }
    let line = text.strip_suffix('\n').unwrap_or(&text);
    Ok(line.strip_suffix('\r').unwrap_or(line).into())
}
