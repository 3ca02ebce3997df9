//! One unit of a job's work, with all of its attempts.

use super::{Attempt, Refusal, SavePoint, Share, Time};
use ranq_proto::v1::JobState;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const EXIT_CANCELLED: i32 = 130;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Task {
    pub index: u32,
    pub attempts: Vec<Attempt>,
    /// The earliest time for the next attempt.
    pub not_before: Time,
    /// How many attempts it had had at the last `ranq retry`.
    #[serde(default)]
    pub round_start: u32,
    pub outcome: Option<Outcome>,
    /// Set if it was cancelled by itself, and not with its job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cancelled_by: Option<Box<str>>,
    /// The last one, unless an attempt has ended whole since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub save_point: Option<Box<SavePoint>>,
}

/// How a job, a task or an attempt has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub state: JobState,
    pub exit_code: i32,
    pub reason: String,
    pub at: Time,
}

impl Outcome {
    pub fn cancelled(reason: String, at: Time) -> Self {
        Self { state: JobState::Cancelled, exit_code: EXIT_CANCELLED, reason, at }
    }

    pub fn cancelled_by(user: &str, at: Time) -> Self {
        Self::cancelled(format!("cancelled by {user}"), at)
    }
}

impl Task {
    pub fn active_attempt(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|attempt| !attempt.has_ended())
    }

    /// The active attempt, unless it is queued in a range.
    pub fn running_attempt(&self) -> Option<&Attempt> {
        self.active_attempt().filter(|attempt| !attempt.is_queued)
    }

    /// Those that users see. One that is queued in a range may yet be taken back.
    pub fn begun_attempts(&self) -> &[Attempt] {
        let queued = self.attempts.last().is_some_and(|last| last.is_queued);
        &self.attempts[..self.attempts.len() - usize::from(queued)]
    }

    pub fn is_waiting(&self) -> bool {
        self.outcome.is_none() && self.active_attempt().is_none()
    }

    /// The attempts since the last `ranq retry`.
    pub fn this_round(&self) -> &[Attempt] {
        self.attempts.get(self.round_start as usize..).unwrap_or_default()
    }

    /// When its last attempt ended, or else the time of a `ranq retry` if there was one.
    pub fn queued_at(&self) -> Time {
        self.this_round().last().and_then(Attempt::outcome).map_or(self.not_before, |it| it.at)
    }

    /// Makes an ended task wait again, with its retries afresh.
    pub fn reopen(&mut self, at: Time) {
        (self.outcome, self.round_start, self.not_before) = (None, self.attempts.len() as u32, at);
        self.cancelled_by = None;
    }

    pub fn attempt(&self, number: u32) -> Result<&Attempt, Refusal> {
        self.attempts.iter().find(|attempt| attempt.id.number == number).ok_or_else(|| {
            let attempts = ranq_proto::count(self.attempts.len(), "attempt");
            Refusal::NotFound(format!("there is no attempt {number}; the job has had {attempts}"))
        })
    }

    /// Whether any node may hold files of it that the scheduler lacks.
    pub fn has_left_files(&self) -> bool {
        self.attempts.iter().flat_map(|attempt| &attempt.shares).any(Share::has_left_files)
    }

    /// Those of its latest attempt, from the first node that has any.
    pub fn metrics(&self) -> Option<&BTreeMap<String, f64>> {
        let shares = self.attempts.last().into_iter().flat_map(|attempt| &attempt.shares);
        shares.map(|share| &share.report.metrics).find(|metrics| !metrics.is_empty())
    }

    pub fn ran_on(&self, node: &str) -> bool {
        self.attempts.iter().any(|attempt| attempt.node_rank(node).is_some())
    }
}
