//! Signals that tell the job something and do not end it: a user's, and the one before its time limit.

use super::{Child, Life};
use crate::process::{Family, Process, is_launcher, is_shell};
use nix::sys::signal::Signal;
use ranq_proto::v1::{self, NumberedSignal, SignalTarget};

/// For a job to set its handlers, if its limit is so short that the signal would be due at once.
const START_MS: u64 = 30_000;

#[derive(Default)]
pub struct Notices {
    last_number: u32,
    is_warned: bool,
}

impl Life {
    pub(super) fn send_signals(&mut self, signals: &[NumberedSignal]) {
        for NumberedSignal { number, signal } in signals {
            if *number > self.notices.last_number {
                self.notices.last_number = *number;
                signal.iter().for_each(|signal| self.send_signal(signal));
            }
        }
    }

    /// It is sent again if the limit has been moved since.
    pub(super) fn warn_of_time_limit(&mut self) {
        let early = self.job().assignment.early_signal.as_ref();
        let Some((early, limit_ms)) = early.zip(self.lifecycle.time_limit_ms()) else { return };
        let due_ms = limit_ms.saturating_sub(early.before_ms).max(START_MS.min(limit_ms / 2));
        let is_due = self.lifecycle.has_launched() && self.job_ms() >= due_ms;
        if is_due && !self.notices.is_warned {
            early.signal.iter().for_each(|signal| self.send_signal(signal));
        }
        self.notices.is_warned = is_due;
    }

    fn send_signal(&self, asked: &v1::Signal) {
        let Ok(signal) = asked.name.parse() else { return };
        let mains = |is_wanted: fn(&Child) -> bool| {
            let children = self.children.iter().filter(|(_, child)| is_wanted(child));
            Vec::from_iter(children.filter_map(|(pid, _)| Process::find(pid.as_raw())))
        };
        let (family, tasks) = (Family::now(), mains(|it| matches!(it, Child::Task(_, None))));
        let mut ranks = mains(|it| matches!(it, Child::Rank(_) | Child::Task(_, Some(_))));
        ranks.extend(self.wrappers.values().flat_map(|wrapper| family.children(wrapper.pid)));
        let sessions = mains(|it| matches!(it, Child::Session(_)));
        let has_steps = !tasks.is_empty() || self.steps.as_ref().is_some_and(|it| it.are_running());
        let mut targets = match asked.target() {
            SignalTarget::Ranks => {
                let is_leader = self.job().launch() == v1::Launch::Leader;
                let others = sessions.into_iter().filter(|_| is_leader);
                let mains =
                    if has_steps { tasks } else { ranks.into_iter().chain(others).collect() };
                mains.into_iter().flat_map(|main| listeners(&family, main, signal)).collect()
            }
            SignalTarget::Steps => family.with_descendants(tasks),
            SignalTarget::Command => ranks,
            SignalTarget::All => family.with_descendants([ranks, tasks, sessions].concat()),
        };
        // A launcher would pass it on to ranks that have had it already.
        targets.retain(|it| asked.target() == SignalTarget::Command || !is_launcher(&it.name()));
        targets.into_iter().for_each(|process| process.signal(signal));
    }
}

/// The highest processes that have a handler, so that a shell or a torchrun in between does not die of
/// it. If none has, that is `main`.
fn listeners(family: &Family, main: Process, signal: Signal) -> Vec<Process> {
    fn find(family: &Family, process: Process, signal: Signal, depth: u32) -> Vec<Process> {
        let name = process.name();
        // A shell catches INT only to wait for its child.
        let is_a_go_between = is_launcher(&name) || (signal == Signal::SIGINT && is_shell(&name));
        if process.catches(signal) && !is_a_go_between {
            return vec![process];
        }
        let children = family.children(process.pid).filter(|_| depth > 0);
        children.flat_map(|child| find(family, child, signal, depth - 1)).collect()
    }
    Some(find(family, main, signal, 32))
        .filter(|found| !found.is_empty())
        .unwrap_or_else(|| vec![main])
}
