//! Users and tokens: who is calling, and what they may do.

use super::{Core, Job, Refusal, RowKey, Time, view::timestamp};
use ranq_proto::{sha256_hex, v1};
use ranq_spec::{check_name, check_user_name, did_you_mean};
use serde::{Deserialize, Serialize};

/// Above what distributions, directory servers and container runtimes hand out.
const FIRST_UID: u32 = 1_900_000_000;
const UIDS: u32 = 100_000_000;
const TOKEN_ID_LENGTH: usize = 12;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    pub admin: bool,
    pub account: v1::Account,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenGrant {
    Join { pool: String },
    Login { user: String },
}

/// Keyed by the hash of its secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredToken {
    pub grant: TokenGrant,
    pub created_at: Time,
    pub expires_at: Option<Time>,
}

#[derive(Clone, Debug)]
pub struct Caller {
    pub name: String,
    pub admin: bool,
}

impl Caller {
    pub fn require_admin(&self) -> Result<(), Refusal> {
        if self.admin {
            return Ok(());
        }
        Err(Refusal::Forbidden(format!("only an admin can do this, and {} is not one", self.name)))
    }

    pub fn require_access(&self, job: &Job) -> Result<(), Refusal> {
        if self.admin || self.name == job.user {
            return Ok(());
        }
        Err(Refusal::Forbidden(format!(
            "job {} belongs to another user; `ranq jobs` lists yours",
            job.id
        )))
    }
}

impl Core {
    pub fn grant(&self, secret_hash: &str) -> Result<&TokenGrant, Refusal> {
        let refuse = |why: &str| {
            Err(Refusal::Unknown(format!("the token {why}; ask an admin for a new one")))
        };
        match self.state.tokens.get(secret_hash) {
            None => refuse("is not known here, or was revoked"),
            Some(token) if token.expires_at.is_some_and(|end| end <= self.now) => {
                refuse("has expired")
            }
            Some(token) => Ok(&token.grant),
        }
    }

    pub fn authenticate_user(&self, secret_hash: &str) -> Result<Caller, Refusal> {
        match self.grant(secret_hash)? {
            TokenGrant::Login { user } => self.caller(user),
            TokenGrant::Join { .. } => {
                Err(Refusal::Unknown(ranq_proto::TokenError::LoginWanted.to_string()))
            }
        }
    }

    /// The pool that the token lets a node into.
    pub fn authenticate_joiner(&self, secret_hash: &str) -> Result<String, Refusal> {
        match self.grant(secret_hash)? {
            TokenGrant::Join { pool } => Ok(pool.clone()),
            TokenGrant::Login { .. } => {
                Err(Refusal::Unknown(ranq_proto::TokenError::JoinWanted.to_string()))
            }
        }
    }

    pub(super) fn user(&self, name: &str) -> Result<&User, Refusal> {
        self.state.users.get(name).ok_or_else(|| {
            let hint = did_you_mean(name, self.state.users.keys().map(String::as_str));
            Refusal::NotFound(format!("there is no user {name:?} in `ranq user list`{hint}"))
        })
    }

    pub(super) fn caller(&self, name: &str) -> Result<Caller, Refusal> {
        Ok(Caller { name: name.to_owned(), admin: self.user(name)?.admin })
    }

    pub fn account_of(&self, user: &str) -> Result<v1::Account, Refusal> {
        Ok(self.user(user)?.account.clone())
    }

    pub fn user_view(&self, name: &str) -> Result<v1::User, Refusal> {
        let user = self.user(name)?;
        Ok(v1::User {
            name: name.to_owned(),
            admin: user.admin,
            account: user.account.name.clone(),
        })
    }

    pub fn user_views(&self) -> Vec<v1::User> {
        self.state.users.keys().filter_map(|name| self.user_view(name).ok()).collect()
    }

