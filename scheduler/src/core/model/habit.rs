//! How long an attempt usually goes without logging, and when it has gone far longer.

use super::{Millis, Time};
use serde::{Deserialize, Serialize};

/// An attempt with fewer signs of life than this has no habit yet.
const FEWEST_SIGNS: u32 = 5;
const TIMES_THE_LONGEST_GAP: i64 = 5;
const SHORTEST_LIMIT: Millis = Millis::minutes(2);
/// A sample takes some time to arrive, so one sign can seem to be at times this far apart.
const JITTER: Millis = Millis::seconds(1);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Habit {
    last_sign: Time,
    signs: u32,
    longest_gap: Millis,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Quiet {
    pub since: Time,
    /// It has been quiet for longer than this.
    pub limit: Millis,
}

impl Habit {
    pub fn note_sign(&mut self, at: Time) {
        if at > self.last_sign + JITTER {
            if self.signs > 0 {
                self.longest_gap = self.longest_gap.max(at - self.last_sign);
            }
            (self.last_sign, self.signs) = (at, self.signs.saturating_add(1));
        }
    }

    /// The time before `free_since` does not count, since the attempt may have been paused then.
    pub fn judge(&self, free_since: Time, now: Time) -> Option<Quiet> {
        let whole_minutes = (self.longest_gap * TIMES_THE_LONGEST_GAP).0 / Millis::minutes(1).0;
        let limit = Millis::minutes(whole_minutes).max(SHORTEST_LIMIT);
        (self.signs >= FEWEST_SIGNS && now - self.last_sign.max(free_since) > limit)
            .then_some(Quiet { since: self.last_sign, limit })
    }

    pub fn has_ended(&self, quiet: Quiet) -> bool {
        self.last_sign > quiet.since + quiet.limit
    }
}
