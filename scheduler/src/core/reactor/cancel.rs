//! Closes a job that is cancelled or halted. The decision is one row, and its tasks follow a page
//! at a time, so that a job of any size makes no long turn.

use super::{attempts, for_each, jobs, reporting};
use crate::core::{
    Core,
    model::{Checked, JobId, StoppedBy},
};

const TASKS_PER_TURN: usize = 256;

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
            let attempt_id = attempt.id;
            // One that has failed or finished by itself keeps that ending.
            if attempt.can_be_stopped() {
                core.tables.jobs.edit_attempt(attempt_id)?.stop(StoppedBy::Cancel)?;
            }
            attempts::advance(core, attempt_id)?;
        } else if let Some(end) = job.closing_outcome(core.tables.now).filter(|_| task.is_waiting())
        {
            jobs::end_task(core, id.task(index), end)?;
        }
    }
    jobs::end_if_over(core, id)
}
