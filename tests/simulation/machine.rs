//! A node's VM: its clocks, its disk, and the processes on it.

use crate::Time;
use crate::{
    agent::Agent,
    disk::Disk,
    network::Route,
    supervisor::Supervisor,
    world::{Scene, WALL_START},
};
use ranq_agent::lifecycle::Clocks;
use ranq_proto::v1::{AttemptId, Report};
use std::{cell::Cell, collections::BTreeMap};

pub const CPUS: u32 = 8;
pub const GPUS: u32 = 4;
pub const MEMORY_BYTES: u64 = 64 << 30;

#[derive(Default)]
pub struct Machine {
    pub name: String,
    pub route: Route,
    /// Counts wipes, each of which makes a new machine with a new key.
    pub generation: u32,
    pub has_joined: bool,
    pub has_bad_prep: Cell<bool>,
    pub boot_id: String,
    booted_at: Time,
    pub wall_offset: Time,
    pub suspended_until: Time,
    /// The time in suspend since it booted, as of `stepped_at`.
    slept: Time,
    stepped_at: Time,
    pub agent: Option<Agent>,
    agent_starts_at: Time,
    /// The attempts that were started here and are not retired. They outlast a reboot.
    pub records: BTreeMap<AttemptId, Supervisor>,
    /// The last reports of those whose records have gone to other tasks.
    pub journal: BTreeMap<AttemptId, Report>,
}

impl Machine {
    pub fn new(index: usize) -> Self {
        Self { name: format!("n{index}"), boot_id: "first".into(), ..Self::default() }
    }

    pub fn clocks(&self, now: Time) -> Clocks {
        let boot_ms = (now - self.booted_at) as u64;
        Clocks {
            boot_ms,
            awake_ms: boot_ms - self.slept as u64,
            unix_ms: WALL_START + now + self.wall_offset,
        }
    }

    pub fn step(&mut self, scene: &mut Scene, scheduler: Option<&Disk>) {
        let gap = scene.now - std::mem::replace(&mut self.stepped_at, scene.now);
        if scene.now < self.suspended_until {
            self.slept += gap;
            return self.records.values_mut().for_each(|supervisor| supervisor.is_running = false);
        }
        if self.agent.is_none() && scene.now >= self.agent_starts_at {
            trace!(scene, "{}: an agent starts", self.name);
            self.agent = Some(Agent::new(self, scene));
        }
        if let Some(mut agent) = self.agent.take() {
            let scheduler = scheduler.filter(|_| self.route.is_open(scene.now));
            match agent.step(self, scene, scheduler) {
                Ok(()) if agent.is_rebooting => {
                    let back_at = scene.after(1_000..40_000);
                    self.reboot(scene, back_at)
                }
                Ok(()) => self.agent = Some(agent),
                Err(Disowned) => self.wipe(scene, scene.now),
            }
        }
        let clocks = self.clocks(scene.now);
        self.records.values_mut().for_each(|supervisor| supervisor.step(scene, clocks));
    }

    pub fn kill_agent(&mut self, now: Time, back_at: Time) {
        self.agent.take().into_iter().for_each(|mut agent| agent.hang_up(now));
        self.agent_starts_at = back_at;
    }

    /// A hard reset, of which the scheduler is not told.
    pub fn reboot(&mut self, scene: &mut Scene, back_at: Time) {
        for supervisor in self.records.values_mut() {
            supervisor.die(scene);
            supervisor.kill_processes(scene);
            supervisor.version = scene.witness.files.damage(&supervisor.assignment);
        }
        self.journal.keys().for_each(|&id| scene.witness.excuse(id));
        (self.agent, self.agent_starts_at, self.suspended_until) = (None, back_at, 0);
        (self.slept, self.stepped_at) = (0, scene.now);
        (self.boot_id, self.booted_at) = (format!("at {}", scene.now), scene.now);
    }

    pub fn wipe(&mut self, scene: &mut Scene, back_at: Time) {
        self.reboot(scene, back_at);
        self.records.clear();
        self.journal.clear();
        scene.witness.has_lost_a_machine = true;
        scene.witness.files.only_copies.retain(|(node, _)| *node != self.name);
        (self.generation, self.has_joined) = (self.generation + 1, false);
    }
}

/// The node was removed from the cluster, so its VM is made anew.
pub struct Disowned;
