//! Jobs on drained nodes, and new nodes that must pass `ranq pool verify`.

use super::*;
use crate::core::policy::verification;
use ranq_proto::v1::{EventKind, NodeChange, NodeState};

impl Rig {
    fn join_anew(&mut self, name: &str) {
        reactor::on_join(&mut self.core, name, "default", name).unwrap();
        self.connect(name);
    }

    fn tell_of(&mut self, name: &str, change: NodeChange) {
        reactor::on_node_change(&mut self.core, name, change, "it is slow".into()).unwrap();
        self.settle();
    }

    fn due_for_tests(&self) -> Vec<&str> {
        let due = verification::due(&self.core.tables);
        due.into_values().flatten().map(|node| &*node.name).collect()
    }
}

#[test]
fn only_an_admins_job_runs_on_a_drained_node_and_only_on_one_that_it_names() {
    let mut rig = Rig::new(3);
    rig.set_pool("limits: {gpus: 1}");
    ["n0", "n1"].into_iter().for_each(|node| rig.tell_of(node, NodeChange::Drain));
    let fields = "nodes: 2, exclusive: true, on_nodes: n1, on_drained: true";
    assert!(matches!(rig.submit_list("ada", &[fields]), Err(Refusal::Forbidden(_))));
    let plain = rig.submit_as(ADMIN, "on_nodes: n1");
    let test = rig.submit_as(ADMIN, fields);
    assert_eq!(rig.nodes_of(test), ["n1", "n2"]);
    let next = rig.submit_as(ADMIN, "on_nodes: n1, on_drained: true");
    assert!(rig.view(next).reason.ends_with("1 busy"), "{}", rig.view(next).reason);
    rig.finish(test);
    assert!(rig.is_running(next) && !rig.is_running(plain));

    let own = rig.submit("on_nodes: n1");
    let change = || serde_json::json!({"on_drained": true});
    assert!(matches!(rig.update("ada", own, change()), Err(Refusal::Forbidden(_))));
    rig.update(ADMIN, own, change()).unwrap();
    assert!(rig.is_running(own));
    rig.end(own.task(0).attempt(1), 1);
    assert!(matches!(rig.retry(own), Err(Refusal::Forbidden(_))));
}

#[test]
fn a_new_node_takes_no_job_until_it_is_admitted() {
    let mut rig = Rig::new(1);
    rig.set_pool("verify_new_nodes: true");
    ["n1", "n2"].into_iter().for_each(|node| rig.join_anew(node));
    assert_eq!(rig.node("n0").state(), NodeState::Ready);
    let job = rig.submit("nodes: all");
    assert!(rig.view(job).reason.ends_with("1 free, 2 unverified"), "{}", rig.view(job).reason);
    assert!(rig.due_for_tests().is_empty());
    rig.pass(6000);
    assert_eq!(rig.due_for_tests(), ["n1", "n2"]);

    rig.tell_of("n1", NodeChange::Reject);
    rig.tell_of("n1", NodeChange::Defer);
    rig.tell_of("n1", NodeChange::Resume);
    rig.restart();
    ["n0", "n1", "n2"].into_iter().for_each(|node| rig.connect(node));
    assert_eq!(rig.node("n1").reason, "it failed `pool verify`: it is slow");
    rig.pass(6000);
    assert_eq!(rig.due_for_tests(), ["n2"]);
    rig.tell_of("n2", NodeChange::Admit);
    assert_eq!(rig.nodes_of(job), ["n0", "n2"]);
    rig.tell_of("n2", NodeChange::Reject);
    assert_eq!(rig.node("n2").state(), NodeState::Ready);
}

#[test]
fn a_test_without_a_result_is_repeated_ever_later_and_only_a_failure_outlives_the_rule() {
    let mut rig = Rig::new(0);
    rig.set_pool("verify_new_nodes: true");
    ["n0", "n1"].into_iter().for_each(|node| rig.join_anew(node));
    rig.tell_of("n0", NodeChange::Reject);
    for minutes in [1, 2] {
        rig.tell_of("n1", NodeChange::Defer);
        rig.pass(minutes * 60_000 - 1000);
        assert!(rig.due_for_tests().is_empty());
        rig.pass(2000);
        assert_eq!(rig.due_for_tests(), ["n1"]);
    }
    rig.set_pool("verify_new_nodes: false");
    let states = ["n0", "n1"].map(|node| rig.node(node).state());
    assert_eq!(states, [NodeState::Unverified, NodeState::Ready]);
}

#[test]
fn the_wait_for_other_new_nodes_starts_when_the_first_can_be_tested() {
    let mut rig = Rig::new(0);
    rig.set_pool("verify_new_nodes: true");
    for name in ["n0", "n1", "n2"] {
        reactor::on_join(&mut rig.core, name, "default", name).unwrap();
    }
    // An admin's run of the whole pool does that to a node that is not ready.
    rig.tell_of("n1", NodeChange::Defer);
    rig.pass(6 * 60_000);
    ["n0", "n1"].into_iter().for_each(|node| rig.connect(node));
    rig.pass(5 * 60_000 - 1000);
    assert!(rig.due_for_tests().is_empty());
    rig.pass(2000);
    assert_eq!(rig.due_for_tests(), ["n0", "n1"]);
}

#[test]
fn a_node_that_failed_while_it_was_drained_is_told_of_when_it_is_resumed() {
    let mut rig = Rig::new(0);
    rig.set_pool("verify_new_nodes: true");
    rig.join_anew("n0");
    rig.tell_of("n0", NodeChange::Drain);
    rig.tell_of("n0", NodeChange::Reject);
    let mut seen = 0;
    rig.events(&mut seen);
    rig.tell_of("n0", NodeChange::Resume);
    rig.pass(10_000);
    assert_eq!(rig.events(&mut seen), [EventKind::NodeUnhealthy]);
}
