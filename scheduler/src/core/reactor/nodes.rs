//! What happens to nodes: joins, connections and an admin's orders.

use super::{
    events, health, membership, power, reporting, reports, restore, rollout, verification,
};
use crate::core::{
    Core, Effect,
    model::{
        Checked, Features, JobId, LiveNode, Node, PowerStep, Refusal, Session, SessionId, Time,
    },
    policy::{access, leases},
    tables::Tables,
    view,
};
use ranq_proto::v1::{
    AttemptId, EventKind, Hello, NodeChange, Synced, Welcome, question::Topic, to_agent::Body,
};
use ranq_spec::check_name;
use std::net::IpAddr;

pub(super) const REPLACED: &str = "was replaced by another machine";
const MOST_ADDRESSES: usize = 64;
/// They are part of the node's row. `ranq node discard` removes what is left over.
const MOST_DISCARDS: usize = 1000;

pub fn on_join(core: &mut Core, name: &str, pool: &str, key_hash: &str) -> Result<(), Refusal> {
    check_name("node", name).map_err(Refusal::Invalid)?;
    let is_off = |node: &Node| {
        !node.is_connected() && node.power.as_ref().is_some_and(|it| it.step != PowerStep::On)
    };
    match core.tables.nodes.find(name) {
        Some(old) if old.key_hash == key_hash => {
            access::authenticate_node(&core.tables, name, key_hash)
        }
        Some(old) if !leases::is_over(&core.tables, old) && !is_off(old) => {
            Err(Refusal::NotNow(match old.revoked {
                Some(_) => {
                    format!("node {name} was revoked, and can join once its lease has run out")
                }
                None => format!(
                    "another machine is node {name}, and its lease has not run out; \
                 use another --name, wait, or `ranq node remove {name}`"
                ),
            }))
        }
        _ => Ok(admit(core, name, pool, key_hash)?),
    }
}

/// Gives the name to this key, whoever had it.
pub(super) fn admit(core: &mut Core, name: &str, pool: &str, key_hash: &str) -> Checked {
    rollout::note_exit(core, name, REPLACED)?;
    reports::write_off(core, name, REPLACED, |_, _| true);
    core.outbox.log(format!("node {name} joined pool {pool}"));
    let t = &mut core.tables;
    let old = t.nodes.remove(name).unwrap_or_default();
    let LiveNode { is_commanded, is_retiring, wanted_until, .. } = old.live;
    let (last_heard, lease_until) = (t.now, t.now + t.settings.lease);
    let mut node = Node {
        name: name.into(),
        pool: pool.into(),
        key_hash: key_hash.into(),
        is_on_old_ca: t.cluster.old_ca().is_some(),
        drained: old.drained,
        drain_told: old.drain_told,
        unverified: verification::on_entering(t, pool),
        windows: old.windows,
        window_drain: old.window_drain,
        live: LiveNode { last_heard, lease_until, ..LiveNode::default() },
        ..Node::default()
    };
    if old.power.is_some() && old.pool == pool {
        // What it was is the best guess at what it will be, when its pool counts on it.
        (node.power, node.hardware) = (old.power, old.hardware);
        node.live = LiveNode { is_commanded, is_retiring, wanted_until, ..node.live };
    }
    t.nodes.insert(node);
    if t.pools.get(pool).is_some_and(|pool| pool.spec.power.is_some()) {
        power::list_machines(core, pool)?;
    }
    relabel(core, name)?;
    events::of_node(core, name, EventKind::NodeJoined, &format!("joined pool {pool}"))
}

