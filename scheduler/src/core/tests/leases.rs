use super::*;

#[test]
fn a_lost_node_is_given_up_only_after_its_lease_and_costs_no_retry() {
    let mut rig = Rig::new(3);
    let job = rig.submit("nodes: 2");
    rig.disconnect("n1");
    rig.pass(LEASE_MS + MARGIN_MS - 1);
    assert_eq!(rig.held("n0", job).unwrap().1, Goal::Prepare);
    rig.pass(1);
    assert_eq!(rig.held("n0", job).unwrap().1, Goal::Stop);
    rig.finish(job);
    assert_eq!(rig.nodes_of(job), ["n0", "n2"]);
    assert_eq!(
        rig.view(job).attempts[0].reason,
        "node n1 was out of reach for longer than its lease of 1m"
    );

    let stale = rig.agents["n1"].held.keys().next().copied();
    rig.connect("n1");
    assert!(rig.agents["n1"].held.is_empty());
    let before = rig.view(job);
    let late = Report { id: stale, phase: Phase::Done.into(), ..Report::default() };
    rig.core.reported("n1", rig.agents["n1"].session.unwrap(), late);
    assert_eq!(rig.view(job), before);
}

#[test]
fn silence_loses_a_node_but_a_frozen_scheduler_does_not() {
    let mut rig = Rig::new(1);
    rig.now += 10 * LEASE_MS;
    rig.core.set_time(rig.now);
    rig.core.tick();
    assert_eq!(rig.core.node("n0").unwrap().view().state(), v1::NodeState::Ready);
    rig.agents.clear();
    rig.pass(10_000);
    assert_eq!(rig.core.node("n0").unwrap().view().reason, "no heartbeat for 10s");
}

#[test]
fn a_clean_stop_extends_leases_across_the_restart() {
    let mut rig = Rig::new(1);
    let job = rig.submit("");
    rig.core.stopping();
    rig.settle();
    assert_eq!(rig.agents["n0"].lease_until, rig.now + 30 * 60_000);
    rig.restart();
    rig.pass(30 * 60_000);
    assert_eq!(rig.state(job), JobState::Preparing);
    rig.pass(MARGIN_MS);
    assert_eq!(rig.state(job), JobState::Queued);
}

#[test]
fn keep_is_never_retried_unasked_but_can_be_cancelled() {
    let mut rig = Rig::new(2);
    let job = rig.submit("on_lost: keep");
    rig.disconnect("n0");
    rig.pass(10 * LEASE_MS);
    assert_eq!(
        (rig.view(job).attempts.len(), &*rig.view(job).reason),
        (1, "node n0 is out of reach")
    );
    rig.core.cancel(job, "ada");
    rig.pass(1);
    assert_eq!(rig.state(job), JobState::Cancelled);
}

#[test]
fn a_name_is_taken_over_only_once_its_holder_is_long_lost() {
    let mut rig = Rig::new(1);
    assert!(rig.core.join("n0", "default".into(), "other key".into()).is_err());
    rig.disconnect("n0");
    assert!(rig.core.join("n0", "default".into(), "other key".into()).is_err());
    rig.pass(LEASE_MS + MARGIN_MS);
    rig.core.join("n0", "default".into(), "other key".into()).unwrap();
    assert!(rig.core.authenticate_node("n0", "n0").is_err());
}
