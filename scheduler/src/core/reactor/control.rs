//! What a user can do to a job that has not ended: hold it, signal it, and start it again.

use super::attempts;
use crate::core::{
    Core,
    model::{Attempt, Caller, Job, JobId, Refusal},
    tables::Tables,
};
use ranq_proto::v1::{Failure, FailureKind, Feature, Goal, Signal};

pub(super) fn open_job(t: &Tables, id: JobId) -> Result<&Job, Refusal> {
    let job = t.jobs.find(id).filter(|job| job.outcome.is_none());
    job.ok_or_else(|| Refusal::NotNow(format!("job {id} has ended")))
}

/// Of the one task, or else of all.
pub(super) fn active_attempts(job: &Job, task: Option<u32>) -> impl Iterator<Item = &Attempt> {
    let tasks = job.tasks.range(task.unwrap_or(0)..=task.unwrap_or(u32::MAX));
    tasks.filter_map(|(_, task)| task.active_attempt())
}

pub fn on_set_hold(core: &mut Core, id: JobId, hold: bool, by: &Caller) -> Result<(), Refusal> {
    open_job(&core.tables, id)?.check_may_set_hold(hold, by)?;
    Ok(core.tables.jobs.edit(id, |job| job.set_hold(hold, by))?)
}

/// An older agent would drop a signal or a new time limit without a word. So would a supervisor that
/// such an agent started, which an upgrade leaves running.
pub(super) fn check_agents(t: &Tables, attempt: &Attempt, what: &str) -> Result<(), Refusal> {
    for share in attempt.open_shares() {
        let name = &share.node;
        if t.nodes.find(name).is_some_and(|it| !it.supports(Feature::Signals)) {
            let why = format!("the agent on {name} is too old to {what}; an admin must upgrade it");
            return Err(Refusal::NotNow(why));
        } else if share.report.peer.as_ref().is_some_and(|peer| !peer.takes_steps) {
            return Err(Refusal::NotNow(format!(
                "the job was started on {name} by an agent that was too old to {what}; `ranq requeue` starts it again"
            )));
        }
    }
    Ok(())
}

pub fn on_signal(
    core: &mut Core,
    id: JobId,
    task: Option<u32>,
    signal: &Signal,
) -> Result<(), Refusal> {
    let (t, job) = (&core.tables, open_job(&core.tables, id)?);
    // One that is queued in a range may have started just now, so a signal to all goes to it too.
    let has_processes = |it: &&Attempt| {
        matches!(it.goal(), Some(Goal::Run | Goal::Stop)) && (task.is_none() || !it.is_queued)
    };
    let check = |it: &Attempt| check_agents(t, it, "pass a signal on").map(|()| it.id);
    let running: Vec<_> =
        active_attempts(job, task).filter(has_processes).map(check).collect::<Result<_, _>>()?;
    if running.is_empty() {
        let which = task.map(|index| format!("task {index} of ")).unwrap_or_default();
        return Err(Refusal::NotNow(format!(
            "{which}job {id} is not running, so it has no process to signal; `ranq show {id}` says why"
        )));
    }
    for attempt in running {
        core.tables.jobs.edit_attempt(attempt)?.add_signal(signal.clone());
        attempts::send_changes(core, attempt)?;
    }
    Ok(())
}

/// A task that waits is left as it is.
pub fn on_requeue(core: &mut Core, id: JobId, task: Option<u32>, by: &str) -> Result<(), Refusal> {
    let job = open_job(&core.tables, id)?;
    job.check_requeue()?;
    if job.is_closing() || task.is_some_and(|index| job.canceller_of(index).is_some()) {
        return Err(Refusal::NotNow(format!(
            "job {id} is being stopped for good; once it has ended, `ranq retry {id}` runs it again"
        )));
    }
    let why = Failure {
        kind: FailureKind::Requeued.into(),
        at_unix_ms: core.tables.now.0,
        detail: by.into(),
        ..Failure::default()
    };
    // One that is queued in a range may have succeeded already. If it is named, it may be asking
    // for this itself, before its node has told of its start.
    let running = active_attempts(job, task).filter(|it| task.is_some() || !it.is_queued);
    for attempt in Vec::from_iter(running.map(|attempt| attempt.id)) {
        core.tables.jobs.edit_attempt(attempt)?.requeue(why.clone());
        attempts::advance(core, attempt)?;
    }
    Ok(())
}
