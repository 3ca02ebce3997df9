//! The nodes that take part.

use super::{report::NodeReport, versions};
use crate::Usage;
use ranq_proto::{
    v1::{Finding, Hardware, Node, NodeState, Pool, RdmaPort},
    word,
};
use std::collections::BTreeSet;

/// With three, two pairs can run side by side, and a slow peer is outvoted.
const PEERS: usize = 3;

pub struct Subject {
    pub hardware: Hardware,
    /// It is there for comparison, and is not judged.
    pub is_peer: bool,
    /// What it has and reaches counts as usual, however many of the others differ.
    pub sets_standard: bool,
    /// By an admin, and not just for a window or a reboot.
    pub is_drained: bool,
    pub is_unverified: bool,
    has_failed_before: bool,
    /// Some test had too few other nodes to compare it with.
    pub lacks_peers: bool,
    pub has_run_a_job: bool,
    /// It gets no more jobs.
    pub is_out: bool,
    /// The outside tools that its jobs can find.
    pub tools: BTreeSet<String>,
    pub report: NodeReport,
}

pub struct Chosen {
    /// The named nodes or else all, and then a few idle peers.
    pub subjects: Vec<Subject>,
    /// If no peer is idle, those that are busy. What they report is still a standard.
    pub busy_peers: Vec<Node>,
}

pub fn choose(pool: &str, named: &BTreeSet<String>, mut nodes: Vec<Node>) -> Result<Chosen, Usage> {
    nodes.retain(|node| node.pool == pool);
    if nodes.is_empty() {
        let way_out = format!("`ranq token create --pool {pool}` lets some join");
        return Err(Usage(format!("pool {pool} has no nodes to test; {way_out}")));
    }
    let (judged, mut peers): (Vec<_>, Vec<_>) =
        nodes.into_iter().partition(|node| named.is_empty() || named.contains(&node.name));
    peers.retain(|node| node.state() == NodeState::Ready);
    // In a pool of several VM sizes, only those of the same size are a fair standard.
    let size = |node: &Node| node.hardware.as_ref().map(|it| (it.cpus, it.gpus.len()));
    let sizes = BTreeSet::from_iter(judged.iter().map(size));
    if peers.iter().any(|peer| sizes.contains(&size(peer))) {
        peers.retain(|peer| sizes.contains(&size(peer)));
    }
    let (peers, mut busy_peers): (Vec<_>, Vec<_>) =
        peers.into_iter().partition(|node| node.jobs.is_empty());
    busy_peers.retain(|_| peers.is_empty());
    // Nodes may be drained or new because they differ, so they must not outvote those in service.
    let is_in_service = |node: &Node| !node.drained && !node.is_unverified;
    let needs_standard = peers.is_empty() && !judged.iter().all(is_in_service);
    let judged = judged.into_iter().map(|node| Subject {
        sets_standard: needs_standard && is_in_service(&node),
        ..Subject::new(node, false)
    });
    let peers = peers.into_iter().take(PEERS).map(|node| Subject::new(node, true));
    Ok(Chosen { subjects: judged.chain(peers).collect(), busy_peers })
}

/// Whether it can take a test, and runs nothing but `own_jobs`.
pub fn is_idle(node: &Node, own_jobs: &BTreeSet<u64>) -> bool {
    matches!(node.state(), NodeState::Ready | NodeState::Drained | NodeState::Unverified)
        && node.jobs.iter().all(|job| own_jobs.contains(job))
}

impl Subject {
    fn new(node: Node, is_peer: bool) -> Self {
        Self {
            hardware: node.hardware.unwrap_or_default(),
            is_peer,
            sets_standard: is_peer,
            is_drained: node.awaits_resume,
            is_unverified: node.is_unverified,
            has_failed_before: node.has_failed_verify,
            lacks_peers: false,
            has_run_a_job: false,
            is_out: false,
            tools: BTreeSet::new(),
            report: NodeReport { name: node.name, ..NodeReport::default() },
        }
    }

    pub fn name(&self) -> &str {
        &self.report.name
    }

    pub fn fabric_port(&self, index: usize) -> Option<&RdmaPort> {
        self.hardware.active_fabric_ports().nth(index)
    }

    /// Nodes that have failed may well agree with each other.
    pub fn can_be_standard(&self) -> bool {
        self.has_run_a_job && !self.is_out && !self.has_failed_before
    }

