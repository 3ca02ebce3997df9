//! Storage and secrets come and go, and the nodes that use them are told.

use super::health;
use crate::{
    core::{
        Core,
        model::{Caller, Checked, Job, Refusal, Secret, Storage},
        policy::access,
    },
    vault::Sealed,
};
use ranq_proto::v1::{SecretName, StorageFault};
use ranq_spec::foreign::own_secrets;

const MOST_SECRETS_PER_OWNER: usize = 1000;

pub fn on_add_storage(core: &mut Core, mut new: Storage) -> Result<(), Refusal> {
    let (t, name) = (&mut core.tables, new.spec.name.clone());
    new.spec.users.iter().flatten().try_for_each(|user| t.user(user).map(drop))?;
    let mounted = |storage: &Storage| {
        let key = storage.key.as_ref().map(|key| t.settings.vault.open(key));
        (ranq_spec::Storage { users: None, ..storage.spec.clone() }, key)
    };
    if let Some(old) = t.storage.get(&name).filter(|old| mounted(old) == mounted(&new)) {
        new.revision.clone_from(&old.revision);
    }
    t.storage.insert(name.clone(), new);
    Ok(follow_change(core, &name)?)
}

pub fn on_remove_storage(core: &mut Core, name: &str, by: &Caller) -> Result<(), Refusal> {
    let t = &mut core.tables;
    t.storage(name, by)?;
    let mut open = t.jobs.iter().filter(|job| job.outcome.is_none());
    let obstacle = if let Some(pool) = t.pools.values().find(|pool| pool.uses(name)) {
        format!("pool {} mounts {name}; first take it out of the pool's file", pool.spec.name)
    } else if let Some(job) = open.find(|job| job.spec.uses_storage(name)) {
        format!("job {} uses {name}; wait for it, or cancel it", job.id)
    } else {
        drop(open);
        t.storage.remove(name);
        return Ok(follow_change(core, name)?);
    };
    Err(Refusal::NotNow(obstacle))
}

fn follow_change(core: &mut Core, storage: &str) -> Checked {
    let t = &mut core.tables;
    let revision = t.storage.get(storage).map(|storage| &storage.revision);
    let is_stale = |it: &StorageFault| it.storage == storage && Some(&it.revision) != revision;
    for name in t.nodes.names_where(|node| node.live.storage_faults.iter().any(is_stale)) {
        t.nodes.edit_live(&name)?.storage_faults.retain(|fault| !is_stale(fault));
    }
    health::resend_pool_settings(core, |pool| pool.mounts(storage));
    Ok(())
}

pub fn on_set_secret(
    core: &mut Core,
    secret: &SecretName,
    value: Sealed,
    by: &Caller,
) -> Result<(), Refusal> {
    let t = &mut core.tables;
    let owner = access::secret_owner(t, secret, by)?;
    if t.secrets.names_of(&owner).filter(|name| *name != secret.name).count()
        >= MOST_SECRETS_PER_OWNER
    {
        let why = format!(
            "there are {MOST_SECRETS_PER_OWNER} secrets already; `ranq secret remove` some"
        );
        return Err(Refusal::Invalid(why));
    }
    t.secrets.insert(format!("{owner}/{}", secret.name), Secret { value, set_at: t.now });
    health::resend_pool_settings(core, |pool| {
        pool.spec.containers.logins.values().any(|name| *name == secret.name)
    });
    Ok(())
}

pub fn on_remove_secret(core: &mut Core, secret: &SecretName, by: &Caller) -> Result<(), Refusal> {
    let owner = access::secret_owner(&core.tables, secret, by)?;
    // One that was made from a job's file goes with that job, but a rerun has it too.
    let has_it =
        |job: &&Job| job.user == owner && own_secrets(&job.spec).any(|it| *it == secret.name);
    if let Some(job) = core.tables.jobs.iter().find(has_it) {
        return Err(Refusal::NotNow(format!("job {} has not ended, and needs it", job.id)));
    }
    let key = format!("{owner}/{}", secret.name);
    core.tables.secrets.remove(&key).map(drop).ok_or_else(|| {
        Refusal::NotFound(format!(
            "there is no secret {} of that owner; `ranq secret list` shows whose each is",
            secret.name
        ))
    })
}
