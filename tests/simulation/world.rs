//! One history: a storm of faults under load, and then calm until everything has ended.

use crate::Time;
use crate::{
    disk::Disk,
    faults::{Fault, Weather},
    machine::Machine,
    network::Listeners,
    scheduler::Schedulers,
    users::Users,
    witness::{Promise, Witness},
};
use std::{collections::BTreeSet, ops::Range};

/// What the wall clocks show when a history begins.
pub const WALL_START: Time = 1_800_000_000_000;
/// Room for a clean stop's long lease, and for a node that is set aside for an hour.
const CALM_MS: Time = 2 * 3_600_000;

/// A deliberate mistake in a model, to show that a check can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    AnswersBeforeCommit,
    AgentDoesNotAdopt,
    SupervisorNeverPauses,
    DeposedLeaderRenewsLeases,
    StartsBesideStaleAttempts,
    OnsetIsLeftOut,
    ListingsAreNotConfirmed,
    FilesAreTrustedAfterAReboot,
    KeptFilesAreNotReported,
    ReportsAreNotRepeated,
    ChangesOfPoolsAreNotStored,
    ChangesGoToAllNodesAtOnce,
    JournalIsNotRead,
}

#[derive(Clone, Copy, Default)]
pub struct Setup {
    pub flaw: Option<Flaw>,
    /// If empty, the seed picks them.
    pub faults: &'static [Fault],
    pub is_traced: bool,
    pub uses_sqlite: bool,
}

/// What all actors share.
pub struct Scene {
    /// True time, which no actor's clock shows.
    pub now: Time,
    pub step_ms: Time,
    pub random: fastrand::Rng,
    pub is_traced: bool,
    pub listeners: Listeners,
    pub witness: Witness,
    /// The agents take ranges, and the first job is a long array.
    pub has_ranges: bool,
    flaw: Option<Flaw>,
}

impl Scene {
    pub fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    pub fn one_in(&mut self, times: u32) -> bool {
        self.random.u32(..times) == 0
    }

    pub fn after(&mut self, millis: Range<Time>) -> Time {
        self.now + self.random.i64(millis)
    }
}

#[derive(Debug, PartialEq)]
pub struct History {
    pub faults: u64,
    pub attempts: usize,
    /// How often a node started from a save point.
    pub resumes: usize,
    /// How many attempts started behind another of their range, and how many were given back.
    pub followers: (usize, usize),
    pub ended_at: Time,
    pub rows_written: BTreeSet<&'static str>,
    pub broken: Option<(Promise, String)>,
}

pub struct World {
    pub scene: Scene,
    pub schedulers: Schedulers,
    pub machines: Vec<Machine>,
    users: Users,
    weather: Weather,
}

impl World {
    pub fn new(seed: u64, Setup { flaw, faults, is_traced, uses_sqlite }: Setup) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let machines = Vec::from_iter((0..random.usize(3..=5)).map(Machine::new));
        let lease_ms = [4_000, 10_000, 10_000, 20_000][random.usize(..4)];
        let weather = Weather::new(&mut random, faults);
        let (listeners, witness) = Default::default();
        let has_ranges = flaw.map_or(seed % 5 == 4, |it| it == Flaw::JournalIsNotRead);
        Self {
            scene: Scene {
                now: 0,
                step_ms: 0,
                random,
                is_traced,
                listeners,
                witness,
                has_ranges,
                flaw,
            },
            schedulers: Schedulers::new(Disk::new(uses_sqlite), lease_ms),
            machines,
            // The planted flaws keep the histories in which they are known to show.
            users: Users::new(
                flaw.is_none_or(|it| it == Flaw::ChangesGoToAllNodesAtOnce) && seed % 2 == 1,
            ),
            weather,
        }
    }

    pub fn run(mut self) -> History {
        let storm_ends = self.scene.after(20_000..80_000);
        let mut faults = 0;
        while self.scene.now < storm_ends && self.scene.witness.broken.is_none() {
            self.users.act(&mut self.scene, &self.schedulers.disk, self.machines.len());
            if let Some(fault) = self.weather.next_fault(&mut self.scene) {
                self.inject(fault);
                faults += 1;
            }
            let step_ms = self.scene.random.i64(50..800);
            self.step(step_ms);
        }
        trace!(self.scene, "no more faults");
        while let Some(what) = self.unfinished().filter(|_| self.scene.witness.broken.is_none()) {
            if self.scene.now > storm_ends + CALM_MS {
                self.scene.witness.accuse(Promise::EverythingEnds, what.into());
            }
            self.users.release_all(&self.schedulers.disk);
            if self.scene.witness.clocks_disagree {
                self.users.remove_windows(&self.schedulers.disk);
            }
            self.step((self.schedulers.lease_ms / 4).min(2_000));
        }
        self.scene.witness.check_ends(&self.schedulers.disk);
        let Scene { now, witness, .. } = self.scene;
        let rows_written = self.schedulers.disk.written;
        History {
            rows_written,
            faults,
            attempts: witness.attempts(),
            resumes: witness.files.resumes,
            followers: witness.followers,
            ended_at: now,
            broken: witness.broken,
        }
    }

    fn step(&mut self, step_ms: Time) {
        let scene = &mut self.scene;
        (scene.now, scene.step_ms) = (scene.now + step_ms, step_ms);
        self.schedulers.step(scene, &mut self.users);
        for machine in &mut self.machines {
            if self.schedulers.may_give_up(&machine.name, scene.now) {
                let unreported = machine.records.keys().chain(machine.journal.keys());
                unreported.for_each(|&id| scene.witness.excuse(id));
            }
            let is_serving = self.schedulers.is_serving(scene.now);
            machine.step(scene, is_serving.then_some(&self.schedulers.disk));
        }
        self.schedulers.make_save_points(&self.machines, scene);
        scene.witness.check_processes(&self.machines);
        scene.witness.check_jobs(&self.schedulers.disk);
    }

    fn unfinished(&self) -> Option<&'static str> {
        if self.users.is_waiting() {
            Some("a request is never answered")
        } else if self.schedulers.disk.jobs().any(|job| job.outcome.is_none()) {
            Some("a job never ends")
        } else if self.schedulers.disk.pools().any(|pool| !pool.rollouts.is_empty()) {
            Some("a rollout never ends")
        } else if self.schedulers.disk.is_removing() {
            Some("a removal never ends")
        } else if self.machines.iter().any(|machine| !machine.records.is_empty()) {
            Some("an attempt is left on a node")
        } else {
            None
        }
    }
}
