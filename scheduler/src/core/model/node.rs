//! A node: what is stored of it, and what is known only while the scheduler runs.

use super::{
    Drain, DrainTold, Features, Grant, JobId, Machine, Millis, MountNeed, NodeRollout, PowerStep,
    SessionId, Step, TaskId, TaskRange, Time, Unverified, Window, Work,
};
use ranq_proto::v1::{
    AttemptId, EventKind, Feature, Finding, Hardware, NodeState, PrepState, PrepStatus, RdmaPort,
    StorageFault,
};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    pub name: String,
    pub pool: String,
    /// The hash of the key in its certificate, so that an older holder of the name is refused.
    pub key_hash: String,
    /// That of the key that the new CA has signed, until the node attends with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_key_hash: Option<String>,
    /// That of the key before, which its open connections may still use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_key_hash: Option<String>,
    /// The CA is being replaced, and the node has not attended under the new one.
    pub is_on_old_ca: bool,
    /// Why its certificate no longer works.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revoked: Option<String>,
    /// The pool that it goes to once its jobs have ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moving_to: Option<String>,
    /// The id of the join token that its agent last had.
    pub join_token: String,
    /// An admin has moved it since it got that token, whose pool then means nothing.
    pub is_moved: bool,
    pub address: String,
    /// Empty until its first connection.
    pub boot_id: String,
    pub machine: String,
    /// The cluster's incarnation when it last connected.
    pub incarnation: String,
    pub agent_version: String,
    pub features: Features,
    pub http_address: String,
    pub hardware: Hardware,
    pub warnings: Vec<String>,
    pub findings: Vec<Finding>,
    /// The reason that an admin gave. Read it through `drain`, which knows the other causes too.
    pub drained: Option<String>,
    /// Set from its join until it has passed `ranq pool verify`, if its pool asks for that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unverified: Option<Unverified>,
    /// Counts `ranq node reprep`, and the changes of its prep.
    pub repreps: u64,
    /// Counts `ranq node reset`.
    pub resets: u64,
    /// The length of a lease that it may hold from a clean stop, or from a longer `--lease`.
    #[serde(rename = "long_lease_ms")]
    pub long_lease: Millis,
    /// The labels that its agent gave.
    pub labels: BTreeMap<String, String>,
    /// Why it is set aside, and until when.
    pub set_aside: Option<(String, Time)>,
    /// Set if its pool switches it on and off.
    pub power: Option<Machine>,
    /// Until when its disk may hold files of ended attempts that exist nowhere else.
    pub files_until: Time,
    /// The attempts during which it was given up, until it is known to have retired them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub written_off: BTreeSet<AttemptId>,
    /// The jobs that were removed while it was away, and whose files it may still keep.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub discards: BTreeSet<JobId>,
    /// The maintenance windows that name it. Its pool may have more.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<Window>,
    /// Set while a window is open, to the words that say so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window_drain: Option<String>,
    /// Its last event, so that a restart repeats none.
    pub last_told: Option<EventKind>,
    pub drain_told: DrainTold,
    /// Its agent has a `--reboot-command`.
    pub can_reboot: bool,
    pub rollout: NodeRollout,
    #[serde(skip)]
    pub live: LiveNode,
}

#[derive(Clone, Debug, Default)]
pub struct LiveNode {
    pub session: Option<Session>,
    /// Whether it has connected since this scheduler started.
    pub has_connected: bool,
    /// Its agent can follow a new CA.
    pub can_renew: bool,
    pub has_join_token: bool,
    /// Its machine's other addresses, if `address` is loopback.
    pub outer_addresses: Vec<IpAddr>,
    pub why_lost: &'static str,
    pub last_heard: Time,
    /// By the node's own clock, from which its leases count.
    pub last_beat_sent_at: Option<u64>,
    /// No lease that it can hold lasts beyond this.
    pub lease_until: Time,
    pub extension: Extension,
    pub wanted_prep: String,
    pub prep: Option<PrepStatus>,
    pub wanted_rules: String,
    /// The rules by which it last judged itself on this connection.
    pub judged_by: Option<String>,
    /// The hardware that is still coming up, in its agent's words.
    pub waiting_for: String,
    pub storage_faults: Vec<StorageFault>,
    /// It lacks a new mount of its pool, so jobs with this much need of that keep off it.
    pub barred_need: Option<MountNeed>,
    /// Its pool's labels, and its own.
    pub labels: BTreeMap<String, String>,
    pub holds_files: bool,
    pub is_transferring: bool,
    pub last_busy: Time,
    pub last_success: Time,
    /// The tasks whose failures since then are shown to be this node's fault.
    pub strikes: Vec<TaskId>,
    pub held: BTreeMap<AttemptId, Grant>,
    /// Those that have attempts queued, by their first attempts.
    pub ranges: BTreeMap<AttemptId, TaskRange>,
    /// A power command for it is under way.
    pub is_commanded: bool,
    /// Its pool is over its size, so it takes no more jobs.
    pub is_retiring: bool,
    /// It is kept on until then, since a user wants files that only it can give.
    pub wanted_until: Time,
    /// Since when it has lacked nothing but a pass of `ranq pool verify`.
    pub testable_since: Option<Time>,
}

#[derive(Clone, Debug)]
pub struct Session {
    pub id: SessionId,
    pub instance: String,
}

