//! Asks processes to stop, gently.
//!
//! The signal goes to each rank's main process alone, so that a trainer can still use its data
//! loaders to save a checkpoint. When that process ends and leaves children, as a shell does,
//! they get the signal in turn. Launchers are passed over for their children, since they would
//! answer it by killing their ranks long before the grace time is up.

use crate::process::{Family, Process, is_launcher};
use nix::sys::signal::Signal;

pub struct Stopping {
    signal: Signal,
    family: Family,
    signalled: Vec<Process>,
}

impl Stopping {
    pub fn begin(mains: Vec<Process>, signal: Signal) -> Self {
        let mut stopping = Self { signal, family: Family::now(), signalled: Vec::new() };
        mains.into_iter().for_each(|main| stopping.send_to(main));
        stopping
    }

    fn send_to(&mut self, process: Process) {
        let name = process.name();
        if is_launcher(&name) {
            return self.send_to_children(process);
        }
        // A shell sits these out until its child ends, as a terminal would have sent them to both.
        let sits_out = matches!(self.signal, Signal::SIGINT | Signal::SIGQUIT)
            && ["bash", "sh", "dash"].contains(&&*name);
        process.signal(self.signal);
        self.signalled.push(process);
        if sits_out {
            self.send_to_children(process);
        }
    }

    fn send_to_children(&mut self, parent: Process) {
        self.family.take_children(parent.pid).into_iter().for_each(|child| self.send_to(child));
    }

    /// Passes the signal on, and says whether all who got it have ended.
    pub fn is_over(&mut self) -> bool {
        while let Some(at) = self.signalled.iter().position(|process| !process.is_alive()) {
            let ended = self.signalled.swap_remove(at);
            self.send_to_children(ended);
        }
        self.signalled.is_empty()
    }
}

/// Everything beneath the supervisor. As it is their subreaper, that is all that the job started.
pub fn whole_job() -> Vec<Process> {
    Family::now().descendants(std::process::id() as i32)
}
