//! What follows a failed attempt: who is charged for it, whether and where it is tried again,
//! and when a node is to blame for what looked like the job's fault.

use super::{
    Attempt, Core, Job, RowKey, Task, Time, job::Outcome, jobs::cancelled, shape::Shape, verdict,
};
use ranq_proto::v1::{AttemptId, FailureKind, JobState};
use ranq_spec::OnLost;
use std::collections::BTreeMap;

/// Retries that a task gets beside its own `retries`.
const FOR_NODE_FAULTS: usize = 10;
const FOR_GIVING_WAY: usize = 100;
pub(super) const LONGEST_BACK_OFF_MS: Time = 60_000;
/// How long a retry waits for other nodes than those on which it failed.
pub(super) const SHUN_MS: Time = 30_000;
const STRIKES: usize = 3;
const SET_ASIDE_MS: Time = 3_600_000;

pub(super) enum Next {
    End(Outcome),
    RetryAfter(Time),
}

impl Attempt {
    fn failed_as(&self) -> Option<FailureKind> {
        self.cause().map(|(_, failure)| failure.kind())
    }

    fn gave_way(&self) -> bool {
        matches!(self.failed_as(), Some(FailureKind::Evicted | FailureKind::Preempted))
    }

    /// The nodes that may be at fault.
    fn suspects(&self) -> impl Iterator<Item = &str> {
        let blamed = match self.cause() {
            Some((_, failure)) if failure.kind() == FailureKind::Stalled => &self.shares[..],
            Some((at, failure)) if !self.gave_way() && failure.kind() != FailureKind::TimeLimit => {
                &self.shares[at..=at]
            }
            _ => &[],
        };
        blamed.iter().map(|share| share.node.as_str())
    }
}

impl Task {
    pub(super) fn failures_by_node(&self) -> BTreeMap<&str, u32> {
        let mut failures = BTreeMap::new();
        self.attempts
            .iter()
            .flat_map(Attempt::suspects)
            .for_each(|node| *failures.entry(node).or_default() += 1);
        failures
    }

    /// Since the last `ranq retry`, without the latest.
    fn earlier_attempts(&self) -> &[Attempt] {
        self.attempts
            .get(self.round_start as usize..self.attempts.len().saturating_sub(1))
            .unwrap_or_default()
    }
}

impl Core {
    pub(super) fn shape_for(&self, job: &Job, index: u32) -> Shape {
        let shape = Shape::of(&job.spec);
        let Some(task) = job.task(index).filter(|task| self.now < task.not_before + SHUN_MS) else {
            return shape;
        };
        self.shape_elsewhere(job, task).unwrap_or(shape)
    }

    /// `None` if the task has failed on no node, or there are not enough others.
    fn shape_elsewhere(&self, job: &Job, task: &Task) -> Option<Shape> {
        let shunned = task.failures_by_node().into_keys().map(String::from).collect();
        let shape = Shape { shunned, ..Shape::of(&job.spec) };
        (!shape.shunned.is_empty()
            && shape.pick(self.gang_size(&shape), self.ready_for(&shape)).is_some())
        .then_some(shape)
    }

    /// A stall, or a mount that fails, may well be the node's doing. So the first is free.
    pub(super) fn spends_retry(&self, job: &Job, task: &Task, attempt: &Attempt) -> bool {
        let is_first = task
            .earlier_attempts()
            .iter()
            .all(|earlier| earlier.failed_as() != attempt.failed_as());
        match attempt.failed_as() {
            Some(FailureKind::Stalled) => !is_first,
            Some(FailureKind::Storage) => !is_first || self.shape_elsewhere(job, task).is_none(),
            _ => !verdict::is_excused(attempt),
        }
    }

