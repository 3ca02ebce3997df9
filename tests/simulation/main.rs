//! The real core and the agent's real decisions, through seeded histories of faults.
//!
//! Around those stand models of the engine, the network, the jobs' processes and files, and the
//! users. `witness` judges by what the jobs' processes did.
//!
//! `tests/simulate` runs 100,000 histories. With `SEEDS=7`, `promises_hold` traces that one.
#![cfg(feature = "daemons")]
#![allow(clippy::unwrap_used)]

macro_rules! trace {
    ($scene:expr, $($words:tt)*) => {
        if $scene.is_traced {
            println!("{:9.3} {}", $scene.now as f64 / 1000.0, format_args!($($words)*));
        }
    };
}

mod admin;
mod agent;
mod disk;
mod faults;
mod files;
mod machine;
mod network;
mod placement;
mod runner;
mod scheduler;
mod steering;
mod supervisor;
mod users;
mod witness;
mod world;

use faults::Fault;
use scheduler::Ending;
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Mutex,
    thread,
};
use witness::Promise;
use world::{Flaw, History, Setup, World};

/// Milliseconds of true time, which no actor's clock shows.
type Time = i64;

const QUICK_SEEDS: Range<u64> = 0..100;

fn wanted_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return QUICK_SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("SEEDS must be N or FROM..TO");
    match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    }
}

/// On all cores.
fn run_all(seeds: Range<u64>, setup: Setup) -> BTreeMap<u64, History> {
    let seeds = Mutex::new(seeds);
    let next_seed = || seeds.lock().unwrap().next();
    let run = |seed| {
        let history = std::panic::catch_unwind(|| World::new(seed, setup).run());
        (seed, history.unwrap_or_else(|_| panic!("SEEDS={seed} panics")))
    };
    thread::scope(|scope| {
        let cores = 0..thread::available_parallelism().unwrap().get();
        let work = || Vec::from_iter(std::iter::from_fn(next_seed).map(run));
        let threads = Vec::from_iter(cores.map(|_| scope.spawn(work)));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn promises_hold() {
    let seeds = wanted_seeds();
    let setup = Setup { is_traced: seeds.clone().count() == 1, ..Setup::default() };
    let (mut faults, mut attempts, mut resumes, mut failures) = (0, 0, 0, BTreeMap::new());
    let (mut followers, mut given_back) = (0, 0);
    for (seed, history) in run_all(seeds.clone(), setup) {
        (followers, given_back) =
            (followers + history.followers.0, given_back + history.followers.1);
        (faults, attempts) = (faults + history.faults, attempts + history.attempts);
        resumes += history.resumes;
        if let Some((promise, how)) = history.broken {
            failures.entry(promise).or_insert_with(Vec::new).push(format!("SEEDS={seed}: {how}"));
        }
    }
    println!(
        "seeds {seeds:?}: {faults} faults over {attempts} attempts; {resumes} starts from a save point; \
         {followers} from a range, and {given_back} given back"
    );
    for (promise, histories) in &failures {
        println!("{promise:?} is broken in {} of them:", histories.len());
        histories.iter().take(5).for_each(|history| println!("  {history}"));
    }
    assert!(failures.is_empty(), "run one seed alone for its trace");
}

#[test]
fn every_kind_of_row_is_written() {
    let histories = run_all(0..20, Setup::default());
    let written =
        BTreeSet::from_iter(histories.values().flat_map(|it| it.rows_written.iter().copied()));
    assert_eq!(written.len(), disk::KINDS_OF_ROW, "{written:?}");
}

#[test]
fn sqlite_gives_the_same_histories_as_the_rows_in_memory() {
    for seed in 0..10 {
        let run = |uses_sqlite| World::new(seed, Setup { uses_sqlite, ..Setup::default() }).run();
        assert_eq!(run(true), run(false), "seed {seed}");
    }
}

#[test]
fn each_check_catches_a_planted_flaw() {
    use {Fault::*, Flaw::*, Promise::*};
    const UNREPORTED_DEATH: &[Fault] = &[SupervisorDeath, AgentCrash, HalfOpenStream];
    // The number is where the search for a seed begins, which only saves time.
    let cases: [(_, &[_], _, _); _] = [
        (AnswersBeforeCommit, &[Scheduler(Ending::BeforeCommit)], NoJobIsLost, 6),
        (AgentDoesNotAdopt, &[AgentCrash], NothingFinishedRunsAgain, 0),
        (SupervisorNeverPauses, &[Partition], OneAttemptAtATime, 12),
        (DeposedLeaderRenewsLeases, &[Takeover], OneAttemptAtATime, 144),
        (StartsBesideStaleAttempts, &[AgentFreeze], NoResourceIsGivenTwice, 510),
        (OnsetIsLeftOut, &[Reboot], FaultsCostNoRetry, 14),
        (OnsetIsLeftOut, UNREPORTED_DEATH, FaultsCostNoRetry, 5576),
        (ListingsAreNotConfirmed, &[Wipe], RetriesStartFromAStateThatExisted, 266),
        (FilesAreTrustedAfterAReboot, &[Reboot], RetriesStartFromAStateThatExisted, 1),
        (KeptFilesAreNotReported, &[Partition], NoOnlyCopyIsDeleted, 4088),
        (ChangesOfPoolsAreNotStored, &[Scheduler(Ending::AfterCommit)], StoreMatchesMemory, 0),
        (ChangesGoToAllNodesAtOnce, &[AgentCrash], ABadChangeCostsOneNode, 1),
        (JournalIsNotRead, &[AgentCrash], NothingFinishedRunsAgain, 1380),
        (ReportsAreNotRepeated, &[HalfOpenStream], EverythingEnds, 1),
    ];
    for (flaw, faults, promise, first) in cases {
        let setup = Setup { flaw: Some(flaw), faults, ..Setup::default() };
        let shows = |&seed: &u64| {
            World::new(seed, setup).run().broken.is_some_and(|(found, _)| found == promise)
        };
        let seed = (first..10_000).find(shows);
        assert!(seed.is_some(), "{flaw:?} goes unnoticed");
        println!("{flaw:?} breaks {promise:?} with seed {seed:?}");
    }
}
