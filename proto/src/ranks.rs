//! Which ranks, and so which logs, are which node's.

use crate::v1::{Assignment, LogSource, LogStream};
use std::ops::Range;

impl Assignment {
    /// Past the last node it is empty, and starts at the number of ranks.
    pub fn ranks_of(&self, node_rank: usize) -> Range<u32> {
        let first = self.members.iter().take(node_rank).map(|member| member.ranks).sum();
        first..first + self.members.get(node_rank).map_or(0, |member| member.ranks)
    }
}

impl LogStream {
    pub fn belongs_to(&self, node_rank: u32, ranks: &Range<u32>) -> bool {
        match self.source() {
            LogSource::Rank => ranks.contains(&self.index),
            LogSource::Prep | LogSource::Launcher => self.index == node_rank,
            LogSource::Unspecified => false,
        }
    }
}
