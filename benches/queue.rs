//! Replays a generated mix of jobs through the scheduler's real core, in simulated time, and
//! through plain first-come order. docs/queue.md has the command and the figures.
#![allow(clippy::unwrap_used)]

use ranq_proto::v1::{self, to_agent::Body};
use ranq_scheduler::{
    core::{
        Core, Effect,
        model::{self, Millis, SessionId, Settings},
        reactor::{self, Ended, Submission},
        tables::Snapshot,
    },
    vault::Vault,
};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// Simulated milliseconds.
type Time = i64;

const JOBS: usize = 10_000;
const NODES: usize = 256;
const NODES_IN_RACK: usize = 16;
const RACKS_IN_ZONE: usize = 8;
const GPUS: u32 = 8;
const USERS: u32 = 12;
const HOUR: f64 = 3_600_000.0;
/// Jobs in a thousand, with their nodes and the GPUs on each.
const MIX: [(u32, usize, u32); 9] = [
    (500, 1, 1),
    (120, 1, 2),
    (100, 1, 4),
    (150, 1, 8),
    (70, 2, 8),
    (35, 4, 8),
    (15, 8, 8),
    (8, 16, 8),
    (2, 64, 8),
];

struct Job {
    user: u32,
    nodes: usize,
    gpus: u32,
    arrives: Time,
    runs: Time,
    limit: Option<Time>,
}

impl Job {
    fn all_gpus(&self) -> f64 {
        self.nodes as f64 * f64::from(self.gpus)
    }
}

/// `load` is the work that arrives, as a share of what the GPUs could do.
fn generate(seed: u64, load: f64) -> Vec<Job> {
    let mut random = fastrand::Rng::with_seed(seed);
    let sizes = Vec::from_iter(
        MIX.iter().flat_map(|&(share, nodes, gpus)| (0..share).map(move |_| (nodes, gpus))),
    );
    let job = |_| {
        let (nodes, gpus) = sizes[random.usize(..sizes.len())];
        let runs = HOUR / 12.0 * 144f64.powf(random.f64());
        let limit = (random.f64() < 0.8).then_some((runs * (1.0 + 2.0 * random.f64())) as Time);
        Job {
            user: random.u32(..USERS).min(random.u32(..USERS)),
            nodes,
            gpus,
            arrives: 0,
            runs: runs as Time,
            limit,
        }
    };
    let mut jobs = Vec::from_iter((0..JOBS).map(job));
    let work: f64 = jobs.iter().map(|job| job.all_gpus() * job.runs as f64).sum();
    let (gap, mut now) = (work / (NODES as f64 * f64::from(GPUS) * load) / JOBS as f64, 0.0);
    for job in &mut jobs {
        now -= gap * (1.0 - random.f64()).ln();
        job.arrives = now as Time;
    }
    jobs
}

/// Jobs are known by their place in the list.
trait Policy {
    fn arrive(&mut self, now: Time, index: usize, job: &Job);
    fn end(&mut self, now: Time, index: usize, job: &Job);
    fn start_some(&mut self, jobs: &[Job]) -> Vec<usize>;
    /// The numbers of a running job's nodes.
    fn nodes_of(&self, index: usize) -> Vec<usize>;
}

/// Returns when each job started, and on how many racks.
fn replay(jobs: &[Job], mut policy: impl Policy) -> (Vec<Time>, Vec<usize>) {
    let mut racks = vec![0; jobs.len()];
    let mut events =
        BTreeSet::from_iter(jobs.iter().enumerate().map(|(index, job)| (job.arrives, index)));
    let mut starts = vec![None; jobs.len()];
    while let Some((now, index)) = events.pop_first() {
        match starts[index] {
            None => policy.arrive(now, index, &jobs[index]),
            Some(_) => policy.end(now, index, &jobs[index]),
        }
        for started in policy.start_some(jobs) {
            starts[started] = Some(now);
            let nodes = policy.nodes_of(started).into_iter();
            racks[started] = BTreeSet::from_iter(nodes.map(|node| node / NODES_IN_RACK)).len();
            events.insert((now + jobs[started].runs, started));
        }
    }
    (starts.into_iter().map(|start| start.expect("a job never started")).collect(), racks)
}

/// It packs nodes as ranq does, and lets no job pass another.
#[derive(Default)]
struct FirstCome {
    used: BTreeMap<usize, u32>,
    waiting: VecDeque<usize>,
    placed: BTreeMap<usize, Vec<usize>>,
}

