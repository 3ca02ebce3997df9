//! A node: what is stored of it, and what is known only while the scheduler runs.

use super::{Time, job::Grant};
use ranq_proto::{
    Offered,
    v1::{
        self, AttemptId, Finding, Hardware, NodeState, PrepState, PrepStatus, RdmaPort,
        StorageFault,
    },
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub type SessionId = u64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    pub name: String,
    pub pool: String,
    /// Of the key in its certificate, so that an older holder of the name is refused.
    pub key_hash: String,
    pub address: String,
    /// Empty until its first connection.
    pub boot_id: String,
    pub machine: String,
    pub agent_version: String,
    pub http_address: String,
    pub hardware: Hardware,
    pub warnings: Vec<String>,
    pub findings: Vec<Finding>,
    /// An admin's reason.
    pub drained: Option<String>,
    /// Counts `ranq node reprep`.
    pub repreps: u64,
    /// Counts `ranq node reset`.
    pub resets: u64,
    /// The end of a long lease that it may hold from a clean stop.
    pub extended_until: Time,
    #[serde(skip)]
    pub(super) live: Live,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Live {
    pub session: Option<Session>,
    pub why_lost: &'static str,
    pub last_heard: Time,
    /// By the node's own clock, from which its leases count.
    pub last_beat_sent_at: Option<u64>,
    /// No lease that it can hold lasts beyond this.
    pub lease_until: Time,
    pub wanted_prep: String,
    pub prep: Option<PrepStatus>,
    pub wanted_rules: String,
    /// The rules by which it last judged itself on this connection.
    pub judged_by: Option<String>,
    pub storage_faults: Vec<StorageFault>,
    pub held: BTreeMap<AttemptId, Grant>,
}

#[derive(Clone, Debug)]
pub(super) struct Session {
    pub id: SessionId,
    pub instance: String,
}

impl Node {
    fn current_prep(&self) -> Option<&PrepStatus> {
        self.live.prep.as_ref().filter(|prep| prep.revision == self.live.wanted_prep)
    }

    pub(super) fn state(&self) -> NodeState {
        let prep = self.current_prep().map(PrepStatus::state);
        match prep {
            _ if self.boot_id.is_empty() => NodeState::Starting,
            _ if self.live.session.is_none() => NodeState::Lost,
            _ if self.drained.is_some() => NodeState::Drained,
            Some(PrepState::Failed) => NodeState::Unhealthy,
            None if self.live.prep.is_none() => NodeState::Starting,
            None | Some(PrepState::Running) => NodeState::Preparing,
            Some(PrepState::Passed) if !self.findings.is_empty() => NodeState::Unhealthy,
            Some(PrepState::Passed)
                if self.live.judged_by.as_ref() != Some(&self.live.wanted_rules) =>
            {
                NodeState::Starting
            }
            Some(PrepState::Passed) => NodeState::Ready,
        }
    }

    pub(super) fn reason(&self) -> String {
        let prep = self.current_prep().filter(|prep| prep.state() != PrepState::Passed);
        match (self.state(), prep) {
            (NodeState::Starting, _) => "connecting, and checking its health".into(),
            (NodeState::Lost, _) => self.live.why_lost.into(),
            (NodeState::Drained, _) => self.drained.clone().unwrap_or_default(),
            (_, Some(prep)) => prep.detail.clone(),
            (NodeState::Preparing, None) => "the pool's prep is due".into(),
            _ => {
                self.findings.iter().map(|finding| &*finding.detail).collect::<Vec<_>>().join("; ")
            }
        }
    }

    pub(super) fn cpus_used(&self) -> u32 {
        self.live.held.values().map(|grant| grant.cpus).sum()
    }

    pub(super) fn memory_used(&self) -> u64 {
        self.live.held.values().map(|grant| grant.memory_bytes).sum()
    }

    pub(super) fn free_gpus(&self) -> impl Iterator<Item = Offered<'_>> {
        self.hardware
            .offered_gpus()
            .filter(|gpu| !self.live.held.values().any(|grant| grant.gpus.contains(gpu.uuid)))
    }

    /// That of its first active fabric port.
    pub(super) fn partition(&self) -> Option<u32> {
        self.hardware.active_fabric_ports().next().map(RdmaPort::partition)
    }

    pub fn view(&self) -> v1::Node {
        v1::Node {
            name: self.name.clone(),
            pool: self.pool.clone(),
            state: self.state().into(),
            reason: self.reason(),
            address: self.address.clone(),
            agent_version: self.agent_version.clone(),
            hardware: Some(self.hardware.clone()),
            cpus_used: self.cpus_used(),
            gpus_used: self.live.held.values().map(|grant| grant.gpus.len() as u32).sum(),
            memory_used_bytes: self.memory_used(),
            jobs: self.live.held.keys().map(|id| id.job).collect(),
            warnings: self.warnings.clone(),
            findings: self.findings.clone(),
            storage_faults: self.live.storage_faults.clone(),
        }
    }
}
