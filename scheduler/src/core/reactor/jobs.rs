//! A job's tasks join the queue and end, and with the last of them the job ends.

use super::{control, dependencies, events};
use crate::core::{
    Core,
    model::{Caller, Checked, Impossible, JobId, Outcome, Refusal, Task, TaskId},
    policy::{
        dependencies::{Partners, partners},
        retry::{self, AVOID_FOR, LONGEST_BACK_OFF},
    },
    tables::Tables,
};
use ranq_spec::Priority;
use std::collections::BTreeSet;

pub fn on_set_priority(
    core: &mut Core,
    id: JobId,
    priority: Priority,
    by: &Caller,
) -> Result<(), Refusal> {
    let job = control::open_job(&core.tables, id)?;
    job.check_may_set_priority(by)?;
    Ok(core.tables.jobs.edit(id, |job| job.set_priority(priority, by))?)
}

/// Gives a task of many its row.
pub(super) fn add_task(t: &mut Tables, id: TaskId) -> Checked {
    let position = t.jobs.get(id.job)?.spec.task_position_of(id.index);
    t.jobs.insert_task(id.job, Task { index: id.index, ..Task::default() })?;
    t.jobs.edit_progress(id.job, |progress| progress.start(position))
}

pub(super) fn offer_tasks(core: &mut Core, id: JobId) -> Checked {
    let indices = Vec::from_iter(core.tables.jobs.get(id)?.tasks.keys().copied());
    indices.into_iter().try_for_each(|index| offer_task(core, id.task(index)))
}

/// Queues the task if it waits for its next attempt: at once, or when its time has come.
pub(super) fn offer_task(core: &mut Core, id: TaskId) -> Checked {
    let t = &mut core.tables;
    let Some((job, task)) = t.jobs.get_task(id).ok().filter(|(_, task)| task.is_waiting()) else {
        return Ok(());
    };
    match partners(t, job, id.index) {
        Partners::Passed => {}
        Partners::Awaited => return Ok(()),
        Partners::FailedIn(other) => {
            if job.cancelled_for.is_none() {
                t.jobs.edit(id.job, |job| job.cancelled_for = Some(other))?;
            }
            let why = format!("cancelled, since its partner in job {other} did not succeed");
            let outcome = Outcome::cancelled(why, t.now);
            return end_task(core, id, outcome).and_then(|()| end_if_over(core, id.job));
        }
    }
    // An earlier scheduler's clock may have been ahead of this one's.
    let due = task.not_before.min(t.now + LONGEST_BACK_OFF);
    if due > t.now {
        if due < task.not_before {
            t.jobs.edit_task(id, |task| task.not_before = due)?;
        }
        t.jobs.set_timer(due, id);
        return Ok(());
    }
    let is_fresh = t.now < due + AVOID_FOR;
    let avoided = if is_fresh { retry::nodes_to_avoid(t, job, task) } else { BTreeSet::new() };
    if !avoided.is_empty() {
        t.jobs.set_timer(due + AVOID_FOR, id);
    }
    t.jobs.edit_live(id.job, |live| _ = live.ready.insert(id.index, avoided))
}

pub(super) fn end_task(core: &mut Core, id: TaskId, outcome: Outcome) -> Checked {
    if !core.tables.jobs.get_task(id)?.1.is_waiting() {
        return Err(Impossible(format!("task {id} cannot end while it has an active attempt")));
    }
    core.tables.jobs.edit_task(id, |task| task.outcome = Some(outcome))
}

pub(super) fn end_if_over(core: &mut Core, id: JobId) -> Checked {
    let job = core.tables.jobs.get(id)?;
    match job.final_outcome(core.tables.now).filter(|_| job.outcome.is_none()) {
        Some(outcome) => end(core, id, outcome),
        None => Ok(()),
    }
}

/// Ends a job of which no task is running. Those that waited for it in vain end too.
pub(super) fn end(core: &mut Core, id: JobId, outcome: Outcome) -> Checked {
    // This is a list and not a recursion, since a chain of jobs may be long.
    let mut ended = vec![(id, outcome.state)];
    end_alone(core, id, outcome)?;
    while let Some((other, state)) = ended.pop() {
        for id in core.tables.jobs.take_dependents(other) {
            if let Some(outcome) = dependencies::tell_of_end(&mut core.tables, (other, state), id)?
            {
                ended.push((id, outcome.state));
                end_alone(core, id, outcome)?;
            }
        }
    }
    Ok(())
}

fn end_alone(core: &mut Core, id: JobId, outcome: Outcome) -> Checked {
    let job = core.tables.jobs.get(id)?;
    if job.outcome.is_some() {
        return Err(Impossible(format!("job {id} cannot end twice")));
    }
    let open = job.tasks.values().filter(|task| task.outcome.is_none());
    for index in Vec::from_iter(open.map(|task| task.index)) {
        end_task(core, id.task(index), outcome.clone())?;
    }
    core.outbox.log(format!("job {id} {}", ranq_proto::word(outcome.state)));
    core.tables.jobs.edit(id, |job| {
        job.outcome = Some(outcome);
        job.progress.iter_mut().for_each(|progress| progress.reopening = None);
    })?;
    events::job_ended(core, id)
}
