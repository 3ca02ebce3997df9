//! A job and its tasks as their user sees them.

use super::{attempt, wait, warnings};
use crate::core::{
    model::{Job, Outcome, Progress, Saved, Task, Time},
    policy::dependencies::{Partners, partners},
    tables::Tables,
};
use ranq_proto::v1::{self, EndCause, JobState, TaskCounts, WaitCause};
use ranq_spec::{Array, Count, Duration};

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Summary,
    Full,
}

/// A state, with its reason.
struct Standing {
    state: JobState,
    reason: String,
    wait_cause: WaitCause,
}

impl From<(JobState, String)> for Standing {
    fn from((state, reason): (JobState, String)) -> Self {
        Self { state, reason, wait_cause: WaitCause::Unspecified }
    }
}

impl From<wait::Wait> for Standing {
    fn from(wait: wait::Wait) -> Self {
        Self { state: JobState::Queued, reason: wait.reason, wait_cause: wait.cause }
    }
}

pub fn whole(t: &Tables, job: &Job, detail: Detail) -> v1::Job {
    match &job.progress {
        Some(progress) => of_many_tasks(t, job, progress, detail),
        None => of_task(t, job, job.task(0).unwrap_or(&Task::default()), detail),
    }
}

fn bare(job: &Job, outcome: Option<&Outcome>, standing: Standing, detail: Detail) -> v1::Job {
    v1::Job {
        id: job.id.0,
        name: job.spec.display_name(),
        user: job.user.clone(),
        pool: job.spec.pool.clone(),
        priority: job.spec.priority.0,
        state: standing.state.into(),
        reason: standing.reason,
        wait_cause: standing.wait_cause.into(),
        exit_code: outcome.map(|outcome| outcome.exit_code),
        submitted_at: Some(job.submitted_at.timestamp()),
        ended_at: outcome.map(|outcome| outcome.at.timestamp()),
        time_limit_ms: job.spec.time_limit.map(Duration::millis),
        array: job.spec.array.as_ref().map(Array::to_string).unwrap_or_default(),
        sent: job.inputs.clone().filter(|_| detail == Detail::Full),
        requested_nodes: exactly(job.spec.nodes),
        requested_gpus_per_node: exactly(job.spec.gpus),
        spec: if detail == Detail::Full { job.spec.to_json() } else { String::new() },
        ..v1::Job::default()
    }
}

fn exactly(count: Count) -> Option<u32> {
    if let Count::Exactly(count) = count { Some(count) } else { None }
}

/// `task` is `None` for a job of many as a whole.
fn end_cause(job: &Job, task: Option<&Task>, outcome: Option<&Outcome>) -> EndCause {
    let by_hand = job.cancelled_by.is_some() || task.is_some_and(|it| it.cancelled_by.is_some());
    let last = task.and_then(|task| task.this_round().last());
    match (outcome.map(|outcome| outcome.state), last) {
        (None, _) => EndCause::Unspecified,
        (Some(JobState::Cancelled), _) if job.cancelled_for.is_some() && !by_hand => {
            EndCause::Dependency
        }
        (Some(JobState::Cancelled), _) => EndCause::Cancelled,
        (_, Some(last)) => attempt::end_cause(last),
        (Some(JobState::Failed), None) if job.halted.is_some() => EndCause::NodeFailure,
        (_, None) => EndCause::Exited,
    }
}

fn unstarted_tasks(job: &Job, progress: &Progress) -> String {
    let all = || format!("0-{}", progress.total.saturating_sub(1)).parse().ok();
    let left = progress.ahead.gaps(progress.next_position()..progress.total);
    let left = job.spec.array.clone().or_else(all).map(|array: Array| array.select(left));
    left.filter(|left| left.count() > 0).map(|left| left.to_string()).unwrap_or_default()
}

/// One task, as if it were the whole job.
pub fn of_task(t: &Tables, job: &Job, task: &Task, detail: Detail) -> v1::Job {
    let attempts = task.begun_attempts();
    let (latest, outcome) =
        (attempts.last(), task.outcome.as_ref().filter(|_| !job.will_reopen(task)));
    let (gpus, cpus) = attempt::granted(latest);
    let mut view = v1::Job {
        nodes: latest.iter().flat_map(|it| &it.shares).map(|share| share.node.clone()).collect(),
        time_limit_at: (latest.filter(|it| it.can_be_stopped()))
            .and_then(|it| Some((it.timed_from()? + job.spec.time_limit?.into()).timestamp())),
        attempt_started_at: latest.map(|attempt| attempt.started_at.timestamp()),
        gpus,
        cpus,
        attempt_count: attempts.len() as u32,
        end_cause: end_cause(job, Some(task), outcome).into(),
        variables: job.task_variables(task.index),
        metrics: task.metrics().cloned().unwrap_or_default(),
        started_at: attempts.first().map(|first| first.started_at.timestamp()),
        node_count: latest.map(|attempt| attempt.shares.len() as u32),
        output_folder: job.output_folder(task.index).map(|folder| folder.to_string()),
        ..bare(job, outcome, standing(t, job, task), detail)
    };
    if detail == Detail::Full {
        view.warnings = warnings::of(t, job, Some(task), view.state());
        view.cause = latest.and_then(attempt::cause);
        view.outputs = Some(task.outputs());
        view.save_point = task.save_point.as_deref().map(|point| {
            let v1::Outputs { files, bytes, .. } = Saved::Point(point).outputs();
            let taken_at = Some(point.taken_at.timestamp());
            v1::SavePoint { attempt: point.attempt, taken_at, files, bytes }
        });
        view.attempts = attempts.iter().map(|it| attempt::whole(t, job, it)).collect();
    }
    view
}

