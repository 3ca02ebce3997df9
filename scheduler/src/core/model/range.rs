//! Ranges: short tasks of an array that one node runs back to back, on one grant.

use super::{Attempt, Millis, Time};
use ranq_proto::v1::AttemptId;
use std::collections::VecDeque;

/// The attempts that wait on a node behind the one that has the range's grant.
#[derive(Clone, Debug, Default)]
pub struct TaskRange {
    pub queued: VecDeque<AttemptId>,
    pub given_at: Time,
    pub is_revoked: bool,
}

/// How a job's latest tasks have gone.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// How many have passed since the last one that did not.
    pub streak: u32,
    /// A moving average of how long those took.
    pub each: Millis,
}

impl Pace {
    pub fn after_pass(self, took: Millis) -> Self {
        let each = if self.streak == 0 { took } else { (self.each * 3 + took + Millis(2)) / 4 };
        Self { streak: self.streak.saturating_add(1), each }
    }
}

impl Attempt {
    /// Names the range that it is in.
    pub fn range(&self) -> Option<AttemptId> {
        Some(AttemptId { task: self.range_from?, ..self.id })
    }

    /// When the latest that it has reported happened. A range's ends are heard of late, and together.
    pub fn reported_time(&self, now: Time) -> Time {
        let took = self.range_from.and(self.shares.first()).and_then(|it| it.report.took_ms);
        let Some(took) = took else { return now };
        (self.started_at + Millis::from_wire(took).max(self.timeline.last_change())).min(now)
    }
}
