//! A job, and what follows from its tasks.

use super::{
    Attempt, Class, Condition, Indices, InputSource, JobId, Millis, MountNeed, Outcome, Pace,
    Position, Progress, Shape, Task, Time, spec::Spec,
};
use crate::vault::Sealed;
use ranq_proto::{
    count, job_token_secret, sha256_hex,
    v1::{Account, AttemptId, Blob, FailureKind, JobState},
};
use ranq_spec::StoragePath;
use serde::{Deserialize, Serialize};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

const EXIT_HALTED: i32 = 125;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub user: String,
    /// The account that its user had at its latest start.
    pub account: Account,
    pub spec: Spec,
    pub inputs: Option<Blob>,
    pub idempotency_key: Option<String>,
    /// Each attempt's gang secret is derived from it.
    pub secret: String,
    pub submitted_at: Time,
    pub cancelled_by: Option<String>,
    /// Why the scheduler starts no more of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub halted: Option<Box<str>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub broken_nodes: Vec<BrokenNode>,
    pub outcome: Option<Outcome>,
    /// What `each_file` has matched.
    #[serde(default)]
    pub files: Vec<String>,
    /// Its priority against other users' jobs.
    #[serde(default)]
    pub level: i32,
    #[serde(default)]
    pub level_by_admin: bool,
    /// The jobs that it still waits for.
    #[serde(default, deserialize_with = "super::dependency::read_blockers")]
    pub blockers: BTreeMap<JobId, Condition>,
    /// By the names in its `inputs`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub input_sources: BTreeMap<String, InputSource>,
    /// With `singleton`: the job of its name that it waits for now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub behind: Option<JobId>,
    /// For each ended job of its `after_each`: the tasks that can never start because of it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ruled_out: BTreeMap<JobId, Indices>,
    /// The job whose end has cancelled it, or some of its tasks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cancelled_for: Option<JobId>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_retried: bool,
    /// Its user may not release it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_held_by_admin: bool,
    /// A job's token submitted it, so it has no admin's rights even if its user does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_from_job: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mount_need: Option<MountNeed>,
    /// The submitter's variables, as a JSON object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub private_env: Option<Sealed>,
    /// When it was last released, or let go by a job that it had waited for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub freed_at: Option<Time>,
    /// Only a job of many tasks has this, as a row of its own.
    #[serde(skip)]
    pub progress: Option<Box<Progress>>,
    /// Each is a row of its own. With `progress`, only those that have started and not ended.
    #[serde(skip)]
    pub tasks: BTreeMap<u32, Box<Task>>,
    #[serde(skip)]
    pub live: LiveJob,
}

/// What is known of a job only while the scheduler runs.
#[derive(Clone, Debug, Default)]
pub struct LiveJob {
    /// The tasks whose next attempt is due, each with the nodes that it avoids for now.
    pub ready: BTreeMap<u32, BTreeSet<String>>,
    /// How many tasks have an active attempt that is not queued in a range.
    pub running: u32,
    pub pace: Pace,
    /// How many shares of it run unknown to a restored backup.
    pub orphans: u32,
    /// Where it stands in the queue, if it has a task that can start.
    pub queued_as: Option<(Arc<Class>, Position)>,
    /// Set while it is in the queue and has no active task.
    pub waiting_since: Option<Time>,
    /// Set while its tasks from this index on have yet to hear that it is cancelled or halted.
    pub closing_from: Option<u32>,
    /// An event has said that some task has no whole save point.
    pub has_told_unsaved: bool,
    /// An event has said that some task has gone quiet.
    pub has_told_quiet: bool,
    /// Where the index of names has it.
    pub name_hash: u64,
    pub suspicions: Vec<Suspicion>,
    pub failed_on: BTreeSet<String>,
    /// When one of its tasks last passed at the first try.
    pub last_clean_pass: Time,
}

/// A node that failed a health check soon after one of the job's tasks had started there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BrokenNode {
    pub node: String,
    pub task: u32,
    pub check: String,
    pub xid: Option<u64>,
    pub at: Time,
    /// How many of the job's tasks had succeeded by then, with this one.
    pub succeeded: u32,
}

/// A task's failure that may turn out to have been its node's fault.
#[derive(Clone, Debug)]
pub struct Suspicion {
    pub node: String,
    pub task: u32,
    pub started_at: Time,
    pub failed_at: Time,
    pub reason: String,
    /// Another task of the job, which ran elsewhere at the same time, has passed.
    pub has_healthy_peer: bool,
    /// The task itself has since passed elsewhere, with no `ranq retry` between.
    pub has_passed_elsewhere: bool,
}

/// A job that no one can see any more, and whose files and tasks are still being deleted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Removal {
    pub user: String,
    pub claim_key: String,
}

