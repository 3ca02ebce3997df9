//! Nodes reboot in turns, after their jobs.

use super::{fleet::MINUTE, *};
use ranq_proto::v1::{EventKind, NodeChange, NodeState};

#[test]
fn a_reboot_waits_for_jobs_keeps_a_drain_and_ends_with_a_new_boot_id() {
    let mut rig = Rig::new(4);
    let job = rig.submit("");
    rig.drain("n1");
    rig.change("rollout_batch: 3");
    rig.reboot_all().unwrap();
    assert_eq!(rig.told_to_reboot(), ["n1"]);

    // A new agent, or a new scheduler, is not a new boot.
    rig.restart();
    rig.behaviour("n1").is_told_to_reboot = false;
    ["n0", "n1", "n2", "n3"].iter().for_each(|node| rig.reconnect(node));
    assert_eq!(rig.told_to_reboot(), ["n1"]);
    rig.boot("n1");
    assert_eq!(rig.told_to_reboot(), ["n2", "n3"]);
    assert_eq!((rig.node("n0").state(), rig.is_running(job)), (NodeState::Drained, true));

    rig.disconnect("n2");
    rig.pass(2 * MINUTE);
    assert!(rig.told(EventKind::NodeGivenUp).iter().map(|it| it.drained).eq([true]));
    rig.finish(job);
    ["n0", "n2", "n3"].iter().for_each(|node| rig.boot(node));
    assert_eq!((rig.ready(), rig.pool().reboot, rig.told_to_reboot()), (3, None, vec![]));
    assert_eq!(rig.node("n1").drain_reason, "bad fan");
}

#[test]
fn a_reboot_stops_at_a_node_that_is_not_back_and_fit_and_can_be_called_off() {
    let mut rig = Rig::new(4);
    rig.behaviour("n3").lacks_reboot_command = true;
    rig.reconnect("n3");
    assert!(rig.reboot_all().unwrap_err().to_string().contains("n3 has no `--reboot-command`"));
    rig.disconnect("n3");
    assert_eq!(rig.reboot_all().unwrap(), ["n3"]);

    rig.behaviour("n0").is_broken = true;
    rig.boot("n0");
    assert_eq!(rig.pool().reboot.unwrap().detail, "n0 is unhealthy: gpu_xid");
    assert!(rig.told_to_reboot().is_empty() && rig.reboot_all().is_err());
    rig.resume();
    rig.disconnect("n1");
    rig.pass(21 * MINUTE);
    assert_eq!(rig.pool().reboot.unwrap().detail, "n1 did not come back within 20m");
    assert!(!rig.node("n1").drained);

    reactor::on_cancel_reboot(&mut rig.core, &["n2".into()]).unwrap();
    rig.roll();
    assert_eq!((rig.pool().reboot, rig.told_to_reboot()), (None, vec!["n1".into()]));
}

#[test]
fn a_reboot_that_never_came_stays_stopped_and_drains_its_node_if_it_may_yet_come() {
    let mut rig = Rig::new(1);
    let is_stopped = |rig: &Rig| rig.pool().reboot.is_some_and(|it| it.stopped);
    rig.change("reboot_time_limit: 1m");
    rig.reboot_all().unwrap();
    let session = rig.agents["n0"].session.unwrap();
    reactor::on_reboot_failed(&mut rig.core, "n0", session, "not allowed");
    rig.roll();
    assert_eq!((is_stopped(&rig), rig.ready()), (true, 1));

    rig.reboot_all().unwrap();
    rig.pass(MINUTE + 4000);
    rig.restart();
    rig.reconnect("n0");
    assert_eq!((is_stopped(&rig), rig.node("n0").state()), (true, NodeState::Drained));
    rig.boot("n0");
    assert_eq!((rig.pool().reboot, rig.ready()), (None, 1));

    rig.reboot_all().unwrap();
    rig.pass(MINUTE + 4000);
    reactor::on_node_change(&mut rig.core, "n0", NodeChange::Resume, String::new()).unwrap();
    rig.roll();
    assert_eq!((is_stopped(&rig), rig.ready()), (true, 1));
}

#[test]
fn transfers_keep_off_a_node_that_is_to_reboot() {
    let mut rig = Rig::new(2);
    let gateways = |rig: &Rig| {
        crate::core::policy::storage::gateways(&rig.core.tables, "data", "", None, &["n0".into()])
            .unwrap()
    };
    let job = rig.submit("on_nodes: [n0]");
    reactor::on_reboot(&mut rig.core, &["n0".into()]).unwrap();
    assert_eq!(gateways(&rig), ["n1"]);
    // With no other, it serves for as long as its jobs keep it up.
    rig.disconnect("n1");
    assert_eq!(gateways(&rig), ["n0"]);
    rig.finish(job);
    assert!(gateways(&rig).is_empty());
    rig.boot("n0");
    assert_eq!(gateways(&rig), ["n0"]);
}
