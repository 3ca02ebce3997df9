//! A model of the agent's `supervisor::life`, with the job's processes beneath it.
//!
//! The command `pass` exits with 0, `flaky` often with 1, and `hang` never. Ranks fail when
//! others of their gang have died, as they do in a collective.

use crate::Time;
use crate::{
    machine::Clocks,
    world::{Flaw, Scene},
};
use ranq_agent::reconcile::Orders;
use ranq_proto::v1::{
    Assignment, AttemptId, Exit, Failure, FailureKind, Goal, Launch, Peer, Phase, RankExit, Report,
};
use std::rc::Rc;

const PREP_MS: Time = 1_500;
const LINGER_MS: u64 = 500;

#[derive(Clone, Copy, Default)]
enum Ranks {
    #[default]
    Unstarted,
    Live {
        ends_at: Time,
        code: i32,
    },
    Gone,
}

#[derive(Default)]
pub struct Supervisor {
    pub assignment: Rc<Assignment>,
    pub report: Report,
    pub is_alive: bool,
    /// Paused or not, they hold their GPUs and memory.
    pub has_processes: bool,
    pub is_running: bool,
    goal: Goal,
    has_peers: bool,
    lease_until_ms: u64,
    is_paused: bool,
    /// How long the job has run.
    clock: Time,
    began: bool,
    ranks: Ranks,
    /// By the job's clock, when the ranks will have obeyed the stop signal.
    stops_at: Option<Time>,
    kill_at_ms: Option<u64>,
}

impl Supervisor {
    pub fn new(assignment: Rc<Assignment>) -> Self {
        let peer = Some(Peer { relay_port: 1, ..Peer::default() });
        let report = Report { id: assignment.id, peer, ..Report::default() };
        Self { assignment, report, is_alive: true, is_paused: true, ..Self::default() }
    }

    fn id(&self) -> AttemptId {
        self.assignment.id.unwrap()
    }

    fn node(&self) -> &str {
        self.assignment.node_name()
    }

    pub fn obey(&mut self, orders: &Orders) {
        self.goal = self.goal.max(orders.goal);
        if orders.lease_until_ms > 0 {
            self.lease_until_ms = orders.lease_until_ms;
        }
        if !orders.peers.is_empty() {
            self.has_peers = orders.peers.iter().all(|peer| peer.relay_port > 0);
        }
    }

    /// Its processes stay until an agent finds them.
    pub fn die(&mut self, scene: &mut Scene) {
        self.is_alive = false;
        scene.witness.excuse(self.id());
    }

    pub fn kill_processes(&mut self, scene: &mut Scene) {
        self.end_ranks(scene, 137, true);
        (self.has_processes, self.is_running) = (false, false);
    }

    pub fn step(&mut self, scene: &mut Scene, clocks: Clocks) {
        if !self.is_alive || self.report.phase() == Phase::Collecting {
            return;
        }
        if self.goal >= Goal::Finish {
            self.finish(clocks);
        }
        if self.kill_at_ms.is_none() {
            self.keep_to_lease(scene, clocks);
        }
        if self.kill_at_ms.is_none() && !self.is_paused {
            self.clock += scene.step_ms;
            self.work(scene, clocks);
        }
        if self.kill_at_ms.is_some_and(|at| clocks.boot_ms >= at) {
            self.kill_processes(scene);
            self.report.set_phase(Phase::Collecting);
        }
        // What the ranks left behind may linger for a moment, with or without a lease.
        let only_lingers = self.kill_at_ms.is_some() && matches!(self.ranks, Ranks::Gone);
        self.is_running = self.has_processes && !self.is_paused && !only_lingers;
    }

    fn keep_to_lease(&mut self, scene: &Scene, clocks: Clocks) {
        let keeps = self.assignment.keep_when_lost || scene.has(Flaw::SupervisorNeverPauses);
        let may_run = clocks.boot_ms < self.lease_until_ms || (self.began && keeps);
        if may_run && self.is_paused {
            trace!(scene, "{}: {} may run", self.node(), self.id());
            self.report.resumed_unix_ms = self.began.then_some(clocks.unix_ms);
        } else if !may_run && !self.is_paused {
            trace!(scene, "{}: {} is paused", self.node(), self.id());
            (self.report.paused_unix_ms, self.report.resumed_unix_ms) =
                (Some(clocks.unix_ms), None);
        }
        self.is_paused = !may_run;
    }

    fn goes_on(&self) -> bool {
        self.goal < Goal::Stop && self.report.failure.is_none()
    }

