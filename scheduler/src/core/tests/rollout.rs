//! A pool's new settings go to one node, and then to batches.

use super::{fleet::MINUTE, *};
use ranq_proto::v1::{EventKind, NodeChange};

#[test]
fn a_bad_change_costs_one_node_and_the_old_file_brings_it_back() {
    for bad in [
        "prep: bad",
        "prep: old, checks: [{name: a, command: bad, every: 1h}]",
        "prep: old, checks: [{name: a, command: bad, before: job}]",
        "prep: old, mounts: {data: bad}",
    ] {
        let mut rig = Rig::new(4);
        rig.add_folder("bad");
        rig.change("prep: old");
        rig.change(bad);
        rig.pass(10_000);
        let rollout = rig.pool().rollout.unwrap();
        assert_eq!((rig.ready(), &*rollout.failed_nodes), (3, &["n0".to_owned()][..]), "{bad}");
        assert_eq!(rig.told(EventKind::RolloutStopped).len(), 1);
        let job = rig.submit("nodes: 3");
        assert!(rig.is_running(job), "{bad}");

        rig.change("prep: old");
        assert_eq!((rig.ready(), rig.pool().rollout), (4, None), "{bad}");
        assert_eq!(rig.behaviour("n1").preps, ["old"]);
        let again: &[_] = if bad == "prep: bad" { &["old", "bad", "old"] } else { &["old"] };
        assert_eq!(rig.behaviour("n0").preps, again);
    }
}

#[test]
fn one_node_goes_first_and_then_a_tenth_at_a_time_across_a_restart() {
    let mut rig = Rig::new(20);
    rig.agents.values_mut().for_each(|agent| agent.behaviour.is_slow = true);
    rig.change("prep: new");
    assert_eq!(rig.with_prep("new"), ["n0"]);
    rig.behaviour("n0").is_slow = false;
    rig.reconnect("n0");
    assert_eq!((rig.with_prep("new"), rig.ready()), (vec!["n0", "n1", "n10"], 18));

    rig.restart();
    rig.pass(20_000);
    let names = Vec::from_iter(rig.agents.keys().cloned());
    names.iter().rev().for_each(|node| rig.connect(node));
    assert_eq!((rig.with_prep("new"), rig.ready()), (vec!["n0", "n1", "n10"], 18));
    rig.agents.values_mut().for_each(|agent| agent.behaviour.is_slow = false);
    names.iter().for_each(|node| rig.reconnect(node));
    assert_eq!((rig.with_prep("new").len(), rig.ready(), rig.pool().rollout), (20, 20, None));
}

#[test]
fn a_busy_node_finishes_its_jobs_and_one_that_falls_idle_takes_its_place() {
    let mut rig = Rig::new(3);
    let jobs = [(); 3].map(|()| rig.submit("gpus: 4"));
    rig.change("prep: new");
    let next = rig.submit("gpus: 4");
    assert_eq!(rig.pool().rollout.unwrap().detail, "n0 waits for its jobs to end");
    assert!(rig.view(next).reason.ends_with("1 being changed by a rollout, 2 busy"));
    assert!(rig.why(next).details.iter().any(|line| line.contains("has 0 of 3 nodes done")));
    assert!(rig.with_prep("new").is_empty());

    rig.finish(jobs[2]);
    rig.roll();
    assert_eq!((rig.with_prep("new"), rig.nodes_of(next)), (vec!["n2"], vec!["n2".into()]));
    for job in &jobs[..2] {
        rig.finish(*job);
        rig.roll();
    }
    assert_eq!(rig.pool().rollout, None);
    assert!(jobs.iter().all(|job| rig.state(*job) == JobState::Succeeded));

    // A check that runs beside jobs in any case need not wait for them.
    rig.change("prep: new, checks: [{name: a, command: x, every: 1m}]");
    assert!(rig.is_running(next) && rig.pool().rollout.is_none());
}

