use super::*;

#[test]
fn a_gang_gets_all_its_nodes_or_none_and_cannot_starve() {
    let mut rig = Rig::new(3);
    let first = rig.submit("gpus: 1");
    let gang = rig.submit("nodes: 3, gpus: 4");
    let later = rig.submit("gpus: 1");
    assert_eq!(
        rig.view(gang).reason,
        "waiting for 3 nodes with 4 GPUs in pool default: 1 busy, 2 free"
    );
    assert_eq!(
        rig.view(later).reason,
        "waiting for 1 node with 1 GPU in pool default: 3 kept for job 2"
    );
    assert!(rig.agents["n1"].held.is_empty());
    rig.finish(first);
    assert_eq!(rig.nodes_of(gang), ["n0", "n1", "n2"]);
    assert_eq!(rig.state(later), JobState::Queued);
}

#[test]
fn a_job_that_can_never_fit_says_so_and_holds_up_nothing() {
    let mut rig = Rig::new(2);
    let (wide, large, plain) =
        (rig.submit("nodes: 3"), rig.submit("gpus: 8"), rig.submit("nodes: all"));
    assert_eq!(rig.view(wide).reason, "needs 3 nodes, but pool default has 2 nodes");
    assert_eq!(
        rig.view(large).reason,
        "needs 1 node with 8 GPUs, but pool default has no node that large; \
         the most that a node has is 4 GPUs, 8 CPUs and 64GiB of memory"
    );
    assert_eq!(rig.nodes_of(plain), ["n0", "n1"]);
}

#[test]
fn cpus_and_ranks_follow_from_the_request() {
    for (fields, cpus, ranks) in [
        ("", 1, 1),
        ("ranks_per_node: 3", 3, 3),
        ("ranks_per_node: 20", 8, 20),
        ("gpus: 2, ranks_per_node: gpus", 4, 2),
        ("ranks_per_node: cpus", 8, 8),
        ("cpus: 5, ranks_per_node: cpus", 5, 5),
        ("ranks_per_socket: 3", 8, 6),
        ("exclusive: true", 8, 1),
    ] {
        let mut rig = Rig::new(1);
        let job = rig.submit(fields);
        let found = (rig.node("n0").cpus_used, rig.held("n0", job).unwrap().0.ranks_of(0).end);
        assert_eq!(found, (cpus, ranks), "{fields}");
    }
}

#[test]
fn ranks_start_only_when_every_node_is_prepared() {
    let mut rig = Rig::new(2);
    let job = rig.submit("nodes: 2");
    rig.report("n0", job, Phase::Prepared, None);
    assert_eq!(rig.held("n0", job).unwrap().1, Goal::Prepare);
    rig.report("n1", job, Phase::Prepared, None);
    assert_eq!(rig.held("n0", job).unwrap().1, Goal::Run);
}

#[test]
fn resources_are_held_until_the_node_is_done() {
    let mut rig = Rig::new(1);
    let (first, second) = (rig.submit("gpus: 4"), rig.submit("gpus: 4"));
    reactor::on_cancel(&mut rig.core, first, "ada");
    rig.report("n0", first, Phase::Collecting, None);
    assert_eq!((rig.state(first), rig.state(second)), (JobState::Finishing, JobState::Queued));
    rig.finish(first);
    assert_eq!((rig.state(first), rig.state(second)), (JobState::Cancelled, JobState::Preparing));
}

#[test]
fn a_job_keeps_off_agents_that_lack_what_it_asks_for_and_says_so() {
    let mut rig = Rig::new(2);
    rig.connect_with("n0", GPUS, &[v1::Feature::Containers]);
    let [gang, single, plain, next] =
        ["nodes: 2, stall_limit: 1h", "gpus: 4, stall_limit: 1h", "", "gpus: 4, stall_limit: 1h"]
            .map(|fields| rig.submit(fields));
    assert_eq!(rig.why(gang).wait_cause(), WaitCause::OldAgents);
    assert_eq!(
        rig.why(gang).reason,
        "needs 2 nodes, but pool default has 1 whose agent supports `stall_limit`; \
         an admin must upgrade the agent on 1 node, such as n0"
    );
    assert_eq!([single, plain].map(|job| rig.nodes_of(job).concat()), ["n1", "n0"]);
    assert!(rig.why(next).reason.ends_with("1 busy, 1 with too old an agent"));
    rig.finish(single);
    rig.finish(next);
    rig.connect("n0");
    assert!(rig.is_running(gang));
}

#[test]
fn each_way_to_wait_has_its_cause() {
    let mut rig = Rig::new(1);
    let jobs = ["gpus: 4", "gpus: 1", "gpus: 5", "after: 1"].map(|fields| rig.submit(fields));
    use WaitCause::*;
    assert_eq!(
        jobs.map(|job| rig.view(job).wait_cause()),
        [Unspecified, Resources, NoSuchNodes, Dependency]
    );
    reactor::on_room(&mut rig.core, StoreRoom::None);
    rig.finish(jobs[0]);
    assert_eq!(rig.view(jobs[1]).wait_cause(), SchedulerDisk);
    reactor::on_room(&mut rig.core, StoreRoom::Plenty);
    rig.settle();
    assert!(rig.is_running(jobs[1]));
}

#[test]
fn a_gangs_lists_go_only_to_its_first_nodes_and_to_old_agents() {
    let nodes = ranq_proto::NODES_SENT_ROSTER + 3;
    let mut rig = Rig::new(nodes);
    // In the order of their names, the last nodes are n7, n8 and n9.
    for name in ["n0", "n7", "n9"] {
        rig.connect_with(name, GPUS, &[v1::Feature::Roster]);
    }
    let job = rig.submit(&format!("nodes: {nodes}, launch: mpi"));
    let names = rig.nodes_of(job);
    let lacks_gang = |name: &&String| rig.held(name, job).unwrap().0.gang.is_none();
    assert_eq!(Vec::from_iter(names.iter().filter(lacks_gang)), ["n7", "n9"]);

    let id = rig.held("n0", job).unwrap().0.id;
    let prepared = Report { id, phase: Phase::Prepared.into(), ..Report::default() };
    for (name, agent) in &rig.agents {
        reactor::on_report(&mut rig.core, name, agent.session.unwrap(), prepared.clone());
    }
    reactor::on_turn_end(&mut rig.core);
    let lacks_peers = |effect| match effect {
        Effect::Send(session, Body::Advance(order)) => order.peers.is_empty().then_some(session),
        _ => None,
    };
    let sessions = Vec::from_iter(rig.core.committed().into_iter().filter_map(lacks_peers));
    assert_eq!(sessions, ["n7", "n9"].map(|name| rig.agents[name].session.unwrap()));
}
