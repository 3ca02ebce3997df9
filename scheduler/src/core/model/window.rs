//! A maintenance window. It is stored with its pool, or with each node that it names.

use super::Time;
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub id: u64,
    pub from: Time,
    pub until: Time,
    pub reason: String,
}

impl Window {
    /// Whether a job that must have left by then may run into it. `None` is no time limit.
    pub fn is_reached_by(&self, end: Option<Time>) -> bool {
        end.is_none_or(|end| end > self.from)
    }
}

/// Such as "maintenance window 3 (new switch), from ... to ...".
impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "maintenance window {}", self.id)?;
        if !self.reason.is_empty() {
            write!(f, " ({})", self.reason)?;
        }
        let [from, until] =
            [self.from, self.until].map(|time| Time(time.0 / 1000 * 1000).timestamp());
        write!(f, ", from {from} to {until}")
    }
}
