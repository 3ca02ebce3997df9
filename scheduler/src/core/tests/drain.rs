//! A drain beside a node's state, and its events.

use super::*;
use v1::{
    EventKind::{self, *},
    Finding, NodeChange, NodeState,
};

impl Rig {
    fn order(&mut self, change: NodeChange, reason: &str) {
        reactor::on_node_change(&mut self.core, "n0", change, reason.into()).unwrap();
        self.settle();
    }

    fn set_failing(&mut self, checks: &[&str]) {
        let finding =
            |it: &&str| Finding { check: (*it).into(), detail: (*it).into(), ..Finding::default() };
        let status = v1::NodeStatus {
            hardware: Some(self.agents["n0"].hardware.clone()),
            rules_revision: self.core.tables.node("n0").unwrap().live.wanted_rules.clone(),
            findings: checks.iter().map(finding).collect(),
            ..Default::default()
        };
        reactor::on_status(&mut self.core, "n0", self.agents["n0"].session.unwrap(), status);
        self.settle();
    }

    /// Each with whether the node was drained.
    fn node_events(&self, seen: &mut u64) -> Vec<(EventKind, bool)> {
        let events = self.whole_events(seen).into_iter().filter(|event| event.job.is_none());
        events.map(|event| (event.kind(), event.drained)).collect()
    }

    fn come_back(&mut self) {
        self.restart();
        self.pass(2_000);
        self.connect("n0");
    }
}

#[test]
fn a_drained_node_is_told_of_as_empty_once_whenever_the_scheduler_restarts() {
    let mut rig = Rig::new(1);
    let jobs = ["gpus: 1"; 2].map(|fields| rig.submit(fields));
    let seen = &mut rig.core.last_event();
    rig.order(NodeChange::Drain, "fan");
    rig.finish(jobs[0]);
    rig.come_back();
    assert_eq!(rig.node_events(seen), [(NodeDrained, true)]);
    rig.finish(jobs[1]);
    assert_eq!(rig.node_events(seen), [(NodeEmpty, true)]);
    rig.come_back();
    rig.order(NodeChange::Drain, "fan");
    assert_eq!(rig.node_events(seen), []);
    rig.order(NodeChange::Drain, "two fans");
    assert_eq!(rig.node_events(seen), [(NodeDrained, true)]);

    rig.order(NodeChange::Resume, "");
    rig.order(NodeChange::Drain, "disk");
    assert_eq!(rig.node_events(seen), [(NodeReady, false), (NodeDrained, true), (NodeEmpty, true)]);
}

#[test]
fn a_fault_shows_beside_a_drain_and_is_told_again_when_the_drain_ends() {
    let mut rig = Rig::new(1);
    let seen = &mut rig.core.last_event();
    rig.set_failing(&["gpu_xid"]);
    rig.order(NodeChange::Drain, "repair");
    let told = [(NodeUnhealthy, false), (NodeDrained, true), (NodeEmpty, true)];
    assert_eq!(rig.node_events(seen), told);
    let (node, job) = (rig.node("n0"), rig.submit("gpus: 1"));
    assert_eq!((node.state(), node.reasons()), (NodeState::Unhealthy, "gpu_xid; repair".into()));
    assert!(rig.view(job).reason.ends_with(": 1 unhealthy and drained"));

    rig.set_failing(&[]);
    assert_eq!((rig.node("n0").state(), rig.state(job)), (NodeState::Drained, JobState::Queued));
    rig.disconnect("n0");
    rig.pass(LEASE_MS + MARGIN_MS);
    assert_eq!(rig.node_events(seen), [(NodeDrained, true), (NodeLost, true), (NodeGivenUp, true)]);
    rig.order(NodeChange::Resume, "");
    assert_eq!(rig.node_events(seen), [(NodeGivenUp, false)]);
}

#[test]
fn an_eviction_is_a_drain_only_until_the_node_has_gone() {
    let mut rig = Rig::new(1);
    let seen = &mut rig.core.last_event();
    rig.set_failing(&[Finding::EVICTION]);
    assert_eq!(rig.node("n0").state_and_drain(), "ready,drained");
    rig.disconnect("n0");
    assert_eq!(rig.node("n0").state_and_drain(), "lost");
    assert_eq!(rig.node_events(seen), [(NodeDrained, true), (NodeLost, false)]);
}

#[test]
fn a_machine_that_replaces_a_drained_one_is_drained_and_not_told_of_as_empty_again() {
    let mut rig = Rig::new(1);
    rig.order(NodeChange::Drain, "replace");
    rig.disconnect("n0");
    rig.pass(LEASE_MS + MARGIN_MS);
    let seen = &mut rig.core.last_event();
    reactor::on_join(&mut rig.core, "n0", "default", "another key").unwrap();
    rig.connect("n0");
    assert_eq!(rig.node_events(seen), [(NodeJoined, true), (NodeDrained, true)]);
}
