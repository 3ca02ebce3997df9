//! How a job comes in: for the first time, or again through `ranq retry`.

use super::{events, jobs, reporting};
use crate::core::{
    Core,
    model::{Checked, Job, JobId, Progress, Refusal, Reopening, Task},
    policy::{provisions, storage},
    tables::{Jobs, Tables},
};
use ranq_proto::v1::{Blob, EventKind, JobState};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Submission {
    pub spec: ranq_spec::Job,
    pub inputs: Option<Blob>,
    pub idempotency_key: Option<String>,
    pub secret: String,
    /// What `each_file` has matched.
    pub files: Vec<String>,
}

/// Of the jobs that new ones are `after`, those that have left memory, and how they ended.
pub type Ended = BTreeMap<JobId, JobState>;

/// Queues all of the jobs or none, and returns their ids. A job's `needs` names earlier ones.
pub fn on_submit(
    core: &mut Core,
    user: &str,
    list: Vec<Submission>,
    ended: &Ended,
) -> Result<Vec<JobId>, Refusal> {
    let (t, mut new, mut named) = (&core.tables, Vec::new(), BTreeMap::new());
    let is_list = list.len() > 1;
    for (mut submission, id) in list.into_iter().zip((t.cluster.last_job.0 + 1..).map(JobId)) {
        let spec = &mut submission.spec;
        if let Some(other) = removed_dependencies(t, spec, ended).next() {
            return Err(Refusal::no_job(other));
        }
        for name in std::mem::take(&mut spec.needs) {
            spec.after.push(*named.get(&name).ok_or_else(|| {
                let what =
                    if is_list { "an earlier job of the list" } else { "for a list of jobs" };
                Refusal::Invalid(format!(
                    "`needs: {name}` must be {what}; or give an id in `after`"
                ))
            })?);
        }
        named.extend(spec.name.clone().map(|name| (name, id.0)));
        let job = new_job(t, id, user, submission)?;
        provisions::of_job(t, &job, 0)?;
        new.push(job);
    }
    t.jobs.backlogs().admit(user, &new)?;
    let ids = Vec::from_iter(new.iter().map(|job| job.id));
    for job in new {
        core.tables.cluster.edit().last_job = job.id;
        open(core, job, ended, EventKind::JobSubmitted)?;
    }
    Ok(ids)
}

fn removed_dependencies(
    t: &Tables,
    spec: &ranq_spec::Job,
    ended: &Ended,
) -> impl Iterator<Item = JobId> {
    let others = Job::dependencies(spec).into_keys();
    others.filter(|other| t.jobs.find(*other).is_none() && !ended.contains_key(other))
}

fn new_job(t: &Tables, id: JobId, user: &str, submission: Submission) -> Result<Job, Refusal> {
    let Submission { mut spec, inputs, idempotency_key, secret, files } = submission;
    // As with the pool's mounts, a user who may not use that storage does without.
    let (owner, of_pool) = (t.caller(user)?, &t.pool(&spec.pool)?.spec.output_to);
    let of_pool =
        of_pool.as_ref().filter(|place| storage::writable_mount(t, place, &owner).is_ok());
    spec.output_to = spec.output_to.or_else(|| of_pool.cloned());
    let total = spec.task_count().unwrap_or(files.len() as u32);
    let progress =
        spec.has_many_tasks().then(|| Box::new(Progress { total, ..Progress::default() }));
    Ok(Job {
        id,
        user: user.into(),
        account: t.user(user)?.account.clone(),
        level: owner.level(spec.priority),
        tasks: progress.is_none().then(|| (0, Box::default())).into_iter().collect(),
        submitted_at: t.now,
        spec: spec.into(),
        inputs,
        idempotency_key,
        secret,
        files,
        progress,
        ..Job::default()
    })
}