#[test]
fn nodes_that_are_out_of_service_are_no_proof_no_failure_and_no_obstacle() {
    let mut rig = Rig::new(5);
    rig.disconnect("n0");
    rig.drain("n1");
    rig.behaviour("n2").is_broken = true;
    rig.reconnect("n2");
    rig.change("prep: bad");
    assert_eq!(rig.with_prep("bad"), ["n3"]);

    // The node that has failed tries the next file too, so a second slip costs no second node.
    rig.behaviour("n1").is_odd = true;
    rig.change("prep: bad, expect: {gpus: 1}");
    assert_eq!(rig.with_prep("bad"), ["n3"]);
    rig.change("prep: good");
    assert_eq!(rig.with_prep("good"), ["n1", "n2", "n3", "n4"]);
    assert!(!rig.pool().rollout.unwrap().stopped);
    rig.pass(LEASE_MS + MARGIN_MS + 2000);
    assert_eq!(rig.pool().rollout, None);
    rig.connect("n0");
    assert_eq!(rig.behaviour("n0").preps, ["good"]);
}

#[test]
fn a_pool_with_no_node_in_service_still_tries_one_first() {
    let mut rig = Rig::new(3);
    ["n0", "n1", "n2"].iter().for_each(|node| rig.drain(node));
    rig.change("prep: bad");
    assert_eq!(rig.with_prep("bad"), ["n0"]);

    // An empty pool has nothing to lose, and a pool whose nodes all fail can be mended.
    let mut rig = Rig::new(0);
    rig.change("prep: bad");
    assert_eq!(rig.pool().rollout, None);
    for node in ["n0", "n1", "n2"] {
        reactor::on_join(&mut rig.core, node, "default", node).unwrap();
        rig.connect(node);
    }
    assert_eq!(rig.ready(), 0);
    rig.change("prep: good");
    assert_eq!((rig.ready(), rig.pool().rollout), (3, None));

    // Nodes that are all lost must not all meet an untried file when they return.
    ["n0", "n1", "n2"].iter().for_each(|node| rig.disconnect(node));
    rig.change("prep: good, checks: [{name: a, command: bad, every: 1m}]");
    rig.pass(3 * MINUTE);
    ["n0", "n1", "n2"].iter().for_each(|node| rig.reconnect(node));
    assert_eq!(rig.ready(), 2);
}

#[test]
fn an_odd_node_is_left_behind_and_a_newcomer_gets_only_what_is_proven() {
    let mut rig = Rig::new(3);
    let join = |rig: &mut Rig, node| {
        reactor::on_join(&mut rig.core, node, "default", node).unwrap();
        rig.connect(node);
        rig.behaviour(node).preps.clone()
    };
    rig.change("prep: old");
    (rig.behaviour("n0").is_odd, rig.behaviour("n2").is_slow) = (true, true);
    rig.change("prep: new");
    assert_eq!(join(&mut rig, "n3"), ["old"]);
    rig.resume();
    // The rollout stays open for n2, which is still at its old prep.
    assert_eq!(rig.with_prep("new"), ["n0", "n1", "n3"]);
    assert_eq!(join(&mut rig, "n4"), ["new"]);
    assert!(reactor::on_resume_rollouts(&mut rig.core, "default").is_err());
}

#[test]
fn a_prep_may_reboot_its_node_but_one_that_cuts_it_off_stops_the_rollout() {
    let mut rig = Rig::new(3);
    (rig.behaviour("n0").is_slow, rig.behaviour("n1").is_slow) = (true, true);
    rig.change("prep: new, reboot_time_limit: 1m");
    rig.disconnect("n0");
    rig.pass(MINUTE - 4000);
    rig.behaviour("n0").is_slow = false;
    rig.boot("n0");
    rig.disconnect("n1");
    rig.pass(MINUTE + 4000);
    assert_eq!(rig.pool().rollout.unwrap().detail, "n1 was lost, and did not come back within 1m");
    assert_eq!(rig.with_prep("new"), ["n0", "n1"]);
}

#[test]
fn a_job_gets_a_new_mount_only_where_it_is() {
    let mut rig = Rig::new(2);
    rig.add_folder("data");
    let mounts = |rig: &Rig, node, job| rig.held(node, job).unwrap().0.mounts.len();
    rig.behaviour("n0").is_slow = true;
    rig.change("prep: new, mounts: {data: data}");
    let [named, plain] = ["env: {D: $RANQ_MOUNT_DATA}", ""].map(|fields| rig.submit(fields));
    assert!(rig.view(plain).reason.ends_with("1 without the pool's new mounts"));

    // After a stop the old nodes must stay of use.
    (rig.behaviour("n0").is_slow, rig.behaviour("n0").is_odd) = (false, true);
    rig.reconnect("n0");
    assert_eq!((mounts(&rig, "n1", plain), rig.is_running(named)), (0, false));
    rig.finish(plain);
    rig.resume();
    assert_eq!(mounts(&rig, "n1", named), 1);
}