    pub fn add_user(
        &mut self,
        name: &str,
        admin: bool,
        account: Option<String>,
    ) -> Result<(), Refusal> {
        check_user_name(name).map_err(Refusal::Invalid)?;
        if self.state.users.contains_key(name) {
            let why =
                format!("user {name} exists; `ranq user token {name}` prints another login token");
            return Err(Refusal::Invalid(why));
        }
        let account = match account {
            Some(account) => {
                // Directory servers name accounts like `ada@example.org`.
                check_name("node account", &account.replace('@', ".")).map_err(Refusal::Invalid)?;
                v1::Account { name: account, uid: None }
            }
            None => v1::Account { name: format!("ranq-{name}"), uid: Some(self.free_uid(name)) },
        };
        self.state.users.insert(name.to_owned(), User { admin, account });
        self.changed.insert(RowKey::User(name.to_owned()));
        Ok(())
    }

    /// From the name, so that a user keeps their files on a share when a cluster is rebuilt.
    fn free_uid(&self, name: &str) -> u32 {
        let mut offset =
            u32::from_str_radix(&sha256_hex(name.as_bytes())[..8], 16).unwrap_or(0) % UIDS;
        while self.state.users.values().any(|user| user.account.uid == Some(FIRST_UID + offset)) {
            offset = (offset + 1) % UIDS;
        }
        FIRST_UID + offset
    }

    pub fn remove_user(&mut self, name: &str, by: &Caller) -> Result<(), Refusal> {
        self.user(name)?;
        if name == by.name {
            return Err(Refusal::Invalid(
                "you cannot remove yourself; have another admin do it".into(),
            ));
        }
        let jobs = self.state.jobs.values().filter(|job| job.user == name);
        for id in jobs.map(|job| job.id).collect::<Vec<_>>() {
            self.cancel(id, &by.name);
        }
        self.revoke_grant(&TokenGrant::Login { user: name.to_owned() });
        self.remove_secrets_of(name);
        self.state.users.remove(name);
        self.changed.insert(RowKey::User(name.to_owned()));
        Ok(())
    }

    /// Returns the token's id.
    pub fn add_token(
        &mut self,
        secret_hash: String,
        grant: TokenGrant,
        ttl_ms: Option<u64>,
    ) -> Result<String, Refusal> {
        match &grant {
            TokenGrant::Join { pool } => self.pool(pool).map(drop)?,
            TokenGrant::Login { user } => self.user(user).map(drop)?,
        }
        const CENTURY_MS: u64 = 100 * 365 * 86_400_000;
        let expires_at = ttl_ms.map(|ttl| self.now + ttl.min(CENTURY_MS) as i64);
        let id = token_id(&secret_hash).to_owned();
        self.state
            .tokens
            .insert(secret_hash.clone(), StoredToken { grant, created_at: self.now, expires_at });
        self.changed.insert(RowKey::Token(secret_hash));
        Ok(id)
    }

    /// Takes a token's id, or its whole hash.
    pub fn revoke_token(&mut self, id: &str) -> Result<(), Refusal> {
        let hash =
            self.state.tokens.keys().find(|hash| *hash == id || token_id(hash) == id).cloned();
        let hash = hash.ok_or_else(|| {
            Refusal::NotFound("there is no such token; `ranq token list` shows the ids".into())
        })?;
        self.state.tokens.remove(&hash);
        self.changed.insert(RowKey::Token(hash));
        Ok(())
    }

    pub(super) fn revoke_grant(&mut self, grant: &TokenGrant) {
        let revoked = self.state.tokens.extract_if(.., |_, token| token.grant == *grant);
        self.changed.extend(revoked.map(|(hash, _)| RowKey::Token(hash)));
    }

    pub fn token_views(&self) -> Vec<v1::Token> {
        let mut tokens: Vec<_> = self.state.tokens.iter().collect();
        tokens.sort_by_key(|(_, token)| token.created_at);
        let view = |(hash, token): (&String, &StoredToken)| {
            let (pool, user) = match token.grant.clone() {
                TokenGrant::Join { pool } => (Some(pool), None),
                TokenGrant::Login { user } => (None, Some(user)),
            };
            let (created_at, expires_at) =
                (Some(timestamp(token.created_at)), token.expires_at.map(timestamp));
            v1::Token { id: token_id(hash).to_owned(), pool, user, created_at, expires_at }
        };
        tokens.into_iter().map(view).collect()
    }
}

fn token_id(secret_hash: &str) -> &str {
    secret_hash.get(..TOKEN_ID_LENGTH).unwrap_or(secret_hash)
}