pub fn on_connect(core: &mut Core, name: &str, hello: Hello) -> Result<SessionId, Refusal> {
    let node = core.tables.node(name)?;
    let is_moved = node.machine != hello.machine;
    let is_copy = match &node.live.session {
        Some(session) => session.instance != hello.instance,
        None => is_moved && !node.boot_id.is_empty() && !leases::is_over(&core.tables, node),
    };
    if is_copy {
        return Err(Refusal::NotNow(format!(
            "another agent is node {name}, and its lease has not run out; was its state folder copied?"
        )));
    } else if hello.address.parse::<IpAddr>().is_err() || hello.boot_id.is_empty() {
        return Err(Refusal::Invalid("a node must give its IP address and its boot id".into()));
    } else if is_moved {
        reports::write_off(core, name, REPLACED, |_, _| true);
    }
    restore::take_stock(core, name, &hello.attempts)?;
    membership::take_hello(&mut core.tables, name, &hello)?;
    let t = &mut core.tables;
    let last_boot = &t.nodes.get(name)?.boot_id;
    if *last_boot != hello.boot_id {
        let is_first = last_boot.is_empty();
        rollout::note_boot(t, name, is_first)?;
    }
    let (id, node) = (t.nodes.new_session(), t.nodes.edit(name)?);
    node.session().into_iter().for_each(|old| core.outbox.push(Effect::Close(old)));
    node.written_off.retain(|id| hello.attempts.contains(id));
    if !node.written_off.is_empty() {
        node.files_until = t.now + t.settings.keep_on_node;
    }
    node.incarnation.clone_from(&t.cluster.incarnation);
    (node.address, node.boot_id, node.machine) = (hello.address, hello.boot_id, hello.machine);
    (node.agent_version, node.features) = (hello.version, Features::listed(&hello.features));
    (node.http_address, node.labels) = (hello.http_address, hello.labels);
    node.can_reboot = hello.can_reboot;
    power::agent_arrived(node, t.now);
    let (live, outer) = (&mut node.live, hello.outer_addresses.iter().take(MOST_ADDRESSES));
    live.outer_addresses = outer.filter_map(|ip| ip.parse().ok()).collect();
    (live.session, live.has_connected) = (Some(Session { id, instance: hello.instance }), true);
    (live.last_heard, live.last_busy, live.prep, live.judged_by) = (t.now, t.now, None, None);
    relabel(core, name)?;
    core.outbox.log(format!("node {name} connected"));
    send_snapshot(core, name)?;
    Ok(id)
}

fn send_snapshot(core: &mut Core, name: &str) -> Checked {
    let (t, outbox) = (&core.tables, &mut core.outbox);
    let welcome = Welcome {
        incarnation: t.cluster.incarnation.clone(),
        epoch: t.cluster.epoch,
        heartbeat_ms: leases::heartbeat_gap(t).to_wire(),
    };
    let node = t.nodes.get(name)?;
    outbox.send(node, Body::Welcome(welcome));
    for id in node.attempts() {
        outbox.send(node, Body::Assign(view::assignment::held_by(t, node, id)?.into()));
    }
    outbox.send(
        node,
        Body::Synced(Synced { written_off: node.written_off.iter().copied().collect() }),
    );
    node.discards.iter().for_each(|job| outbox.tell(node, Topic::Discard(job.task(0).attempt(0))));
    membership::send(core, name)?;
    health::send_pool_settings(core, name)?;
    rollout::order_reboot(core, name)
}

/// The node is to remove what it keeps of the attempt: now, or when it is back.
pub fn on_discard(core: &mut Core, name: &str, id: AttemptId) {
    let Some(node) = core.tables.nodes.find(name) else { return };
    core.outbox.tell(node, Topic::Discard(id));
    let (job, room) = (JobId::from(id), MOST_DISCARDS - node.discards.len().min(MOST_DISCARDS));
    if !node.is_connected() && !node.discards.contains(&job) && room > 0 {
        reporting(core, |core| {
            core.tables.nodes.edit(name).map(|node| _ = node.discards.insert(job))
        });
    }
}

pub(super) fn relabel(core: &mut Core, name: &str) -> Checked {
    let t = &mut core.tables;
    let node = t.nodes.get(name)?;
    let mut labels =
        t.pools.get(&node.pool).map(|pool| pool.spec.labels.clone()).unwrap_or_default();
    labels.extend(node.labels.clone());
    t.nodes.edit_live(name)?.labels = labels;
    Ok(())
}

pub fn on_disconnect(core: &mut Core, name: &str, session: SessionId, why: &'static str) {
    if core.tables.nodes.on_session(name, session).is_some() {
        reporting(core, |core| disconnect(core, name, why));
    }
}

