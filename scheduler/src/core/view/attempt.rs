//! An attempt and its ranks as their user sees them.

use super::{node, resources};
use crate::core::{
    model::{Attempt, AttemptState, Job, Share, Task},
    policy::{blame, resume, verdict},
    tables::Tables,
};
use ranq_proto::v1::{
    self, EndCause, FailureKind, Fault, JobState, LogSource, LogStream, NodeState, Phase, RankState,
};

/// The attempt, node rank and stream whose last lines explain the task's latest failure.
pub fn failed_stream(task: &Task) -> Option<(&Attempt, usize, LogStream)> {
    let attempt = task.attempts.last()?;
    let (node_rank, failure) = attempt.cause()?;
    let (source, index) = match failure.kind() {
        FailureKind::Rank | FailureKind::Memory => (LogSource::Rank, failure.rank?),
        FailureKind::Prep => (LogSource::Prep, node_rank as u32),
        FailureKind::Launcher => (LogSource::Launcher, node_rank as u32),
        _ => return None,
    };
    Some((attempt, node_rank, LogStream::new(source, index, true)))
}

/// What holds it up, or what it is busy with.
fn activity(t: &Tables, attempt: &Attempt) -> Option<String> {
    let mut nodes = attempt.open_shares().filter_map(|share| t.nodes.find(&share.node));
    if let Some(lost) = nodes.find(|node| node.state() == NodeState::Lost) {
        let remark =
            node::extension_remark(lost).unwrap_or(", and has until its lease ends".into());
        return Some(format!("node {} is out of reach{remark}", lost.name));
    }
    let busy = attempt.open_shares().find(|share| !share.report.activity.is_empty())?;
    Some(format!("{} on {}", busy.report.activity, busy.node))
}

/// Completes "job ID ...".
pub fn quiet_remark(job: &Job, attempt: &Attempt) -> Option<String> {
    let task = job.progress.as_ref().map(|_| format!(" --task {}", attempt.id.task));
    Some(format!(
        "has logged nothing for over {}, far longer than usual; `ranq stacks {}{}` shows where it is",
        attempt.quiet?.limit,
        job.id,
        task.unwrap_or_default()
    ))
}

pub(super) fn state(t: &Tables, job: &Job, attempt: &Attempt) -> (JobState, String) {
    let doing = |usual: &str| activity(t, attempt).unwrap_or_else(|| usual.to_owned());
    let finishing = |usual| {
        let why = match job.canceller_of(attempt.id.task) {
            Some(by) if attempt.is_cancelled() => Some(format!("cancelled by {by}")),
            _ => verdict::describe_cause(&job.spec, attempt),
        };
        (JobState::Finishing, why.map(|why| why + "; ").unwrap_or_default() + &doing(usual))
    };
    let runs = || attempt.open_shares().all(|share| share.has_reached(Phase::Running));
    match attempt.state() {
        AttemptState::Running if runs() => {
            (JobState::Running, doing(&quiet_remark(job, attempt).unwrap_or_default()))
        }
        AttemptState::Preparing | AttemptState::Running => (JobState::Preparing, doing("starting")),
        AttemptState::Stopping => finishing("stopping"),
        AttemptState::Collecting | AttemptState::GivingUp => finishing("collecting outputs"),
        AttemptState::Ended(ending) => (ending.outcome.state, ending.outcome.reason.clone()),
    }
}

pub(super) fn whole(t: &Tables, job: &Job, attempt: &Attempt) -> v1::Attempt {
    let ((state, reason), shares) = (state(t, job, attempt), &attempt.shares);
    let ranks = shares.iter().flat_map(|share| share.rank_range().map(move |rank| (share, rank)));
    let ranks = ranks.take(attempt.followed_ranks(&job.spec) as usize);
    let culprit = attempt.cause().and_then(|(_, failure)| Some((failure.rank?, failure.exit)));
    let collected = shares.iter().filter_map(|share| share.report.collected.as_ref());
    let is_carried_over = attempt.has_ended_whole() && resume::of(t, job, attempt).working_files;
    let left_behind =
        |it: &v1::Collected| if is_carried_over { it.files_on_node } else { it.working_files };
    v1::Attempt {
        task: attempt.id.task,
        number: attempt.id.number,
        state: state.into(),
        reason,
        nodes: shares.iter().map(|share| share.node.clone()).collect(),
        started_at: Some(attempt.started_at.timestamp()),
        ended_at: attempt.outcome().map(|outcome| outcome.at.timestamp()),
        working_files: collected.map(left_behind).fold(0, u64::saturating_add),
        ranks: ranks.map(|(share, at)| rank(attempt, share, at, culprit)).collect(),
        phases: attempt.phase_times(),
        resources: resources::summary(t, attempt),
        end_cause: end_cause(attempt).into(),
        exit_code: attempt.outcome().map(|outcome| outcome.exit_code),
        gpus: (shares.iter().filter(|share| !share.grant.gpus.is_empty()))
            .map(|share| v1::NodeGpus { node: share.node.clone(), uuids: share.grant.gpus.clone() })
            .collect(),
    }
}

