//! Real faults, drawn by a seed, under a mixed load. `RANQ_TEST_SEED` repeats a run's draws,
//! though not the timing of its processes.

mod checkpoints;
mod fault;
mod history;
mod injector;
mod ledger;
mod leftovers;
mod load;
mod results;
mod site;

use fault::{Card, DECK, Kind, Length};
use injector::Injector;
use ledger::{Ledger, now};
use load::Load;
use site::Site;
use std::{collections::BTreeMap, fs::File, thread::sleep, time::Duration};

const TICK: Duration = Duration::from_millis(20);
/// Only a run that is failing waits this many seconds for anything.
const PATIENCE: f64 = 180.0;
/// Beyond this, faults are drawn no faster than they find something to strike.
const MOST_WAITING: usize = 4;

struct Plan {
    deck: &'static [Card],
    /// Whole decks are dealt until there have been this many faults, and this many tasks.
    faults: usize,
    tasks: usize,
    array_tasks: u32,
    has_bursts: bool,
    mean_gap_seconds: f64,
    agent_program: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Breach {
    Lost,
    RanTwice,
    WroteBesideRetry,
    LogNotWhole,
    OutputNotWhole,
    StartedFromAMix,
    OnlyCopyLost,
    LeftBehind,
    DaemonEnded,
    Stuck,
}

#[derive(Default)]
struct Verdict {
    breaches: BTreeMap<Breach, Vec<String>>,
    counts: BTreeMap<String, usize>,
}

impl Verdict {
    fn breach(&mut self, breach: Breach, what: String) {
        self.breaches.entry(breach).or_default().push(what);
    }

    fn count(&mut self, what: &str) {
        *self.counts.entry(what.into()).or_default() += 1;
    }
}

struct Run {
    load: Load,
    site: Site,
    injector: Injector,
    ledger: Ledger,
    ledger_file: File,
    verdict: Verdict,
}

impl Run {
    /// False if it never came to that.
    fn until(&mut self, mut is_so: impl FnMut(&Self) -> bool) -> bool {
        let deadline = now() + PATIENCE;
        while now() < deadline {
            if is_so(self) {
                return true;
            }
            sleep(TICK);
            self.restart_daemons();
            self.ledger.read_on(&self.ledger_file);
            self.load.advance(&self.site.cluster);
            self.injector.advance(&mut self.site, &self.load, &self.ledger);
        }
        false
    }

    fn restart_daemons(&mut self) {
        for (daemon, ran) in self.site.restart_daemons() {
            let last_words = ran.stderr.lines().last().unwrap_or_default();
            let is_disk_full = ["disk is full", "No space", "disk I/O error"]
                .iter()
                .any(|words| last_words.contains(words));
            let is_new = self.injector.faults.iter().any(|fault| {
                (fault.kind, fault.place) == (Kind::NodeWiped, daemon) && now() < fault.until + 15.0
            });
            if is_disk_full && is_new && !ran.stderr.contains("connected to the scheduler") {
                self.verdict.count("joins put off by a new node's full disk");
            } else {
                let what = format!("{daemon:?} exited with {}: {last_words}", ran.code);
                self.verdict.breach(Breach::DaemonEnded, what);
            }
        }
    }

    fn deal(&mut self, plan: &Plan, random: &mut fastrand::Rng) -> bool {
        let mut deck = plan.deck.to_vec();
        random.shuffle(&mut deck);
        let finished_before = self.ledger.finished_tasks();
        deck.into_iter().all(|card| {
            self.injector.waiting.push(card);
            let next = now() + 2.0 * plan.mean_gap_seconds * random.f64();
            self.until(|run| now() > next && run.injector.waiting.len() < MOST_WAITING)
        }) && self.until(|run| run.ledger.finished_tasks() > finished_before)
    }

    fn go_through(&mut self, plan: &Plan, mut random: fastrand::Rng) {
        let mut goes_on = self.until(|run| run.ledger.finished_tasks() > 0);
        while goes_on
            && (self.injector.faults.len() + self.injector.waiting.len() < plan.faults
                || self.ledger.finished_tasks() < plan.tasks)
        {
            goes_on = self.deal(plan, &mut random);
        }
        if !(goes_on && self.until(|run| run.injector.waiting.is_empty())) {
            let waiting = std::mem::take(&mut self.injector.waiting);
            self.verdict.breach(Breach::Stuck, format!("the load stood still before {waiting:?}"));
        }
        self.load.takes_new_jobs = false;
        if !self.until(|run| run.injector.is_calm()) {
            self.verdict.breach(Breach::Stuck, "a fault never came to its end".into());
        }
        self.site.cluster.write("ledger/calm", "");
        // A client that was killed may have left a job of which nobody knows.
        let active = |run: &Self| run.site.cluster.ranq(&["jobs", "--active", "--json"]).stdout;
        if !self.until(|run| run.load.is_idle() && active(run).trim() == "[]") {
            self.verdict.breach(Breach::Stuck, active(self));
        }
    }