    /// A task that passes counts against the nodes on which it had failed, unless its job has
    /// failed on its new nodes too. Any success clears a node.
    pub(super) fn weigh_nodes(&mut self, id: AttemptId) {
        let Some(job) = self.state.jobs.get_mut(&id.job) else { return };
        let Some((attempt, earlier)) =
            job.tasks.get(&id.task).and_then(|task| task.attempts.split_last())
        else {
            return;
        };
        if attempt.outcome.as_ref().is_none_or(|outcome| outcome.state != JobState::Succeeded) {
            return job.live.failed_on.extend(attempt.suspects().map(String::from));
        }
        for share in &attempt.shares {
            if let Some(node) = self.state.nodes.get_mut(&share.node) {
                (node.live.strikes, node.live.last_success) = (Vec::new(), self.now);
            }
        }
        if attempt.shares.iter().any(|share| job.live.failed_on.contains(&share.node)) {
            return;
        }
        let mut notes = Vec::new();
        for failed in earlier.iter().filter(|failed| !verdict::is_excused(failed)) {
            for name in failed.suspects() {
                let Some(node) = self
                    .state
                    .nodes
                    .get_mut(name)
                    .filter(|node| node.live.last_success < failed.started_at)
                else {
                    continue;
                };
                node.live.strikes.extend(
                    Some((id.job, id.task)).filter(|task| !node.live.strikes.contains(task)),
                );
                if node.live.strikes.len() >= STRIKES {
                    let last = failed.outcome.as_ref().map_or("", |outcome| &outcome.reason);
                    let why = format!(
                        "set aside for an hour, since {STRIKES} tasks in a row failed here and passed elsewhere (job {}: {last})",
                        id.job
                    );
                    notes.push(format!("node {name} is {why}"));
                    (node.set_aside, node.live.strikes) =
                        (Some((why, self.now + SET_ASIDE_MS)), Vec::new());
                    self.changed.insert(RowKey::Node(name.to_owned()));
                }
            }
        }
        notes.into_iter().for_each(|note| self.note(note));
    }

    pub(super) fn pardon_nodes(&mut self) {
        for node in self.state.nodes.values_mut() {
            // An earlier scheduler's clock may have been ahead of this one's.
            if let Some((_, until)) = &mut node.set_aside {
                *until = (*until).min(self.now + SET_ASIDE_MS);
            }
            if node.set_aside.take_if(|(_, until)| *until <= self.now).is_some() {
                self.changed.insert(RowKey::Node(node.name.clone()));
                self.queue.wake();
            }
        }
    }
}

pub(super) fn after_failure(
    job: &Job,
    task: &Task,
    attempt: &Attempt,
    outcome: &Outcome,
    spent_retry: bool,
) -> Next {
    let alike = |other: &&Attempt| {
        (other.spent_retry, other.gave_way()) == (spent_retry, attempt.gave_way())
    };
    let earlier = task.earlier_attempts().iter().filter(alike).count();
    let give_up = |why: String| {
        Next::End(Outcome { reason: format!("{}{why}", outcome.reason), ..outcome.clone() })
    };
    let (free, free_for) = if attempt.gave_way() {
        (FOR_GIVING_WAY, "evictions and preemptions")
    } else {
        (FOR_NODE_FAULTS, "faults of its nodes")
    };
    // Running it again would not make the scheduler take its files.
    if attempt.failed_as() == Some(FailureKind::Upload)
        || (spent_retry && earlier >= job.spec.retries as usize)
    {
        give_up(String::new())
    } else if !spent_retry && earlier >= free {
        give_up(format!("; given up after {free} retries for {free_for}"))
    } else if let Some(by) = &job.cancelled_by {
        Next::End(cancelled(by, outcome.at))
    } else if job.spec.on_lost == OnLost::Keep
        && attempt.shares.iter().any(|share| share.written_off)
    {
        give_up("; not retried, since with `on_lost: keep` it may still be running there".into())
    } else if attempt.gave_way() || (!spent_retry && earlier == 0) {
        Next::RetryAfter(0)
    } else {
        Next::RetryAfter((1000 << earlier.min(10)).min(LONGEST_BACK_OFF_MS))
    }
}
