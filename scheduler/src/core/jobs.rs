//! A job's way in and out: submit, the jobs that it waits for, cancel, its end, and retry.

use super::{
    Caller, Core, Effect, Job, JobId, Refusal, RowKey, Task, Time, job::Outcome, tasks::Progress,
};
use ranq_proto::v1::{Blob, EventKind, Goal, JobState, Phase};
use ranq_spec::Priority;
use std::collections::BTreeMap;

const EXIT_CANCELLED: i32 = 130;

#[derive(Default)]
pub struct Submission {
    pub user: String,
    pub spec: ranq_spec::Job,
    pub inputs: Option<Blob>,
    pub idempotency_key: Option<String>,
    pub secret: String,
    /// What `each_file` has matched.
    pub files: Vec<String>,
    pub ended: Ended,
}

/// Of the jobs that a job is `after`, those that have ended, and how.
pub type Ended = BTreeMap<JobId, JobState>;

/// Anyone may step back behind other users, and only an admin may step ahead.
fn level(priority: Priority, by: &Caller) -> i32 {
    if by.admin { priority.0 } else { priority.0.min(0) }
}

impl Core {
    /// Rebuilds what follows from the stored jobs: the queue, and what each node and user holds.
    pub(super) fn restore_jobs(&mut self) {
        for id in self.state.jobs.keys().copied().collect::<Vec<_>>() {
            self.queue.backlogs.restore(&self.state.jobs[&id]);
            let attempts: Vec<_> = self.state.jobs[&id]
                .tasks
                .values()
                .filter_map(|task| task.live_attempt().cloned())
                .collect();
            for attempt in attempts {
                self.charge(id, None, 1);
                self.state.jobs.entry(id).and_modify(|job| job.live.running += 1);
                for share in
                    attempt.shares.into_iter().filter(|share| !share.has_reached(Phase::Done))
                {
                    self.hold(attempt.id, &share.node, share.grant);
                }
            }
            self.enqueue(id);
            self.state.jobs.entry(id).and_modify(|job| job.fold());
        }
    }

    /// A job that has not ended, or whose end is not yet committed.
    pub fn live_job(&self, id: JobId) -> Option<&Job> {
        self.state.jobs.get(&id).map(|job| &**job)
    }

    pub fn live_jobs(&self) -> impl Iterator<Item = &Job> {
        self.state.jobs.values().map(|job| &**job)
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
        let Submission { user, spec, inputs, idempotency_key, secret, files, ended } = submission;
        let total = spec.task_count().unwrap_or(files.len() as u32);
        let progress =
            spec.has_many_tasks().then(|| Box::new(Progress { total, ..Progress::default() }));
        let job = Job {
            id: self.state.cluster.last_job + 1,
            account: self.account_of(&user)?,
            level: level(spec.priority, &self.caller(&user)?),
            tasks: progress.is_none().then(|| (0, Box::default())).into_iter().collect(),
            submitted_at: self.now,
            user,
            spec: spec.into(),
            inputs,
            idempotency_key,
            secret,
            files,
            progress,
            ..Job::default()
        };
        self.provisions(&job, 0)?;
        self.queue.backlogs.admit(&job)?;
        self.state.cluster.last_job = job.id;
        self.changed.insert(RowKey::Cluster);
        Ok(self.open_job(job, &ended, EventKind::JobSubmitted))
    }

    /// `tasks` are those of the job's that did not succeed.
    pub fn retry(&mut self, mut job: Job, tasks: Vec<Task>, ended: &Ended) -> Result<(), Refusal> {
        let id = job.id;
        if self.live_job(id).is_some() {
            return Err(Refusal::NotNow(format!(
                "job {id} has not ended; wait for it, or cancel it first"
            )));
        } else if job.outcome.take().is_some_and(|outcome| outcome.state == JobState::Succeeded) {
            return Err(Refusal::Invalid(format!(
                "job {id} succeeded, so there is nothing to retry; submit it again"
            )));
        }
        self.provisions(&job, 0)?;
        self.queue.backlogs.admit(&job)?;
        job.cancelled_by = None;
        job.progress.iter_mut().for_each(|progress| progress.failures_told = 0);
        for mut task in tasks {
            job.progress.iter_mut().for_each(|progress| progress.count(&task, -1));
            (task.outcome, task.round_start, task.not_before) =
                (None, task.attempts.len() as u32, self.now);
            job.tasks.insert(task.index, task.into());
        }
        self.open_job(job, ended, EventKind::JobRetried);
        Ok(())
    }

    fn open_job(&mut self, mut job: Job, ended: &Ended, how: EventKind) -> JobId {
        let id = job.id;
        job.blockers = job.spec.after_any.iter().map(|&other| (other, false)).collect();
        job.blockers.extend(job.spec.after.iter().map(|&other| (other, true)));
        self.changed.extend(job.tasks.keys().map(|&index| RowKey::Task(id, index)));
        self.changed.extend([RowKey::Job(id), RowKey::Progress(id)]);
        self.state.jobs.insert(id, job.into());
        self.tell_of_queueing(id, how);
        match ended.iter().find_map(|(&other, &state)| self.unblock(id, other, state)) {
            Some(outcome) => self.end_job(id, outcome),
            None => self.enqueue(id),
        }
        id
    }

