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
    reactor::on_report(&mut rig.core, "n1", rig.agents["n1"].session.unwrap(), late);
    assert_eq!(rig.view(job), before);
}

#[test]
fn silence_loses_a_node_but_a_frozen_scheduler_does_not() {
    let mut rig = Rig::new(1);
    rig.now += 10 * LEASE_MS;
    rig.core.set_time(Time(rig.now));
    reactor::on_tick(&mut rig.core);
    assert_eq!(rig.node("n0").state(), v1::NodeState::Ready);
    rig.agents.clear();
    rig.pass(10_000);
    assert_eq!(rig.node("n0").reason, "no heartbeat for 10s");
}

#[test]
fn keep_is_never_retried_unasked_but_can_be_cancelled() {
    let mut rig = Rig::new(2);
    let job = rig.submit("on_lost: keep");
    rig.disconnect("n0");
    rig.pass(10 * LEASE_MS);
    assert_eq!(
        (rig.view(job).attempts.len(), &*rig.view(job).reason),
        (1, "node n0 is out of reach, and has until its lease ends")
    );
    reactor::on_cancel(&mut rig.core, job, "ada");
    rig.pass(1);
    assert_eq!(rig.state(job), JobState::Cancelled);
}

#[test]
fn a_name_is_taken_over_only_once_its_holder_is_long_lost() {
    let mut rig = Rig::new(1);
    assert!(reactor::on_join(&mut rig.core, "n0", "default", "other key").is_err());
    rig.disconnect("n0");
    assert!(reactor::on_join(&mut rig.core, "n0", "default", "other key").is_err());
    rig.pass(LEASE_MS + MARGIN_MS);
    reactor::on_join(&mut rig.core, "n0", "default", "other key").unwrap();
    assert!(crate::core::policy::access::authenticate_node(&rig.core.tables, "n0", "n0").is_err());
}

/// The scheduler stops cleanly under a job on `n0`.
fn stop_under_a_job() -> (Rig, JobId) {
    let mut rig = Rig::new(1);
    let job = rig.submit("");
    reactor::on_stop(&mut rig.core);
    rig.settle();
    (rig, job)
}

#[test]
fn a_clean_stop_extends_leases_whatever_the_next_schedulers_clock_shows() {
    for jump_ms in [0, -900_000, 86_400_000] {
        let (mut rig, job) = stop_under_a_job();
        assert_eq!(rig.agents["n0"].lease_until, rig.now + 30 * 60_000);
        rig.now += jump_ms;
        rig.restart();
        rig.pass(30 * 60_000);
        assert_eq!(rig.state(job), JobState::Preparing);
        rig.pass(MARGIN_MS);
        assert_eq!(rig.state(job), JobState::Queued);
    }
}

#[test]
fn a_long_lease_is_remembered_until_the_node_says_that_it_has_a_short_one() {
    for (lease_left_ms, state) in [(1_700_000, JobState::Preparing), (50_000, JobState::Queued)] {
        let (mut rig, job) = stop_under_a_job();
        rig.restart();
        rig.agents.get_mut("n0").unwrap().lease_until = rig.now + lease_left_ms;
        rig.connect("n0");
        rig.restart();
        rig.pass(LEASE_MS + MARGIN_MS);
        assert_eq!(rig.state(job), state);
    }
}

#[test]
fn a_lease_from_before_it_was_shortened_outlasts_two_restarts() {
    let mut rig = Rig::new(1);
    let job = rig.submit("");
    for _ in 0..2 {
        rig.restart_with(Settings { lease: Millis(10_000), ..settings() });
    }
    rig.pass(LEASE_MS);
    assert_eq!(rig.state(job), JobState::Preparing);
    rig.pass(MARGIN_MS);
    assert_eq!(rig.state(job), JobState::Queued);
}

#[test]
fn nodes_that_vanish_together_get_one_more_lease_and_no_more() {
    let mut rig = Rig::new(4);
    let [returning, gone] = ["exclusive: true"; 2].map(|fields| rig.submit(fields));
    ["n0", "n1"].into_iter().for_each(|node| rig.disconnect(node));
    rig.pass(LEASE_MS + MARGIN_MS);
    let remark = "it gets one more lease, since 2 of 4 nodes fell silent together";
    assert_eq!(rig.node("n1").reason, format!("cut; {remark}"));
    assert_eq!(rig.view(gone).reason, format!("node n1 is out of reach; {remark}"));

    rig.connect("n0");
    rig.pass(LEASE_MS - 1);
    assert_eq!(rig.nodes_of(gone), ["n1"]);
    rig.pass(1);
    assert_eq!(
        (rig.nodes_of(returning), rig.nodes_of(gone)),
        (vec!["n0".into()], vec!["n3".into()])
    );
    assert_eq!(
        rig.view(gone).attempts[0].reason,
        "node n1 was out of reach for longer than its lease of 1m, \
         and one more since 2 of 4 nodes fell silent together"
    );
    assert_eq!(rig.node("n1").reason, "cut");
}

#[test]
fn a_minority_gets_no_more_time_nor_do_old_losses_count() {
    let mut rig = Rig::new(5);
    for lost in [&["n0", "n1"][..], &["n2"]] {
        let job = rig.submit("exclusive: true");
        assert_eq!(rig.nodes_of(job), lost[..1]);
        lost.iter().for_each(|node| rig.disconnect(node));
        rig.pass(LEASE_MS + MARGIN_MS);
        assert_eq!(rig.view(job).attempts.len(), 2);
        rig.finish(job);
    }
}

#[test]
fn a_mass_loss_is_seen_before_the_silent_connections_are_closed() {
    let mut rig = Rig::new(3);
    rig.restart_with(Settings { lease: Millis(4_000), ..settings() });
    ["n0", "n1", "n2"].into_iter().for_each(|node| rig.connect(node));
    let job = rig.submit("");
    rig.pass(2_000);
    rig.disconnect("n0");
    rig.agents.values_mut().for_each(|agent| agent.session = None);
    rig.pass(6_000);
    assert!(rig.view(job).reason.ends_with("3 of 3 nodes fell silent together"));
}

#[test]
fn revoked_nodes_wait_out_one_lease_and_their_keys_cannot_join_again() {
    let mut rig = Rig::new(3);
    let job = rig.submit("");
    // So many silent nodes would otherwise get one more lease.
    for name in ["n0", "n1"] {
        reactor::on_revoke_node(&mut rig.core, name, "it was stolen".into()).unwrap();
    }
    rig.pass(LEASE_MS + MARGIN_MS - 1);
    assert_eq!(rig.nodes_of(job), ["n0"]);
    rig.pass(1);
    assert_eq!(rig.nodes_of(job), ["n2"]);
    rig.restart();
    let refusal = reactor::on_join(&mut rig.core, "n0", "default", "n0").unwrap_err();
    assert_eq!(refusal.to_string(), "node n0 is shut out: it was stolen");
}

#[test]
fn an_agent_that_cannot_renew_keeps_the_old_ca_from_being_retired() {
    let mut rig = Rig::new(1);
    rig.rotate_ca();
    rig.settle();
    let stragglers = crate::core::view::ca::stragglers(&rig.core.tables);
    assert_eq!(stragglers[0].reason, "its agent is too old; upgrade it");
    assert!(reactor::on_retire_ca(&mut rig.core, false).is_err());
    assert_eq!(reactor::on_retire_ca(&mut rig.core, true), Ok(1));
    rig.settle();
    assert_eq!(rig.node("n0").reason, "shut out: its CA was retired");
}
