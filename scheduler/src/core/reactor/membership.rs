//! Which pool a node is in, and what it is told of the cluster that it belongs to.

use super::{events, for_each, health, nodes, rollout, verification};
use crate::core::{
    Core,
    model::{Checked, Node, Refusal, Step, StoredToken, TokenGrant, Work},
    tables::Tables,
};
use ranq_proto::v1::{EventKind, Hello, Membership, PrepState, to_agent::Body};

pub(super) fn take_hello(t: &mut Tables, name: &str, hello: &Hello) -> Checked {
    let is_on_present_ca = t.is_present_ca(&hello.ca_fingerprint);
    let node = t.nodes.edit(name)?;
    node.is_on_old_ca &= !is_on_present_ca;
    node.live.can_renew = !hello.ca_fingerprint.is_empty();
    if node.join_token != hello.join_token && !hello.join_token.is_empty() {
        node.is_moved &= node.join_token.is_empty();
        node.join_token = StoredToken::id(&hello.join_token).into();
    }
    node.live.has_join_token = !hello.join_token.is_empty();
    Ok(())
}

fn warning(t: &Tables, node: &Node) -> Option<String> {
    let (hash, token) = t.tokens.range(node.join_token.clone()..).next()?;
    let is_in_force = node.live.has_join_token && !node.is_moved;
    match &token.grant {
        TokenGrant::Join { pool }
            if is_in_force && StoredToken::id(hash) == node.join_token && *pool != node.pool =>
        {
            let Node { name, pool: own, .. } = node;
            Some(format!(
                "its join token is for pool {pool}, but it has joined pool {own}; \
                 `ranq node move {name} --to {pool}` moves it"
            ))
        }
        _ => None,
    }
}

pub(super) fn send(core: &mut Core, name: &str) -> Checked {
    let (t, node) = (&core.tables, core.tables.nodes.get(name)?);
    if let Some(blank) = &t.blank_token {
        let (directions, warning) = (Some(blank.directions()), warning(t, node));
        core.outbox.send(node, Body::Membership(Membership { directions, warning }));
    }
    Ok(())
}

/// A move to its own pool calls off one that is under way.
pub fn on_move_node(core: &mut Core, name: &str, pool: &str) -> Result<(), Refusal> {
    let t = &mut core.tables;
    let node = t.pool(pool).and_then(|_| t.node(name))?;
    if node.pool != pool {
        nodes::refuse_if_switched(node)?;
    }
    let node = t.nodes.edit(name)?;
    (node.moving_to, node.is_moved) = ((node.pool != pool).then(|| pool.into()), true);
    Ok(send(core, name)?)
}

/// A move would drop an ordered reboot or a trial, and end a prep half way.
fn has_work_to_finish(node: &Node) -> bool {
    let is_preparing = node.current_prep().is_some_and(|it| it.state() == PrepState::Running);
    node.is_due_for(Work::Reboot)
        || node.step().is_some_and(|step| step != Step::Waiting)
        || (node.is_connected() && is_preparing)
}

/// A node changes pool only when it is empty, so that no job meets the other pool's prep or users.
pub(super) fn finish_moves(core: &mut Core) {
    let empty = core.tables.nodes.touched().filter(|node| node.live.held.is_empty());
    let empty = empty.filter(|node| !has_work_to_finish(node));
    let due = Vec::from_iter(empty.filter_map(|it| Some((it.name.clone(), it.moving_to.clone()?))));
    for_each(core, due, |core, (name, pool)| {
        let unverified = verification::on_entering(&core.tables, &pool);
        let node = core.tables.nodes.edit(&name)?;
        node.moving_to = None;
        // Its pool has begun to switch it meanwhile, and must not lose track of the VM.
        if node.power.is_some() {
            return Ok(());
        }
        let old = std::mem::replace(&mut node.pool, pool.clone());
        // Two pools' preps can have the same revision.
        node.repreps += 1;
        if !node.has_failed_verify() {
            node.unverified = unverified;
        }
        rollout::note_move(&mut core.tables, &name)?;
        nodes::relabel(core, &name)?;
        health::send_pool_settings(core, &name)?;
        let what = format!("moved from pool {old} to pool {pool}");
        events::of_node(core, &name, EventKind::NodeJoined, &what)
    });
}
