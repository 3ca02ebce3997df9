//! What follows a failed attempt: who pays for it, and whether, when and where it is tried again.

use super::{blame, capacity};
use crate::core::{
    model::{Attempt, Job, Millis, Outcome, Shape, Task},
    tables::Tables,
};
use ranq_proto::v1::{FailureKind, Phase};
use ranq_spec::OnLost;
use std::collections::BTreeSet;

/// Retries that a task gets beside its own `retries`.
const FOR_NODE_FAULTS: usize = 10;
/// A run of a week may well meet more than ten.
const FOR_NODE_FAULTS_OF_LONG_ATTEMPTS: usize = 100;
const FOR_GIVING_WAY: usize = 100;
/// Each attempt adds to its task's row, so a script that always requeues itself must end some time.
const FOR_REQUEUES: usize = 1000;
pub const LONGEST_BACK_OFF: Millis = Millis::minutes(1);
/// How long a retry waits for other nodes than those on which it failed.
pub const AVOID_FOR: Millis = Millis::seconds(30);

pub enum Next {
    End(Outcome),
    RetryAfter(Millis),
}

/// The attempts since the last `ranq retry`, without the latest.
fn earlier_attempts(task: &Task) -> &[Attempt] {
    task.this_round().split_last().map_or(&[], |(_, earlier)| earlier)
}

/// The nodes on which the task has failed, or none if there are not enough others.
pub fn nodes_to_avoid(t: &Tables, job: &Job, task: &Task) -> BTreeSet<String> {
    let avoided = BTreeSet::from_iter(blame::failures_by_node(task).into_keys().map(String::from));
    if avoided.is_empty() {
        return avoided;
    }
    let shape = Shape { avoided, ..Shape::of(&job.spec) };
    if capacity::fits_when_idle(t, &shape, job.longest()) { shape.avoided } else { BTreeSet::new() }
}

/// A stall, or a mount that fails, may well be the node's doing. So the first is free.
pub fn spends_retry(t: &Tables, job: &Job, task: &Task, attempt: &Attempt) -> bool {
    let is_first = earlier_attempts(task).iter().all(|it| it.failed_as() != attempt.failed_as());
    match attempt.failed_as() {
        Some(FailureKind::Stalled) => !is_first,
        Some(FailureKind::Storage) => !is_first || nodes_to_avoid(t, job, task).is_empty(),
        Some(FailureKind::TimeLimit) => !may_continue(job, task),
        _ => !blame::is_excused(attempt),
    }
}

/// Whether the task's latest attempt goes on in another, if it reaches its time limit.
pub fn may_continue(job: &Job, task: &Task) -> bool {
    let timed_out = |it: &&Attempt| it.failed_as() == Some(FailureKind::TimeLimit);
    earlier_attempts(task).iter().filter(timed_out).count()
        < job.spec.continuations.unwrap_or(0) as usize
}

/// Whether the nodes that are done stay the attempt's until it ends. That is so while one of the
/// others is, or may turn out to be, the cause of its failure.
pub fn keeps_nodes(job: &Job, attempt: &Attempt) -> bool {
    let is_unheard = || attempt.shares.iter().any(|share| !share.has_reached(Phase::Exited));
    attempt.open_shares().next().is_some()
        && !job.is_closing()
        && job.spec.requeue
        && !attempt.is_requeued()
        && job.spec.on_lost == OnLost::Pause
        && attempt.failed_as().is_some_and(|kind| kind != FailureKind::Preempted)
        && (blame::is_excused(attempt) || is_unheard())
}

/// `attempt` is the task's latest, and `outcome` and `spent_retry` are its own.
pub fn after_failure(
    job: &Job,
    task: &Task,
    attempt: &Attempt,
    (outcome, spent_retry): (&Outcome, bool),
) -> Next {
    let gave_way = blame::gave_way(attempt);
    let is_timed_out = |it: &Attempt| it.failed_as() == Some(FailureKind::TimeLimit);
    let continues = is_timed_out(attempt) && !spent_retry;
    let is_long =
        |it: &Attempt| !spent_retry && !gave_way && !it.is_requeued() && blame::ran_long(it);
    let has_lost_a_node = attempt.shares.iter().any(|share| share.written_off);
    let is_alike = |other: &&Attempt| {
        other.ending().is_some_and(|ending| ending.spent_retry == spent_retry)
            && other.is_requeued() == attempt.is_requeued()
            && blame::gave_way(other) == gave_way
            && is_long(other) == is_long(attempt)
            && (spent_retry || !is_timed_out(other))
    };
    let earlier = earlier_attempts(task).iter().filter(is_alike).count();
    let give_up = |why: &str| {
        Next::End(Outcome { reason: format!("{}{why}", outcome.reason), ..outcome.clone() })
    };
    let (free, free_for) = match gave_way {
        true => (FOR_GIVING_WAY, "evictions and preemptions"),
        false if attempt.is_requeued() => (FOR_REQUEUES, "requeues"),
        false if is_long(attempt) => (FOR_NODE_FAULTS_OF_LONG_ATTEMPTS, "faults of its nodes"),
        false => (FOR_NODE_FAULTS, "faults of its nodes"),
    };
    // Running it again would not make the scheduler take its files.
    if attempt.failed_as() == Some(FailureKind::Upload)
        || (spent_retry && earlier >= job.spec.retries as usize)
    {
        give_up("")
    } else if !spent_retry && !continues && earlier >= free {
        give_up(&format!("; given up after {free} retries for {free_for}"))
    } else if let Some(early) = job.early_outcome(task, outcome.at) {
        Next::End(early)
    } else if !job.spec.requeue && blame::is_excused(attempt) {
        give_up("; not started again, since it has `requeue: false`")
    } else if job.spec.on_lost == OnLost::Keep && has_lost_a_node {
        give_up("; not retried, since with `on_lost: keep` it may still be running there")
    } else if attempt.is_requeued()
        || (!spent_retry
            && (gave_way || continues || earlier == 0 || has_lost_a_node || is_long(attempt)))
    {
        // While it backs off, a job is out of the queue, and others take its nodes.
        Next::RetryAfter(Millis::ZERO)
    } else {
        Next::RetryAfter(Millis::back_off(earlier, LONGEST_BACK_OFF))
    }
}
