//! Changes the file of a job that has not ended.

use super::{attempts, control, dependencies, jobs, submit};
use crate::core::{
    Core,
    model::{Caller, Checked, Ended, Job, JobId, Outcome, Refusal},
    policy::{
        admission, maintenance, provisions,
        update::{self, Update},
    },
    tables::Tables,
};
use ranq_proto::v1::AttemptId;

/// All of the update is made, or none of it.
pub fn on_update(
    core: &mut Core,
    id: JobId,
    mut update: Update,
    (by, ended): (&Caller, &Ended),
) -> Result<(), Refusal> {
    let (t, job) = (&core.tables, control::open_job(&core.tables, id)?);
    if job.is_closing() {
        return Err(Refusal::NotNow(format!(
            "job {id} is being stopped, and so cannot be changed"
        )));
    } else if update.changes("pool") {
        admission::check_user(t, &update.spec.pool, &job.user)?;
        admission::fill_in_defaults(t, &mut update.spec)?;
    }
    if update.changes("time_limit") || update.changes("pool") {
        admission::bound_time(t, &mut update.spec, by)?;
    }
    update.check_fields(job)?;
    let mut timed = Vec::new();
    for attempt in control::active_attempts(job, None).filter(|_| update.changes("time_limit")) {
        if attempt.can_be_stopped() {
            control::check_agents(t, attempt, "take a new time limit")?;
            maintenance::check_time_limit(t, (job, attempt), &update.spec)?;
            if !by.admin {
                update::check_reservation(t, (job, attempt), &update.spec)?;
            }
            timed.push(attempt.id);
        }
    }
    let (new, in_vain) = updated(t, job, update, (by, ended))?;
    let old_pool = job.spec.pool.clone();
    let queue = core.tables.jobs.queue_mut();
    if old_pool != new.spec.pool && queue.reservation(&old_pool).is_some_and(|it| it.job == id) {
        queue.set_reservation(&old_pool, None);
    }
    core.tables.jobs.edit_and_reindex(id, |job| *job = new)?;
    dependencies::forget_ended_blockers(&mut core.tables, id)?;
    timed.into_iter().try_for_each(|attempt| retime(core, attempt))?;
    Ok(in_vain.map_or(Ok(()), |outcome| jobs::end(core, id, outcome))?)
}

/// The job as it would be, and how it must end if it could then never start.
fn updated(
    t: &Tables,
    job: &Job,
    update: Update,
    (by, ended): (&Caller, &Ended),
) -> Result<(Job, Option<Outcome>), Refusal> {
    let (mut new, mut in_vain) = (Job { spec: update.spec.clone().into(), ..job.clone() }, None);
    if update.changes("priority") {
        job.check_may_set_priority(by)?;
        new.set_priority(update.spec.priority, by);
    }
    if update.changes("hold") {
        job.check_may_set_hold(update.spec.hold, by)?;
        new.set_hold(update.spec.hold, by);
    }
    if update.deep_change().is_some() {
        by.require_right_to(&new.spec)?;
        submit::check_references(t, &new.spec, ended)?;
        provisions::of_job(t, &new, 0)?;
        t.jobs.backlogs().admit_growth(job, &new)?;
    }
    if update.changes_order() {
        let known = Job::dependencies(&job.spec);
        new.blockers = Job::dependencies(&new.spec);
        if let Some(later) = new.blockers.keys().find(|other| **other >= job.id) {
            return Err(Refusal::Invalid(format!(
                "a job can wait only for older ones, or two could wait for each other; job {later} is not older"
            )));
        }
        for other in submit::removed_dependencies(t, &update.spec, ended) {
            if new.blockers.remove(&other) != known.get(&other).copied() {
                return Err(Refusal::no_job(other));
            }
        }
        in_vain = dependencies::resolve(t, &mut new, ended);
    }
    Ok((new, in_vain))
}

/// Tells the queue and the attempt's nodes of its job's new time limit.
fn retime(core: &mut Core, id: AttemptId) -> Checked {
    let t = &mut core.tables;
    let ends_at = t.jobs.get_active(id).map(|(job, attempt)| update::end_of(attempt, &job.spec))?;
    for share in &mut t.jobs.edit_attempt(id)?.shares {
        share.grant.ends_at = ends_at;
        // A node that has done its part may have been removed since.
        let held = t.nodes.edit_live(&share.node).ok().and_then(|node| node.held.get_mut(&id));
        held.into_iter().filter(|grant| !grant.is_freed).for_each(|grant| grant.ends_at = ends_at);
    }
    attempts::send_changes(core, id)
}