    /// `None` if it is to be let in, or is not new.
    pub fn why_not_admitted(
        &self,
        weaker_flag: Option<&str>,
        has_standard: bool,
    ) -> Option<String> {
        Some(match weaker_flag {
            _ if !self.is_unverified => return None,
            _ if !self.report.has_passed() => "it did not pass".into(),
            Some(flag) => format!("your `{flag}` may ask less than the pool's own test"),
            None if self.has_failed_before && (self.lacks_peers || !has_standard) => {
                "it failed before, and too few sound nodes were idle to compare it with".into()
            }
            None => return None,
        })
    }

    pub fn give_up(&mut self, why: &str) {
        self.is_out = true;
        self.report.inconclusive.push(format!("not tested: {why}"));
    }

    /// Takes it out if it cannot run jobs now. `node` is how the scheduler has it, if at all.
    pub fn update(&mut self, node: Option<&Node>, pool: &Pool, own_jobs: &BTreeSet<u64>) {
        let Some(node) = node.filter(|node| node.pool == pool.name) else {
            return self.give_up("it has left the pool");
        };
        // A node that was still starting had yet to report all of its hardware.
        self.hardware = node.hardware.clone().unwrap_or_default();
        if self.has_run_a_job {
            self.report.versions.extend(versions::of_node(node));
        }
        let is_mounted = |storage: &str| {
            pool.mounts.values().any(|mount| mount.split(['/', ':']).next() == Some(storage))
        };
        let findings = node.findings.iter().filter(|it| it.check != Finding::EVICTION);
        let faults = node.storage_faults.iter().filter(|fault| is_mounted(&fault.storage));
        let mut faults = findings.map(|it| &it.detail).chain(faults.map(|it| &it.detail));
        let fault =
            faults.next().or((node.state() == NodeState::Unhealthy).then_some(&node.reason));
        if matches!(node.state(), NodeState::Lost | NodeState::Off) {
            self.give_up(&format!("it is {}", word(node.state())));
        } else if fault.is_some()
            && matches!(node.state(), NodeState::Starting | NodeState::Preparing)
        {
            self.give_up(&format!("it is still {}", word(node.state())));
        } else if let Some(fault) = fault.filter(|_| self.is_unverified) {
            // The fault may pass, and a failure would keep the node out for good.
            self.give_up(&format!("it is unhealthy: {fault}"));
        } else if let Some(fault) = fault {
            self.is_out = true;
            self.report.failures.push(format!("unhealthy: {fault}"));
        } else if node.findings.iter().any(|it| it.check == Finding::EVICTION) {
            self.give_up("its cloud is taking it back");
        } else if self.is_peer && (node.state() != NodeState::Ready || !is_idle(node, own_jobs)) {
            self.is_out = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ranq_proto::v1::StorageFault;

    #[test]
    fn a_fault_fails_only_a_node_that_is_neither_new_nor_preparing() {
        let pool = Pool { mounts: [("/data".into(), "nfs".into())].into(), ..Pool::default() };
        let sick = Node { findings: vec![Finding::default()], ..Node::default() };
        let fault = StorageFault { storage: "nfs".into(), ..StorageFault::default() };
        let unmounted = Node { storage_faults: vec![fault], ..Node::default() };
        for (node, state, is_unverified, fails) in [
            (&sick, NodeState::Unhealthy, false, true),
            (&sick, NodeState::Unhealthy, true, false),
            (&sick, NodeState::Preparing, false, false),
            (&unmounted, NodeState::Ready, false, true),
            (&unmounted, NodeState::Unverified, true, false),
        ] {
            let node = Node { state: state.into(), is_unverified, ..node.clone() };
            let mut subject = Subject::new(node.clone(), false);
            subject.update(Some(&node), &pool, &BTreeSet::new());
            assert!(!subject.report.has_passed());
            assert_eq!(subject.report.has_failed(), fails, "{node:?}");
        }
    }

    #[test]
    fn a_node_that_failed_before_is_admitted_only_beside_sound_ones() {
        for (has_failed_verify, lacks_peers, has_standard, is_admitted) in [
            (false, true, false, true),
            (true, false, true, true),
            (true, true, true, false),
            (true, false, false, false),
        ] {
            let node = Node { is_unverified: true, has_failed_verify, ..Node::default() };
            let subject = Subject { lacks_peers, ..Subject::new(node, false) };
            assert_eq!(subject.why_not_admitted(None, has_standard).is_none(), is_admitted);
        }
    }
}
