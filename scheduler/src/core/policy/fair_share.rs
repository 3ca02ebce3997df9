//! Whose turn it is.

use crate::core::{
    model::{Millis, Usage},
    tables::{Tables, UserQueue},
};

/// Waiting this long outweighs any difference in use.
const PATIENCE: Millis = Millis::hours(24);

pub fn recent_use(t: &Tables, pool: &str, user: &str) -> f64 {
    t.ledger.find(pool, user).map_or(0.0, Usage::recent)
}

/// The sum of some users' recent use. It is never 0, so that it can be divided by.
pub fn total(uses: impl Iterator<Item = f64>) -> f64 {
    uses.sum::<f64>().max(1e-9)
}

/// A user's part of the recent use by those who now wait, less a credit for the time waited.
/// The lowest goes first.
pub fn score(t: &Tables, part_of_use: f64, queue: &UserQueue) -> f64 {
    part_of_use - (t.now - queue.since).ratio_to(PATIENCE)
}