/// Whatever else happens, a bad prep runs on one node that was well, and no prep under a job.
#[test]
fn seeded_histories_keep_a_bad_prep_to_one_node() {
    for seed in 0..20 {
        let (mut rig, mut random) = (Rig::new(5), fastrand::Rng::with_seed(seed));
        let (mut jobs, mut is_bad) = (Vec::new(), false);
        let has_bad = |agent: &Agent| agent.behaviour.preps.last().is_some_and(|it| it == "bad");
        let mut spoilt_before = 0;
        for step in 0..60 {
            let node = format!("n{}", random.u8(..5));
            let before = Vec::from_iter(rig.agents.values().map(|it| it.behaviour.preps.len()));
            match random.u8(..10) {
                0 if !is_bad => {
                    spoilt_before = rig.agents.values().filter(|it| has_bad(it)).count();
                    is_bad = true;
                    rig.set_pool(&format!("prep: bad, prep_retries: {step}, rollout_batch: 2"));
                }
                1 => {
                    is_bad = false;
                    rig.set_pool(&format!("prep: good{}, rollout_batch: 2", random.u8(..2)));
                }
                2 => jobs.push(rig.submit("gpus: 4")),
                3 if !jobs.is_empty() => rig.finish(jobs.remove(0)),
                4 => rig.disconnect(&node),
                5 | 6 if rig.agents[&node].session.is_none() => rig.connect(&node),
                7 if random.u8(..4) == 0 => rig.restart(),
                8 => rig.pass(4000),
                _ => rig.settle(),
            }
            let spoilt = rig.agents.values().filter(|it| has_bad(it)).count();
            assert!(!is_bad || spoilt <= spoilt_before + 1, "seed {seed}, step {step}");
            for ((name, agent), before) in rig.agents.iter().zip(before) {
                let has_begun = agent.behaviour.preps.len() > before;
                let is_on_trial = rig.core.tables.nodes.get(name).unwrap().step().is_some();
                assert!(!(has_begun && is_on_trial) || agent.held.is_empty(), "seed {seed}");
            }
        }
    }
}

#[test]
fn nodes_that_are_behind_keep_a_mount_that_is_renamed_or_removed() {
    for new in ["", "mounts: {renamed: data}"] {
        let mut rig = Rig::new(2);
        rig.add_folder("data");
        rig.change("mounts: {data: data}");
        rig.change(&format!("prep: bad, {new}"));
        let job = rig.submit("");
        let mounts = &rig.held("n1", job).unwrap().0.mounts;
        assert_eq!(Vec::from_iter(mounts.keys()), ["RANQ_MOUNT_DATA"], "{new}");
    }
}

#[test]
fn a_bad_prep_stops_at_one_node_though_all_fail_their_checks() {
    let mut rig = Rig::new(3);
    rig.change("prep: old");
    for node in ["n0", "n1", "n2"] {
        rig.behaviour(node).is_broken = true;
        rig.reconnect(node);
    }
    rig.change("prep: bad");
    assert_eq!((rig.with_prep("bad"), rig.pool().rollout.unwrap().stopped), (vec!["n0"], true));
    rig.behaviour("n0").is_odd = true;
    rig.change("prep: old");
    assert_eq!(rig.pool().rollout, None);
}

#[test]
fn a_trial_fails_if_its_node_is_taken_away() {
    for how in ["was removed", "was replaced", "was revoked", "is unhealthy"] {
        let mut rig = Rig::new(3);
        let admin = rig.caller(ADMIN);
        let other = ranq_spec::Pool { name: "other".into(), ..Default::default() };
        reactor::on_apply_pool(&mut rig.core, other, &admin).unwrap();
        rig.behaviour("n0").is_slow = true;
        rig.change("prep: bad, reboot_time_limit: 3m");
        rig.disconnect("n0");
        rig.pass(2 * MINUTE);
        rig.behaviour("n0").is_slow = false;
        let core = &mut rig.core;
        match how {
            "was removed" => reactor::on_node_change(core, "n0", NodeChange::Remove, String::new()),
            "was replaced" => reactor::on_join(core, "n0", "default", "another key"),
            "was revoked" => reactor::on_revoke_node(core, "n0", "stolen".into()),
            _ => reactor::on_move_node(core, "n0", "other"),
        }
        .unwrap();
        if ["was replaced", "is unhealthy"].contains(&how) {
            rig.connect("n0");
        }
        rig.pass(2 * MINUTE);
        let rollout = rig.pool().rollout.unwrap();
        assert!(rollout.stopped && rollout.detail.starts_with(&format!("n0 {how}")), "{rollout:?}");
        assert_eq!(rig.with_prep("bad"), ["n0"], "{how}");
    }
}

