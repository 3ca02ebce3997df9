//! Follows the job's processes to their ends, and tells a failure from our own doing.

use super::{Child, Life, RankEnded, now};
use crate::{
    cause::{self, Cause},
    clock::unix_ms,
    shell::exit_of,
    supervisor::{diagnose, programs::Unstarted},
};
use nix::unistd::Pid;
use ranq_proto::v1::{Exit, FailureKind, LogSource, RankExit};
use rustix::process::{WaitOptions, wait};
use std::os::unix::process::ExitStatusExt;

impl Life {
    pub(super) fn started(&mut self, started: Result<Pid, Unstarted>, child: Child) {
        match started {
            Ok(pid) => {
                self.children.insert(pid, child);
                self.has_children = true;
            }
            Err(Unstarted { exit, detail }) => self.ended(child, exit, detail),
        }
    }

    pub(super) fn reap(&mut self) {
        self.has_children = loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    if let Some(child) = self.children.remove(&Pid::from_raw(pid.as_raw_pid())) {
                        self.ended(
                            child,
                            exit_of(ExitStatusExt::from_raw(status.as_raw())),
                            String::new(),
                        );
                    }
                }
                Ok(None) => break true,
                Err(rustix::io::Errno::INTR) => {}
                Err(_) => break false,
            }
        };
    }

    fn ended(&mut self, child: Child, exit: Exit, detail: String) {
        let cause = match child {
            Child::Session(waiter) => return waiter.send(exit).unwrap_or(()),
            Child::Task(waiter, rank) => {
                let _ = waiter.send(exit);
                let Some(rank) = rank else { return };
                let detail = self.aborts.remove(&rank).unwrap_or(detail);
                return self.ended(Child::Rank(rank), exit, detail);
            }
            Child::UserCommand(_) if self.lifecycle.is_finishing() && exit.signal.is_some() => {
                return;
            }
            Child::UserCommand(waiter) => return waiter.send(Some(exit)).unwrap_or(()),
            Child::Login if self.lifecycle.is_ending() || self.report.failure.is_some() => return,
            Child::Login => return self.logged_in(),
            Child::Prep if exit.code == 0 && !self.lifecycle.is_ending() => return self.prepared(),
            Child::Prep => Cause::Prep { exit, detail },
            Child::Mpirun { .. } => Cause::Launcher { exit: Some(exit), detail },
            Child::Rank(rank) => {
                self.tunnels.console_exited(exit);
                self.report.exits.push(RankExit {
                    rank,
                    exit: Some(exit),
                    stopped: self.lifecycle.is_ending(),
                });
                let step = self.steps.as_ref().and_then(|steps| steps.last_failure());
                let detail = step.map_or(detail, |step| format!("{exit}; {step}"));
                Cause::Rank { rank, exit: Some(exit), detail }
            }
        };
        if exit.code != 0 {
            self.fail(cause);
        }
    }

    pub(super) fn wrapper_ended(
        &mut self,
        RankEnded { rank, exit, by_launcher, release }: RankEnded,
    ) {
        self.wrappers.remove(&rank);
        if by_launcher {
            self.killed_by_launcher.push((rank, unix_ms()));
        }
        match exit {
            Some(exit) if !by_launcher => self.ended(Child::Rank(rank), exit, String::new()),
            _ => self.report.exits.push(RankExit { rank, exit, stopped: true }),
        }
        if by_launcher || (self.report.failure.is_none() && !self.lifecycle.is_ending()) {
            let _ = release.send(());
        }
    }

    /// To the job it looks like any SIGKILL; only its cgroup knows better.
    pub(super) fn notice_lack_of_memory(&mut self) {
        // Under a limit the kernel kills the whole job. Without one the job may have coped.
        let is_suspect = match &self.report.failure {
            Some(failure) => cause::is_of_a_process(failure),
            None => self.job().assignment.memory_limit_bytes.is_some(),
        };
        if is_suspect && !self.lifecycle.is_ending() && self.job().confinement.ran_out_of_memory() {
            let rank = self.report.failure.take().and_then(|failure| failure.rank);
            self.fail(Cause::OutOfMemory { rank });
        }
    }

    pub(super) fn fail(&mut self, cause: Cause) {
        self.lifecycle.fail(&mut self.report, cause, now());
    }

    /// Open MPI names the rank on its own stderr, and the others on the rank's.
    pub(super) fn find_mpi_abort(&mut self) {
        let launcher_failed =
            self.report.failure.as_ref().filter(|failure| failure.kind() == FailureKind::Launcher);
        if self.report.failure.is_some() && launcher_failed.is_none() {
            return;
        }
        let ranks = self.killed_by_launcher.iter().map(|&(rank, at)| (LogSource::Rank, rank, at));
        let mut suspects = ranks
            .chain(launcher_failed.map(|failure| (LogSource::Launcher, 0, failure.at_unix_ms)));
        let found = suspects.find_map(|(source, index, at)| {
            Some((diagnose::mpi_abort(&self.launcher.logs.stderr_tail(source, index))?, at))
        });
        if let Some(((rank, code), at_unix_ms)) =
            found.filter(|((rank, _), _)| *rank < self.job().world_size())
        {
            let detail = format!(
                "called MPI_Abort{}",
                code.map(|code| format!(" with code {code}")).unwrap_or_default()
            );
            let cause = Cause::Rank { rank, exit: code.map(Exit::with_code), detail };
            self.report.failure = Some(cause.noticed_at(at_unix_ms));
        }
    }
}
