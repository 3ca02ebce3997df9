//! Seeded streams of jobs from three users, more than the nodes can keep up with.

use super::*;
use std::collections::BTreeSet;

const STEP_MS: i64 = 2000;
const LONGEST_STEPS: i64 = 12;

struct Workload {
    rig: Rig,
    random: fastrand::Rng,
    /// How long each task of a job that has not ended runs.
    lengths: BTreeMap<JobId, i64>,
    started: BTreeMap<AttemptId, i64>,
}

impl Workload {
    fn new(seed: u64) -> Self {
        println!("seed {seed}");
        let (lengths, started) = Default::default();
        let rig = if seed % 3 == 2 { Rig::racked("a1 a2 a1 a2 --") } else { Rig::new(5) };
        Self { rig, random: fastrand::Rng::with_seed(seed), lengths, started }
    }

    fn submit(&mut self, has_limit: bool, more: &str) -> JobId {
        let random = &mut self.random;
        let (nodes, gpus) = (random.choice([1, 1, 1, 1, 2, 3, 5]).unwrap(), random.u32(..=GPUS));
        let steps = random.i64(1..=LONGEST_STEPS);
        let limit = format!("time_limit: {}s, grace: 0s,", 2 * random.i64(steps..=2 * steps));
        let limit = if has_limit { &*limit } else { "" };
        let fields =
            format!("nodes: {nodes}, gpus: {gpus}, cpus: {}, {limit} {more}", random.u32(1..5));
        let job = self.rig.submit_as(random.choice(["ada", "ada", "bob", "cy"]).unwrap(), &fields);
        self.lengths.insert(job, steps * STEP_MS);
        job
    }

    fn step(&mut self) {
        check_grants(&self.rig);
        let attempts = self.rig.attempts();
        for &id in attempts.keys() {
            let holders = self.rig.agents.values().filter_map(|agent| agent.held.get(&id));
            let sizes: Vec<_> = holders.map(|(assignment, _)| assignment.node_count()).collect();
            assert_eq!(sizes, vec![sizes.len(); sizes.len()], "{id:?} is not whole");
            self.started.entry(id).or_insert(self.rig.now);
        }
        self.rig.pass(STEP_MS);
        for (id, goal) in attempts {
            if goal >= Goal::Stop || self.rig.now >= self.started[&id] + self.lengths[&id.into()] {
                self.rig.end(id, 0);
            }
        }
        self.lengths.retain(|&job, _| self.rig.core.tables.jobs.find(job).is_some());
    }

    fn has_started(&self, job: JobId) -> bool {
        self.rig.is_running(job) || self.started.keys().any(|id| id.job == job.0)
    }
}

#[test]
fn backfill_never_delays_a_reservation() {
    let (mut kept, mut backfilled) = (0, 0);
    for seed in 0..12 {
        let (mut load, mut promised) = (Workload::new(seed), BTreeMap::new());
        for _ in 0..120 {
            while load.lengths.len() < 16 {
                let job = load.submit(true, "");
                let on_kept_nodes = |node: &String| {
                    let kept = load.rig.core.tables.jobs.queue().reservation("default");
                    kept.is_some_and(|kept| kept.nodes.contains(node))
                };
                backfilled += usize::from(load.rig.nodes_of(job).iter().any(on_kept_nodes));
            }
            for &job in load.lengths.keys() {
                if let Some(at) = load.rig.why(job).estimated_start_at {
                    promised.entry(job).or_insert(at.seconds * 1000);
                }
            }
            load.step();
            kept += promised.extract_if(.., |&job, _| load.has_started(job)).count();
            assert!(promised.values().all(|&at| at > load.rig.now), "late: {promised:?}");
        }
    }
    assert!(kept > 100 && backfilled > 20, "too little was tried: {kept}, {backfilled}");
}

#[test]
fn no_job_starves_and_every_job_ends() {
    const BACKLOG: usize = 12;
    for seed in 0..12 {
        let mut load = Workload::new(seed);
        let limits = ["", "limits: {gpus: 20, tasks: 3}"][seed as usize % 2];
        load.rig.set_pool(&format!("topology: [zone, rack], {limits}"));
        let early: BTreeSet<_> = (0..BACKLOG).map(|at| load.submit(at % 2 == 0, "")).collect();
        let mut steps = 0..4 * BACKLOG as i64 * LONGEST_STEPS;
        while load.lengths.keys().any(|job| early.contains(job)) {
            assert!(steps.next().is_some(), "one of {:?} starves", load.lengths.keys());
            while load.lengths.len() < 2 * BACKLOG {
                let more = ["", "", "array: 0-3%2", "preemptible: true, priority: -1"];
                let (has_limit, more) = (load.random.bool(), load.random.choice(more).unwrap());
                load.submit(has_limit, more);
            }
            load.step();
        }
        let last = load.rig.core.tables.cluster.last_job.0;
        let mut steps = 0..16 * BACKLOG as i64 * LONGEST_STEPS;
        while !load.lengths.is_empty() {
            assert!(steps.next().is_some(), "{:?} never end", load.lengths.keys());
            load.step();
        }
        assert!((1..=last).all(|job| load.rig.state(JobId(job)) == JobState::Succeeded));
    }
}

#[test]
fn no_job_starts_that_could_run_into_a_window_and_the_others_go_on() {
    let (mut ahead_of_one, mut held) = (0, 0);
    for seed in 0..9 {
        let (mut load, mut windows) = (Workload::new(seed), Vec::new());
        for step in 0..300 {
            if step % 30 == 0 && step < 90 {
                let nodes = load.random.choice([&[][..], &["n0"], &["n1", "n2"]]).unwrap();
                let (from, length) = (load.random.i64(20..60), load.random.i64(4..20));
                load.rig.plan(nodes, from, length as u64);
                let from = load.rig.now + 1000 * from;
                windows.push((nodes, from..from + 1000 * length, load.rig.attempts()));
            }
            while load.lengths.len() < 12 && step < 90 {
                let has_limit = load.random.u8(..4) > 0;
                load.submit(has_limit, "");
            }
            let rig = &load.rig;
            for (name, agent) in &rig.agents {
                let new = agent.held.iter().filter(|(id, _)| !load.started.contains_key(id));
                for (id, (given, _)) in new {
                    let end = given.time_limit_ms.map(|limit| rig.now + limit as i64);
                    for (nodes, time, earlier) in &windows {
                        let covers = nodes.is_empty() || nodes.contains(&name.as_str());
                        if covers && rig.now < time.end && !earlier.contains_key(id) {
                            assert!(end.is_some_and(|end| end <= time.start), "{id} on {name}");
                            ahead_of_one += 1;
                        }
                    }
                }
            }
            let is_held = |job: &JobId| rig.why(*job).wait_cause() == WaitCause::Maintenance;
            let kept = rig.core.tables.jobs.queue().reservation("default");
            assert!(!kept.is_some_and(|kept| is_held(&kept.job)), "a held job keeps nodes");
            held += load.lengths.keys().copied().filter(is_held).count();
            load.step();
            if load.lengths.is_empty() && step >= 90 {
                break;
            }
        }
        assert!(load.lengths.is_empty(), "{:?} never end", load.lengths.keys());
    }
    assert!(ahead_of_one > 50 && held > 500, "too little was tried: {ahead_of_one}, {held}");
}

/// Looks only at what the nodes were told, not at the core's own books.
fn check_grants(rig: &Rig) {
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
            agent.held.keys().map(|&id| rig.store.job(id.into()).unwrap().unwrap().spec).collect();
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
                assert_eq!(assignment.node_count(), nodes as usize);
            }
        }
    }
}
