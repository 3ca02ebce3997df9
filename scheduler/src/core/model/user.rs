//! Users and tokens.

use super::{JobId, Refusal, Time};
use ranq_proto::v1::Account;
use ranq_spec::Priority;
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    pub admin: bool,
    pub account: Account,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenGrant {
    Join { pool: String },
    Login { user: String },
}

impl fmt::Display for TokenGrant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Join { pool } => write!(f, "pool {pool}"),
            Self::Login { user } => write!(f, "user {user}"),
        }
    }
}

/// Keyed by the hash of its secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredToken {
    pub grant: TokenGrant,
    pub created_at: Time,
    pub expires_at: Option<Time>,
    #[serde(default)]
    pub created_by: Option<String>,
    #[serde(default)]
    pub last_used_at: Option<Time>,
    /// When it was last seen, its holder did not know the present CA.
    #[serde(default)]
    pub is_on_old_ca: bool,
}

impl StoredToken {
    pub fn id(secret_hash: &str) -> &str {
        ranq_proto::Token::id_of(secret_hash)
    }
}

#[derive(Clone, Debug)]
pub struct Caller {
    pub name: String,
    pub admin: bool,
    pub via: Via,
}

/// The credential that a call came with.
#[derive(Clone, Debug)]
pub enum Via {
    /// There is no call: the scheduler acts with the user's rights.
    Scheduler,
    /// It holds the token's id.
    Token(String),
    Job(JobId),
}

impl Caller {
    pub fn new(name: &str, admin: bool) -> Self {
        Self { name: name.into(), admin, via: Via::Scheduler }
    }

    pub fn require_admin(&self) -> Result<(), Refusal> {
        if self.admin {
            return Ok(());
        }
        Err(Refusal::Forbidden(format!("only an admin can do this, and {} is not one", self.name)))
    }

    pub fn require_right_to(&self, spec: &ranq_spec::Job) -> Result<(), Refusal> {
        if self.admin || !spec.on_drained {
            return Ok(());
        }
        Err(Refusal::Forbidden(
            "`on_drained` is only for an admin, and not for a job's token; leave it out".into(),
        ))
    }

    pub fn require_access(&self, job: JobId, owner: &str) -> Result<(), Refusal> {
        if self.admin || self.name == owner {
            return Ok(());
        }
        Err(Refusal::Forbidden(format!(
            "job {job} belongs to another user; `ranq jobs` lists yours"
        )))
    }

    /// Anyone may step back behind other users, and only an admin may step ahead.
    pub fn level(&self, priority: Priority) -> i32 {
        if self.admin { priority.0 } else { priority.0.min(0) }
    }
}