#[test]
fn a_prep_that_reboots_its_node_every_time_stops_the_rollout() {
    let mut rig = Rig::new(2);
    rig.behaviour("n0").is_slow = true;
    rig.change("prep: new");
    (0..3).for_each(|_| rig.boot("n0"));
    assert!(!rig.pool().rollout.unwrap().stopped);
    rig.restart();
    rig.connect("n1");
    rig.boot("n0");
    assert!(rig.pool().rollout.unwrap().detail.starts_with("n0 rebooted 4 times"));
    assert_eq!(rig.with_prep("new"), ["n0"]);
}

#[test]
fn a_lower_limit_on_the_prep_is_tried_like_a_new_prep() {
    for (field, lower, higher) in [("prep_time_limit", "1s", "9h"), ("prep_retries", "0", "9")] {
        let mut rig = Rig::new(2);
        rig.change("prep: a");
        rig.change(&format!("prep: a, {field}: {higher}"));
        let job = rig.submit("nodes: 2");
        rig.change(&format!("prep: a, {field}: {lower}"));
        assert_eq!(rig.behaviour("n0").preps, ["a"]);
        rig.finish(job);
        rig.roll();
        assert_eq!((rig.pool().rollout, rig.ready()), (None, 2));
        assert_eq!(rig.behaviour("n0").preps, ["a", "a"], "{field}");
    }
}

#[test]
fn no_vm_is_kept_on_for_a_job_that_waits_for_a_stopped_mount() {
    let power = format!("power: {{nodes: 'n[0-2]', idle: 1m, {}}}", power::SWITCHED);
    let mut rig = Rig::new(0);
    rig.add_folder("bad");
    rig.change(&power);
    let first = rig.submit("nodes: 2");
    rig.obey_for(10_000);
    rig.finish(first);
    rig.change(&format!("{power}, mounts: {{data: bad}}"));
    let job = rig.submit("env: {D: $RANQ_MOUNT_DATA}");
    rig.obey_for(3 * MINUTE);
    for _ in 0..60 {
        rig.obey_for(MINUTE);
        assert_eq!((rig.nodes_on(), rig.is_running(job)), (0, false));
    }
    let plain = rig.submit("nodes: 2");
    rig.obey_for(10_000);
    assert!(rig.is_running(plain));
}

#[test]
fn a_pool_that_is_all_drained_still_goes_in_batches_and_stops() {
    for is_window in [true, false] {
        let mut rig = Rig::new(4);
        if is_window {
            rig.plan(&[], 0, 3600);
        } else {
            ["n0", "n1", "n2", "n3"].iter().for_each(|node| rig.drain(node));
        }
        rig.behaviour("n1").is_odd = true;
        rig.change("prep: new");
        assert_eq!(rig.with_prep("new"), ["n0", "n1"]);
        assert!(rig.pool().rollout.unwrap().stopped);
    }
}

#[test]
fn a_move_waits_for_an_ordered_reboot_and_for_a_running_prep() {
    let start = || {
        let mut rig = Rig::new(2);
        let other = ranq_spec::Pool { name: "other".into(), ..Default::default() };
        let admin = rig.caller(ADMIN);
        reactor::on_apply_pool(&mut rig.core, other, &admin).unwrap();
        rig
    };
    let moved = |rig: &mut Rig| {
        reactor::on_move_node(&mut rig.core, "n1", "other").unwrap();
        rig.roll();
        rig.node("n1").pool == "other"
    };

    let mut rig = start();
    rig.reboot_all().unwrap();
    assert!(!moved(&mut rig));
    rig.boot("n0");
    assert_eq!(rig.told_to_reboot(), ["n1"]);
    rig.boot("n1");
    assert_eq!(rig.node("n1").pool, "other");

    // A drained node gets the prep with no turn.
    let mut rig = start();
    rig.drain("n1");
    rig.behaviour("n1").is_slow = true;
    rig.change("prep: new");
    assert!(!moved(&mut rig));
    rig.behaviour("n1").is_slow = false;
    rig.reconnect("n1");
    assert_eq!(rig.node("n1").pool, "other");
}