    fn work(&mut self, scene: &mut Scene, clocks: Clocks) {
        let is_alone = self.assignment.node_count() == 1;
        let is_late =
            self.assignment.time_limit_ms.is_some_and(|limit| self.clock >= limit as Time);
        if is_late && self.goes_on() && self.report.phase() < Phase::Exited {
            self.fail(FailureKind::TimeLimit, clocks);
        }
        if self.goes_on() && !std::mem::replace(&mut self.began, true) {
            self.has_processes = true;
            scene.witness.began(&self.assignment);
        }
        let is_prepared = self.assignment.prep.is_none() || self.clock >= PREP_MS;
        if self.goes_on() && is_prepared && self.report.phase() == Phase::Preparing {
            self.report.set_phase(Phase::Prepared);
        }
        // Without the others' addresses its ranks would wait for ever.
        let can_launch = self.goal == Goal::Run && (is_alone || self.has_peers);
        if self.goes_on() && can_launch && self.report.phase() == Phase::Prepared {
            self.report.set_phase(Phase::Running);
        }
        let has_ended = self.report.phase() == Phase::Running
            && self.stops_at.is_none()
            && self.run(scene, clocks);
        if if self.goes_on() { has_ended } else { self.stop(scene) } {
            self.report.set_phase(Phase::Exited);
        }
        if is_alone && self.report.phase() == Phase::Exited {
            self.finish(clocks);
        }
    }

    /// True once this node has no more work of its own.
    fn run(&mut self, scene: &mut Scene, clocks: Clocks) -> bool {
        let (is_mpi, is_first) =
            (self.assignment.launch() == Launch::Mpi, self.assignment.node_rank == 0);
        let gang = scene.witness.gang(self.id());
        gang.has_mpirun |= is_mpi && is_first && self.goes_on();
        let is_broken = gang.broken_at.is_some_and(|at| at < scene.now);
        match self.ranks {
            Ranks::Unstarted if self.goes_on() && (gang.has_mpirun || !is_mpi) => {
                self.start_ranks(scene)
            }
            Ranks::Live { ends_at, code } if is_broken || self.clock >= ends_at => {
                let code = if is_broken { 1 } else { code };
                self.end_ranks(scene, code, false);
                (code != 0).then(|| self.fail(FailureKind::Rank, clocks));
            }
            _ => {}
        }
        if is_mpi && is_first && is_broken {
            self.fail(FailureKind::Launcher, clocks);
        }
        match is_mpi {
            true => is_first && scene.witness.gang(self.id()).has_passed(),
            false => matches!(self.ranks, Ranks::Gone),
        }
    }

    fn start_ranks(&mut self, scene: &mut Scene) {
        trace!(scene, "{}: the ranks of {} start", self.node(), self.id());
        let command = &*self.assignment.roles[0].command.as_ref().unwrap().script;
        let longest_ms = if scene.one_in(5) { 40_000 } else { 8_000 };
        let length = scene.random.i64(0..longest_ms);
        let ends_at = if command == "hang" { Time::MAX } else { self.clock + length };
        self.ranks = Ranks::Live { ends_at, code: (command == "flaky" && scene.one_in(3)).into() };
    }

    fn own_ranks(&self) -> std::ops::Range<u32> {
        self.assignment.ranks_of(self.assignment.node_rank as usize)
    }

    fn end_ranks(&mut self, scene: &mut Scene, code: i32, stopped: bool) {
        if !matches!(std::mem::replace(&mut self.ranks, Ranks::Gone), Ranks::Live { .. }) {
            return;
        }
        trace!(scene, "{}: the ranks of {} exit with {code}", self.node(), self.id());
        let exit = Some(Exit::with_code(code));
        self.report.exits.extend(self.own_ranks().map(|rank| RankExit { rank, exit, stopped }));
        let gang = scene.witness.gang(self.id());
        if code == 0 {
            gang.nodes_passed += 1;
        } else {
            gang.broken_at.get_or_insert(scene.now);
        }
    }

    fn fail(&mut self, kind: FailureKind, clocks: Clocks) {
        let rank = (kind == FailureKind::Rank).then(|| self.own_ranks().start);
        let (kind, at_unix_ms, exit) = (kind.into(), clocks.unix_ms, Some(Exit::with_code(1)));
        self.report.failure.get_or_insert(Failure {
            kind,
            at_unix_ms,
            rank,
            exit,
            ..Failure::default()
        });
    }

    /// True once the ranks have stopped.
    fn stop(&mut self, scene: &mut Scene) -> bool {
        let grace_ms = self.assignment.grace_ms as Time;
        let stops_at =
            *self.stops_at.get_or_insert_with(|| self.clock + scene.random.i64(0..=grace_ms));
        (self.clock >= stops_at).then(|| self.end_ranks(scene, 143, true)).is_some()
    }

    fn finish(&mut self, clocks: Clocks) {
        let is_clean = self.stops_at.is_none() && !self.is_paused;
        self.kill_at_ms.get_or_insert(clocks.boot_ms + if is_clean { LINGER_MS } else { 0 });
    }
}