/// Names a job's claims on blobs, before it has an id.
pub fn claim_key(secret: &str) -> String {
    sha256_hex(format!("claims {secret}").as_bytes())[..32].to_owned()
}

impl Job {
    pub fn claim_key(&self) -> String {
        claim_key(&self.secret)
    }

    /// The secret of an attempt's job token.
    pub fn token_secret(&self, id: AttemptId) -> String {
        job_token_secret(id, &sha256_hex(format!("token {id} {}", self.secret).as_bytes()))
    }

    /// The random part keeps another cluster's job of the same id from resuming from its files.
    pub fn output_root(&self) -> Option<StoragePath> {
        Some(self.spec.output_to.as_ref()?.join(&format!("{}-{}", self.id, &self.claim_key()[..6])))
    }

    pub fn output_folder(&self, task: u32) -> Option<StoragePath> {
        let root = self.output_root()?;
        Some(if self.progress.is_some() { root.join(&format!("task-{task}")) } else { root })
    }

    /// `None` for a task that is not in memory.
    pub fn task(&self, index: u32) -> Option<&Task> {
        self.tasks.get(&index).map(|task| &**task)
    }

    pub fn has_task(&self, index: u32) -> bool {
        match &self.spec.array {
            Some(array) => array.contains(index),
            None => index < self.task_count(),
        }
    }

    /// What a message calls the task, and the arguments that name it to a command.
    pub fn names_of_task(&self, index: u32) -> (String, String) {
        let id = self.id;
        match self.progress {
            Some(_) => (format!("task {index} of job {id}"), format!("{id} --task {index}")),
            None => (format!("job {id}"), id.to_string()),
        }
    }

    pub fn task_count(&self) -> u32 {
        self.progress.as_ref().map_or(1, |progress| progress.total)
    }

    pub fn task_variables(&self, index: u32) -> BTreeMap<String, String> {
        let file = self.files.get(index as usize).map(|it| ("RANQ_FILE_NAME".into(), it.clone()));
        self.spec.sweep_values(index).into_iter().chain(file).collect()
    }

    pub fn active_attempt(&self, id: AttemptId) -> Option<&Attempt> {
        self.task(id.task)?.active_attempt().filter(|attempt| attempt.id == id)
    }

    /// Who has cancelled the task, alone or with its job.
    pub fn canceller_of(&self, task: u32) -> Option<&str> {
        self.cancelled_by.as_deref().or_else(|| self.task(task)?.cancelled_by.as_deref())
    }

    /// How the task ends in place of another attempt, if the job is closing or the task is cancelled.
    pub fn early_outcome(&self, task: &Task, at: Time) -> Option<Outcome> {
        let cancelled = || task.cancelled_by.as_ref().map(|by| Outcome::cancelled_by(by, at));
        self.closing_outcome(at).or_else(cancelled)
    }

    /// Whether the task has ended, but a `ranq retry` has yet to come to it.
    pub fn will_reopen(&self, task: &Task) -> bool {
        let left = self.progress.as_ref().and_then(|progress| progress.reopening);
        left.is_some_and(|left| task.index >= left.from && !self.is_closing())
            && task.outcome.as_ref().is_some_and(|outcome| outcome.state != JobState::Succeeded)
    }

    /// Saves memory until its file is next looked at.
    pub fn compact(&mut self) {
        if self.live.running == 0 {
            self.spec.compact();
        }
    }

    /// Whether it is cancelled or halted, and so starts nothing more.
    pub fn is_closing(&self) -> bool {
        self.cancelled_by.is_some() || self.halted.is_some()
    }

    /// How the tasks that wait must end, if it is closing.
    pub fn closing_outcome(&self, at: Time) -> Option<Outcome> {
        let halted = |why: &str| Outcome {
            state: JobState::Failed,
            exit_code: EXIT_HALTED,
            reason: why.into(),
            at,
        };
        let cancelled = self.cancelled_by.as_ref().map(|by| Outcome::cancelled_by(by, at));
        cancelled.or(self.halted.as_deref().map(halted))
    }

    /// How many tasks could start now, if there were room.
    pub fn startable(&self) -> u32 {
        let most = self.spec.most_at_once().unwrap_or(u32::MAX);
        self.due_tasks().min(most.saturating_sub(self.live.running))
    }

    /// The same, however many may run at once.
    pub fn due_tasks(&self) -> u32 {
        let waits = self.is_blocked() || self.live.orphans > 0;
        if self.outcome.is_some() || self.is_closing() || waits || self.spec.hold {
            return 0;
        }
        // New tasks wait for a retry's last page, or those that failed would be in it too.
        let progress = self.progress.as_ref().filter(|progress| progress.reopening.is_none());
        // While tasks wait for partners, each gets its row when its partners have passed.
        let progress = progress.filter(|_| self.blockers.is_empty());
        let unstarted = progress.map_or(0, |progress| progress.total - progress.started);
        self.live.ready.len() as u32 + unstarted
    }

