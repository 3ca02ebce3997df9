//! A job's way in and out: submit, cancel, and the end of its tasks.

use super::{
    Core, Effect, Job, JobId, Refusal, RowKey, Task, job::Outcome, placement::TaskKey, shape::Shape,
};
use ranq_proto::v1::{Blob, Goal, JobState, Phase};

const EXIT_CANCELLED: i32 = 130;

pub struct Submission {
    pub user: String,
    pub spec: ranq_spec::Job,
    pub inputs: Option<Blob>,
    pub idempotency_key: Option<String>,
    pub secret: String,
}

impl Core {
    /// Rebuilds what follows from the stored jobs: the queue, and what each node holds.
    pub(super) fn restore_jobs(&mut self) {
        for job in self.state.jobs.values() {
            for task in job.tasks.iter().filter(|task| task.outcome.is_none()) {
                let Some(attempt) = task.live_attempt() else {
                    self.queue.push(
                        Shape::of(&job.spec),
                        (job.id, task.index),
                        task.not_before,
                        self.now,
                    );
                    continue;
                };
                for share in attempt.shares.iter().filter(|share| !share.has_reached(Phase::Done)) {
                    if let Some(node) = self.state.nodes.get_mut(&share.node) {
                        node.live.held.insert(attempt.id, share.grant.clone());
                    }
                }
            }
        }
    }

    /// A job that has not ended, or whose end is not yet committed.
    pub fn live_job(&self, id: JobId) -> Option<&Job> {
        self.state.jobs.get(&id)
    }

    pub fn live_jobs(&self) -> impl Iterator<Item = &Job> {
        self.state.jobs.values()
    }

    pub fn jobs_ended(&self, state: JobState) -> u64 {
        self.jobs_ended.get(&state).copied().unwrap_or(0)
    }

    /// The store answers for the jobs that are committed.
    pub fn uncommitted_job_with_key(&self, user: &str, key: &str) -> Option<JobId> {
        let changed = self.changed.range(RowKey::Job(0)..=RowKey::Job(JobId::MAX));
        let mut jobs = changed
            .filter_map(|row| if let RowKey::Job(id) = row { self.live_job(*id) } else { None });
        jobs.find(|job| job.user == user && job.idempotency_key.as_deref() == Some(key))
            .map(|job| job.id)
    }

    pub fn submit(&mut self, submission: Submission) -> Result<JobId, Refusal> {
        let Submission { user, spec, inputs, idempotency_key, secret } = submission;
        let (id, account) = (self.state.cluster.last_job + 1, self.account_of(&user)?);
        let job = Job {
            id,
            user,
            account,
            spec,
            inputs,
            idempotency_key,
            secret,
            submitted_at: self.now,
            cancelled_by: None,
            outcome: None,
            tasks: vec![Task::default()],
        };
        self.provisions(&job, 0)?;
        self.state.cluster.last_job = id;
        self.queue.push(Shape::of(&job.spec), (id, 0), 0, self.now);
        self.state.jobs.insert(id, job);
        self.changed.extend([RowKey::Cluster, RowKey::Job(id), RowKey::Task(id, 0)]);
        Ok(id)
    }

    /// For one that has ended.
    pub fn forget_job(&mut self, id: JobId) {
        self.changed.insert(RowKey::ForgottenJob(id));
    }

    pub fn cancel(&mut self, id: JobId, by: &str) {
        let open = |job: &&mut Job| job.outcome.is_none() && job.cancelled_by.is_none();
        let Some(job) = self.state.jobs.get_mut(&id).filter(open) else { return };
        job.cancelled_by = Some(by.to_owned());
        let (mut waiting, mut running) = (Vec::new(), Vec::new());
        for task in job.tasks.iter_mut().filter(|task| task.outcome.is_none()) {
            match task.attempts.last_mut().filter(|attempt| attempt.outcome.is_none()) {
                Some(attempt) => {
                    // One that has failed or finished by itself keeps that ending.
                    attempt.cancelled = attempt.goal < Goal::Stop;
                    running.push(attempt.id);
                }
                None => {
                    self.queue.remove(&Shape::of(&job.spec), (id, task.index), task.not_before);
                    waiting.push(task.index);
                }
            }
        }
        self.changed.insert(RowKey::Job(id));
        for index in waiting {
            self.end_task((id, index), cancelled(by, self.now));
        }
        for attempt in running {
            self.advance(attempt);
        }
    }

    pub(super) fn task_changed(&mut self, (id, index): TaskKey) {
        self.changed.insert(RowKey::Task(id, index));
        self.effects.push(Effect::JobChanged(id));
    }

    /// The job ends with its last task, and as the first that did not succeed.
    pub(super) fn end_task(&mut self, (id, index): TaskKey, outcome: Outcome) {
        self.task_changed((id, index));
        let Some(job) = self.state.jobs.get_mut(&id) else { return };
        if let Some(task) = job.task_mut(index) {
            task.outcome = Some(outcome);
        }
        let outcomes: Option<Vec<_>> = job.tasks.iter().map(|task| task.outcome.as_ref()).collect();
        let worst = outcomes
            .into_iter()
            .flatten()
            .min_by_key(|outcome| outcome.state == JobState::Succeeded);
        if let Some(outcome) = worst.cloned() {
            let note = format!("job {id} {}", ranq_proto::word(outcome.state));
            *self.jobs_ended.entry(outcome.state).or_default() += 1;
            job.outcome = Some(Outcome { at: self.now, ..outcome });
            self.changed.insert(RowKey::Job(id));
            self.note(note);
        }
    }
}

pub(super) fn cancelled(by: &str, at: super::Time) -> Outcome {
    Outcome {
        state: JobState::Cancelled,
        exit_code: EXIT_CANCELLED,
        reason: format!("cancelled by {by}"),
        at,
    }
}
