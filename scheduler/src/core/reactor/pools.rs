//! An admin's orders about pools.

use super::{health, nodes, power, reporting, rollout, verification};
use crate::core::{
    Core,
    model::{Caller, Checked, Machine, Node, Pool, PowerStep, Refusal, TokenGrant},
    policy::{provisions, storage},
    tables::Tables,
};
use ranq_proto::{count, v1::NodeState};
use ranq_spec::{DEFAULT_POOL, Power};
use std::collections::BTreeSet;

pub(super) fn ensure_default(core: &mut Core) {
    if !core.tables.pools.contains_key(DEFAULT_POOL) {
        let spec = ranq_spec::Pool { name: DEFAULT_POOL.into(), ..Default::default() };
        reporting(core, |core| save(core, spec, String::new()));
    }
}

pub fn on_apply_pool(core: &mut Core, spec: ranq_spec::Pool, by: &Caller) -> Result<(), Refusal> {
    check_pool(&core.tables, &spec, by)?;
    Ok(save(core, spec, by.name.clone())?)
}

/// What only the cluster can know to be wrong with a pool's file.
pub fn check_pool(t: &Tables, spec: &ranq_spec::Pool, by: &Caller) -> Result<(), Refusal> {
    spec.mounts.values().try_for_each(|mount| storage::mount(t, &mount.place, by).map(drop))?;
    spec.output_to.iter().try_for_each(|place| storage::writable_mount(t, place, by).map(drop))?;
    let mut logins = spec.containers.logins.values();
    logins.try_for_each(|secret| provisions::login(t, &by.name, secret).map(drop))?;
    let switched = BTreeSet::from_iter(spec.power.iter().flat_map(Power::names));
    let mut named = switched.iter().filter_map(|name| t.nodes.find(name));
    if let Some(Node { name, pool, .. }) = named.find(|node| node.pool != spec.name) {
        return Err(Refusal::Invalid(format!(
            "`power` names node {name}, which is in pool {pool}; remove it there first"
        )));
    }
    let is_stranded = |(node, machine): &(&Node, &Machine)| {
        machine.step != PowerStep::Off && !node.is_connected() && !switched.contains(&node.name)
    };
    if let Some((node, _)) = t.nodes.machines(&spec.name).find(is_stranded) {
        return Err(Refusal::NotNow(format!(
            "`power` no longer names {}, whose VM may be on; first `ranq pool resize {} 0`, or \
             switch it off yourself and `ranq node remove` it",
            node.name, spec.name
        )));
    }
    let mut users = spec.user_limits.keys().chain(spec.users.iter().flatten());
    users.try_for_each(|user| t.user(user).map(drop))?;
    Ok(())
}

fn save(core: &mut Core, spec: ranq_spec::Pool, applied_by: String) -> Checked {
    let name = spec.name.clone();
    let first = || Pool { spec: spec.clone(), ..Pool::default() };
    let old = core.tables.pools.get(&name).cloned().unwrap_or_else(first);
    let size = old.size.filter(|_| spec.power.is_some());
    core.tables.pools.insert(name.clone(), Pool { spec, applied_by, size, ..old });
    power::list_machines(core, &name)?;
    rollout::follow_file(core, &name, old.spec)?;
    for node in core.tables.nodes.names_where(|node| node.pool == name) {
        nodes::relabel(core, &node)?;
        verification::follow_pool(&mut core.tables, &node)?;
        health::send_pool_settings(core, &node)?;
    }
    // The answer to the admin names the first node.
    rollout::advance_all(core);
    Ok(())
}

pub fn on_resize_pool(core: &mut Core, name: &str, size: Option<u32>) -> Result<(), Refusal> {
    let pool = core.tables.pool(name)?;
    let Some(most) = pool.spec.power.as_ref().map(|power| power.names().len()) else {
        return Err(Refusal::Invalid(format!(
            "pool {name} has no `power` in its file, so ranq cannot start or stop its VMs"
        )));
    };
    if size.is_some_and(|size| size as usize > most) {
        let why = format!("pool {name} names only {most} in `power.nodes`; add more there");
        return Err(Refusal::Invalid(why));
    }
    core.tables.pools.insert(name.into(), Pool { size, ..pool.clone() });
    Ok(())
}

pub fn on_remove_pool(core: &mut Core, name: &str) -> Result<(), Refusal> {
    let t = &mut core.tables;
    t.pool(name)?;
    let nodes = t.nodes.in_pool(name).filter(|node| node.state() != NodeState::Off).count();
    let jobs = t.jobs.iter().filter(|job| job.spec.pool == name && job.outcome.is_none()).count();
    let with_files = t.nodes.in_pool(name).find(|node| node.holds_files(t.now));
    let obstacle = if name == DEFAULT_POOL {
        "always exists; apply a file to change it".to_owned()
    } else if nodes > 0 {
        format!(
            "has {}; first `ranq pool resize` it to 0, or `ranq node remove` each",
            count(nodes, "node")
        )
    } else if let Some(Node { name, .. }) = with_files {
        format!(
            "has files on {name} that were never collected; `ranq get` them, or `ranq node discard {name}`"
        )
    } else if let Some(node) = t.nodes.iter().find(|it| it.moving_to.as_deref() == Some(name)) {
        format!("awaits node {0}; first `ranq node move {0} --to {1}`", node.name, node.pool)
    } else if jobs > 0 {
        format!("has {} waiting; first `ranq cancel` each", count(jobs, "job"))
    } else {
        let grant = TokenGrant::Join { pool: name.to_owned() };
        t.tokens.remove_where(|_, token| token.grant == grant);
        t.nodes.names_where(|node| node.pool == name).iter().for_each(|it| _ = t.nodes.remove(it));
        t.pools.remove(name);
        return Ok(());
    };
    Err(Refusal::Invalid(format!("pool {name} {obstacle}")))
}
