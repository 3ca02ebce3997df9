//! Whose fault a failure is: the job's, a node's, or nobody's.

use crate::core::{
    model::{Attempt, BrokenNode, Job, Millis, Share, Suspicion, Task, Time},
    tables::Tables,
};
use ranq_proto::v1::{Failure, FailureKind, JobState};
use std::collections::BTreeMap;

/// A collective that was waiting on a paused node can time out this long after it resumes.
const RESUME_EXCUSE: Millis = Millis::minutes(1);
/// A node that breaks this soon after a job's ranks have started may have been broken by them.
const SOON: Millis = Millis::minutes(30);
/// A node is set aside when this many tasks in a row are shown to have failed because of it.
pub const STRIKES: usize = 3;
pub const SET_ASIDE_FOR: Millis = Millis::hours(1);
/// At most one in this many of a pool's nodes is set aside, rounded up.
const SET_ASIDE_ONE_IN: usize = 4;
const MOST_SUSPICIONS: usize = 64;
const MOST_SUSPICIONS_OF_A_NODE: usize = 8;

/// Whether the job is not to blame.
pub fn is_excused(attempt: &Attempt) -> bool {
    let Some((_, failure)) = attempt.cause() else {
        // An mpirun that was paused while starting may give up, and exit with 0.
        return attempt.shares.iter().any(|share| share.report.paused_unix_ms.is_some());
    };
    matches!(failure.kind(), FailureKind::Node | FailureKind::Requeued)
        || gave_way(attempt)
        || follows_pause(attempt, failure)
}

pub fn gave_way(attempt: &Attempt) -> bool {
    matches!(attempt.failed_as(), Some(FailureKind::Evicted | FailureKind::Preempted))
}

pub fn follows_pause(attempt: &Attempt, failure: &Failure) -> bool {
    matches!(failure.kind(), FailureKind::Rank | FailureKind::Launcher)
        && attempt.shares.iter().map(|share| &share.report).any(|report| {
            let until = report.resumed_unix_ms.map_or(Time::MAX, |at| Time(at) + RESUME_EXCUSE);
            let covers = |from| (Time(from)..=until).contains(&Time(failure.at_unix_ms));
            report.paused_unix_ms.is_some_and(covers)
        })
}

/// The nodes that may be at fault.
pub fn suspects(attempt: &Attempt) -> impl Iterator<Item = &str> {
    let blamed = match attempt.cause().map(|(at, failure)| (at, failure.kind())) {
        Some((_, FailureKind::Stalled)) => &attempt.shares[..],
        Some((_, FailureKind::TimeLimit | FailureKind::Requeued)) => &[],
        Some((at, _)) if !gave_way(attempt) => &attempt.shares[at..=at],
        _ => &[],
    };
    blamed.iter().map(|share| share.node.as_str())
}

pub fn failures_by_node(task: &Task) -> BTreeMap<&str, u32> {
    let mut failures = BTreeMap::new();
    task.attempts.iter().flat_map(suspects).for_each(|it| *failures.entry(it).or_default() += 1);
    failures
}

/// What is worth keeping of a failed attempt, in case its node turns out to be at fault. Only a job
/// of many tasks can show that, since it runs the same thing on several nodes at the same time.
pub fn suspicion(job: &Job, attempt: &Attempt) -> Option<Suspicion> {
    let (share, outcome, kept) =
        (attempt.share_of_cause()?, attempt.outcome()?, &job.live.suspicions);
    let has_room = kept.len() < MOST_SUSPICIONS
        && kept.iter().filter(|it| it.node == share.node).count() < MOST_SUSPICIONS_OF_A_NODE;
    let is_suspect = suspects(attempt).next().is_some() && !is_excused(attempt);
    (job.progress.is_some() && is_suspect && has_room).then(|| Suspicion {
        node: share.node.clone(),
        task: attempt.id.task,
        started_at: attempt.started_at,
        failed_at: outcome.at,
        reason: outcome.reason.clone(),
        has_healthy_peer: job.live.last_clean_pass >= attempt.started_at,
        has_passed_elsewhere: false,
    })
}

/// A node on which the job has failed too is no witness against another.
fn is_witness(job: &Job, passed: &Attempt) -> bool {
    !passed.shares.iter().any(|share| job.live.failed_on.contains(&share.node))
}

/// Whether the success shows that the job was sound at that time. A retry may owe its success to
/// an earlier attempt, or to something that was mended since.
pub fn is_clean_pass(job: &Job, passed: &Attempt) -> bool {
    passed.id.number == 1 && is_witness(job, passed)
}

/// Weighs a success of the same job. Returns whether the suspicion is still worth keeping.
pub fn weigh(t: &Tables, suspicion: &mut Suspicion, job: &Job, passed: &Attempt) -> bool {
    let is_same_task = passed.id.task == suspicion.task;
    suspicion.has_passed_elsewhere |= is_same_task && is_witness(job, passed);
    suspicion.has_healthy_peer |=
        is_clean_pass(job, passed) && passed.started_at <= suspicion.failed_at;
    let node = t.nodes.find(&suspicion.node);
    let is_cleared = node.is_none_or(|node| node.live.last_success >= suspicion.started_at);
    let is_open = job.task(suspicion.task).is_some_and(|task| task.outcome.is_none());
    !is_cleared && (suspicion.has_passed_elsewhere || (is_open && !is_same_task))
}

/// Whether the pool can spare one more node.
pub fn may_set_aside(t: &Tables, pool: &str) -> bool {
    let members = t.nodes.in_pool(pool);
    let aside = members.clone().filter(|node| node.set_aside.is_some()).count();
    aside < members.count().div_ceil(SET_ASIDE_ONE_IN)
}

/// The node that broke under this attempt, if that came soon after its start.
pub fn broken_node(job: &Job, attempt: &Attempt) -> Option<BrokenNode> {
    let cause = attempt.share_of_cause().filter(|_| attempt.failed_as() == Some(FailureKind::Node));
    // A task may raise an Xid as it ends, and pass.
    let has_xid = |share: &&Share| share.report.finding.as_ref().is_some_and(|it| it.xid.is_some());
    let (share, outcome) = (cause.or(attempt.shares.iter().find(has_xid))?, attempt.outcome()?);
    let finding =
        share.report.finding.as_ref().filter(|_| attempt.launched && !ran_long(attempt))?;
    Some(BrokenNode {
        node: share.node.clone(),
        task: attempt.id.task,
        check: finding.check.clone(),
        xid: finding.xid,
        at: outcome.at,
        succeeded: succeeded(job) + u32::from(outcome.state == JobState::Succeeded),
    })
}

fn succeeded(job: &Job) -> u32 {
    job.progress.as_ref().map_or(0, |progress| progress.succeeded)
}

pub fn ran_long(attempt: &Attempt) -> bool {
    attempt.run_time().is_some_and(|time| time > SOON)
}

/// An earlier node that the job broke in the same way. Another task's counts only if no task has
/// succeeded since, or any large array would meet two such faults by chance.
pub fn broken_alike<'a>(
    job: &'a Job,
    attempt: &Attempt,
    new: &BrokenNode,
) -> Option<&'a BrokenNode> {
    job.broken_nodes.iter().find(|old| {
        // An outage of a switch or a server fails one check on many nodes at once, but raises no Xid.
        let is_no_outage = new.xid.is_some() || attempt.started_at > old.at;
        old.node != new.node
            && (&old.check, old.xid) == (&new.check, new.xid)
            && (old.task == new.task || (old.succeeded == succeeded(job) && is_no_outage))
    })
}
