//! Pauses the job's processes while it has no lease.

use super::stop::whole_job;
use crate::process::Process;
use nix::sys::signal::Signal;
use std::collections::HashSet;

const MOST_ROUNDS: usize = 100;

pub fn pause() {
    // A process may fork between our look and our signal.
    let mut stopped = HashSet::<Process>::new();
    for _ in 0..MOST_ROUNDS {
        let fresh = Vec::from_iter(whole_job().into_iter().filter(|it| stopped.insert(*it)));
        fresh.iter().for_each(|process| process.signal(Signal::SIGSTOP));
        if fresh.is_empty() {
            break;
        }
    }
}

/// Children go first, so that no parent wakes to find them stopped.
pub fn resume() {
    whole_job().into_iter().rev().for_each(|process| process.signal(Signal::SIGCONT));
}