pub(super) fn disconnect(core: &mut Core, name: &str, why: &'static str) -> Checked {
    let t = &mut core.tables;
    let live = t.nodes.edit_live(name)?;
    live.session.take().into_iter().for_each(|session| core.outbox.push(Effect::Close(session.id)));
    (live.last_beat_sent_at, live.why_lost) = (None, why);
    if live.holds_files && t.nodes.get(name)?.power.is_some() {
        t.nodes.edit(name)?.files_until = t.now + t.settings.keep_on_node;
    }
    touch_jobs(t, name)?;
    core.outbox.log(format!("node {name} is lost: {why}"));
    events::node_state(core, name)
}

/// A job's reason speaks of its nodes that are lost.
pub(super) fn touch_jobs(t: &mut Tables, name: &str) -> Checked {
    t.nodes.get(name)?.live.held.keys().for_each(|&id| t.jobs.touch(id.into()));
    Ok(())
}

pub fn on_node_change(
    core: &mut Core,
    name: &str,
    change: NodeChange,
    reason: String,
) -> Result<(), Refusal> {
    core.tables.node(name)?;
    let node = core.tables.nodes.edit(name)?;
    match change {
        NodeChange::Drain => {
            // A new reason is news.
            node.drain_told.is_drained &= node.drained.as_ref() == Some(&reason);
            node.drained = Some(reason);
        }
        NodeChange::Resume => {
            (node.drained, node.set_aside) = (None, None);
            node.rollout.is_reboot_overdue = false;
            node.drain_told.is_empty &= node.is_kept_out();
        }
        NodeChange::Admit => node.unverified = None,
        NodeChange::Reject => verification::reject(core, name, &reason)?,
        NodeChange::Defer => verification::on_inconclusive(core, name, &reason)?,
        NodeChange::Reprep => {
            node.repreps += 1;
            health::send_pool_settings(core, name)?;
        }
        NodeChange::Reset => {
            (node.resets, node.set_aside) = (node.resets + 1, None);
            restore::stop_orphans_on(core, name)?;
            health::send_pool_settings(core, name)?;
        }
        NodeChange::Discard => {
            node.files_until = Time::default();
            core.outbox.tell(node, Topic::Discard(AttemptId::default()));
        }
        NodeChange::Remove | NodeChange::ForceRemove => {
            remove(core, name, change == NodeChange::ForceRemove)?
        }
        NodeChange::Unspecified => {
            return Err(Refusal::Invalid("the request names no change".into()));
        }
    }
    Ok(())
}

pub(super) fn refuse_if_switched(node: &Node) -> Result<(), Refusal> {
    let Node { name, pool, power: Some(_), .. } = node else { return Ok(()) };
    Err(Refusal::NotNow(format!(
        "pool {pool} switches node {name} on and off; first take it out of that pool's `power`"
    )))
}

fn remove(core: &mut Core, name: &str, is_forced: bool) -> Result<(), Refusal> {
    let node = core.tables.nodes.get(name)?;
    refuse_if_switched(node)?;
    // A retry must not start while this node's ranks can still write.
    if let Some(id) = node.live.held.keys().next().filter(|_| !leases::is_over(&core.tables, node))
    {
        return Err(Refusal::NotNow(format!(
            "node {name} may still be running job {}; `ranq node drain {name}`, \
             then wait for its jobs to end or its lease to run out",
            id.job
        )));
    } else if !is_forced && (node.files_until > core.tables.now || !node.live.held.is_empty()) {
        return Err(Refusal::NotNow(format!(
            "node {name} may have files that were never collected; `ranq show` of their jobs says \
             how to fetch them while it is up, and --force gives them up"
        )));
    }
    let session = node.session();
    rollout::note_exit(core, name, "was removed")?;
    session.into_iter().for_each(|session| core.outbox.push(Effect::Close(session)));
    reports::write_off(core, name, "was removed", |_, _| true);
    events::of_node(core, name, EventKind::NodeRemoved, "was removed")?;
    core.tables.nodes.remove(name);
    Ok(())
}
