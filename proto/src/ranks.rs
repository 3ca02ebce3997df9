//! Which ranks, and so which logs, are which node's.

use crate::v1::{Assignment, LogSource, LogStream, ShortLog};
use std::ops::Range;

impl Assignment {
    /// Past the last node it is empty, and starts at the number of ranks.
    pub fn ranks_of(&self, node_rank: usize) -> Range<u32> {
        let first = self.members.iter().take(node_rank).map(|member| member.ranks).sum();
        first..first + self.members.get(node_rank).map_or(0, |member| member.ranks)
    }

    /// Whether these are this node's to send, and short enough.
    pub fn admits(&self, logs: &[ShortLog]) -> bool {
        let ranks = self.ranks_of(self.node_rank as usize);
        let is_ours =
            |log: &ShortLog| log.stream.is_some_and(|it| it.belongs_to(self.node_rank, &ranks));
        logs.iter().all(|log| is_ours(log) && !log.data.is_empty())
            && logs.iter().map(|log| log.data.len()).sum::<usize>() <= self.short_log_bytes as usize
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