    /// Whether a hold or another job keeps it out of the queue.
    pub fn is_held_back(&self) -> bool {
        self.spec.hold || self.is_blocked()
    }

    /// When it joined the queue, by its rows alone. They do not say so for an array that is under way.
    pub fn queued_at(&self) -> Option<Time> {
        let is_under_way = self.progress.as_ref().is_some_and(|it| it.started > 0);
        let times = self.freed_at.into_iter().chain(self.task(0).map(Task::queued_at));
        (!is_under_way).then(|| times.fold(self.submitted_at, Time::max))
    }

    /// Of its running tasks with unsaved files: the oldest save point, or start if there is none yet.
    pub fn oldest_save_point(&self) -> Option<Time> {
        let saved_at = |task: &Task| {
            let started_at =
                task.active_attempt().filter(|it| it.live.has_unsaved_files)?.started_at;
            Some(task.save_point.as_ref().map_or(started_at, |it| it.taken_at.max(started_at)))
        };
        self.tasks.values().filter_map(|task| saved_at(task)).min()
    }

    /// How many tasks have not ended, and do not run.
    pub fn waiting_tasks(&self) -> u32 {
        let left = self.progress.as_ref().map_or(1, |it| it.open() + it.total - it.started);
        left.saturating_sub(self.live.running)
    }

    pub fn next_task(&self) -> Option<u32> {
        (self.startable() > 0).then(|| self.first_due_task())?
    }

    /// A retry never joins a range, since it has files to restore and nodes to avoid.
    pub fn next_task_for_range(&self) -> Option<u32> {
        let index = (self.due_tasks() > 0).then(|| self.first_due_task())??;
        self.task(index).is_none_or(|task| task.attempts.is_empty()).then_some(index)
    }

    /// Retries come before the tasks that have never run.
    fn first_due_task(&self) -> Option<u32> {
        let unstarted = || Some(self.spec.task_index_at(self.progress.as_ref()?.next_position()));
        self.live.ready.keys().next().copied().or_else(unstarted)
    }

    /// What its next task needs, if one can start.
    pub fn class(&self) -> Option<Class> {
        let avoided = self.live.ready.get(&self.next_task()?).cloned().unwrap_or_default();
        Some(Class {
            shape: Shape { avoided, mount_need: self.mount_need, ..Shape::of(&self.spec) },
            longest: self.longest(),
        })
    }

    /// Its time limit, which covers its prep, and its grace together.
    pub fn longest(&self) -> Option<Millis> {
        Some(Millis::from(self.spec.time_limit?) + self.spec.grace.into())
    }

    /// Whether it waits only because it has lost a node. It had had its turn, so it goes first.
    fn is_resuming(&self) -> bool {
        let task = self.next_task().and_then(|index| self.task(index));
        let last = task.and_then(|task| task.this_round().last());
        !self.spec.preemptible
            && last.is_some_and(|last| {
                (self.progress.is_none() || last.shares.len() > 1)
                    && matches!(last.failed_as(), Some(FailureKind::Node | FailureKind::Evicted))
            })
    }

    pub fn position(&self) -> Position {
        Position {
            level: Reverse(if self.is_resuming() { i32::MAX } else { self.level }),
            priority: Reverse(self.spec.priority.0),
            job: self.id,
        }
    }

    /// How it ends, once no task is left to run.
    pub fn final_outcome(&self, at: Time) -> Option<Outcome> {
        let Some(progress) = &self.progress else {
            return Some(Outcome { at, ..self.task(0)?.outcome.clone()? });
        };
        let all = count(progress.total, "task");
        let (state, exit_code, reason) = match progress.failures.first_key_value() {
            _ if progress.open() > 0 => return None,
            _ if progress.succeeded == progress.total => {
                (JobState::Succeeded, 0, format!("{all} succeeded"))
            }
            _ if self.is_closing() => return self.closing_outcome(at),
            _ if progress.started < progress.total || progress.reopening.is_some() => return None,
            Some((index, (first, _))) => (
                JobState::Failed,
                first.exit_code,
                format!("{} of {all} failed; task {index}: {}", progress.failed, first.reason),
            ),
            None if progress.failed == 0 => {
                let (cancelled, passed) = (progress.cancelled, progress.succeeded);
                let why =
                    self.cancelled_for.map(|other| format!(" with their partners in job {other}"));
                let why = why.unwrap_or_default();
                let reason =
                    format!("cancelled in {cancelled} of {all}{why}, and {passed} succeeded");
                return Some(Outcome::cancelled(reason, at));
            }
            None => {
                let passed = progress.succeeded;
                (
                    JobState::Failed,
                    1,
                    format!("{passed} of {all} succeeded; `ranq retry` runs the rest"),
                )
            }
        };
        Some(Outcome { state, exit_code, reason, at })
    }
}
