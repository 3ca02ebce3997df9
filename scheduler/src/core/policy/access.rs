//! Who is calling, and as whom their work runs.

use crate::core::{
    model::{Caller, Job, Refusal, StoredToken, TokenGrant, Via},
    tables::Tables,
};
use ranq_proto::{
    Token, TokenError, sha256_hex,
    v1::{Account, AttemptId, SecretName, secret_name::Owner},
};
use ranq_spec::check_secret_name;

/// This is above what distributions, directory servers and container runtimes hand out.
const FIRST_UID: u32 = 1_900_000_000;
const UIDS: u32 = 100_000_000;

pub fn grant<'a>(t: &'a Tables, secret_hash: &str) -> Result<&'a TokenGrant, Refusal> {
    let refuse =
        |why| Err(Refusal::Unknown(format!("the token {why}; ask an admin for a new one")));
    match t.tokens.get(secret_hash) {
        None => refuse("is not known here, or was revoked"),
        Some(token) if token.expires_at.is_some_and(|end| end <= t.now) => refuse("has expired"),
        Some(token) => Ok(&token.grant),
    }
}

pub fn authenticate_user(t: &Tables, secret_hash: &str) -> Result<Caller, Refusal> {
    match grant(t, secret_hash)? {
        TokenGrant::Login { user } => {
            Ok(Caller { via: Via::Token(StoredToken::id(secret_hash).into()), ..t.caller(user)? })
        }
        TokenGrant::Join { .. } => Err(Refusal::Unknown(TokenError::LoginWanted.to_string())),
    }
}

/// Returns the job whose token this is.
pub fn authenticate_job<'a>(
    t: &'a Tables,
    attempt: AttemptId,
    secret_hash: &str,
) -> Result<&'a Job, Refusal> {
    let job = t.jobs.find_active(attempt).map(|(job, _)| job);
    job.filter(|job| Token::hash_secret(&job.token_secret(attempt)) == secret_hash).ok_or_else(
        || {
            Refusal::Unknown(
                "a job's token ends with its attempt; use `ranq login` with your own".into(),
            )
        },
    )
}

/// Returns the pool that the token lets a node into.
pub fn authenticate_joiner(t: &Tables, secret_hash: &str) -> Result<String, Refusal> {
    match grant(t, secret_hash)? {
        TokenGrant::Join { pool } => Ok(pool.clone()),
        TokenGrant::Login { .. } => Err(Refusal::Unknown(TokenError::JoinWanted.to_string())),
    }
}

pub fn authenticate_node(t: &Tables, name: &str, key_hash: &str) -> Result<(), Refusal> {
    let is_it = |other: &Option<String>| other.as_deref() == Some(key_hash);
    let why = match t.nodes.find(name) {
        Some(node) if node.key_hash == key_hash || is_it(&node.next_key_hash) => {
            match &node.revoked {
                Some(why) => &format!("is shut out: {why}"),
                None => return Ok(()),
            }
        }
        // An agent that is refused ends its jobs, so this must read as a broken connection.
        Some(node) if is_it(&node.last_key_hash) && node.revoked.is_none() => {
            return Err(Refusal::Reconnect(format!("node {name} has a newer certificate")));
        }
        Some(_) => "has been taken over by another machine",
        None => "was removed from the cluster",
    };
    Err(Refusal::Unknown(format!("node {name} {why}")))
}

/// It follows from the name, so that a user keeps their files on a share when a cluster is rebuilt.
pub fn free_uid(t: &Tables, name: &str) -> u32 {
    let mut offset = u32::from_str_radix(&sha256_hex(name.as_bytes())[..8], 16).unwrap_or(0) % UIDS;
    while t.users.values().any(|user| user.account.uid == Some(FIRST_UID + offset)) {
        offset = (offset + 1) % UIDS;
    }
    FIRST_UID + offset
}

/// The account as which the caller reads the job's outputs on storage. An admin reads as the job
/// wrote. Its owner has only the rights that a new start of it would get.
pub fn reader_of_outputs(t: &Tables, job: &Job, caller: &Caller) -> Result<Account, Refusal> {
    let allows_root = t.pools.get(&job.spec.pool).is_some_and(|it| it.spec.containers.allow_root);
    Ok(if job.spec.as_root && (caller.admin || allows_root) {
        Account { name: "root".into(), uid: None }
    } else if caller.admin {
        job.account.clone()
    } else {
        t.user(&caller.name)?.account.clone()
    })
}

/// Returns the empty name for a shared secret.
pub fn secret_owner(t: &Tables, secret: &SecretName, caller: &Caller) -> Result<String, Refusal> {
    check_secret_name(&secret.name).map_err(Refusal::Invalid)?;
    match &secret.owner {
        Some(Owner::Shared(true)) => caller.require_admin().map(|()| String::new()),
        Some(Owner::User(user)) if *user != caller.name => {
            caller.require_admin().and_then(|()| t.user(user)).map(|_| user.clone())
        }
        _ => Ok(caller.name.clone()),
    }
}
