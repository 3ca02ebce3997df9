//! An attempt's nodes, and which ranks, and so which logs, are whose.

use crate::v1::{Assignment, Gang, LogSource, LogStream, Peer, Peers, ShortLog};
use bytes::Bytes;
use prost::{DecodeError, Message};
use std::ops::Range;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    pub name: String,
    pub address: String,
    pub ranks: u32,
}

impl Gang {
    /// Neither a node's name nor its address can have a comma.
    pub fn add(&mut self, name: &str, address: &str, ranks: u32) {
        self.names.extend([name, ","]);
        self.addresses.extend([address, ","]);
        self.ranks.push(ranks);
    }
}

impl Peers {
    pub fn pack(peers: Vec<Peer>) -> Bytes {
        Self { peers }.encode_to_vec().into()
    }

    pub fn unpack(packed: &[u8]) -> Result<Vec<Peer>, DecodeError> {
        Ok(Self::decode(packed)?.peers)
    }
}

impl Assignment {
    fn rank_counts(&self) -> &[u32] {
        self.gang.as_ref().map_or(&[], |gang| &gang.ranks)
    }

    pub fn node_count(&self) -> usize {
        self.rank_counts().len()
    }

    pub fn members(&self) -> impl Iterator<Item = Member> {
        let rows = self
            .gang
            .iter()
            .flat_map(|gang| gang.names.split(',').zip(gang.addresses.split(',')).zip(&gang.ranks));
        rows.map(|((name, address), &ranks)| Member {
            name: name.into(),
            address: address.into(),
            ranks,
        })
    }

    pub fn node_name(&self) -> &str {
        let mut names = self.gang.iter().flat_map(|gang| gang.names.split(','));
        names.nth(self.node_rank as usize).unwrap_or_default()
    }

    /// Past the last node it is empty, and starts at the number of ranks.
    pub fn ranks_of(&self, node_rank: usize) -> Range<u32> {
        let first = self.rank_counts().iter().take(node_rank).sum();
        first..first + self.rank_counts().get(node_rank).unwrap_or(&0)
    }

    /// Whether these are this node's to send, and short enough.
    pub fn admits(&self, logs: &[ShortLog]) -> bool {
        let ranks = self.ranks_of(self.node_rank as usize);
        let is_ours = |log: &ShortLog| {
            log.stream.is_some_and(|it| !it.is_times && it.belongs_to(self.node_rank, &ranks))
        };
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
