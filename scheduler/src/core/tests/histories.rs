//! Seeded runs of submits, reports, cancels, lost nodes and restarts, checked after each step.

use super::*;
use std::collections::BTreeSet;

const SEEDS: u64 = 40;
const STEPS: usize = 150;
const SHAPES: [&str; 10] = [
    "",
    "nodes: 2, gpus: 3",
    "gpus: 1, retries: 1",
    "nodes: 3, launch: mpi",
    "exclusive: true",
    "memory: 40G",
    "nodes: all, cpus: 5",
    "array: 0-2%2, gpus: 2, retries: 1",
    "preemptible: true, priority: -1, nodes: 2, gpus: 4",
    "time_limit: 10s, gpus: 2",
];

#[test]
fn promises_hold_through_faults() {
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let (mut random, mut rig, mut jobs) =
            (fastrand::Rng::with_seed(seed), Rig::new(4), Vec::new());
        for _ in 0..STEPS {
            step(&mut rig, &mut random, &mut jobs);
            check(&rig);
        }
        for name in rig.agents.keys().cloned().collect::<Vec<_>>() {
            rig.connect(&name);
        }
        for _ in 0..=4 * jobs.len() {
            jobs.retain(|&job| !rig.state(job).has_ended());
            rig.attempts().into_keys().for_each(|id| rig.end(id, 0));
            rig.pass(if jobs.is_empty() { 0 } else { 20_000 });
        }
        assert_eq!(jobs, [0; 0], "these jobs never ended");
        assert!(rig.core.nodes().all(|node| node.live.held.is_empty()));
    }
}

fn step(rig: &mut Rig, random: &mut fastrand::Rng, jobs: &mut Vec<JobId>) {
    let node = format!("n{}", random.usize(..rig.agents.len()));
    let agent = &rig.agents[&node];
    let held =
        random.choice(agent.held.keys()).map(|id| id.job).filter(|_| agent.session.is_some());
    match (random.u8(..20), held) {
        (0..4, _) => jobs.push(rig.submit(SHAPES[random.usize(..SHAPES.len())])),
        (4, _) => rig.disconnect(&node),
        (5..9, _) => rig.connect(&node),
        (9, _) => rig.pass(random.i64(1..2 * LEASE_MS)),
        (10, _) if random.bool() => rig.restart(),
        (10, _) => {
            rig.core.stopping();
            rig.settle();
            rig.restart();
        }
        (11, Some(job)) => {
            rig.core.cancel(job, "ada");
            rig.settle();
        }
        (12, Some(job)) => {
            rig.report(&node, job, Phase::Exited, failure(FailureKind::Rank, None, 1, rig.now))
        }
        (_, Some(job)) => rig.report(
            &node,
            job,
            [Phase::Prepared, Phase::Running, Phase::Done][random.usize(..3)],
            None,
        ),
        _ => {}
    }
}

/// Looks only at what the nodes were told, not at the core's own books.
pub fn check(rig: &Rig) {
    let mut may_run = BTreeMap::new();
    for (name, agent) in rig.agents.iter().filter(|(_, agent)| agent.lease_until > rig.now) {
        let gpus: Vec<_> =
            agent.held.values().flat_map(|(assignment, _)| &assignment.gpus).collect();
        assert_eq!(
            gpus.iter().collect::<BTreeSet<_>>().len(),
            gpus.len(),
            "a GPU of {name} is given twice"
        );
        let specs: Vec<_> =
            agent.held.keys().map(|id| rig.store.job(id.job).unwrap().unwrap().spec).collect();
        assert!(specs.iter().map(|spec| spec.cpus.unwrap_or(1)).sum::<u32>() <= CPUS);
        assert!(specs.iter().filter(|spec| spec.memory.is_some()).count() <= 1);
        assert!(specs.len() <= 1 || specs.iter().all(|spec| !spec.exclusive));
        for ((id, (assignment, _)), spec) in agent.held.iter().zip(specs) {
            assert_eq!(
                *may_run.entry((id.job, id.task)).or_insert(id.number),
                id.number,
                "two attempts of job {} may run",
                id.job
            );
            if let ranq_spec::Count::Exactly(nodes) = spec.nodes {
                assert_eq!(assignment.members.len(), nodes as usize);
            }
        }
    }
}