    fn judge(&mut self) {
        self.ledger.read_on(&self.ledger_file);
        let (cluster, faults) = (&self.site.cluster, &self.injector.faults);
        for &job in &self.load.acknowledged {
            results::check(cluster, job, &self.ledger, faults, &mut self.verdict);
        }
        if !self.until(|run| leftovers::find(&run.site).is_empty()) {
            for what in leftovers::find(&self.site) {
                self.verdict.breach(Breach::LeftBehind, what);
            }
        }
        // Only now have the nodes put all superseded attempts away.
        for job in self.load.acknowledged.iter().filter(|job| job.kind == load::Kind::Long) {
            checkpoints::check(
                &self.site.cluster,
                job.id,
                &self.ledger,
                &self.injector.faults,
                &mut self.verdict,
            );
        }
        history::check(&self.ledger, &self.injector.faults, &mut self.verdict);
    }
}

fn breaches_of(plan: Plan) -> Vec<Breach> {
    let seed = std::env::var("RANQ_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (started, mut random) = (now(), fastrand::Rng::with_seed(seed));
    let site = Site::new(plan.agent_program.clone());
    let mut run = Run {
        load: Load::new(&site.cluster, plan.array_tasks, plan.has_bursts),
        ledger_file: File::open(site.cluster.path("ledger/lines")).unwrap(),
        site,
        injector: Injector::new(random.fork()),
        ledger: Ledger::default(),
        verdict: Verdict::default(),
    };
    run.go_through(&plan, random);
    run.judge();

    let (faults, jobs) = (&run.injector.faults, &run.load.acknowledged);
    let tasks: u32 = jobs.iter().map(|job| job.tasks).sum();
    let (count, seconds) = (faults.len(), now() - started);
    println!("seed {seed}: {count} faults, {tasks} tasks, {} jobs, {seconds:.0} s", jobs.len());
    faults
        .iter()
        .for_each(|it| run.verdict.count(&format!("faults: {:?} {:?}", it.kind, it.length)));
    run.verdict.counts.iter().for_each(|(what, count)| println!("{count:6} {what}"));
    for (breach, cases) in &run.verdict.breaches {
        println!("{:6} {breach:?}", cases.len());
        cases.iter().take(10).for_each(|case| println!("         {case}"));
    }
    if !run.verdict.breaches.is_empty() && plan.agent_program.is_none() {
        let faults: Vec<_> = faults.iter().map(|fault| format!("{fault:.2?}\n")).collect();
        run.site.cluster.write("ledger/faults", faults.concat());
        run.site.cluster.write("ledger/clients.log", &run.load.complaints);
        println!("the ledger and the logs are in {}", run.site.keep_evidence());
    }
    run.verdict.breaches.into_keys().collect()
}

#[test]
#[ignore = "needs root, nftables, Open MPI, Podman and rclone; tests/run runs it"]
fn one_of_each_fault_breaks_no_promise() {
    let plan = Plan {
        deck: DECK,
        faults: 1,
        tasks: 1,
        array_tasks: 30,
        has_bursts: false,
        mean_gap_seconds: 0.7,
        agent_program: None,
    };
    assert_eq!(breaches_of(plan), []);
}

#[test]
#[ignore = "as above, and slow; tests/run --full runs it"]
fn hundreds_of_faults_break_no_promise() {
    let plan = Plan {
        deck: DECK,
        faults: 200,
        tasks: 2000,
        array_tasks: 150,
        has_bursts: true,
        mean_gap_seconds: 2.0,
        agent_program: None,
    };
    assert_eq!(breaches_of(plan), []);
}

#[test]
#[ignore = "needs the agent that tests/run --full builds with tests/parts/broken-agent.patch"]
fn a_broken_agent_is_caught() {
    let breaches = breaches_of(Plan {
        deck: &[(Kind::Partition, Length::UntilRetried)],
        faults: 1,
        tasks: 1,
        array_tasks: 5,
        has_bursts: false,
        mean_gap_seconds: 1.0,
        agent_program: Some(std::env::var("RANQ_TEST_BROKEN").unwrap()),
    });
    use Breach::*;
    assert_eq!(breaches, [WroteBesideRetry, LogNotWhole, OutputNotWhole, OnlyCopyLost, LeftBehind]);
}
