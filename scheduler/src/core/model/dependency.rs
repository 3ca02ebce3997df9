//! What a job waits for in other jobs.

use super::{Indices, Job, JobId, Outcome, Progress, Time};
use ranq_proto::v1::JobState;
use ranq_spec::{AfterMode, JobInput, StoragePath};
use serde::{Deserialize, Deserializer, Serialize};
use std::{collections::BTreeMap, sync::Arc};

/// Of the jobs that others depend on, those that have left memory, as the store has them.
pub type Ended = BTreeMap<JobId, Arc<Job>>;

/// What the other job must do. Up to `Success`, each asks for more than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Start,
    End,
    /// Each task waits for the other's task of its index. The job as a whole does not wait.
    Each,
    Success,
    Failure,
}

impl Condition {
    /// `state` is `Running` for a job that has started and not ended.
    fn is_met_by(self, state: JobState) -> bool {
        match self {
            Self::Start => true,
            Self::End | Self::Each => state.has_ended(),
            Self::Success => state == JobState::Succeeded,
            Self::Failure => state.has_ended() && state != JobState::Succeeded,
        }
    }
}

/// Where one of a job's `inputs` comes from. It never changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InputSource {
    pub job: JobId,
    /// Set if that job's outputs are on storage.
    pub folder: Option<StoragePath>,
}

/// Release 0.1.0 stored only whether each must succeed.
pub(super) fn read_blockers<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<BTreeMap<JobId, Condition>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stored {
        MustSucceed(bool),
        Condition(Condition),
    }
    let read = |(other, stored)| match stored {
        Stored::MustSucceed(true) => (other, Condition::Success),
        Stored::MustSucceed(false) => (other, Condition::End),
        Stored::Condition(condition) => (other, condition),
    };
    Ok(BTreeMap::<JobId, Stored>::deserialize(input)?.into_iter().map(read).collect())
}

impl Job {
    pub fn dependencies(spec: &ranq_spec::Job) -> BTreeMap<JobId, Condition> {
        let each = if spec.has_many_tasks() { Condition::Each } else { Condition::Success };
        let lists = [
            (&spec.after_start, Condition::Start),
            (&spec.after_any, Condition::End),
            (&spec.after_each, each),
            (&spec.after, Condition::Success),
            (&spec.after_failure, Condition::Failure),
        ];
        let mut all = BTreeMap::new();
        for (ids, condition) in lists {
            for &id in ids {
                let known = all.entry(JobId(id)).or_insert(condition);
                if spec.after_mode != Some(AfterMode::Any) {
                    *known = condition;
                }
            }
        }
        // One that is in `after_any` too gives what it has left, however it ends.
        for id in spec.inputs.values().filter_map(JobInput::id) {
            let known = all.entry(JobId(id)).or_insert(Condition::Success);
            if matches!(known, Condition::Start | Condition::Each) {
                *known = Condition::Success;
            }
        }
        all
    }

    /// What its dependents are told of it: `None` until it starts, and then `Running` until its end.
    pub fn state_for_dependents(&self) -> Option<JobState> {
        let has_started = match &self.progress {
            Some(progress) => progress.started_at.is_some(),
            None => self.task(0).is_some_and(|task| !task.attempts.is_empty()),
        };
        let ended = self.outcome.as_ref().map(|outcome| outcome.state);
        ended.or(has_started.then_some(JobState::Running))
    }

    /// Takes note of another job's start or end. Returns how this one must end, if it can now never start.
    pub fn unblock(&mut self, (other, state): (JobId, JobState), now: Time) -> Option<Outcome> {
        let is_met = self.blockers.get(&other)?.is_met_by(state);
        let is_one_enough = self.spec.after_mode == Some(AfterMode::Any);
        if is_met && is_one_enough {
            self.blockers.clear();
        } else if is_met || (state.has_ended() && is_one_enough && self.blockers.len() > 1) {
            self.blockers.remove(&other);
        } else if state.has_ended() {
            // The other stays among the blockers, so that a retry knows of it.
            self.cancelled_for = Some(other);
            let why = match state {
                JobState::Succeeded => format!("only if job {other} failed, which succeeded"),
                JobState::Failed => format!("after job {other}, which failed"),
                _ => format!("after job {other}, which was cancelled"),
            };
            return Some(Outcome::cancelled(format!("cancelled, since it was to run {why}"), now));
        }
        None
    }

    /// Whether other jobs keep all of its tasks from starting.
    pub fn is_blocked(&self) -> bool {
        self.behind.is_some() || self.blockers.values().any(|it| *it != Condition::Each)
    }

    /// The jobs that have not ended, and whose tasks its own wait for one by one.
    pub fn paired_with(&self) -> impl Iterator<Item = JobId> {
        let all = self.blockers.iter().filter(|_| self.progress.is_some());
        all.filter(|(_, condition)| **condition == Condition::Each).map(|(other, _)| *other)
    }

    /// Whether the task has succeeded, or `None` if it still may. For an index that the job lacks,
    /// the job as a whole counts.
    pub fn has_passed(&self, index: u32) -> Option<bool> {
        self.has_passed_by(self.known_progress(), index)
    }

    /// This takes as long as there are runs of failed tasks.
    fn known_progress(&self) -> Option<&Progress> {
        self.progress.as_deref().filter(|progress| progress.knows_results())
    }

    fn has_passed_by(&self, progress: Option<&Progress>, index: u32) -> Option<bool> {
        let whole = self.outcome.as_ref().map(|outcome| outcome.state == JobState::Succeeded);
        let Some(progress) = progress.filter(|_| self.has_task(index)) else { return whole };
        let may_reopen = progress.reopening.is_some_and(|left| index >= left.from);
        if !progress.has_started(self.spec.task_position_of(index)) {
            whole
        } else if self.task(index).is_some_and(|task| task.outcome.is_none()) {
            None
        } else if progress.unsuccessful.contains(index) {
            (!may_reopen).then_some(false)
        } else {
            Some(true)
        }
    }

    /// Those of its tasks whose partners in `other` have ended without success.
    pub fn tasks_failed_by(&self, other: &Job) -> Indices {
        let indices = (0..self.task_count()).map(|position| self.spec.task_index_at(position));
        let progress = other.known_progress();
        indices.filter(|&index| other.has_passed_by(progress, index) == Some(false)).collect()
    }
}
