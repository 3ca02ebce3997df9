//! A cluster that was restored from a backup finds out what its nodes have done since.
//!
//! An *orphan* is an attempt that a node runs and the backup lacks. It keeps its node to itself and
//! its lease, and is led to its end. Nothing of it is collected, since no job is there to hold that.

use super::{attempts, for_each, nodes, reporting, reports};
use crate::core::{
    Core,
    model::{Checked, Grant, JobId, Millis, Node, Orphan, Restoration, TaskId, Time},
    policy::{access, leases},
    tables::{Snapshot, Tables},
};
use ranq_proto::v1::{
    Advance, AttemptId, FailureKind, Goal, NodeState, Phase, Report, to_agent::Body,
};

/// This is for nodes that joined after the backup, which cannot be waited for by name.
const LEAST_WAIT: Millis = Millis::seconds(5);

/// Whoever follows the events may have seen ids that the backup lacks. There is less than one
/// event a millisecond, so the time of the restore is above them all.
pub(super) fn last_event_id(stored: &Snapshot) -> u64 {
    let restored_at = stored.cluster.restoration.as_ref().map_or(0, |it| it.restored_at.0);
    stored.last_event.max(restored_at.max(0) as u64)
}

pub fn is_unheard_since_restore(t: &Tables, name: &str) -> bool {
    t.cluster.restoration.is_some()
        && t.nodes.find(name).is_some_and(|node| node.incarnation != t.cluster.incarnation)
}

/// Takes back a node whose certificate this cluster signed after the backup.
pub fn on_unknown_node(core: &mut Core, name: &str, pool: &str, key_hash: &str, joined_at: Time) {
    let t = &mut core.tables;
    let has_joined_anew = t
        .nodes
        .find(name)
        .is_some_and(|it| it.is_connected() || !is_unheard_since_restore(t, name));
    let is_missed = t.cluster.restoration.as_ref().is_some_and(|it| {
        (it.backup_at..it.restored_at).contains(&joined_at) && !it.readmitted.contains(key_hash)
    });
    if !is_missed || has_joined_anew {
        return;
    }
    t.cluster
        .edit()
        .restoration
        .iter_mut()
        .for_each(|it| _ = it.readmitted.insert(key_hash.into()));
    if access::authenticate_node(t, name, key_hash).is_err() {
        reporting(core, |core| readmit(core, name, pool, key_hash));
    }
}

fn readmit(core: &mut Core, name: &str, pool: &str, key_hash: &str) -> Checked {
    let is_to_renew = |node: &Node| node.is_on_old_ca && node.pool == pool;
    if core.tables.nodes.find(name).is_some_and(is_to_renew) {
        // The backup was made between two CAs. If this is another machine, its hello shows that.
        core.tables.nodes.edit(name)?.next_key_hash = Some(key_hash.into());
        return Ok(());
    }
    nodes::admit(core, name, pool, key_hash)?;
    if !core.tables.pools.contains_key(pool) {
        // It must not take jobs without the prep and checks that its pool had.
        let why = format!("its pool was made after the backup; apply {pool} and resume it");
        core.tables.nodes.edit(name)?.drained = Some(why);
    }
    Ok(())
}

/// `running` is what a node that has just connected has on it.
pub(super) fn take_stock(core: &mut Core, name: &str, running: &[AttemptId]) -> Checked {
    if is_unheard_since_restore(&core.tables, name) {
        let known = core.tables.nodes.get(name)?.attempts();
        let what = "had ended it since the backup was made";
        reports::write_off(core, name, what, |_, id| !running.contains(&id));
        let unknown = running.iter().filter(|id| !known.contains(id));
        for_each(core, unknown, |core, &id| adopt(core, name, id));
    }
    Ok(())
}

/// The node kills what is not adopted.
fn adopt(core: &mut Core, name: &str, id: AttemptId) -> Checked {
    let (t, task) = (&mut core.tables, TaskId::from(id));
    let is_known = |it: &Restoration| it.is_settled && task.job <= it.last_known_job;
    let of_task = || t.cluster.orphans().map(|it| it.id).filter(|&it| TaskId::from(it) == task);
    let may_run_elsewhere =
        t.cluster.restoration.as_ref().is_some_and(is_known) || of_task().any(|it| it > id);
    if may_run_elsewhere || t.nodes.get(name)?.live.held.contains_key(&id) {
        return Ok(());
    }
    let earlier = Vec::from_iter(of_task().filter(|&it| it < id));
    core.outbox.log(format!("node {name} runs attempt {id}, which the backup lacks; it runs on"));
    if edit_orphan(t, id, |orphan| orphan.nodes.insert(name.into())) {
        count_for_job(t, id, 1)?;
    }
    hold(t, id, name)?;
    earlier.into_iter().for_each(|earlier| lead(core, earlier, Goal::Finish));
    let active = core.tables.jobs.get_task(task).ok().and_then(|(_, task)| task.active_attempt());
    match active.filter(|attempt| attempt.id < id && attempt.can_be_stopped()) {
        Some(attempt) => attempts::interrupt(
            core,
            attempt.id,
            FailureKind::Node,
            "had lost it since the backup".into(),
        ),
        None => Ok(()),
    }
}

