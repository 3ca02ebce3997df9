//! Takes and calls off orders to reboot nodes. `rollout` gives those nodes their turns.

use super::{
    reporting,
    rollout::{advance_all, carry_out, clear, edit_pool, tell},
};
use crate::core::{
    Core,
    model::{Node, Refusal, Rollout, SessionId, Step, Work},
    policy::rollout::Verdict,
};
use ranq_proto::{count, v1::EventKind};
use std::collections::{BTreeMap, BTreeSet};

/// Refuses all of the nodes or none. Returns those that are left out, since they are not connected.
pub fn on_reboot(core: &mut Core, names: &[String]) -> Result<Vec<String>, Refusal> {
    let (t, work) = (&core.tables, Work::Reboot);
    let nodes = names.iter().map(|name| t.node(name)).collect::<Result<Vec<_>, _>>()?;
    let (nodes, away): (Vec<_>, Vec<_>) =
        nodes.into_iter().partition(|it| it.is_connected() || it.turn_at(work).is_some());
    let unable = Vec::from_iter(nodes.iter().filter(|node| !node.can_reboot));
    if let Some(Node { name, .. }) = unable.first() {
        let more = match unable.len() - 1 {
            0 => String::new(),
            more => format!(" and {}", count(more, "other")),
        };
        return Err(Refusal::NotNow(format!(
            "nothing was rebooted, since the agent of node {name}{more} has no `--reboot-command`; \
             start it with one, such as `--reboot-command 'systemctl reboot'`"
        )));
    } else if nodes.is_empty() {
        let why = "none of those nodes is connected, so none can be told to reboot";
        return Err(Refusal::NotNow(why.into()));
    }
    let mut by_pool = BTreeMap::<_, Vec<_>>::new();
    nodes.iter().for_each(|it| by_pool.entry(it.pool.clone()).or_default().push(it.name.clone()));
    for pool in by_pool.keys() {
        let is_stopped = t.pool(pool)?.rollouts.get(&work).is_some_and(Rollout::is_stopped);
        if is_stopped && t.nodes.in_pool(pool).any(|node| node.is_due_for(work)) {
            return Err(Refusal::NotNow(format!(
                "a reboot has stopped in pool {pool}; first go on with `ranq pool resume {pool}`, \
                 or call it off with `ranq node reboot --cancel --pool {pool}`"
            )));
        }
    }
    let away = Vec::from_iter(away.iter().map(|node| node.name.clone()));
    for (pool, names) in by_pool {
        for name in &names {
            let node = core.tables.nodes.edit(name)?;
            // An order that is repeated must not reboot a node twice.
            node.rollout.is_reboot_due |= node.turn_at(work).is_none();
        }
        let new = Rollout { started_at: core.tables.now, ..Rollout::default() };
        let rollouts = &mut edit_pool(&mut core.tables, &pool)?.rollouts;
        rollouts.retain(|other, rollout| *other != work || !rollout.is_stopped());
        rollouts.entry(work).or_insert(new);
        let what = format!("has started, for {}", count(names.len(), "node"));
        tell(core, (&pool, work), EventKind::RolloutStarted, &what);
    }
    advance_all(core);
    Ok(away)
}

/// Returns the nodes for which it is too late.
pub fn on_cancel_reboot(core: &mut Core, names: &[String]) -> Result<Vec<String>, Refusal> {
    let (t, work) = (&core.tables, Work::Reboot);
    let nodes = names.iter().map(|name| t.node(name)).collect::<Result<Vec<_>, _>>()?;
    let mut pools = BTreeSet::from_iter(nodes.iter().map(|node| node.pool.clone()));
    pools.retain(|pool| t.pools.get(pool).is_some_and(|it| it.rollouts.contains_key(&work)));
    if pools.is_empty() {
        return Err(Refusal::Invalid("none of those nodes is to be rebooted".into()));
    }
    let has_begun = |node: &&Node| node.turn_at(work).is_some_and(|it| it.step != Step::Waiting);
    let (begun, others): (Vec<_>, Vec<_>) = nodes.into_iter().partition(has_begun);
    let begun = Vec::from_iter(begun.iter().map(|node| node.name.clone()));
    let due = others.iter().filter(|node| node.is_due_for(work));
    for name in Vec::from_iter(due.map(|node| node.name.clone())) {
        let part = &mut core.tables.nodes.edit(&name)?.rollout;
        part.turn.take_if(|turn| turn.work == work);
        part.is_reboot_due = false;
    }
    for pool in pools {
        if !core.tables.nodes.in_pool(&pool).any(|node| node.has_part_in(work)) {
            clear(core, &pool, work)?;
            tell(core, (&pool, work), EventKind::RolloutFinished, "was called off");
        }
    }
    Ok(begun)
}

pub fn on_reboot_failed(core: &mut Core, name: &str, session: SessionId, how: &str) {
    let node = core.tables.nodes.on_session(name, session);
    if node.is_some_and(|node| node.step() == Some(Step::Rebooting)) {
        let verdict = Verdict::Failed(format!("did not reboot: {how:.1000}"));
        reporting(core, |core| carry_out(core, name, Work::Reboot, verdict));
    }
}
