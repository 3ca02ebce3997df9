//! A cluster that was restored from a backup finds out what its nodes have done since.
//!
//! A *stray* is an attempt that a node runs and the backup lacks. It keeps its node to itself and
//! its lease, and is led to its end. Nothing of it is collected, since no job is there to hold that.

use super::{Cluster, Core, Effect, JobId, Node, RowKey, Time, job::Grant};
use ranq_proto::v1::{
    Advance, Assign, Assignment, AttemptId, FailureKind, Goal, NodeState, Phase, Report,
    to_agent::Body,
};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Job ids skip this many, and one more for each `MS_PER_SKIPPED_ID` of the backup's age. So a
/// second restore of one backup also clears the ids that followed the first.
const SKIPPED_IDS: JobId = 1_000_000;
const MS_PER_SKIPPED_ID: Time = 10;
/// For nodes that joined after the backup, which cannot be waited for by name.
const LEAST_WAIT_MS: Time = 5_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Restoration {
    backup_at: Time,
    restored_at: Time,
    last_known_job: JobId,
    /// Every node has said what it runs, or has lost its lease.
    is_settled: bool,
    /// The keys of the nodes that were let back in. Each is only once, so that a removal holds.
    readmitted: BTreeSet<String>,
    /// By their ids as text.
    strays: BTreeMap<String, Stray>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Stray {
    id: AttemptId,
    goal: Goal,
    nodes: BTreeSet<String>,
}

impl Cluster {
    pub fn restored(self, incarnation: String, backup_at: Time, now: Time) -> Self {
        let skipped = SKIPPED_IDS + ((now - backup_at).max(0) / MS_PER_SKIPPED_ID) as JobId;
        let restoration = Restoration {
            backup_at,
            restored_at: now,
            last_known_job: self.last_job,
            ..Restoration::default()
        };
        Self {
            incarnation,
            last_job: self.last_job + skipped,
            restoration: Some(restoration),
            ..self
        }
    }
}

impl Core {
    fn strays(&self) -> impl Iterator<Item = &Stray> {
        self.state.cluster.restoration.iter().flat_map(|it| it.strays.values())
    }

    fn stray(&self, id: AttemptId) -> Option<&Stray> {
        self.state.cluster.restoration.as_ref()?.strays.get(&id.to_string())
    }

    fn change_stray(&mut self, id: AttemptId, change: impl FnOnce(&mut Stray)) {
        if let Some(restoration) = &mut self.state.cluster.restoration {
            let new = || Stray { id, ..Stray::default() };
            change(restoration.strays.entry(id.to_string()).or_insert_with(new));
            self.changed.insert(RowKey::Cluster);
        }
    }

    /// Whoever follows the events may have seen ids that the backup lacks. There is less than one
    /// event a millisecond, so the time of the restore is above them all.
    pub(super) fn skip_lost_event_ids(&mut self) {
        let least = self.state.cluster.restoration.as_ref().map_or(0, |it| it.restored_at);
        self.state.last_event = self.state.last_event.max(least.max(0) as u64);
    }

    /// Until then nothing starts, since a node may be running it already.
    pub(super) fn awaits_nodes(&self) -> bool {
        self.state.cluster.restoration.as_ref().is_some_and(|it| !it.is_settled)
    }

    pub fn is_unheard_since_restore(&self, name: &str) -> bool {
        let cluster = &self.state.cluster;
        cluster.restoration.is_some()
            && self.state.nodes.get(name).is_some_and(|it| it.incarnation != cluster.incarnation)
    }

    /// Takes back a node whose certificate this cluster signed after the backup.
    pub fn readmit(&mut self, name: &str, pool: &str, key_hash: &str, joined_at: Time) {
        let was_joined_anew = self.session_of(name).is_some()
            || (self.state.nodes.contains_key(name) && !self.is_unheard_since_restore(name));
        let Some(restoration) = &mut self.state.cluster.restoration else { return };
        if was_joined_anew
            || !(restoration.backup_at..restoration.restored_at).contains(&joined_at)
            || !restoration.readmitted.insert(key_hash.into())
        {
            return;
        }
        self.changed.insert(RowKey::Cluster);
        if self.authenticate_node(name, key_hash).is_ok() {
            return;
        }
        self.write_off_node(name, "was replaced by another machine", |_| true);
        let old = self.state.nodes.remove(name).unwrap_or_default();
        let _ = self.join(name, pool.into(), key_hash.into());
        if let Some(node) = self.state.nodes.get_mut(name) {
            (node.drained, node.power) = (old.drained, node.power.take().or(old.power));
        }
        if self.pool(pool).is_err() {
            // It must not take jobs without the prep and checks that its pool had.
            let why = format!("its pool was made after the backup; apply {pool} and resume it");
            self.state.nodes.entry(name.into()).and_modify(|node| node.drained = Some(why));
        }
    }

    /// `running` is what a node that has just connected has on it.
    pub(super) fn take_stock(&mut self, name: &str, running: &[AttemptId]) {
        if self.is_unheard_since_restore(name) {
            let known = self.held_by(name);
            for &id in known.iter().filter(|id| !running.contains(id)) {
                self.write_off_share(id, name, "had ended it since the backup was made");
            }
            for &id in running.iter().filter(|id| !known.contains(id)) {
                self.take_in(name, id);
            }
        }
        let incarnation = self.state.cluster.incarnation.clone();
        self.state.nodes.entry(name.into()).and_modify(|node| node.incarnation = incarnation);
    }

    /// The node kills what is not taken in.
    fn take_in(&mut self, name: &str, id: AttemptId) {
        let Some(restoration) = &self.state.cluster.restoration else { return };
        let may_run_here_by_now = restoration.is_settled && id.job <= restoration.last_known_job;
        let later = |number| self.stray(AttemptId { number, ..id }).is_some();
        if may_run_here_by_now || (1..=200).any(|more| later(id.number.saturating_add(more))) {
            return;
        }
        self.note(format!("node {name} runs attempt {id}, which the backup lacks; it runs on"));
        self.change_stray(id, |stray| stray.nodes.extend([name.into()]));
        self.hold_stray(id, name);
        for earlier in (1..id.number.min(10_000)).map(|number| AttemptId { number, ..id }) {
            self.lead_stray(earlier, Goal::Finish);
            self.interrupt(earlier, FailureKind::Node, "had lost it since the backup".into());
        }
    }

    fn hold_stray(&mut self, id: AttemptId, name: &str) {
        if let Some(node) = self.state.nodes.get_mut(name) {
            let grant = Grant { exclusive: true, cpus: node.hardware.cpus, ..Grant::default() };
            node.live.held.insert(id, grant);
            self.state.jobs.entry(id.job).and_modify(|job| job.live.strays += 1);
            self.refile(id.job);
        }
    }

    pub(super) fn restore_strays(&mut self) {
        for stray in self.strays().cloned().collect::<Vec<_>>() {
            stray.nodes.iter().for_each(|name| self.hold_stray(stray.id, name));
        }
    }

    /// Enough for an agent to adopt it, and never to start it.
    pub(super) fn stray_assignment(&self, id: AttemptId, node: &Node) -> Option<Assign> {
        let assignment = Assignment {
            id: Some(id),
            boot_id: node.boot_id.clone(),
            refusal: "the scheduler's backup lacks it".into(),
            grace_ms: 3_600_000,
            ..Assignment::default()
        };
        let goal = self.stray(id).filter(|stray| stray.nodes.contains(&node.name))?.goal.into();
        Some(Assign { assignment: Some(assignment), goal, ..Default::default() })
    }

    pub(super) fn stray_reported(&mut self, name: &str, id: AttemptId, report: &Report) {
        if !self.stray(id).is_some_and(|stray| stray.nodes.contains(name)) {
            return;
        }
        let has_exited = report.phase() >= Phase::Exited;
        // Only with mpirun or a leader's script is there a relay, and only the first node has both.
        let leads = report.peer.as_ref().is_some_and(|it| it.relay_port > 0 && it.master_port > 0);
        let has_failed = report.failure.as_ref().is_some_and(|it| it.kind() != FailureKind::Upload);
        if has_failed || report.phase() == Phase::Prepared {
            self.lead_stray(id, Goal::Stop);
        } else if has_exited && leads {
            self.lead_stray(id, Goal::Finish);
        }
        if report.phase() == Phase::Done {
            self.note(format!("attempt {id} has ended, and its files stay on node {name}"));
            self.let_stray_go(id, name);
        } else if has_exited {
            self.send(name, advance(id, Goal::Finish));
        }
    }

    fn lead_stray(&mut self, id: AttemptId, goal: Goal) {
        let Some(stray) = self.stray(id).filter(|stray| stray.goal < goal).cloned() else { return };
        stray.nodes.iter().for_each(|name| self.send(name, advance(id, goal)));
        self.change_stray(id, |stray| stray.goal = goal);
    }

    pub(super) fn stop_strays_on(&mut self, name: &str) {
        self.held_by(name).into_iter().for_each(|id| self.lead_stray(id, Goal::Stop));
    }

    fn let_stray_go(&mut self, id: AttemptId, name: &str) {
        self.change_stray(id, |stray| drop(stray.nodes.take(name)));
        self.state.nodes.entry(name.into()).and_modify(|node| drop(node.live.held.remove(&id)));
        self.state.jobs.entry(id.job).and_modify(|job| {
            job.live.strays = job.live.strays.saturating_sub(1);
        });
        self.send(name, Body::Release(id));
        self.effects.push(Effect::JobChanged(id.job));
        self.refile(id.job);
        self.queue.wake();
    }

    pub(super) fn tend_restoration(&mut self) {
        let is_gone = |id: &AttemptId, name: &String| {
            let node = self.state.nodes.get(name);
            node.is_none_or(|node| self.lease_is_over(node) || !node.live.held.contains_key(id))
        };
        let shares = self.strays().flat_map(|it| it.nodes.iter().map(|name| (it.id, name.clone())));
        for (id, name) in shares.filter(|(id, name)| is_gone(id, name)).collect::<Vec<_>>() {
            self.let_stray_go(id, &name);
            self.lead_stray(id, Goal::Stop);
        }
        let has_answered = |node: &Node| {
            !self.is_unheard_since_restore(&node.name)
                || self.lease_is_over(node)
                || node.state() == NodeState::Off
        };
        let settles = self.awaits_nodes()
            && self.now - self.started_at >= LEAST_WAIT_MS
            && self.nodes().all(has_answered);
        let Some(restoration) = &mut self.state.cluster.restoration else { return };
        restoration.is_settled |= settles;
        let (before, is_settled) = (restoration.strays.len(), restoration.is_settled);
        restoration.strays.retain(|_, stray| !is_settled || !stray.nodes.is_empty());
        if settles || restoration.strays.len() != before {
            self.changed.insert(RowKey::Cluster);
            self.queue.wake();
        }
    }
}

fn advance(id: AttemptId, goal: Goal) -> Body {
    Body::Advance(Advance { id: Some(id), goal: goal.into(), ..Default::default() })
}
