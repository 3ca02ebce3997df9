//! How far a job of many tasks has come. Its tasks that have not started are only a position in
//! a range, and those that have ended only a count: their rows live in the store.

use super::{Indices, Outcome, Task, Time};
use ranq_proto::v1::{JobState, Outputs};
use ranq_spec::MOST_PAIRED_TASKS;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const FAILURES_LISTED: usize = 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub total: u32,
    /// How many have a row. One that is cancelled by itself gets one without running.
    pub started: u32,
    /// The positions of those that got their rows out of turn, beyond `next_position`.
    #[serde(skip_serializing_if = "Indices::is_empty")]
    pub ahead: Indices,
    /// The indices of those that failed or were cancelled, if the job is small enough for `after_each`.
    #[serde(skip_serializing_if = "Indices::is_empty")]
    pub unsuccessful: Indices,
    pub succeeded: u32,
    pub failed: u32,
    pub cancelled: u32,
    /// Those with the lowest indices, and how many attempts each had.
    pub failures: BTreeMap<u32, (Outcome, u32)>,
    pub started_at: Option<Time>,
    pub outputs: Outputs,
    /// How many failed attempts have an event.
    pub failures_told: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reopening: Option<Reopening>,
}

/// The tasks that a `ranq retry` has yet to bring back from the store. They come a page at a time,
/// so that a retry of any size costs little memory and no long commit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Reopening {
    pub asked_at: Time,
    /// The lowest index that is left.
    pub from: u32,
    /// How many are left. They are still in the counts of `Progress` too.
    pub failed: u32,
    pub cancelled: u32,
}

impl Progress {
    /// How many tasks have started and not ended.
    pub fn open(&self) -> u32 {
        self.started.saturating_sub(self.succeeded + self.failed + self.cancelled)
    }

    /// That of the first task which has no row.
    pub fn next_position(&self) -> u32 {
        self.started - self.ahead.count()
    }

    pub fn has_started(&self, position: u32) -> bool {
        position < self.next_position() || self.ahead.contains(position)
    }

    pub fn start(&mut self, position: u32) {
        let next = self.next_position();
        self.started += 1;
        self.ahead.insert(position);
        self.ahead.remove_run_from(next);
    }

    /// False for a large job with failures, and for failures from before an upgrade.
    pub fn knows_results(&self) -> bool {
        self.unsuccessful.count() == self.failed + self.cancelled
    }

    /// `sign` is 1 for a task that has ended, and -1 for one that is about to be reopened.
    pub fn count(&mut self, task: &Task, sign: i32) {
        let Some(outcome) = &task.outcome else { return };
        let tally = match outcome.state {
            JobState::Succeeded => &mut self.succeeded,
            JobState::Failed => &mut self.failed,
            _ => &mut self.cancelled,
        };
        *tally = tally.saturating_add_signed(sign);
        if sign < 0 {
            self.unsuccessful.remove(task.index);
        } else if outcome.state != JobState::Succeeded && self.total <= MOST_PAIRED_TASKS {
            self.unsuccessful.insert(task.index);
        }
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

    pub fn reopen(&mut self, task: &mut Task) {
        self.count(task, -1);
        if let Some(left) = &mut self.reopening {
            let has_failed = task.outcome.as_ref().is_some_and(|it| it.state == JobState::Failed);
            let tally = if has_failed { &mut left.failed } else { &mut left.cancelled };
            (*tally, left.from) = (tally.saturating_sub(1), task.index.saturating_add(1));
            task.reopen(left.asked_at);
        }
    }
}