/// One more lease before a silent node is given up. Its jobs are paused meanwhile.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Extension {
    #[default]
    Undecided,
    /// It holds the reason.
    Granted(String),
    /// The node is given up, whether or not it had an extension.
    Over,
}

impl Node {
    pub fn session(&self) -> Option<SessionId> {
        Some(self.live.session.as_ref()?.id)
    }

    pub fn is_connected(&self) -> bool {
        self.live.session.is_some()
    }

    pub fn current_prep(&self) -> Option<&PrepStatus> {
        self.live.prep.as_ref().filter(|prep| prep.revision == self.live.wanted_prep)
    }

    /// Its state and what is being done to it, where its pool's power commands decide that.
    pub fn power_state(&self) -> Option<(NodeState, &'static str)> {
        self.power.as_ref()?.state()
    }

    /// As the API has it. `Ready` means that it takes jobs, and `Drained` that it would but for a
    /// drain. A node in any other state may be drained too.
    pub fn state(&self) -> NodeState {
        match self.power_state().map_or_else(|| self.own_state(), |(state, _)| state) {
            NodeState::Ready if self.unverified.is_some() => NodeState::Unverified,
            NodeState::Ready if self.drain().is_some() => NodeState::Drained,
            state => state,
        }
    }

    /// Its state by its agent's word, whatever its drain and its pool's power commands.
    pub fn own_state(&self) -> NodeState {
        match self.current_prep().map(PrepStatus::state) {
            _ if self.revoked.is_some() => NodeState::Lost,
            _ if self.boot_id.is_empty() => NodeState::Starting,
            _ if !self.is_connected() => NodeState::Lost,
            _ if matches!(self.step(), Some(Step::Preparing | Step::Checking)) => {
                NodeState::Preparing
            }
            _ if self.set_aside.is_some() => NodeState::Unhealthy,
            Some(PrepState::Failed) => NodeState::Unhealthy,
            None if self.live.prep.is_none() => NodeState::Starting,
            None | Some(PrepState::Running) => NodeState::Preparing,
            Some(PrepState::Passed) if self.faults().next().is_some() => NodeState::Unhealthy,
            Some(PrepState::Passed)
                if self.live.judged_by.as_ref() != Some(&self.live.wanted_rules) =>
            {
                NodeState::Starting
            }
            Some(PrepState::Passed) if self.turn_at(Work::Settings).is_some() => {
                NodeState::Preparing
            }
            Some(PrepState::Passed) => NodeState::Ready,
        }
    }

    /// Whether it takes jobs, or soon will.
    pub fn is_coming_or_fit(&self) -> bool {
        use NodeState::{Preparing, Ready, Starting};
        let is_fit = matches!(self.own_state(), Ready | Starting | Preparing)
            && !self.has_not_passed()
            && matches!(self.drain(), None | Some(Drain::SwitchingOff(_)));
        let is_coming = |it: &Machine| it.is_serving() && (is_fit || it.step != PowerStep::On);
        self.power.as_ref().map_or(is_fit, is_coming)
    }

    /// Whether its pool must not start its VM or count on it, since it would take no jobs. A VM
    /// that is made anew joins afresh, so one that is on its way up gets its chance.
    pub fn has_barred_vm(&self) -> bool {
        use PowerStep::{Booting, Starting};
        (self.revoked.is_some() || self.has_failed_verify())
            && self
                .power
                .as_ref()
                .is_some_and(|it| it.exists && !matches!(it.step, Starting | Booting))
    }

    /// A VM that has been deleted has no certificate left to replace.
    pub fn needs_old_ca(&self) -> bool {
        self.is_on_old_ca && self.power.as_ref().is_none_or(|machine| machine.exists)
    }

    pub fn holds_files(&self, now: Time) -> bool {
        if self.live.judged_by.is_some() && self.is_connected() {
            self.live.holds_files
        } else {
            self.files_until > now
        }
    }

    pub fn eviction(&self) -> Option<&Finding> {
        self.findings.iter().find(|finding| finding.check == Finding::EVICTION)
    }

    /// The checks that fail. A notice of eviction is a drain, and no fault.
    pub fn faults(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.check != Finding::EVICTION)
    }

    /// False for a VM that has never been on, of whose hardware nothing is known.
    pub fn is_known(&self) -> bool {
        self.hardware.cpus > 0
    }

    pub fn gpu_count(&self) -> u32 {
        self.hardware.offered_gpus().count() as u32
    }

    pub fn grants(&self) -> impl Iterator<Item = &Grant> + Clone {
        self.live.held.values().filter(|grant| !grant.is_freed)
    }

    pub fn supports(&self, feature: Feature) -> bool {
        self.features.includes(Features::of(feature))
    }

    pub fn attempts(&self) -> Vec<AttemptId> {
        self.live.held.keys().chain(self.queued_attempts()).copied().collect()
    }

    pub fn queued_attempts(&self) -> impl Iterator<Item = &AttemptId> {
        self.live.ranges.values().flat_map(|range| &range.queued)
    }

    pub fn cpus_used(&self) -> u32 {
        self.grants().map(|grant| grant.cpus).sum()
    }

    pub fn gpus_used(&self) -> u32 {
        self.grants().map(Grant::gpus_taken).sum()
    }

    /// The partition of its first active fabric port.
    pub fn partition(&self) -> Option<u32> {
        self.hardware.active_fabric_ports().next().map(RdmaPort::partition)
    }
}
