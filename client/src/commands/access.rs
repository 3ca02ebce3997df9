//! `login`, `token` and `user`.

use crate::{
    Client, Usage, profile,
    terminal::{Format, print, remark, say, time},
};
use anyhow::Result;
use ranq_proto::{
    Token, TokenKind,
    v1::{self, create_token_request::Grant},
};
use ranq_spec::{DEFAULT_POOL, Duration, input};
use std::net::SocketAddr;

#[derive(clap::Args)]
pub struct Lifetime {
    /// How long the token works, such as 12h [default: until revoked]
    #[arg(long, value_name = "TIME")]
    ttl: Option<Duration>,
}

impl Lifetime {
    fn millis(&self) -> Option<u64> {
        self.ttl.map(Duration::millis)
    }
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum TokenCommand {
    /// Print a join token, with which any number of nodes can join a pool
    Create {
        /// The pool that the nodes join
        #[arg(long, default_value = DEFAULT_POOL)]
        pool: String,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// List join and login tokens
    List(Format),
    /// Stop a token from working; nodes that have joined with it stay
    Revoke {
        /// An id from `ranq token list`, or the token itself, which `ps` and your history then show
        id: String,
    },
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum UserCommand {
    /// Add a user, and print their login token
    Add {
        name: String,
        /// Let them manage the cluster and see all jobs
        #[arg(long)]
        admin: bool,
        /// An account that every node has [default: ranq-NAME, made when needed]
        #[arg(long)]
        account: Option<String>,
        /// They were removed before, and get their old jobs back
        #[arg(long)]
        returning: bool,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// Change a user's rights or account; they keep their jobs and tokens
    #[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
    Set {
        name: String,
        /// Let them manage the cluster and see all jobs
        #[arg(long, group = "change")]
        admin: bool,
        /// Take that away
        #[arg(long, group = "change", conflicts_with = "admin")]
        no_admin: bool,
        /// From their next start, run their jobs as this account, which every node has
        #[arg(long, group = "change", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        account: Option<String>,
        /// Go back to ranq-NAME
        #[arg(long, group = "change", conflicts_with = "account")]
        default_account: bool,
    },
    /// Print another login token for a user
    Token {
        name: String,
        #[command(flatten)]
        lifetime: Lifetime,
    },
    /// List the users
    List(Format),
    /// Revoke a user's tokens and cancel their jobs
    Remove { name: String },
}

async fn create_token(client: &Client, grant: Grant, lifetime: Lifetime) -> Result<()> {
    let request = v1::CreateTokenRequest { grant: Some(grant), ttl_ms: lifetime.millis() };
    print_token(&client.connection.cluster().create_token(request).await?.into_inner().token)
}

fn print_token(text: &str) -> Result<()> {
    let is_loopback =
        |address: &String| address.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_loopback());
    if text.parse::<Token>().is_ok_and(|token| token.addresses.iter().all(is_loopback)) {
        remark(
            "this token works on the scheduler's machine alone; for others, set its --listen and --advertise",
        );
    }
    print(text)
}

impl TokenCommand {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let mut cluster = client.connection.cluster();
        match self {
            Self::Create { pool, lifetime } => {
                create_token(client, Grant::Pool(pool), lifetime).await
            }
            Self::Revoke { id } => {
                Ok(cluster.revoke_token(v1::RevokeTokenRequest { id }).await.map(drop)?)
            }
            Self::List(format) => {
                let tokens =
                    cluster.list_tokens(v1::ListTokensRequest {}).await?.into_inner().tokens;
                format.list(&tokens, "ID FOR CREATED EXPIRES BY LAST-USED", |token| {
                    let purpose = token
                        .pool
                        .as_ref()
                        .map_or(format!("user {}", token.user()), |pool| format!("pool {pool}"));
                    vec![
                        token.id.clone(),
                        purpose,
                        time(token.created_at),
                        time(token.expires_at),
                        token.created_by.clone().unwrap_or("-".into()),
                        time(token.last_used_at),
                    ]
                })
            }
        }
    }
}

impl UserCommand {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let mut cluster = client.connection.cluster();
        match self {
            Self::Add { name, admin, account, returning, lifetime } => {
                let request = v1::AddUserRequest {
                    name,
                    admin,
                    account: account.unwrap_or_default(),
                    ttl_ms: lifetime.millis(),
                    returning,
                };
                print_token(&cluster.add_user(request).await?.into_inner().token)?;
                remark("give them this token for `ranq login`; it is not shown again");
                Ok(())
            }
            Self::Set { name, admin, no_admin, account, default_account } => {
                let request = v1::UpdateUserRequest {
                    name,
                    admin: (admin || no_admin).then_some(admin),
                    account: account.or(default_account.then(String::new)),
                };
                let v1::User { name, admin, account } =
                    cluster.update_user(request).await?.into_inner();
                let role = if admin { "an admin" } else { "not an admin" };
                say(&format!("{name} is {role}, and their jobs start as {account}"));
                Ok(())
            }
            Self::Token { name, lifetime } => {
                create_token(client, Grant::User(name), lifetime).await
            }
            Self::Remove { name } => {
                Ok(cluster.remove_user(v1::RemoveUserRequest { name }).await.map(drop)?)
            }
            Self::List(format) => {
                let users = cluster.list_users(v1::ListUsersRequest {}).await?.into_inner().users;
                let row = |user: &v1::User| {
                    vec![
                        user.name.clone(),
                        if user.admin { "yes" } else { "no" }.into(),
                        user.account.clone(),
                    ]
                };
                format.list(&users, "NAME ADMIN ACCOUNT", row)
            }
        }
    }
}

/// The old profile stays until the new token has proved good.
pub async fn login(mut token: String) -> Result<()> {
    if token == "-" {
        let line = input::read_line(std::io::stdin().lock()).map_err(|error| {
            Usage(format!(
                "cannot read the token from stdin: {error}; give what `ranq user add` prints"
            ))
        })?;
        token = String::from_utf8_lossy(&line).into();
    } else if std::path::Path::new(&token).is_file() {
        Err(Usage(format!("{token} is a file; `ranq login - < {token}` reads the token in it")))?;
    }
    let token =
        Token::parse_as(&token, TokenKind::Login).map_err(|error| Usage(error.to_string()))?;
    let user = Client::new(&token)?
        .connection
        .cluster()
        .get_caller(v1::GetCallerRequest {})
        .await?
        .into_inner();
    let path = profile::save(&token)?;
    // The token may be older than the scheduler's addresses or CA, which the profile now learns.
    let _ =
        Client::from_file(&path)?.connection.cluster().get_caller(v1::GetCallerRequest {}).await;
    say(&format!(
        "logged in to {} as {}; saved in {}",
        token.addresses.join(", "),
        user.name,
        path.display()
    ));
    Ok(())
}
