//! Who pays for a failure: the job, its node, or nobody.

use super::*;
use ranq_proto::v1::NodeState;

/// Runs the job to its end. It fails on the nodes that are `broken`.
fn run(rig: &mut Rig, job: JobId, broken: &[&str]) {
    for _ in 0..100 {
        for id in rig.attempts_of(job) {
            let fails = broken.iter().any(|&node| rig.agents[node].held.contains_key(&id));
            rig.end(id, fails.into());
        }
        if rig.state(job).has_ended() {
            return;
        }
        rig.pass(2000);
    }
    panic!("{:?}", rig.why(job));
}

#[test]
fn a_node_is_set_aside_if_what_fails_there_passes_elsewhere() {
    let mut rig = Rig::new(2);
    for _ in 0..3 {
        assert_eq!(rig.node("n0").state(), NodeState::Ready);
        let job = rig.submit("retries: 1");
        run(&mut rig, job, &["n0"]);
        assert_eq!(
            (rig.state(job), rig.nodes_of(job).concat()),
            (JobState::Succeeded, "n1".into())
        );
    }
    assert!(rig.node("n0").reason.contains("3 tasks in a row failed here and passed elsewhere"));
    let job = rig.submit("");
    assert_eq!(rig.nodes_of(job), ["n1"]);
    rig.pass(3_602_000);
    assert_eq!(rig.node("n0").state(), NodeState::Ready);
}

#[test]
fn a_job_that_fails_everywhere_harms_no_node() {
    let mut rig = Rig::new(2);
    let job = rig.submit("array: 1-20, retries: 2");
    run(&mut rig, job, &["n0", "n1"]);
    assert_eq!(rig.view(job).tasks.unwrap().failed, 20);
    assert_eq!(["n0", "n1"].map(|name| rig.node(name).state()), [NodeState::Ready; 2]);
}

#[test]
fn evictions_are_free_up_to_their_cap() {
    let evict = |rig: &mut Rig, job| {
        rig.report("n0", job, Phase::Done, failure(FailureKind::Evicted, None, 0, rig.now))
    };
    let mut rig = Rig::new(1);
    let job = rig.submit("");
    (0..3).for_each(|_| evict(&mut rig, job));
    rig.end(rig.attempts_of(job)[0], 1);
    let view = rig.view(job);
    assert_eq!((view.state(), view.attempts.len(), view.exit_code), (JobState::Failed, 4, Some(1)));

    let job = rig.submit("");
    (0..101).for_each(|_| evict(&mut rig, job));
    assert!(
        rig.view(job).reason.ends_with("given up after 100 retries for evictions and preemptions")
    );
}

#[test]
fn waits_do_not_grow_when_a_scheduler_starts_with_an_earlier_clock() {
    let mut rig = Rig::new(2);
    rig.now += 86_400_000;
    rig.pass(1);
    for _ in 0..3 {
        let job = rig.submit("retries: 1");
        run(&mut rig, job, &["n0"]);
    }
    let job = rig.submit("retries: 1");
    rig.end(rig.attempts_of(job)[0], 1);
    rig.now -= 86_400_000;
    rig.restart();
    ["n0", "n1"].into_iter().for_each(|node| rig.connect(node));
    rig.pass(60_000);
    assert!(rig.is_running(job));
    assert_eq!(rig.node("n0").state(), NodeState::Unhealthy);
    rig.pass(3_600_000);
    assert_eq!(rig.node("n0").state(), NodeState::Ready);
}