impl Policy for FirstCome {
    fn arrive(&mut self, _: Time, index: usize, _: &Job) {
        self.waiting.push_back(index);
    }

    fn end(&mut self, _: Time, index: usize, job: &Job) {
        for node in self.placed.remove(&index).unwrap() {
            *self.used.entry(node).or_default() -= job.gpus;
        }
    }

    fn start_some(&mut self, jobs: &[Job]) -> Vec<usize> {
        let start = || {
            let job = &jobs[*self.waiting.front()?];
            let free = |node: &usize| GPUS - self.used.get(node).unwrap_or(&0);
            let mut nodes = Vec::from_iter((0..NODES).filter(|node| free(node) >= job.gpus));
            nodes.sort_by_key(free);
            let nodes = nodes.get(..job.nodes)?.to_vec();
            nodes.iter().for_each(|&node| *self.used.entry(node).or_default() += job.gpus);
            self.waiting.pop_front().inspect(|&index| drop(self.placed.insert(index, nodes)))
        };
        std::iter::from_fn(start).collect()
    }

    fn nodes_of(&self, index: usize) -> Vec<usize> {
        self.placed[&index].clone()
    }
}

struct Ranq {
    core: Core,
    names: BTreeMap<SessionId, String>,
    placed: BTreeMap<usize, Vec<(SessionId, v1::Report)>>,
}

impl Ranq {
    fn new(topology: &[&str]) -> Self {
        let vault = Vault::new(&"00".repeat(32)).unwrap();
        let settings = Settings {
            lease: Millis(1 << 40),
            log_limit_bytes: 1,
            work_limit_bytes: 1,
            range_time: Settings::RANGE_TIME,
            keep_on_node: Millis(1),
            vault,
        };
        let core = reactor::on_start(settings, Snapshot::default(), model::Time(0));
        let mut ranq = Self { core, names: BTreeMap::new(), placed: BTreeMap::new() };
        for user in 0..USERS {
            reactor::on_add_user(&mut ranq.core, &format!("user{user}"), false, None).unwrap();
        }
        let topology = topology.iter().map(|label| label.to_string()).collect();
        let pool = ranq_spec::Pool { name: "default".into(), topology, ..Default::default() };
        let admin = model::Caller::new("admin", true);
        reactor::on_apply_pool(&mut ranq.core, pool, &admin).unwrap();
        for node in 0..NODES {
            let (name, rack) = (format!("n{node:03}"), node / NODES_IN_RACK);
            let labels = [("zone", rack / RACKS_IN_ZONE), ("rack", rack)];
            reactor::on_join(&mut ranq.core, &name, "default", &name).unwrap();
            let hello = v1::Hello {
                boot_id: "boot".into(),
                address: "127.0.0.1".into(),
                labels: labels.map(|(label, number)| (label.into(), number.to_string())).into(),
                ..Default::default()
            };
            ranq.names.insert(reactor::on_connect(&mut ranq.core, &name, hello).unwrap(), name);
        }
        ranq.start_some(&[]);
        ranq
    }

    /// Answers as a healthy agent would.
    fn receive(&mut self, session: SessionId, body: Body) -> Option<usize> {
        let name = &self.names[&session];
        match body {
            Body::Prep(prep) => {
                let status = v1::PrepStatus {
                    revision: prep.revision,
                    state: v1::PrepState::Passed.into(),
                    ..Default::default()
                };
                reactor::on_prep_status(&mut self.core, name, session, status);
            }
            Body::Rules(rules) => {
                let gpu = |index| v1::Gpu { uuid: format!("{name}-{index}"), ..Default::default() };
                let hardware = v1::Hardware {
                    cpus: 96,
                    sockets: 2,
                    memory_bytes: 1 << 40,
                    gpus: (0..GPUS).map(gpu).collect(),
                    ..Default::default()
                };
                let status = v1::NodeStatus {
                    hardware: Some(hardware),
                    rules_revision: rules.revision,
                    ..Default::default()
                };
                reactor::on_status(&mut self.core, name, session, status);
            }
            Body::Assign(assign) => {
                let given = assign.assignment?;
                let exit = v1::RankExit {
                    rank: given.node_rank,
                    exit: Some(v1::Exit::with_code(0)),
                    stopped: false,
                };
                let done = v1::Report {
                    id: given.id,
                    phase: v1::Phase::Done.into(),
                    exits: vec![exit],
                    ..Default::default()
                };
                let index = given.id?.job as usize - 1;
                self.placed.entry(index).or_default().push((session, done));
                return (given.node_rank == 0).then_some(index);
            }
            _ => {}
        }
        None
    }
}

