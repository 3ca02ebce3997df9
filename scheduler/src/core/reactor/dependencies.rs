//! Tells the jobs that wait for another what has become of it.

use super::{jobs, reporting};
use crate::core::{
    Core,
    model::{Checked, Condition, Ended, Job, JobId, Outcome},
    policy::dependencies::{Partners, namesake_in_the_way, partners},
    tables::Tables,
};
use ranq_proto::v1::JobState;

/// Works out what a job that is about to join the table still waits for. Returns how it must end,
/// if it can never start.
pub(super) fn resolve(t: &Tables, job: &mut Job, ended: &Ended) -> Option<Outcome> {
    // One that is only being changed keeps its place, since an older one may have queued behind it.
    let line_of = |job: &Job| (job.spec.singleton, job.spec.display_name());
    if t.jobs.find(job.id).is_none_or(|old| line_of(old) != line_of(job)) {
        job.behind = namesake_in_the_way(t, job);
    }
    (job.cancelled_for, job.ruled_out) = Default::default();
    let mut in_vain = None;
    for (id, condition) in job.blockers.clone() {
        // One of the same list may have ended at once, if it was to run after a job that had failed.
        let Some(other) = t.jobs.find(id).or(ended.get(&id).map(|other| &**other)) else {
            continue;
        };
        if condition == Condition::Each && other.outcome.is_some() {
            job.ruled_out.insert(id, job.tasks_failed_by(other));
        }
        let state = other.state_for_dependents().filter(|_| in_vain.is_none());
        in_vain = state.and_then(|state| job.unblock((id, state), t.now)).or(in_vain);
    }
    in_vain
}

/// A job that can never start keeps ended ones among its blockers. Nothing else would clear their
/// lists of those that wait.
pub(super) fn forget_ended_blockers(t: &mut Tables, id: JobId) -> Checked {
    let is_over = |other: &JobId| t.jobs.find(*other).is_none_or(|it| it.outcome.is_some());
    let over = Vec::from_iter(t.jobs.get(id)?.blockers.keys().copied().filter(is_over));
    over.into_iter().for_each(|other| drop(t.jobs.take_dependents(other)));
    Ok(())
}

pub(super) fn tell_of_start(t: &mut Tables, id: JobId) -> Checked {
    let waits_for_it = |waiter: &JobId| {
        let job = t.jobs.find(*waiter).filter(|job| job.outcome.is_none());
        job.is_some_and(|job| job.blockers.get(&id) == Some(&Condition::Start))
    };
    let waiters = t.jobs.dependents_of(id).into_iter().flatten().copied().filter(waits_for_it);
    Vec::from_iter(waiters).into_iter().try_for_each(|waiter| {
        t.jobs.edit(waiter, |job| drop(job.unblock((id, JobState::Running), t.now)))
    })
}

/// Returns how the waiter must end, if it has waited in vain.
pub(super) fn tell_of_end(
    t: &mut Tables,
    (id, state): (JobId, JobState),
    waiter: JobId,
) -> Checked<Option<Outcome>> {
    let Some(job) = t.jobs.find(waiter).filter(|job| job.outcome.is_none()) else {
        return Ok(None);
    };
    let behind = if job.behind == Some(id) { namesake_in_the_way(t, job) } else { job.behind };
    let is_paired = job.blockers.get(&id) == Some(&Condition::Each);
    let ruled_out =
        is_paired.then(|| t.jobs.get(id).map(|it| job.tasks_failed_by(it))).transpose()?;
    behind.inspect(|&other| t.jobs.add_dependent(other, waiter));
    if is_paired {
        t.jobs.review_all_tasks(waiter);
    }
    t.jobs.edit(waiter, |job| {
        job.behind = behind;
        job.ruled_out.extend(ruled_out.map(|tasks| (id, tasks)));
        job.unblock((id, state), t.now)
    })
}

/// Lets the tasks of `after_each` follow their partners. This is a list and not a recursion, since
/// a chain of arrays may be long.
pub(super) fn review_paired_tasks(core: &mut Core) {
    while let Some((id, index)) = core.tables.jobs.take_task_to_review() {
        let Some(job) = core.tables.jobs.find(id) else { continue };
        let indices = match index {
            Some(index) => Vec::from_iter(job.has_task(index).then_some(index)),
            None => (0..job.task_count()).map(|at| job.spec.task_index_at(at)).collect(),
        };
        reporting(core, |core| indices.into_iter().try_for_each(|index| review(core, id, index)));
    }
}

fn review(core: &mut Core, id: JobId, index: u32) -> Checked {
    let (t, job) = (&core.tables, core.tables.jobs.get(id)?);
    let progress = job.progress.as_ref().filter(|_| job.outcome.is_none() && !job.is_closing());
    let Some(progress) = progress else { return Ok(()) };
    if !progress.has_started(job.spec.task_position_of(index)) {
        let needs_row = match partners(t, job, index) {
            Partners::Awaited => false,
            Partners::Passed => job.paired_with().next().is_some(),
            Partners::FailedIn(_) => true,
        };
        // A retry would take a new row that is cancelled for one of its own. Its end reviews all.
        if !needs_row || progress.reopening.is_some() {
            return Ok(());
        }
        jobs::add_task(&mut core.tables, id.task(index))?;
    }
    jobs::offer_task(core, id.task(index))
}
