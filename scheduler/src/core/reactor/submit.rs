//! How a job comes in: for the first time, or again through `ranq retry`.

use super::{dependencies, events, jobs, removal, reporting};
use crate::core::{
    Core,
    model::{
        Caller, Checked, Condition, Ended, InputSource, Job, JobId, Progress, Refusal, Reopening,
        Task,
    },
    policy::{admission, provisions, rollout, storage},
    tables::{Jobs, Tables},
};
use crate::vault::Sealed;
use ranq_proto::v1::{Blob, EventKind, JobState};
use ranq_spec::{AfterMode, JobRef, MOST_PAIRED_TASKS};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Submission {
    pub spec: ranq_spec::Job,
    pub inputs: Option<Blob>,
    pub idempotency_key: Option<String>,
    pub secret: String,
    /// What `each_file` has matched.
    pub files: Vec<String>,
    pub private_env: Option<Sealed>,
    /// It comes with a job's token.
    pub is_from_job: bool,
}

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
        replace_names(spec, &named, is_list)?;
        named.extend(spec.name.clone().map(|name| (name, id.0)));
        check_references(t, spec, ended)?;
        let mut job = new_job(t, id, user, submission)?;
        job.input_sources = input_sources(t, &job, (&new, ended))?;
        provisions::of_job(t, &job, 0)?;
        new.push(job);
    }
    t.jobs.backlogs().admit(user, &new)?;
    check_paired_tasks(t, user, &new)?;
    let ids = Vec::from_iter(new.iter().map(|job| job.id));
    for job in new {
        core.tables.cluster.edit().last_job = job.id;
        open(core, job, ended, EventKind::JobSubmitted)?;
    }
    Ok(ids)
}

/// One job's end can have all of these looked at in one turn.
fn check_paired_tasks(t: &Tables, user: &str, new: &[Job]) -> Result<(), Refusal> {
    const MOST: u64 = 5 * MOST_PAIRED_TASKS as u64;
    let paired =
        |job: &Job| if job.spec.after_each.is_empty() { 0 } else { u64::from(job.task_count()) };
    let added: u64 = new.iter().map(paired).sum();
    let open = t.jobs.iter().filter(|job| job.user == user && job.outcome.is_none());
    if added > 0 && added + open.map(paired).sum::<u64>() > MOST {
        return Err(Refusal::NotNow(format!(
            "a user's jobs with `after_each` may have {MOST} tasks in all; wait for some to end, or use `after`"
        )));
    }
    Ok(())
}

/// Puts the ids of the list's earlier jobs in the place of their names.
fn replace_names(
    spec: &mut ranq_spec::Job,
    named: &BTreeMap<String, u64>,
    is_list: bool,
) -> Result<(), Refusal> {
    let id_of = |name: &String, field: &str, way_out: &str| {
        let what = if is_list { "an earlier job of the list" } else { "for a list of jobs" };
        let why = || Refusal::Invalid(format!("`{field}: {name}` must be {what}; {way_out}"));
        named.get(name).copied().ok_or_else(why)
    };
    for name in std::mem::take(&mut spec.needs) {
        spec.after.push(id_of(&name, "needs", "or give an id in `after`")?);
    }
    for input in spec.inputs.values_mut() {
        if let JobRef::Name(name) = &input.job {
            input.job = JobRef::Id(id_of(name, "inputs", "or give its id")?);
        }
    }
    Ok(())
}

/// `listed` are the jobs that come before it in its list.
fn input_sources(
    t: &Tables,
    job: &Job,
    (listed, ended): (&[Job], &Ended),
) -> Result<BTreeMap<String, InputSource>, Refusal> {
    let source = |(name, input): (&String, &ranq_spec::JobInput)| {
        let id = JobId(input.id().unwrap_or_default());
        let listed = listed.binary_search_by_key(&id, |other| other.id).ok().map(|at| &listed[at]);
        let other = listed.or(t.jobs.find(id)).or(ended.get(&id).map(|other| &**other));
        match other.ok_or_else(|| Refusal::no_job(id))? {
            other if other.user == job.user => {
                Ok((name.clone(), InputSource { job: id, folder: other.output_root() }))
            }
            _ => Err(Refusal::Forbidden(format!(
                "job {id} is another user's, so it cannot be an input; share its files through a storage"
            ))),
        }
    };
    job.spec.inputs.iter().map(source).collect()
}

pub(super) fn removed_dependencies(
    t: &Tables,
    spec: &ranq_spec::Job,
    ended: &Ended,
) -> impl Iterator<Item = JobId> {
    let others = Job::dependencies(spec).into_keys();
    others.filter(|other| t.jobs.find(*other).is_none() && !ended.contains_key(other))
}

/// Whether the nodes and the arrays that it names can be what it takes them for.
pub(super) fn check_references(
    t: &Tables,
    spec: &ranq_spec::Job,
    ended: &Ended,
) -> Result<(), Refusal> {
    for name in &spec.on_nodes {
        let pool = &t.node(name)?.pool;
        if *pool != spec.pool {
            return Err(Refusal::Invalid(format!(
                "`on_nodes` has {name}, which is not in pool {}; set `pool` to {pool}",
                spec.pool
            )));
        }
    }
    let find = |&id: &u64| t.jobs.find(JobId(id)).or(ended.get(&JobId(id)).map(|job| &**job));
    match spec.after_each.iter().filter_map(find).find(|it| it.task_count() > MOST_PAIRED_TASKS) {
        None => Ok(()),
        Some(large) => Err(Refusal::Invalid(format!(
            "`after_each` has job {}, which has more than {MOST_PAIRED_TASKS} tasks; use `after`",
            large.id
        ))),
    }
}

