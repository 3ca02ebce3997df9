//! The real `Lifecycle`, with a model of the job's processes beneath it.
//!
//! The command `pass` exits with 0, `flaky` often with 1, and `hang` never. Ranks fail when
//! others of their gang have died, as they do in a collective.

use crate::Time;
use crate::world::{Flaw, Scene};
use ranq_agent::{
    cause::Cause,
    lifecycle::{Clocks, Lifecycle, Seen, Step},
    reconcile::Orders,
};
use ranq_proto::v1::{Assignment, AttemptId, Exit, Launch, Peer, Phase, RankExit, Report};
use std::rc::Rc;

const PREP_MS: Time = 1_500;

#[derive(Clone, Copy)]
enum Ranks {
    Unstarted,
    Live { ends_at: Time, code: i32 },
    Gone,
}

pub struct Supervisor {
    pub assignment: Rc<Assignment>,
    pub report: Report,
    pub is_alive: bool,
    /// Paused or not, they hold their GPUs and memory.
    pub has_processes: bool,
    pub is_running: bool,
    /// Names what its files hold. See `files`.
    pub version: u64,
    lifecycle: Lifecycle,
    has_peers: bool,
    ranks: Ranks,
    /// By the job's clock, when the ranks will have obeyed the stop signal.
    stops_at: Option<Time>,
}

impl Supervisor {
    pub fn new(assignment: Rc<Assignment>, version: u64, scene: &Scene, now: Clocks) -> Self {
        let peer = Some(Peer { relay_port: 1, takes_steps: true, ..Peer::default() });
        let keep_when_lost = assignment.keep_when_lost || scene.has(Flaw::SupervisorNeverPauses);
        Self {
            report: Report { id: assignment.id, peer, ..Report::default() },
            lifecycle: Lifecycle::new(&Assignment { keep_when_lost, ..(*assignment).clone() }, now),
            has_peers: assignment.node_count() == 1,
            assignment,
            is_alive: true,
            has_processes: false,
            is_running: false,
            version,
            ranks: Ranks::Unstarted,
            stops_at: None,
        }
    }

    fn id(&self) -> AttemptId {
        self.assignment.id.unwrap()
    }

    fn node(&self) -> &str {
        self.assignment.node_name()
    }

    pub fn obey(&mut self, orders: &Orders) {
        self.lifecycle.obey(orders);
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

    pub fn step(&mut self, scene: &mut Scene, now: Clocks) {
        if !self.is_alive {
            return;
        }
        // The lease comes first: the processes of a machine that wakes up are paused at once.
        self.advance(scene, now);
        if self.has_processes && self.lifecycle.is_at_work() {
            self.run(scene, now);
            self.advance(scene, now);
        }
        // What the ranks left behind may linger for a moment, with or without a lease.
        let only_lingers = self.lifecycle.is_finishing() && matches!(self.ranks, Ranks::Gone);
        self.is_running = self.has_processes && !self.lifecycle.is_paused() && !only_lingers;
    }

    fn advance(&mut self, scene: &mut Scene, now: Clocks) {
        loop {
            let job_ms = self.lifecycle.job_ms(now) as Time;
            let seen = Seen {
                has_own_work: match self.assignment.launch() {
                    Launch::Mpi => !scene.witness.gang(self.id()).has_passed(),
                    _ => !matches!(self.ranks, Ranks::Gone),
                },
                has_stopped: !matches!(self.ranks, Ranks::Live { .. }),
                has_remains: self.has_processes,
            };
            let Some(step) = self.lifecycle.next(&mut self.report, seen, now) else { return };
            trace!(scene, "{}: {} takes step {step:?}", self.node(), self.id());
            match step {
                Step::Prepare => {
                    self.has_processes = true;
                    scene.witness.began(&self.assignment);
                }
                Step::Stop => {
                    self.stops_at =
                        Some(job_ms + scene.random.i64(0..=self.assignment.grace_ms as Time))
                }
                Step::Kill => self.kill_processes(scene),
                Step::Launch | Step::Pause | Step::Resume | Step::Exited | Step::SumUp => {}
            }
        }
    }

    /// What the job's processes do in one step.
    fn run(&mut self, scene: &mut Scene, now: Clocks) {
        let job_ms = self.lifecycle.job_ms(now) as Time;
        if matches!(self.ranks, Ranks::Live { .. }) && scene.one_in(6) {
            self.version = scene.witness.files.write(&self.assignment);
        }
        if let Some(stops_at) = self.stops_at {
            if job_ms >= stops_at {
                self.end_ranks(scene, 143, true);
            }
            return;
        }
        let is_prepared = self.assignment.prep.is_none() || job_ms >= PREP_MS;
        if is_prepared && self.report.phase() == Phase::Preparing {
            self.report.set_phase(Phase::Prepared);
        }
        // Without the others' addresses its ranks would wait for ever.
        if self.report.phase() != Phase::Running || !self.has_peers {
            return;
        }
        let (is_mpi, is_first) =
            (self.assignment.launch() == Launch::Mpi, self.assignment.node_rank == 0);
        let gang = scene.witness.gang(self.id());
        gang.has_mpirun |= is_mpi && is_first;
        let is_broken = gang.broken_at.is_some_and(|at| at < scene.now);
        let (exit, detail) = (Some(Exit::with_code(1)), String::new);
        match self.ranks {
            Ranks::Unstarted if gang.has_mpirun || !is_mpi => self.start_ranks(scene, job_ms),
            Ranks::Live { ends_at, code } if is_broken || job_ms >= ends_at => {
                let code = if is_broken { 1 } else { code };
                self.end_ranks(scene, code, false);
                if code != 0 {
                    let cause =
                        Cause::Rank { rank: self.own_ranks().start, exit, detail: detail() };
                    self.lifecycle.fail(&mut self.report, cause, now);
                }
            }
            _ => {}
        }
        if is_mpi && is_first && is_broken {
            self.lifecycle.fail(&mut self.report, Cause::Launcher { exit, detail: detail() }, now);
        }
    }

    fn start_ranks(&mut self, scene: &mut Scene, job_ms: Time) {
        trace!(scene, "{}: the ranks of {} start", self.node(), self.id());
        let command = &*self.assignment.roles[0].command.as_ref().unwrap().script;
        let longest_ms = match self.assignment.task_count {
            10.. if !scene.one_in(20) => 500,
            _ if scene.one_in(5) => 40_000,
            _ => 8_000,
        };
        let length = scene.random.i64(0..longest_ms);
        let ends_at = if command == "hang" { Time::MAX } else { job_ms + length };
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
}