fn edit_orphan<R>(t: &mut Tables, id: AttemptId, change: impl FnOnce(&mut Orphan) -> R) -> R {
    let orphans = &mut t.cluster.edit().restoration.get_or_insert_default().orphans;
    change(orphans.entry(id.to_string()).or_insert_with(|| Orphan { id, ..Orphan::default() }))
}

/// The job waits for its orphans, if the backup has it.
fn count_for_job(t: &mut Tables, id: AttemptId, more: i32) -> Checked {
    if t.jobs.find(id.into()).is_none() {
        return Ok(());
    }
    t.jobs
        .edit_live(JobId::from(id), |live| live.orphans = live.orphans.saturating_add_signed(more))
}

fn hold(t: &mut Tables, id: AttemptId, name: &str) -> Checked {
    let grant =
        Grant { exclusive: true, cpus: t.nodes.get(name)?.hardware.cpus, ..Grant::default() };
    t.nodes.hold(name, id, grant).map(drop)
}

fn shares(t: &Tables) -> Vec<(AttemptId, String)> {
    t.cluster.orphans().flat_map(|it| it.nodes.iter().map(|name| (it.id, name.clone()))).collect()
}

pub(super) fn hold_orphans_again(core: &mut Core) {
    for_each(core, shares(&core.tables), |core, (id, name)| {
        count_for_job(&mut core.tables, id, 1)?;
        match core.tables.nodes.find(&name) {
            Some(_) => hold(&mut core.tables, id, &name),
            // `follow_up` lets go of one whose node has been removed.
            None => Ok(()),
        }
    });
}

/// Any other report is a late one, and is ignored.
pub(super) fn orphan_reported(
    core: &mut Core,
    name: &str,
    id: AttemptId,
    report: &Report,
) -> Checked {
    if !core.tables.cluster.orphan(id).is_some_and(|orphan| orphan.nodes.contains(name)) {
        return Ok(());
    }
    let has_exited = report.phase() >= Phase::Exited;
    // Only with mpirun or a leader's script is there a relay, and only the first node has both.
    let leads = report.peer.as_ref().is_some_and(|it| it.relay_port > 0 && it.master_port > 0);
    let has_failed = report.failure.as_ref().is_some_and(|it| it.kind() != FailureKind::Upload);
    if has_failed || report.phase() == Phase::Prepared {
        lead(core, id, Goal::Stop);
    } else if has_exited && leads {
        lead(core, id, Goal::Finish);
    }
    if report.phase() == Phase::Done {
        core.outbox.log(format!("attempt {id} has ended, and its files stay on node {name}"));
        let_go(core, id, name)?;
    } else if has_exited {
        core.outbox.send(core.tables.nodes.get(name)?, advance(id, Goal::Finish));
    }
    Ok(())
}

/// Moves the attempt's goal forward, if it is an orphan.
fn lead(core: &mut Core, id: AttemptId, goal: Goal) {
    let t = &mut core.tables;
    if let Some(orphan) = t.cluster.orphan(id).filter(|orphan| orphan.goal < goal) {
        let nodes = orphan.nodes.iter().filter_map(|name| t.nodes.find(name));
        nodes.for_each(|node| core.outbox.send(node, advance(id, goal)));
        edit_orphan(t, id, |orphan| orphan.goal = goal);
    }
}

pub(super) fn stop_orphans_on(core: &mut Core, name: &str) -> Checked {
    core.tables.nodes.get(name)?.attempts().into_iter().for_each(|id| lead(core, id, Goal::Stop));
    Ok(())
}

fn let_go(core: &mut Core, id: AttemptId, name: &str) -> Checked {
    let t = &mut core.tables;
    edit_orphan(t, id, |orphan| orphan.nodes.remove(name));
    if let Some(node) = t.nodes.find(name).filter(|node| node.live.held.contains_key(&id)) {
        core.outbox.send(node, Body::Release(id));
        t.nodes.release(name, id)?;
    }
    count_for_job(t, id, -1)
}

/// To be called about once a second.
pub(super) fn follow_up(core: &mut Core) {
    let (t, mut gone) = (&core.tables, shares(&core.tables));
    gone.retain(|(id, name)| {
        t.nodes.find(name).is_none_or(|it| leases::is_over(t, it) || !it.live.held.contains_key(id))
    });
    for_each(core, gone, |core, (id, name)| {
        let_go(core, id, &name).map(|()| lead(core, id, Goal::Stop))
    });
    let t = &mut core.tables;
    let has_answered = |node: &Node| {
        !is_unheard_since_restore(t, &node.name)
            || leases::is_over(t, node)
            || node.state() == NodeState::Off
    };
    let is_due = match t.cluster.awaits_nodes() {
        true => t.now - t.started_at >= LEAST_WAIT && t.nodes.iter().all(has_answered),
        false => t.cluster.orphans().any(|orphan| orphan.nodes.is_empty()),
    };
    if is_due && let Some(restoration) = &mut t.cluster.edit().restoration {
        restoration.is_settled = true;
        restoration.orphans.retain(|_, orphan| !orphan.nodes.is_empty());
    }
}

fn advance(id: AttemptId, goal: Goal) -> Body {
    Body::Advance(Advance { id: Some(id), goal: goal.into(), ..Default::default() })
}
