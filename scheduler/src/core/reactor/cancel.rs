//! Closes a job that is cancelled or halted. The decision is one row, and its tasks follow a page
//! at a time, so that a job of any size makes no long turn.

use super::{attempts, for_each, jobs, reporting};
use crate::core::{
    Core,
    model::{Checked, JobId, Outcome, Refusal, StoppedBy, TaskId},
};
use ranq_proto::v1::AttemptId;

const TASKS_PER_TURN: usize = 256;
/// The runs of tasks that are cancelled out of turn are listed in the job's row.
const MOST_RUNS_AHEAD: usize = 5000;

/// A job that has ended, or is cancelled already, is left as it is.
pub fn on_cancel(core: &mut Core, id: JobId, by: &str) {
    let job = core.tables.jobs.find(id);
    if job.is_some_and(|job| job.outcome.is_none() && job.cancelled_by.is_none()) {
        reporting(core, |core| {
            core.tables.jobs.edit(id, |job| job.cancelled_by = Some(by.to_owned()))?;
            close_from(core, id, 0)
        });
    }
}

/// A task that has ended is left as it is. The caller has checked that the job has this one.
pub fn on_cancel_task(core: &mut Core, id: TaskId, by: &str) -> Result<(), Refusal> {
    let t = &mut core.tables;
    let Some(job) = t.jobs.find(id.job).filter(|job| job.outcome.is_none()) else { return Ok(()) };
    let Some(progress) = &job.progress else {
        on_cancel(core, id.job, by);
        return Ok(());
    };
    if progress.reopening.is_some_and(|left| id.index >= left.from) {
        return Err(Refusal::NotNow(format!(
            "the retry of job {} has not come to task {} yet; try again later, or cancel the job",
            id.job, id.index
        )));
    } else if !progress.has_started(job.spec.task_position_of(id.index)) {
        if progress.ahead.run_count() >= MOST_RUNS_AHEAD {
            return Err(Refusal::NotNow(format!(
                "job {} has too many scattered tasks that were cancelled before their turn; \
                 cancel the job, and submit the indices that you want",
                id.job
            )));
        }
        jobs::add_task(t, id)?;
    }
    let task = t.jobs.get(id.job)?.task(id.index);
    let Some(task) = task.filter(|task| task.outcome.is_none()) else { return Ok(()) };
    let (active, outcome) =
        (task.active_attempt().map(|it| it.id), Outcome::cancelled_by(by, t.now));
    t.jobs.edit_task(id, |task| _ = task.cancelled_by.get_or_insert(by.into()))?;
    match active {
        Some(attempt) => stop(core, attempt)?,
        None => jobs::end_task(core, id, outcome)?,
    }
    Ok(jobs::end_if_over(core, id.job)?)
}

/// One that has failed or finished by itself keeps that ending.
fn stop(core: &mut Core, id: AttemptId) -> Checked {
    if core.tables.jobs.get_active(id)?.1.can_be_stopped() {
        core.tables.jobs.edit_attempt(id)?.stop(StoppedBy::Cancel)?;
    }
    attempts::advance(core, id)
}

/// Nothing more of it starts. Its tasks that run are left to finish, so that no work is lost.
pub(super) fn halt(core: &mut Core, id: JobId, why: String) -> Checked {
    core.outbox.log(format!("job {id} is {why}"));
    core.tables
        .jobs
        .edit(id, |job| (job.halted, job.live.closing_from) = (Some(why.into()), Some(0)))
}

pub(super) fn go_on_closing(core: &mut Core) {
    let next = core.tables.jobs.closing().next();
    for_each(core, next, |core, id| {
        let from = core.tables.jobs.get(id)?.live.closing_from;
        close_from(core, id, from.unwrap_or(0))
    });
}

fn close_from(core: &mut Core, id: JobId, from: u32) -> Checked {
    let mut indices = core.tables.jobs.get(id)?.tasks.range(from..).map(|(&index, _)| index);
    let (page, rest) = (Vec::from_iter(indices.by_ref().take(TASKS_PER_TURN)), indices.next());
    core.tables.jobs.edit_live(id, |live| live.closing_from = rest)?;
    for index in page {
        let (job, task) = core.tables.jobs.get_task(id.task(index))?;
        if let Some(attempt) = task.active_attempt().filter(|_| job.cancelled_by.is_some()) {
            stop(core, attempt.id)?;
        } else if let Some(end) = job.closing_outcome(core.tables.now).filter(|_| task.is_waiting())
        {
            jobs::end_task(core, id.task(index), end)?;
        }
    }
    jobs::end_if_over(core, id)
}
