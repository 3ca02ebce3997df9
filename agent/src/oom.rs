//! Who goes first when the node runs out of memory. The kernel kills the process with the highest score.

use rustix::fs::{Mode, OFlags, open};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// -1000 would spare even an agent that leaks.
const AGENT: &str = "-999";
const USUAL: &str = "0";
const UNRESERVED_JOB: &str = "1000";

static IS_SPARED: AtomicBool = AtomicBool::new(false);

/// Children inherit it. It makes three system calls and allocates nothing.
fn set_score(score: &str) -> bool {
    let file = open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
    file.and_then(|file| rustix::io::write(file, score.as_bytes())).is_ok()
}

/// That takes a right which root in a container may lack.
pub fn spare_agent() {
    IS_SPARED.store(set_score(AGENT), Relaxed);
}

/// For a program of the node's or of an admin's, which may leak like any other.
pub fn do_not_spare(command: &mut tokio::process::Command) {
    if IS_SPARED.load(Relaxed) {
        let reset = || {
            set_score(USUAL);
            Ok(())
        };
        // SAFETY: see `set_score`.
        unsafe { command.pre_exec(reset) };
    }
}

/// Call it in the job's supervisor.
pub fn rank_job(has_reservation: bool) {
    set_score(if has_reservation { USUAL } else { UNRESERVED_JOB });
}