/// `job` is as the store has it. The tasks of a large one follow through `on_tasks_loaded`.
pub fn on_retry(core: &mut Core, mut job: Job, ended: &Ended) -> Result<(), Refusal> {
    let (t, id) = (&core.tables, job.id);
    match job.outcome.take().filter(|_| t.jobs.find(id).is_none()).map(|outcome| outcome.state) {
        _ if t.removals.contains_key(&id) => return Err(Refusal::no_job(id)),
        None => return Err(Refusal::not_ended(id, "wait for it, or cancel it first")),
        Some(JobState::Succeeded) => {
            let why = format!("job {id} succeeded, so there is nothing to retry; submit it again");
            return Err(Refusal::Invalid(why));
        }
        Some(_) => {}
    }
    // Those that had let it go may have been removed since.
    let mut ended = ended.clone();
    for other in Vec::from_iter(removed_dependencies(t, &job.spec, &ended)) {
        if job.blockers.get(&other) == Some(&true) {
            return Err(Refusal::NotNow(format!(
                "job {id} was to run after job {other}, which has been removed; submit it anew"
            )));
        }
        ended.insert(other, JobState::Succeeded);
    }
    provisions::of_job(t, &job, 0)?;
    t.jobs.backlogs().admit(&job.user, std::slice::from_ref(&job))?;
    if !job.level_by_admin {
        job.level = t.caller(&job.user)?.level(job.spec.priority);
    }
    (job.cancelled_by, job.halted, job.broken_nodes) = (None, None, Vec::new());
    let orphans = t.cluster.orphans().filter(|orphan| JobId::from(orphan.id) == id);
    job.live.orphans = orphans.map(|orphan| orphan.nodes.len() as u32).sum();
    job.tasks.values_mut().for_each(|task| task.reopen(t.now));
    if let Some(progress) = &mut job.progress {
        let Progress { failed, cancelled, .. } = **progress;
        let all = Reopening { asked_at: t.now, from: 0, failed, cancelled };
        (progress.reopening, progress.failures_told) = ((failed + cancelled > 0).then_some(all), 0);
    }
    Ok(open(core, job, &ended, EventKind::JobRetried)?)
}

/// `tasks` are the next failed and cancelled ones of a job in `Jobs::wanting_tasks`.
pub fn on_tasks_loaded(core: &mut Core, id: JobId, mut tasks: Vec<Task>) {
    reporting(core, |core| {
        let is_last_page = tasks.len() < Jobs::REOPENED_AT_ONCE as usize;
        core.tables.jobs.edit_progress(id, |progress| {
            tasks.iter_mut().for_each(|task| progress.reopen(task));
            progress.reopening.take_if(|left| is_last_page || left.failed + left.cancelled == 0);
        })?;
        for task in tasks {
            let index = task.index;
            core.tables.jobs.insert_task(id, task)?;
            jobs::offer_task(core, id.task(index))?;
        }
        jobs::end_if_over(core, id)
    });
}

fn open(core: &mut Core, mut job: Job, ended: &Ended, how: EventKind) -> Checked {
    let id = job.id;
    job.blockers = Job::dependencies(&job.spec);
    // One of the same list may have ended at once, if it was to run after a job that had failed.
    let state_of = |other: JobId| match core.tables.jobs.find(other) {
        Some(other) => other.outcome.as_ref().map(|outcome| outcome.state),
        None => ended.get(&other).copied(),
    };
    let over = Vec::from_iter(job.blockers.keys().filter_map(|&it| Some((it, state_of(it)?))));
    let in_vain = over.iter().find_map(|&it| job.unblock(it, core.tables.now));
    core.tables.jobs.insert(job);
    // Nothing else would clear the lists of jobs that have ended already.
    over.iter().for_each(|(other, _)| drop(core.tables.jobs.take_dependents(*other)));
    events::job_queued(core, id, how)?;
    match in_vain {
        Some(outcome) => jobs::end(core, id, outcome),
        None => jobs::offer_tasks(core, id),
    }
}