fn counts(job: &Job, progress: &Progress) -> TaskCounts {
    let (running, unstarted) = (job.live.running, progress.total - progress.started);
    let is_given_up = job.outcome.is_some() || job.is_closing();
    let (to_come, dropped) = if is_given_up { (0, unstarted) } else { (unstarted, 0) };
    let again = progress.reopening.filter(|_| !is_given_up).unwrap_or_default();
    TaskCounts {
        total: progress.total,
        started: progress.started,
        queued: progress.open().saturating_sub(running) + to_come + again.failed + again.cancelled,
        running,
        succeeded: progress.succeeded,
        failed: progress.failed.saturating_sub(again.failed),
        cancelled: progress.cancelled.saturating_sub(again.cancelled) + dropped,
    }
}

fn of_many_tasks(t: &Tables, job: &Job, progress: &Progress, detail: Detail) -> v1::Job {
    let counts = counts(job, progress);
    let standing = match (&job.outcome, &job.halted) {
        (Some(outcome), _) => (outcome.state, outcome.reason.clone()).into(),
        _ if job.cancelled_by.is_some() => {
            (JobState::Finishing, format!("cancelled; {counts}")).into()
        }
        (_, Some(why)) => (JobState::Finishing, format!("{counts}; {why}")).into(),
        _ if counts.running > 0 && !t.store_room.admits(job) && job.live.queued_as.is_some() => {
            (JobState::Running, format!("{counts}; {}", wait::of(t, job).reason)).into()
        }
        _ if counts.running > 0 => {
            let running = job.tasks.values().filter(|_| job.live.has_told_quiet);
            let mut running = running.filter_map(|task| task.active_attempt());
            let quiet = running.find_map(|attempt| attempt::quiet_remark(job, attempt));
            let quiet = quiet.map(|remark| format!("; a task {remark}")).unwrap_or_default();
            (JobState::Running, format!("{counts}{quiet}")).into()
        }
        _ if counts.started == 0 => wait::of(t, job).into(),
        _ => {
            let wait = wait::of(t, job);
            Standing { reason: format!("{counts}; {}", wait.reason), ..wait.into() }
        }
    };
    let (gpus, cpus) = attempt::granted(job.tasks.values().filter_map(|it| it.running_attempt()));
    let mut view = v1::Job {
        gpus,
        cpus,
        end_cause: end_cause(job, None, job.outcome.as_ref()).into(),
        unstarted_tasks: unstarted_tasks(job, progress),
        tasks: Some(counts),
        started_at: progress.started_at.map(Time::timestamp),
        output_folder: job.output_root().map(|folder| folder.to_string()),
        ..bare(job, job.outcome.as_ref(), standing, detail)
    };
    if detail == Detail::Full {
        let failure = |(&index, (outcome, attempts)): (&u32, &(Outcome, u32))| v1::Task {
            index,
            state: outcome.state.into(),
            reason: outcome.reason.clone(),
            exit_code: Some(outcome.exit_code),
            attempt_count: *attempts,
            variables: job.task_variables(index),
            ..v1::Task::default()
        };
        view.failures = progress.failures.iter().map(failure).collect();
        view.warnings = warnings::of(t, job, None, view.state());
        view.outputs = Some(progress.outputs);
    }
    view
}

/// A task as a line of `ranq tasks`.
pub fn task_line(t: &Tables, job: &Job, task: &Task) -> v1::Task {
    let Standing { state, reason, wait_cause } = standing(t, job, task);
    let (latest, outcome) =
        (task.begun_attempts().last(), task.outcome.as_ref().filter(|_| state.has_ended()));
    let (gpus, cpus) = attempt::granted(latest);
    v1::Task {
        index: task.index,
        state: state.into(),
        reason,
        wait_cause: wait_cause.into(),
        exit_code: outcome.map(|outcome| outcome.exit_code),
        nodes: latest.iter().flat_map(|it| &it.shares).map(|share| share.node.clone()).collect(),
        started_at: latest.map(|attempt| attempt.started_at.timestamp()),
        gpus,
        cpus,
        ended_at: outcome.map(|outcome| outcome.at.timestamp()),
        time_limit_ms: job.spec.time_limit.map(Duration::millis),
        end_cause: end_cause(job, Some(task), outcome).into(),
        metrics: task.metrics().cloned().unwrap_or_default(),
        attempt_count: task.begun_attempts().len() as u32,
        variables: job.task_variables(task.index),
    }
}

fn standing(t: &Tables, job: &Job, task: &Task) -> Standing {
    if let Some(outcome) = task.outcome.as_ref().filter(|_| !job.will_reopen(task)) {
        return (outcome.state, outcome.reason.clone()).into();
    } else if let Some(running) = task.running_attempt() {
        return attempt::state(t, job, running).into();
    } else if let Some(share) = task.active_attempt().and_then(|queued| queued.shares.first()) {
        return wait::in_range(&share.node).into();
    }
    let mut wait = match partners(t, job, task.index) {
        _ if job.spec.hold => wait::of(t, job),
        Partners::Awaited => wait::for_other_jobs(job),
        _ if task.not_before > t.now => wait::retry_delay(),
        _ => wait::of(t, job),
    };
    if let Some((last, outcome)) = task.attempts.last().and_then(|it| Some((it, it.outcome()?))) {
        let how = match outcome.state {
            JobState::Succeeded => "succeeded:",
            _ if last.is_requeued() => "was",
            _ => "failed:",
        };
        wait.reason += &format!(" (attempt {} {how} {})", last.id.number, outcome.reason);
    }
    wait.into()
}
