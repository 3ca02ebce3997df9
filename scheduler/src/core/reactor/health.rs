//! Whether a node is fit for work: its pool's prep and health rules go out, and its results come back.

use super::{for_each, reporting};
use crate::core::{
    Core,
    model::{Checked, Pool, SessionId, Step, Time},
    policy::rollout,
    view,
};
use ranq_proto::v1::{Finding, NodeStatus, PrepStatus, to_agent::Body};

/// After a restore a node's pool may be unknown, and the node then gets nothing.
pub(super) fn send_pool_settings(core: &mut Core, name: &str) -> Checked {
    let t = &mut core.tables;
    let node = t.nodes.get(name)?;
    if let Some(pool) = t.pools.get(&node.pool).filter(|_| node.is_connected()) {
        let (prep, rules) = (view::node::prep(pool, node), view::node::rules(t, pool, node));
        let wanted = (prep.revision.clone(), rules.revision.clone());
        core.outbox.send(node, Body::Prep(prep));
        // A new check or mount may need what the new prep installs.
        if node.step() != Some(Step::Preparing) {
            core.outbox.send(node, Body::Rules(rules.into()));
        }
        let barred_need = rollout::barred_need(pool, node);
        let live = t.nodes.edit_live(name)?;
        live.barred_need = barred_need;
        (live.wanted_prep, live.wanted_rules) = wanted;
    }
    Ok(())
}

pub(super) fn resend_pool_settings(core: &mut Core, applies: impl Fn(&Pool) -> bool) {
    let t = &core.tables;
    let members = t.nodes.names_where(|node| t.pools.get(&node.pool).is_some_and(&applies));
    for_each(core, members, |core, name| send_pool_settings(core, &name));
}

pub fn on_prep_status(core: &mut Core, name: &str, session: SessionId, status: PrepStatus) {
    if core.tables.nodes.on_session(name, session).is_some() {
        reporting(core, |core| core.tables.nodes.edit_live(name).map(|it| it.prep = Some(status)));
    }
}

pub fn on_status(core: &mut Core, name: &str, session: SessionId, status: NodeStatus) {
    if core.tables.nodes.on_session(name, session).is_some() {
        reporting(core, |core| take_status(core, name, status));
    }
}

fn take_status(core: &mut Core, name: &str, status: NodeStatus) -> Checked {
    let t = &mut core.tables;
    let NodeStatus { findings, warnings, storage_faults: mut faults, holds_files, .. } = status;
    // A fault under an earlier definition says nothing of the present one.
    faults.retain(|it| t.storage.get(&it.storage).is_some_and(|now| now.revision == it.revision));
    t.nodes.set_hardware(name, status.hardware.unwrap_or_default())?;
    let live = t.nodes.edit_quietly(name)?;
    (live.holds_files, live.is_transferring) = (holds_files, status.is_transferring);
    live.waiting_for = status.waiting_for;
    let judged_by = Some(status.rules_revision);
    if (&live.judged_by, &live.storage_faults) != (&judged_by, &faults) {
        let live = t.nodes.edit_live(name)?;
        (live.judged_by, live.storage_faults) = (judged_by, faults);
    }
    let node = t.nodes.get(name)?;
    let failing = Finding::list_checks(&findings);
    if failing != Finding::list_checks(&node.findings) {
        core.outbox.log(match failing.is_empty() {
            true => format!("node {name} passes its checks"),
            false => format!("node {name} fails {failing}"),
        });
    }
    let files_until = if holds_files { node.files_until } else { Time::default() };
    if (&findings, &warnings, files_until) != (&node.findings, &node.warnings, node.files_until) {
        let node = t.nodes.edit(name)?;
        (node.findings, node.warnings, node.files_until) = (findings, warnings, files_until);
    }
    if !holds_files && !t.nodes.get(name)?.discards.is_empty() {
        t.nodes.edit(name)?.discards.clear();
    }
    Ok(())
}
