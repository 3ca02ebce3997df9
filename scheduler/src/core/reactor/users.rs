//! Users and tokens come and go.

use super::on_cancel;
use crate::core::{
    Core,
    model::{Caller, Checked, JobId, Millis, Refusal, StoreRoom, StoredToken, TokenGrant, User},
    policy::access,
    tables::Tables,
};
use ranq_proto::v1::Account;
use ranq_spec::{check_name, check_user_name};

const LONGEST_TOKEN_LIFE: Millis = Millis::hours(100 * 365 * 24);
const USE_NOTED_EVERY: Millis = Millis::minutes(1);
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
    let account = account_for(t, name, account)?;
    t.users.insert(name.to_owned(), User { admin, account });
    Ok(())
}

/// The user who has just been added is not the one who may have had the name before.
pub fn on_newcomer(core: &mut Core, name: &str) {
    core.outbox.disown_events(name);
}

fn account_for(t: &Tables, user: &str, named: Option<String>) -> Result<Account, Refusal> {
    let Some(name) = named else {
        let made = t.users.get(user).map(|it| &it.account).and_then(|account| account.uid);
        let uid = made.unwrap_or_else(|| access::free_uid(t, user));
        return Ok(Account { name: format!("ranq-{user}"), uid: Some(uid) });
    };
    // Directory servers name accounts like `ada@example.org`.
    check_name("node account", &name.replace('@', ".")).map_err(Refusal::Invalid)?;
    Ok(Account { name, uid: None })
}

/// An empty `account` means the one that agents make. What runs already keeps its account.
pub fn on_update_user(
    core: &mut Core,
    name: &str,
    admin: Option<bool>,
    account: Option<String>,
) -> Result<(), Refusal> {
    let t = &mut core.tables;
    let old = t.user(name)?;
    let admin = admin.unwrap_or(old.admin);
    if !admin && old.admin && !t.users.iter().any(|(other, user)| user.admin && other != name) {
        return Err(Refusal::NotNow(format!(
            "{name} is the last admin; first make another with `ranq user set NAME --admin`"
        )));
    }
    let account = match account {
        Some(account) => account_for(t, name, Some(account).filter(|it| !it.is_empty()))?,
        None => old.account.clone(),
    };
    if old.admin && !admin {
        keep_off_drained_nodes(t, name)?;
    }
    t.users.insert(name.to_owned(), User { admin, account });
    t.jobs.queue_mut().set_pass_due(true);
    Ok(())
}

/// This is no check at a job's start, since an admin may give `on_drained` to anyone's job.
fn keep_off_drained_nodes(t: &mut Tables, user: &str) -> Checked {
    for id in Vec::from_iter(t.jobs.backlogs().jobs_of(user, JobId::MAX)) {
        if t.jobs.get(id)?.spec.on_drained {
            t.jobs.edit_and_reindex(id, |job| {
                job.spec = ranq_spec::Job { on_drained: false, ..(*job.spec).clone() }.into();
            })?;
        }
    }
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
    // A later user of this name must inherit nothing. An empty list still keeps others out.
    for pool in Vec::from_iter(core.tables.pools.keys().cloned()) {
        let Some(pool) = core.tables.pools.edit(&pool) else { continue };
        pool.spec.users.iter_mut().for_each(|users| users.retain(|user| user != name));
        pool.spec.user_limits.remove(name);
    }
    core.tables.users.remove(name);
    Ok(())
}

/// Returns the token's id.
pub fn on_add_token(
    core: &mut Core,
    secret_hash: String,
    grant: TokenGrant,
    life: Option<Millis>,
    by: Option<&Caller>,
) -> Result<String, Refusal> {
    let t = &mut core.tables;
    match &grant {
        TokenGrant::Join { pool } => t.pool(pool).map(drop)?,
        TokenGrant::Login { user } => t.user(user).map(drop)?,
    }
    let expires_at = life.map(|life| t.now + life.min(LONGEST_TOKEN_LIFE));
    let id = StoredToken::id(&secret_hash).to_owned();
    let (created_at, created_by) = (t.now, by.map(|by| by.name.clone()));
    let token = StoredToken {
        grant,
        created_at,
        expires_at,
        created_by,
        last_used_at: None,
        is_on_old_ca: false,
    };
    t.tokens.insert(secret_hash, token);
    Ok(id)
}

/// A token that is in constant use costs one write a minute.
pub fn on_token_used(core: &mut Core, secret_hash: &str, ca_fingerprint: &str) {
    let t = &mut core.tables;
    let is_on_old_ca = !t.is_present_ca(ca_fingerprint);
    let is_stale = |it: &StoredToken| {
        it.is_on_old_ca != is_on_old_ca
            || it.last_used_at.is_none_or(|at| t.now - at >= USE_NOTED_EVERY)
    };
    if t.store_room != StoreRoom::None
        && t.tokens.get(secret_hash).is_some_and(is_stale)
        && let Some(token) = t.tokens.edit(secret_hash)
    {
        (token.last_used_at, token.is_on_old_ca) = (Some(t.now), is_on_old_ca);
    }
}

/// Takes a token's id, or its whole hash. Returns its id, and what it was for.
pub fn on_revoke_token(core: &mut Core, id: &str) -> Result<(String, TokenGrant), Refusal> {
    let tokens = &mut core.tables.tokens;
    let hash = tokens.keys().find(|hash| *hash == id || StoredToken::id(hash) == id).cloned();
    let remove = |hash: String| Some((StoredToken::id(&hash).into(), tokens.remove(&hash)?.grant));
    hash.and_then(remove).ok_or_else(|| {
        Refusal::NotFound("there is no such token; `ranq token list` shows the ids".into())
    })
}

/// The books are stored first, so that no crash takes back what someone has read.
pub fn on_usage_wanted(core: &mut Core) {
    core.tables.ledger.save();
}