pub(super) fn end_cause(attempt: &Attempt) -> EndCause {
    use FailureKind::*;
    match attempt.failed_as() {
        _ if !attempt.has_ended() => EndCause::Unspecified,
        _ if attempt.is_cancelled() => EndCause::Cancelled,
        None | Some(Prep | Rank | Launcher) => EndCause::Exited,
        Some(Node) => EndCause::NodeFailure,
        Some(Setup | Storage | Upload | Unflushed) => EndCause::SetupOrStorage,
        Some(TimeLimit) => EndCause::TimeLimit,
        Some(Memory) => EndCause::OutOfMemory,
        Some(Evicted | Preempted) => EndCause::Preempted,
        Some(Stalled) => EndCause::Stalled,
        Some(Requeued) => EndCause::Requeued,
    }
}

/// The GPUs and the CPUs that they were given, in all.
pub(super) fn granted<'a>(attempts: impl IntoIterator<Item = &'a Attempt>) -> (u32, u32) {
    let grants = attempts.into_iter().flat_map(|attempt| &attempt.shares).map(|share| &share.grant);
    grants.fold((0, 0), |(gpus, cpus), grant| (gpus + grant.gpus.len() as u32, cpus + grant.cpus))
}

fn rank(
    attempt: &Attempt,
    share: &Share,
    rank: u32,
    culprit: Option<(u32, Option<v1::Exit>)>,
) -> v1::Rank {
    let ended = share.report.exits.iter().find(|ended| ended.rank == rank);
    let mut exit = ended.and_then(|ended| ended.exit);
    let node_failed =
        share.report.failure.as_ref().is_some_and(|failure| failure.kind() == FailureKind::Node);
    let state = match (ended, culprit) {
        (_, Some((culprit, its_exit))) if culprit == rank => {
            exit = its_exit;
            RankState::Failed
        }
        (Some(ended), _) if ended.stopped => RankState::Stopped,
        (Some(_), _) if exit.is_some_and(|exit| exit.code == 0) => RankState::Succeeded,
        (Some(_), _) => RankState::Failed,
        (None, _) if attempt.launched && (share.written_off || node_failed) => RankState::Lost,
        (None, _) if share.has_reached(Phase::Exited) => RankState::NotStarted,
        (None, _) if share.has_reached(Phase::Running) => RankState::Running,
        (None, _) => RankState::Waiting,
    };
    let (exit_code, signal) = (exit.map(|exit| exit.code), exit.and_then(|exit| exit.signal));
    v1::Rank { rank, node: share.node.clone(), state: state.into(), exit_code, signal }
}

pub(super) fn cause(attempt: &Attempt) -> Option<v1::Cause> {
    let is_no_fault = |kind| matches!(kind, FailureKind::Preempted | FailureKind::Requeued);
    let (at, failure) = attempt.cause().filter(|(_, failure)| !is_no_fault(failure.kind()))?;
    let fault = match blame::is_excused(attempt) {
        true => Fault::Node,
        // A node that has yet to say how its ranks ended may turn out to be gone or broken.
        false if attempt.shares.iter().all(|it| it.has_reached(Phase::Collecting)) => Fault::Job,
        false => Fault::Unspecified,
    };
    let odd = verdict::odd_ranks(attempt);
    let node =
        odd.and_then(|odd| odd.nodes.first()).unwrap_or(&attempt.shares.get(at)?.node).clone();
    let rank = odd.and_then(|odd| odd.ranks.first().copied()).or(failure.rank);
    Some(v1::Cause { fault: fault.into(), node, rank, last_lines: Vec::new() })
}
