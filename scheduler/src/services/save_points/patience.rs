//! Picks the moment for a save point: one at which no checkpoint is being written, as far as that
//! can be told from how long the gang's files have been quiet.

use std::collections::VecDeque;

/// Longer than the pauses between the files of one checkpoint.
const QUIET_MS: u64 = 4_000;
/// File times are this coarse, so a younger file could change again unseen.
const LEAST_QUIET_MS: u64 = 10;
/// How long to hold out for `QUIET_MS`. It grows with the bytes, since those may be one checkpoint.
const PATIENCE_MS: u64 = 10_000;
const BYTES_PER_MS: u64 = 100 << 10;
const MOST_PATIENCE_MS: u64 = 600_000;
/// After that, the job is told that it has no save point.
const OVERDUE_MS: u64 = 30_000;

/// The time since any change, and since any major one.
pub type Quiet = [u64; 2];

#[derive(Default)]
pub struct Patience {
    looks: VecDeque<(u64, Quiet)>,
    limit_ms: u64,
}

impl Patience {
    /// How much longer the files must stay quiet. `waited_ms` counts from the first look.
    pub fn more_ms(&mut self, waited_ms: u64, quiet: Quiet, unsaved_bytes: u64) -> u64 {
        self.limit_ms = (PATIENCE_MS + unsaved_bytes / BYTES_PER_MS).min(MOST_PATIENCE_MS);
        self.looks.retain(|(at, _)| waited_ms - at <= self.limit_ms);
        self.looks.push_back((waited_ms, quiet));
        let lacking = |kind: usize| {
            // A job that never rests for long is taken in the later half of its longer pauses.
            let longest = self.looks.iter().map(|(_, quiet)| quiet[kind]).max().unwrap_or(0);
            let needed = if waited_ms < self.limit_ms { QUIET_MS } else { longest / 2 };
            needed.clamp(LEAST_QUIET_MS, QUIET_MS).saturating_sub(quiet[kind])
        };
        lacking(0).max(lacking(1))
    }

    pub fn is_overdue(&self, waited_ms: u64) -> bool {
        waited_ms > self.limit_ms + OVERDUE_MS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time at which the save point is taken.
    fn moment(files_at: impl Fn(u64) -> (Quiet, u64)) -> Option<u64> {
        let mut patience = Patience::default();
        (0..200_000).step_by(37).find(|&now| {
            let (quiet, bytes) = files_at(now);
            patience.more_ms(now, quiet, bytes) == 0
        })
    }

    #[test]
    fn a_large_checkpoint_is_waited_for_across_its_pauses() {
        let quiet = |now: u64| if now < 90_000 { now % 3000 } else { now - 90_000 };
        let taken = moment(|now| ([quiet(now); 2], now.min(90_000) * (200 << 10)));
        assert!((94_000..94_100).contains(&taken.unwrap()));
    }

    #[test]
    fn a_job_that_saves_all_the_time_is_taken_between_its_checkpoints() {
        // Every 2 s it writes for 0.5 s, and every 0.1 s it rewrites a progress file.
        let major = |now: u64| if now % 2000 < 500 { now % 100 } else { now % 2000 - 500 };
        let taken = moment(|now| ([now % 100, major(now)], 1 << 20)).unwrap();
        assert!(taken < 13_000 && taken % 2000 > 1000, "{taken}");
    }

    #[test]
    fn a_file_that_never_rests_gives_no_moment() {
        assert_eq!(moment(|now| ([now % 5; 2], 0)), None);
    }
}
