use crate::{
    Client, Usage,
    terminal::{Format, remark, time},
};
use anyhow::Result;
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};
use ranq_proto::v1::{ListSecretsRequest, SecretName, SetSecretRequest, secret_name::Owner};
use ranq_spec::input;
use std::{io, path::Path};

#[derive(clap::Subcommand)]
#[command(defer = true)]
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
    let is_stdin = file == Path::new("-");
    let read = match (is_stdin, tcgetattr(io::stdin())) {
        (true, Ok(usual)) => {
            let mut quiet = usual.clone();
            quiet.local_flags.set(LocalFlags::ECHO, false);
            quiet.local_flags.set(LocalFlags::ECHONL, true);
            let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &quiet);
            crate::say(&format!("type {what}, which is not shown, and press Enter"));
            let read = input::read_line(io::stdin().lock());
            let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &usual);
            read
        }
        (true, Err(_)) => input::read_all(io::stdin()),
        (false, _) => input::read_file(file),
    };
    let source = if is_stdin { Path::new("stdin") } else { file }.display();
    let bytes = read.map_err(|error| {
        let is_large = error.kind() == io::ErrorKind::FileTooLarge;
        let way_out = if is_large { "; give text of at most 64 KiB" } else { "" };
        Usage(format!("cannot read {what} from {source}: {error}{way_out}"))
    })?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        return Err(Usage(format!("{what} is not UTF-8 text; encode it first, as with `base64`")));
    }
    let line = text.strip_suffix('\n').unwrap_or(&text);
    Ok(line.strip_suffix('\r').unwrap_or(line).into())
}
