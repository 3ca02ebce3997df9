//! Users and tokens come and go.

use super::on_cancel;
use crate::core::{
    Core,
    model::{Caller, JobId, Millis, Refusal, StoredToken, TokenGrant, User},
    policy::access,
};
use ranq_proto::v1::Account;
use ranq_spec::{check_name, check_user_name};

const LONGEST_TOKEN_LIFE: Millis = Millis::hours(100 * 365 * 24);
const CANCELLED_PER_TURN: usize = 256;

pub fn on_add_user(
    core: &mut Core,
    name: &str,
    admin: bool,
    account: Option<String>,
) -> Result<(), Refusal> {
    let t = &mut core.tables;
    check_user_name(name).map_err(Refusal::Invalid)?;
    if t.users.contains_key(name) {
        let why =
            format!("user {name} exists; `ranq user token {name}` prints another login token");
        return Err(Refusal::Invalid(why));
    }
    let account = match account {
        Some(account) => {
            // Directory servers name accounts like `ada@example.org`.
            check_name("node account", &account.replace('@', ".")).map_err(Refusal::Invalid)?;
            Account { name: account, uid: None }
        }
        None => Account { name: format!("ranq-{name}"), uid: Some(access::free_uid(t, name)) },
    };
    t.users.insert(name.to_owned(), User { admin, account });
    Ok(())
}

/// Takes the user's tokens, and cancels a page of their jobs below `before`, the newest first.
/// Returns where the next page begins. With this, `on_remove_user` has little left to do.
pub fn on_user_leaving(
    core: &mut Core,
    name: &str,
    before: JobId,
    by: &Caller,
) -> Result<Option<JobId>, Refusal> {
    let t = &mut core.tables;
    t.user(name)?;
    if name == by.name {
        return Err(Refusal::Invalid(
            "you cannot remove yourself; have another admin do it".into(),
        ));
    }
    let grant = TokenGrant::Login { user: name.to_owned() };
    t.tokens.remove_where(|_, token| token.grant == grant);
    let page =
        Vec::from_iter(t.jobs.backlogs().jobs_of(name, before).rev().take(CANCELLED_PER_TURN));
    page.iter().for_each(|&id| on_cancel(core, id, &by.name));
    Ok(page.last().copied())
}

pub fn on_remove_user(core: &mut Core, name: &str, by: &Caller) -> Result<(), Refusal> {
    let mut next = Some(JobId::MAX);
    while let Some(before) = next {
        next = on_user_leaving(core, name, before, by)?;
    }
    let prefix = format!("{name}/");
    core.tables.secrets.remove_where(|key, _| key.starts_with(&prefix));
    core.tables.users.remove(name);
    Ok(())
}

/// Returns the token's id.
pub fn on_add_token(
    core: &mut Core,
    secret_hash: String,
    grant: TokenGrant,
    life: Option<Millis>,
) -> Result<String, Refusal> {
    let t = &mut core.tables;
    match &grant {
        TokenGrant::Join { pool } => t.pool(pool).map(drop)?,
        TokenGrant::Login { user } => t.user(user).map(drop)?,
    }
    let expires_at = life.map(|life| t.now + life.min(LONGEST_TOKEN_LIFE));
    let id = StoredToken::id(&secret_hash).to_owned();
    t.tokens.insert(secret_hash, StoredToken { grant, created_at: t.now, expires_at });
    Ok(id)
}

/// Takes a token's id, or its whole hash.
pub fn on_revoke_token(core: &mut Core, id: &str) -> Result<(), Refusal> {
    let tokens = &mut core.tables.tokens;
    let hash = tokens.keys().find(|hash| *hash == id || StoredToken::id(hash) == id).cloned();
    hash.and_then(|hash| tokens.remove(&hash)).map(drop).ok_or_else(|| {
        Refusal::NotFound("there is no such token; `ranq token list` shows the ids".into())
    })
}

/// The books are stored first, so that no crash takes back what someone has read.
pub fn on_usage_wanted(core: &mut Core) {
    core.tables.ledger.save();
}
