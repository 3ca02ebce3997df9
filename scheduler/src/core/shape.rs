//! What a job asks of each node, and what that comes to on a given one.

use super::{Node, job::Grant};
use ranq_proto::{count, v1::Hardware};
use ranq_spec::{NodeCount, RanksPerNode, Size};

/// Jobs of one shape fit or fail alike, so a pass tries each shape only until it fails.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    pub pool: String,
    pub nodes: NodeCount,
    gpus: u32,
    cpus: Option<u32>,
    memory_bytes: u64,
    exclusive: bool,
    ranks_per_node: RanksPerNode,
    ranks_per_socket: Option<u32>,
}

impl Shape {
    pub fn of(spec: &ranq_spec::Job) -> Self {
        Self {
            pool: spec.pool.clone(),
            nodes: spec.nodes,
            gpus: spec.gpus,
            cpus: spec.cpus,
            memory_bytes: spec.memory.map_or(0, |size| size.0),
            exclusive: spec.exclusive,
            ranks_per_node: spec.ranks_per_node.unwrap_or(RanksPerNode::Exactly(1)),
            ranks_per_socket: spec.ranks_per_socket,
        }
    }

    pub fn ranks_on(&self, hardware: &Hardware) -> u32 {
        match (self.ranks_per_socket, self.ranks_per_node) {
            (Some(ranks), _) => ranks.saturating_mul(hardware.sockets.max(1)),
            (_, RanksPerNode::Exactly(ranks)) => ranks,
            (_, RanksPerNode::Gpus) => self.gpus,
            (_, RanksPerNode::Cpus) => self.cpus.unwrap_or(hardware.cpus),
        }
    }

    fn cpus_on(&self, hardware: &Hardware) -> u32 {
        // Pinned ranks spread over every core, so no other job may count on one.
        if self.exclusive || self.ranks_per_socket.is_some() {
            return hardware.cpus.max(self.cpus.unwrap_or(1));
        }
        self.cpus.unwrap_or_else(|| {
            let wanted = match hardware.gpus.len() as u64 {
                all if self.gpus > 0 && all > 0 => {
                    u64::from(hardware.cpus) * u64::from(self.gpus) / all
                }
                _ => self.ranks_on(hardware).max(1).into(),
            };
            wanted.min(hardware.cpus.into()) as u32
        })
    }

    /// Whether it would fit if the node were idle.
    pub fn suits(&self, node: &Node) -> bool {
        let hardware = &node.hardware;
        node.pool == self.pool
            && hardware.cpus >= self.cpus_on(hardware).max(1)
            && hardware.memory_bytes >= self.memory_bytes
            && hardware.gpus.len() >= self.gpus as usize
    }

    /// What it would take of the node, if that much is free now.
    pub fn grant_on(&self, node: &Node) -> Option<Grant> {
        let (hardware, held) = (&node.hardware, &node.live.held);
        let cpus = self.cpus_on(hardware);
        let fits = self.suits(node)
            && held.values().all(|other| !other.exclusive && !self.exclusive)
            && cpus <= hardware.cpus.saturating_sub(node.cpus_used())
            && self.memory_bytes <= hardware.memory_bytes.saturating_sub(node.memory_used());
        let gpus: Vec<_> =
            fits.then(|| node.free_gpus().take(self.gpus as usize).cloned().collect())?;
        let grant =
            Grant { cpus, memory_bytes: self.memory_bytes, gpus, exclusive: self.exclusive };
        (grant.gpus.len() == self.gpus as usize).then_some(grant)
    }

    /// Such as "2 nodes with 4 GPUs and 16GiB of memory".
    pub fn describe(&self, nodes: usize) -> String {
        let parts: Vec<_> = [
            (self.gpus > 0).then(|| count(self.gpus, "GPU")),
            self.cpus.map(|cpus| count(cpus, "CPU")),
            (self.memory_bytes > 0).then(|| format!("{} of memory", Size(self.memory_bytes))),
        ]
        .into_iter()
        .flatten()
        .collect();
        let nodes = count(nodes, if self.exclusive { "whole node" } else { "node" });
        if parts.is_empty() { nodes } else { format!("{nodes} with {}", parts.join(" and ")) }
    }
}
