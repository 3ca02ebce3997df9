//! An attempt's nodes, and which ranks, and so which logs, are whose.

use crate::v1::{Assignment, Gang, LogSource, LogStream, Peer, Peers, ShortLog, TreePlace};
use bytes::Bytes;
use prost::{DecodeError, Message};
use std::ops::Range;

/// The scheduler sends the `Roster` to this many, so a small gang's agents need not reach each other.
pub const NODES_SENT_ROSTER: usize = 16;
/// A chain loads each link only once, but each node adds a delay. A larger gang forms a binary tree.
const LONGEST_CHAIN: usize = 16;
/// How many nodes upstream are tried before the scheduler.
const MOST_SOURCES: usize = 3;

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

impl TreePlace {
    /// `None` for a node that is alone.
    pub fn of<'a>(
        node_rank: usize,
        nodes: usize,
        address_of: impl Fn(usize) -> &'a str,
        secret: &str,
    ) -> Option<Self> {
        (nodes > 1).then(|| Self {
            nodes: nodes as u32,
            addresses: path_up(node_rank, nodes).map(|at| address_of(at).into()).collect(),
            secret: secret.into(),
        })
    }

    /// The node rank and the address of this node, and then of each of its sources.
    pub fn path(&self, node_rank: usize) -> impl Iterator<Item = (usize, &String)> {
        path_up(node_rank, self.nodes as usize).zip(&self.addresses)
    }
}

fn path_up(node_rank: usize, nodes: usize) -> impl Iterator<Item = usize> {
    let branches = if nodes <= LONGEST_CHAIN { 1 } else { 2 };
    let parent = move |node: &usize| Some(node.checked_sub(1)? / branches);
    std::iter::successors(Some(node_rank), parent).take(1 + MOST_SOURCES)
}

impl Assignment {
    fn rank_counts(&self) -> &[u32] {
        self.gang.as_ref().map_or(&[], |gang| &gang.ranks)
    }

    pub fn node_count(&self) -> usize {
        match (&self.gang, &self.tree) {
            (None, Some(tree)) => tree.nodes as usize,
            _ => self.rank_counts().len(),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_gang_is_a_chain_and_a_large_one_is_shallow() {
        assert!(path_up(7, 8).eq([7, 6, 5, 4]));
        assert!(path_up(0, 8).eq([0]));
        let (mut fed, mut depths) = (vec![0; 5000], vec![0; 5000]);
        for node in 1..5000 {
            let parent = path_up(node, 5000).nth(1).unwrap();
            (fed[parent], depths[node]) = (fed[parent] + 1, depths[parent] + 1);
        }
        assert_eq!((fed.into_iter().max(), depths.into_iter().max()), (Some(2), Some(12)));
    }
}