fn new_job(t: &Tables, id: JobId, user: &str, submission: Submission) -> Result<Job, Refusal> {
    let Submission { mut spec, inputs, idempotency_key, secret, files, private_env, is_from_job } =
        submission;
    // As with the pool's mounts, a user who may not use that storage does without.
    let (owner, of_pool) = (t.caller(user)?, &t.pool(&spec.pool)?.spec.output_to);
    let owner = Caller { admin: owner.admin && !is_from_job, ..owner };
    owner.require_right_to(&spec)?;
    let of_pool =
        of_pool.as_ref().filter(|place| storage::writable_mount(t, place, &owner).is_ok());
    spec.output_to = spec.output_to.or_else(|| of_pool.cloned());
    admission::check_user(t, &spec.pool, user)?;
    admission::fill_in_defaults(t, &mut spec)?;
    admission::bound_time(t, &mut spec, &owner)?;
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
        blockers: Job::dependencies(&spec),
        mount_need: rollout::mount_need(t.pool(&spec.pool)?, &spec),
        spec: spec.into(),
        private_env,
        is_from_job,
        inputs,
        idempotency_key,
        secret,
        files,
        progress,
        ..Job::default()
    })
}

/// `job` is as the store has it. The tasks of a large one follow through `on_tasks_loaded`.
pub fn on_retry(core: &mut Core, job: Job, ended: &Ended) -> Result<(), Refusal> {
    if job.outcome.as_ref().is_some_and(|outcome| outcome.state == JobState::Succeeded) {
        let why =
            format!("job {} succeeded, so there is nothing to retry; submit it again", job.id);
        return Err(Refusal::Invalid(why));
    }
    reopen(core, job, ended)
}

/// Like `on_retry`, but a job of one task runs again even if it has succeeded.
pub fn on_requeue_ended(core: &mut Core, job: Job, ended: &Ended) -> Result<(), Refusal> {
    job.check_requeue()?;
    if job.progress.is_some() { on_retry(core, job, ended) } else { reopen(core, job, ended) }
}

fn reopen(core: &mut Core, mut job: Job, ended: &Ended) -> Result<(), Refusal> {
    let (t, id) = (&core.tables, job.id);
    if t.removals.contains_key(&id) {
        return Err(Refusal::no_job(id));
    } else if job.outcome.take().is_none() || t.jobs.find(id).is_some() {
        return Err(Refusal::not_ended(id, "wait for it, or cancel it first"));
    }
    // Its outputs would change under them.
    removal::check_unread(t, id)?;
    check_paired_tasks(t, &job.user, std::slice::from_ref(&job))?;
    let unmet = std::mem::take(&mut job.blockers);
    if job.spec.after_mode != Some(AfterMode::Any) || !unmet.is_empty() {
        job.blockers = Job::dependencies(&job.spec);
    }
    // Those that had let it go may have been removed since.
    for other in Vec::from_iter(removed_dependencies(t, &job.spec, ended)) {
        let has_ruled_out = job.ruled_out.get(&other).is_some_and(|tasks| !tasks.is_empty());
        let is_input = job.input_sources.values().any(|from| from.job == other);
        if has_ruled_out || is_input || unmet.get(&other).is_some_and(|it| *it > Condition::End) {
            return Err(Refusal::NotNow(format!(
                "job {id} was to run after job {other}, which has been removed; submit it anew"
            )));
        }
        job.blockers.remove(&other);
    }
    admission::check_user(t, &job.spec.pool, &job.user)?;
    provisions::of_job(t, &job, 0)?;
    t.jobs.backlogs().admit(&job.user, std::slice::from_ref(&job))?;
    if job.spec.on_drained {
        t.owner(&job)?.require_right_to(&job.spec)?;
    }
    if !job.level_by_admin {
        job.level = t.owner(&job)?.level(job.spec.priority);
    }
    (job.cancelled_by, job.halted, job.broken_nodes) = (None, None, Vec::new());
    job.was_retried = true;
    let orphans = t.cluster.orphans().filter(|orphan| JobId::from(orphan.id) == id);
    job.live.orphans = orphans.map(|orphan| orphan.nodes.len() as u32).sum();
    job.tasks.values_mut().for_each(|task| task.reopen(t.now));
    if let Some(progress) = &mut job.progress {
        let Progress { failed, cancelled, .. } = **progress;
        let all = Reopening { asked_at: t.now, from: 0, failed, cancelled };
        (progress.reopening, progress.failures_told) = ((failed + cancelled > 0).then_some(all), 0);
    }
    Ok(open(core, job, ended, EventKind::JobRetried)?)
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
        let job = core.tables.jobs.get(id)?;
        let is_whole = job.progress.as_ref().is_some_and(|it| it.reopening.is_none());
        if is_whole && !job.spec.after_each.is_empty() {
            core.tables.jobs.review_all_tasks(id);
        }
        jobs::end_if_over(core, id)
    });
}

/// `job.blockers` has all of its dependencies.
fn open(core: &mut Core, mut job: Job, ended: &Ended, how: EventKind) -> Checked {
    let (t, id) = (&mut core.tables, job.id);
    let in_vain = dependencies::resolve(t, &mut job, ended);
    if !job.spec.after_each.is_empty() {
        t.jobs.review_all_tasks(id);
    }
    t.jobs.insert(job);
    dependencies::forget_ended_blockers(t, id)?;
    events::job_queued(core, id, how)?;
    match in_vain {
        Some(outcome) => jobs::end(core, id, outcome),
        None => jobs::offer_tasks(core, id),
    }
}
