//! Pauses the job while it has no lease, and keeps the clock by which its limits count.

use super::stop::whole_job;
use crate::{clock::boot_ms, process::Process};
use nix::sys::signal::Signal;
use std::collections::HashSet;

const MOST_ROUNDS: usize = 100;

pub struct JobClock {
    /// Boot time, less the time that the job has run.
    zero_ms: u64,
    paused_at_ms: Option<u64>,
}

impl JobClock {
    /// It starts paused, until the first lease.
    pub fn new() -> Self {
        let now = boot_ms();
        Self { zero_ms: now, paused_at_ms: Some(now) }
    }

    pub fn is_paused(&self) -> bool {
        self.paused_at_ms.is_some()
    }

    pub fn now_ms(&self) -> u64 {
        self.paused_at_ms.unwrap_or_else(boot_ms).saturating_sub(self.zero_ms)
    }

    pub fn pause(&mut self) {
        self.paused_at_ms = Some(boot_ms());
        // A process may fork between our look and our signal.
        let mut stopped = HashSet::<Process>::new();
        for _ in 0..MOST_ROUNDS {
            let fresh: Vec<_> =
                whole_job().into_iter().filter(|process| stopped.insert(*process)).collect();
            fresh.iter().for_each(|process| process.signal(Signal::SIGSTOP));
            if fresh.is_empty() {
                break;
            }
        }
    }

    pub fn resume(&mut self, has_processes: bool) {
        self.zero_ms += self.paused_at_ms.take().map_or(0, |at| boot_ms().saturating_sub(at));
        if has_processes {
            // Children first, so that no parent wakes to find them stopped.
            whole_job().into_iter().rev().for_each(|process| process.signal(Signal::SIGCONT));
        }
    }
}
