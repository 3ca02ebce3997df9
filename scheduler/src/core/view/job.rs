//! A job and its tasks as their user sees them.

use super::{attempt, wait, warnings};
use crate::core::{
    model::{Job, Outcome, Progress, Saved, Task, Time},
    tables::Tables,
};
use ranq_proto::v1::{self, JobState, TaskCounts, WaitCause};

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
        spec: if detail == Detail::Full { job.spec.to_json() } else { String::new() },
        ..v1::Job::default()
    }
}

/// One task, as if it were the whole job.
pub fn of_task(t: &Tables, job: &Job, task: &Task, detail: Detail) -> v1::Job {
    let (latest, outcome) =
        (task.attempts.last(), task.outcome.as_ref().filter(|_| !job.will_reopen(task)));
    let mut view = v1::Job {
        started_at: task.attempts.first().map(|first| first.started_at.timestamp()),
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
        view.attempts = task.attempts.iter().map(|it| attempt::whole(t, job, it)).collect();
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
    let mut view = v1::Job {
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
    v1::Task {
        index: task.index,
        state: state.into(),
        reason,
        wait_cause: wait_cause.into(),
        exit_code: task
            .outcome
            .as_ref()
            .map(|outcome| outcome.exit_code)
            .filter(|_| state.has_ended()),
        attempt_count: task.attempts.len() as u32,
        variables: job.task_variables(task.index),
    }
}

fn standing(t: &Tables, job: &Job, task: &Task) -> Standing {
    if let Some(outcome) = task.outcome.as_ref().filter(|_| !job.will_reopen(task)) {
        return (outcome.state, outcome.reason.clone()).into();
    } else if let Some(active) = task.active_attempt() {
        return attempt::state(t, job, active).into();
    }
    let mut wait = if task.not_before > t.now { wait::retry_delay() } else { wait::of(t, job) };
    if let Some((last, outcome)) = task.attempts.last().and_then(|it| Some((it, it.outcome()?))) {
        wait.reason += &format!(" (attempt {} failed: {})", last.id.number, outcome.reason);
    }
    wait.into()
}