impl Policy for Ranq {
    fn arrive(&mut self, now: Time, _: usize, job: &Job) {
        let spec = ranq_spec::Job {
            command: ranq_spec::Command::Script("train".into()),
            nodes: ranq_spec::Count::Exactly(job.nodes as u32),
            gpus: ranq_spec::Count::Exactly(job.gpus),
            time_limit: job
                .limit
                .map(|limit| ranq_spec::Duration::from_secs(limit as u64 / 1000 + 1)),
            ..Default::default()
        };
        self.core.set_time(model::Time(now));
        let (user, list) =
            (format!("user{}", job.user), vec![Submission { spec, ..Default::default() }]);
        reactor::on_submit(&mut self.core, &user, list, &Ended::new()).unwrap();
    }

    fn end(&mut self, now: Time, index: usize, _: &Job) {
        self.core.set_time(model::Time(now));
        for (session, done) in self.placed.remove(&index).unwrap() {
            reactor::on_report(&mut self.core, &self.names[&session], session, done);
        }
    }

    fn start_some(&mut self, _: &[Job]) -> Vec<usize> {
        reactor::on_turn_end(&mut self.core);
        let effects = self.core.committed();
        let answer = |effect| match effect {
            Effect::Send(session, body) => self.receive(session, body),
            _ => None,
        };
        effects.into_iter().filter_map(answer).collect()
    }

    fn nodes_of(&self, index: usize) -> Vec<usize> {
        let number = |(session, _): &(SessionId, _)| self.names[session][1..].parse().unwrap();
        self.placed[&index].iter().map(number).collect()
    }
}

/// From the arrival of the second fifth of the jobs to that of the last, so not while filling up.
fn share_allocated(jobs: &[Job], starts: &[Time]) -> f64 {
    let (from, to) = (jobs[JOBS / 5].arrives, jobs[JOBS - 1].arrives);
    let within = |(job, &start): (&Job, &Time)| {
        job.all_gpus() * ((start + job.runs).min(to) - start.max(from)).max(0) as f64
    };
    jobs.iter().zip(starts).map(within).sum::<f64>()
        / ((to - from) as f64 * NODES as f64 * f64::from(GPUS))
}

/// The median and the 95th percentile, in hours.
fn waits(jobs: &[Job], starts: &[Time], counts: fn(&Job) -> bool) -> String {
    let chosen = jobs.iter().zip(starts).filter(|(job, _)| counts(job));
    let mut waits = Vec::from_iter(chosen.map(|(job, start)| start - job.arrives));
    waits.sort_unstable();
    let at = |percent: usize| waits[waits.len() * percent / 100] as f64 / HOUR;
    format!("{:.1}, {:.1}", at(50), at(95))
}

/// Of the gangs that are small enough for it.
fn in_one_rack(jobs: &[Job], racks: &[usize]) -> String {
    let gangs = jobs.iter().zip(racks).filter(|(job, _)| (2..=NODES_IN_RACK).contains(&job.nodes));
    let (all, close) = (gangs.clone().count(), gangs.filter(|(_, racks)| **racks == 1).count());
    format!("{close} of {all} ({:.0}%)", 100.0 * close as f64 / all as f64)
}

fn main() {
    let seed =
        std::env::args().nth(1).map_or(1, |seed| seed.parse().expect("the seed is a number"));
    println!(
        "| Load | Order | GPUs allocated | All jobs wait | 8 nodes or more | The lightest users | Gangs in one rack |"
    );
    println!("|---|---|---|---|---|---|---|");
    for load in [0.85, 1.2] {
        let jobs = generate(seed, load);
        for (order, (starts, racks)) in [
            ("ranq", replay(&jobs, Ranq::new(&[]))),
            ("ranq, with `topology`", replay(&jobs, Ranq::new(&["zone", "rack"]))),
            ("first come", replay(&jobs, FirstCome::default())),
        ] {
            let groups: [fn(&Job) -> bool; 3] =
                [|_| true, |job| job.nodes >= 8, |job| job.user >= USERS - 4];
            let waits = groups.map(|counts| waits(&jobs, &starts, counts)).join(" | ");
            let allocated = 100.0 * share_allocated(&jobs, &starts);
            let close = in_one_rack(&jobs, &racks);
            println!("| {:.0}% | {order} | {allocated:.1}% | {waits} | {close} |", 100.0 * load);
        }
    }
}
