//! A job's tasks. Those that have not started are only a position in a range, and those that
//! have ended only a count: their rows live in the store.

use super::{
    Core, Effect, Job, JobId, RowKey, Task,
    job::Outcome,
    retries::{LONGEST_BACK_OFF_MS, SHUN_MS},
};
use ranq_proto::{
    count,
    v1::{self, JobState},
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const FAILURES_LISTED: usize = 20;

pub(super) type TaskKey = (JobId, u32);

/// Of a job with many tasks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub total: u32,
    pub started: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub cancelled: u32,
    /// Those with the lowest indices, and how many attempts each had.
    pub failures: BTreeMap<u32, (Outcome, u32)>,
    pub started_at: Option<super::Time>,
    pub outputs: v1::Outputs,
    /// How many failed attempts have an event.
    pub failures_told: u32,
}

impl Progress {
    /// Started, and not ended.
    pub fn open(&self) -> u32 {
        self.started.saturating_sub(self.succeeded + self.failed + self.cancelled)
    }

    /// `sign` is -1 for a task that is opened again.
    pub(super) fn count(&mut self, task: &Task, sign: i32) {
        let Some(outcome) = &task.outcome else { return };
        let tally = match outcome.state {
            JobState::Succeeded => &mut self.succeeded,
            JobState::Failed => &mut self.failed,
            _ => &mut self.cancelled,
        };
        *tally = tally.saturating_add_signed(sign);
        let (sums, own) = (&mut self.outputs, task.outputs());
        let parts = [
            (&mut sums.files, own.files),
            (&mut sums.bytes, own.bytes),
            (&mut sums.files_on_nodes, own.files_on_nodes),
            (&mut sums.bytes_on_nodes, own.bytes_on_nodes),
        ];
        for (sum, part) in parts {
            *sum = if sign > 0 { sum.saturating_add(part) } else { sum.saturating_sub(part) };
        }
        self.failures.remove(&task.index);
        if outcome.state == JobState::Failed && sign > 0 {
            self.failures.insert(task.index, (outcome.clone(), task.attempts.len() as u32));
            if self.failures.len() > FAILURES_LISTED {
                self.failures.pop_last();
            }
        }
    }
}

impl Job {
    pub fn has_task(&self, index: u32) -> bool {
        match &self.spec.array {
            Some(array) => array.contains(index),
            None => index < self.task_count(),
        }
    }

    pub fn task_count(&self) -> u32 {
        self.progress.as_ref().map_or(1, |progress| progress.total)
    }

    /// How many tasks could start now, if there were room.
    pub(super) fn startable(&self) -> u32 {
        if self.outcome.is_some()
            || self.cancelled_by.is_some()
            || !self.blockers.is_empty()
            || self.live.strays > 0
        {
            return 0;
        }
        let unstarted =
            self.progress.as_ref().map_or(0, |progress| progress.total - progress.started);
        let allowed = self
            .spec
            .most_at_once()
            .map_or(u32::MAX, |most| most.saturating_sub(self.live.running));
        (self.live.ready.len() as u32 + unstarted).min(allowed)
    }

    /// Retries come before the tasks that have never run.
    pub(super) fn next_task(&self) -> Option<u32> {
        let unstarted = || Some(self.spec.task_index_at(self.progress.as_ref()?.started));
        self.live.ready.first().copied().or_else(unstarted).filter(|_| self.startable() > 0)
    }

    pub(super) fn take_next_task(&mut self, now: super::Time) -> Option<&mut Task> {
        let index = self.next_task()?;
        self.live.running += 1;
        if let Some(progress) = self.progress.as_mut().filter(|_| !self.live.ready.contains(&index))
        {
            progress.started += 1;
            progress.started_at.get_or_insert(now);
        }
        self.live.ready.remove(&index);
        Some(self.tasks.entry(index).or_insert_with(|| Box::new(Task { index, ..Task::default() })))
    }

    pub fn task_variables(&self, index: u32) -> BTreeMap<String, String> {
        let file =
            self.files.get(index as usize).map(|file| ("RANQ_FILE_NAME".to_owned(), file.clone()));
        self.spec.sweep_values(index).into_iter().chain(file).collect()
    }

    /// Set once no task is left to run.
    fn final_outcome(&self, at: super::Time) -> Option<Outcome> {
        let Some(progress) = &self.progress else {
            return Some(Outcome { at, ..self.task(0)?.outcome.clone()? });
        };
        let all = count(progress.total, "task");
        let (state, exit_code, reason) =
            match (&self.cancelled_by, progress.failures.first_key_value()) {
                _ if progress.open() > 0 => return None,
                _ if progress.succeeded == progress.total => {
                    (JobState::Succeeded, 0, format!("{all} succeeded"))
                }
                (Some(by), _) => return Some(super::jobs::cancelled(by, at)),
                _ if progress.started < progress.total => return None,
                (None, Some((index, (first, _)))) => (
                    JobState::Failed,
                    first.exit_code,
                    format!("{} of {all} failed; task {index}: {}", progress.failed, first.reason),
                ),
                (None, None) => (
                    JobState::Failed,
                    1,
                    format!(
                        "{} of {all} succeeded; `ranq retry` runs more of the rest",
                        progress.succeeded
                    ),
                ),
            };
        Some(Outcome { state, exit_code, reason, at })
    }
}

impl Core {
    pub(super) fn task_changed(&mut self, (id, index): TaskKey) {
        self.changed.extend([RowKey::Task(id, index), RowKey::Progress(id)]);
        self.effects.push(Effect::JobChanged(id));
    }

    /// Queues a task that waits for its next attempt, at once or when its time has come.
    pub(super) fn offer_task(&mut self, (id, index): TaskKey) {
        let Some(job) = self.state.jobs.get_mut(&id) else { return };
        let Some(task) = job.task_mut(index).filter(|task| task.is_waiting()) else { return };
        // An earlier scheduler's clock may have been ahead of this one's.
        task.not_before = task.not_before.min(self.now + LONGEST_BACK_OFF_MS);
        let (not_before, is_retry) = (task.not_before, !task.attempts.is_empty());
        if not_before > self.now {
            self.queue.remind(not_before, id, index);
        } else {
            job.live.ready.insert(index);
            if is_retry && self.now < not_before + SHUN_MS {
                self.queue.remind(not_before + SHUN_MS, id, index);
            }
        }
        self.refile(id);
    }

    pub(super) fn end_task(&mut self, (id, index): TaskKey, outcome: Outcome) {
        self.task_changed((id, index));
        let Some(job) = self.state.jobs.get_mut(&id) else { return };
        job.live.ready.remove(&index);
        if let Some(task) = job.tasks.get_mut(&index) {
            task.outcome = Some(outcome);
            job.progress.iter_mut().for_each(|progress| progress.count(task, 1));
        }
        self.end_job_if_over(id);
    }

    pub(super) fn end_job_if_over(&mut self, id: JobId) {
        match self
            .live_job(id)
            .filter(|job| job.outcome.is_none())
            .and_then(|job| job.final_outcome(self.now))
        {
            Some(outcome) => self.end_job(id, outcome),
            None => self.refile(id),
        }
    }
}
