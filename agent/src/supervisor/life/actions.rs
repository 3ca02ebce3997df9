//! Carries out what the lifecycle calls for: prep, ranks, pause, stop, and the final kill.

use super::{Child, Life, Request, now};
use crate::{
    cause::Cause,
    clock::unix_ms,
    process::Process,
    supervisor::{
        connections::Watch,
        lifecycle::{Seen, Step},
        login::PROFILE,
        pause,
        step::Welcome,
        stop::{Stopping, whole_job},
    },
};
use nix::sys::signal::Signal;
use ranq_proto::v1::{Launch, Phase};
use tokio::task::spawn_local;

/// For mpirun to return once it has killed a rank. What a rank left may hold its pipes open for ever.
const LAUNCHER_PATIENCE_MS: i64 = 10_000;

impl Life {
    /// Returns how long it may be left alone.
    pub(super) fn advance(&mut self) -> u64 {
        self.reap();
        self.notice_lack_of_memory();
        self.watch_launcher();
        // The time is read once, so that the steps come to an end however long each takes.
        let began = now();
        loop {
            let seen = self.look();
            let Some(step) = self.lifecycle.next(&mut self.report, seen, began) else { break };
            self.take(step);
        }
        if !self.lifecycle.is_paused() && !self.lifecycle.is_ending() {
            self.watch_console();
            self.warn_of_time_limit();
            if let Some(watch) = &self.connections {
                self.report.is_unconnected = watch.is_unconnected();
            }
        }
        self.watch_for_stall();
        self.lifecycle.rest_ms(&self.report, now())
    }

    fn look(&mut self) -> Seen {
        // While it is paused, a signal that is passed on would only wait.
        let stopping = self.stopping.as_mut().filter(|_| self.lifecycle.is_at_work());
        Seen {
            has_stopped: stopping.is_some_and(Stopping::is_over) && self.wrappers.is_empty(),
            has_own_work: self.has_own_work(),
            has_remains: self.has_processes() || self.tunnels.are_talking(),
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Pause => pause::pause(),
            Step::Resume => pause::resume(),
            Step::Prepare => self.log_in(),
            Step::Launch => self.launch(),
            Step::Stop => self.stop(),
            Step::Exited => {
                if let Some(watch) = self.connections.take_if(|_| self.stopping.is_none()) {
                    self.report.is_unconnected = watch.was_never_connected();
                }
                self.report.activity.clear();
            }
            Step::Kill => {
                whole_job().into_iter().for_each(|process| process.signal(Signal::SIGKILL));
                // On one machine, another node's mpirun may be their parent.
                self.wrappers.values().for_each(|wrapper| wrapper.signal(Signal::SIGKILL));
            }
            Step::SumUp => self.close(),
        }
    }

    fn watch_launcher(&mut self) {
        let first = self.killed_by_launcher.first().filter(|_| self.lifecycle.is_at_work());
        if let Some((rank, _)) = first.filter(|(_, at)| unix_ms() - at > LAUNCHER_PATIENCE_MS) {
            let detail = format!("ended rank {rank}, and then did not return");
            self.fail(Cause::Launcher { exit: None, detail });
        }
    }

    fn log_in(&mut self) {
        let Some(shell) = self.launcher.start_login() else { return self.prepare() };
        self.report.activity = format!("reading {PROFILE}");
        self.started(Ok(shell), Child::Login);
    }

    pub(super) fn logged_in(&mut self) {
        if !self.launcher.after_login() {
            let node = self.job().me().name;
            self.report.warnings.push(format!(
                "{PROFILE} on {node} did not run to its end, so the job lacks what it sets; does it `exec` another shell?"
            ));
        }
        self.prepare();
    }

    fn prepare(&mut self) {
        let Some(prep) = self.job().assignment.prep.clone() else { return self.prepared() };
        self.report.activity = "running prep".into();
        let started = self.launcher.start_prep(&prep);
        self.started(started, Child::Prep);
    }

    pub(super) fn prepared(&mut self) {
        self.report.activity.clear();
        match self.launcher.after_prep() {
            Ok(()) => self.report.set_phase(Phase::Prepared),
            Err(error) => self.fail(Cause::Node(format!("cannot write to its disk: {error}"))),
        }
    }

    fn launch(&mut self) {
        self.launcher.meet(std::mem::take(&mut self.peers));
        let ranks = match self.job().launch() {
            _ if self.job().is_worker() => return,
            _ if self.job().assignment.is_interactive => return self.await_console(),
            Launch::Ranks => self.job().own_ranks(),
            Launch::Leader => 0..1,
            Launch::Mpi if self.launcher.can_launch_directly() => return self.lead_ranks(),
            Launch::Mpi => return self.start_mpirun(),
        };
        for rank in ranks {
            if self.report.failure.is_none() {
                let started = self.launcher.start_rank(rank, Welcome::default());
                self.started(started, Child::Rank(rank));
            }
        }
        self.report.warnings.extend(self.launcher.warning());
        if self.job().launch() == Launch::Ranks && self.job().world_size() > 1 {
            self.connections = Some(Watch::start(self.job(), self.launcher.master_port()));
        }
    }

    fn lead_ranks(&mut self) {
        let Some(steps) = self.steps.clone() else { return };
        self.leads_ranks = true;
        spawn_local(async move {
            steps.dialer.requests.send(Request::RanksOver(steps.run_ranks().await)).await
        });
    }

    pub(super) fn start_mpirun(&mut self) {
        match self.launcher.start_mpirun() {
            Ok((pid, _stdin)) => self.started(Ok(pid), Child::Mpirun { _stdin }),
            Err(unstarted) => self.started(Err(unstarted), Child::Mpirun { _stdin: None }),
        }
    }

    /// Services, steps, and commands run for other nodes or by `exec`, do not count.
    fn has_own_work(&self) -> bool {
        self.tunnels.is_awaited()
            || self.leads_ranks
            || self.children.values().any(|child| match child {
                Child::Rank(rank) => self.job().role_of(*rank).is_none_or(|role| !role.is_service),
                other => {
                    !matches!(other, Child::Session(_) | Child::Task(..) | Child::UserCommand(_))
                }
            })
    }

    fn has_processes(&self) -> bool {
        self.has_children || !self.wrappers.is_empty()
    }

    fn stop(&mut self) {
        self.steps.iter().for_each(|steps| steps.dialer.is_stopping.set(true));
        // Under our own mpirun the wrappers tell us exactly which processes are ranks.
        let is_mpi = self.lifecycle.has_launched() && self.job().launch() == Launch::Mpi;
        let is_main = |child: &Child| match child {
            Child::Task(..) => true,
            other => !is_mpi && !matches!(other, Child::UserCommand(_)),
        };
        let children = self.children.iter().filter(|(_, child)| is_main(child));
        let children = children.filter_map(|(pid, _)| Process::find(pid.as_raw()));
        let mains = (self.mains_behind_console())
            .unwrap_or_else(|| children.chain(self.wrappers.values().copied()).collect());
        let signal = self.job().assignment.stop_signal.parse().unwrap_or(Signal::SIGTERM);
        self.stopping = Some(Stopping::begin(mains, signal));
    }

    fn close(&mut self) {
        if self.has_processes() {
            let node = self.job().me().name;
            self.report.warnings.push(format!("some processes on {node} did not die when killed"));
        }
        self.launcher.logs.drain();
        self.find_mpi_abort();
        self.report.activity.clear();
    }
}