    fn enqueue(&mut self, id: JobId) {
        let Some(job) = self.state.jobs.get(&id) else { return };
        for &other in job.blockers.keys() {
            self.queue.dependents.entry(other).or_default().insert(id);
        }
        for index in job.tasks.keys().copied().collect::<Vec<_>>() {
            self.offer_task((id, index));
        }
        self.refile(id);
    }

    /// Returns how the job must end, if it can now never start.
    fn unblock(&mut self, id: JobId, other: JobId, state: JobState) -> Option<Outcome> {
        let job = self.state.jobs.get_mut(&id).filter(|job| job.outcome.is_none())?;
        let is_in_vain = *job.blockers.get(&other)? && state != JobState::Succeeded;
        // One that has failed it stays, so that a retry knows of that.
        if !is_in_vain {
            job.blockers.remove(&other);
        }
        self.changed.insert(RowKey::Job(id));
        self.effects.push(Effect::JobChanged(id));
        let how = if state == JobState::Failed { "failed" } else { "was cancelled" };
        let reason = format!("cancelled, since it was to run after job {other}, which {how}");
        is_in_vain.then(|| Outcome { reason, ..cancelled("", self.now) })
    }

    /// For a job of which no task is running. Those that waited for it in vain end too.
    pub(super) fn end_job(&mut self, id: JobId, outcome: Outcome) {
        // A list and no recursion, since a chain of jobs may be long.
        let mut ending = vec![(id, outcome)];
        while let Some((id, outcome)) = ending.pop() {
            let Some(job) = self.state.jobs.get_mut(&id).filter(|job| job.outcome.is_none()) else {
                continue;
            };
            for task in job.tasks.values_mut().filter(|task| task.outcome.is_none()) {
                task.outcome = Some(outcome.clone());
                job.progress.iter_mut().for_each(|progress| progress.count(task, 1));
                self.changed.insert(RowKey::Task(id, task.index));
            }
            let state = outcome.state;
            job.outcome = Some(outcome);
            self.queue.backlogs.remove(job);
            *self.jobs_ended.entry(state).or_default() += 1;
            self.changed.extend([RowKey::Job(id), RowKey::Progress(id)]);
            self.effects.push(Effect::JobChanged(id));
            self.note(format!("job {id} {}", ranq_proto::word(state)));
            self.tell_of_end(id);
            self.refile(id);
            for dependent in self.queue.dependents.remove(&id).unwrap_or_default() {
                match self.unblock(dependent, id, state) {
                    Some(outcome) => ending.push((dependent, outcome)),
                    None => self.refile(dependent),
                }
            }
        }
    }

    pub fn forget_job(&mut self, id: JobId) -> Result<(), Refusal> {
        if self.live_job(id).is_some() {
            return Err(Refusal::NotNow(format!(
                "job {id} has not ended; `ranq cancel {id}` first"
            )));
        }
        self.changed.insert(RowKey::ForgottenJob(id));
        Ok(())
    }

    pub fn set_priority(
        &mut self,
        id: JobId,
        priority: Priority,
        by: &Caller,
    ) -> Result<(), Refusal> {
        let job = self.state.jobs.get_mut(&id).filter(|job| job.outcome.is_none());
        let job = job.ok_or_else(|| Refusal::NotNow(format!("job {id} has ended")))?;
        if !by.admin && job.level < 0 && job.level_by_admin {
            return Err(Refusal::Forbidden(format!(
                "an admin has put job {id} behind the others, and only an admin can undo that"
            )));
        }
        (job.level, job.level_by_admin) = (level(priority, by), by.admin);
        job.spec = ranq_spec::Job { priority, ..(*job.spec).clone() }.into();
        self.changed.insert(RowKey::Job(id));
        self.refile(id);
        Ok(())
    }

    pub fn cancel(&mut self, id: JobId, by: &str) {
        let open = |job: &&mut Box<Job>| job.outcome.is_none() && job.cancelled_by.is_none();
        let Some(job) = self.state.jobs.get_mut(&id).filter(open) else { return };
        job.cancelled_by = Some(by.to_owned());
        let (mut waiting, mut running) = (Vec::new(), Vec::new());
        for task in job.tasks.values_mut().filter(|task| task.outcome.is_none()) {
            match task.attempts.last_mut().filter(|attempt| attempt.outcome.is_none()) {
                Some(attempt) => {
                    // One that has failed or finished by itself keeps that ending.
                    attempt.cancelled = attempt.goal < Goal::Stop;
                    running.push(attempt.id);
                }
                None => waiting.push(task.index),
            }
        }
        self.changed.insert(RowKey::Job(id));
        for index in waiting {
            self.end_task((id, index), cancelled(by, self.now));
        }
        for attempt in running {
            self.advance(attempt);
        }
        self.end_job_if_over(id);
    }
}

pub(super) fn cancelled(by: &str, at: Time) -> Outcome {
    Outcome {
        state: JobState::Cancelled,
        exit_code: EXIT_CANCELLED,
        reason: format!("cancelled by {by}"),
        at,
    }
}
