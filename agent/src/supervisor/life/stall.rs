//! Says when this node's part of a job has shown no sign of life for its stall limit. The
//! scheduler stops the job once all of its nodes say so.

use super::Life;
use crate::supervisor::PROGRESS;
use std::time::SystemTime;

#[derive(Default)]
pub struct Signs {
    /// The bytes logged, when the progress file was touched, and whether the ranks have started.
    last: (u64, Option<SystemTime>, bool),
    /// On the job's own clock.
    seen_at_ms: u64,
}

impl Life {
    pub(super) fn watch_for_stall(&mut self) {
        let Some(limit_ms) = self.job().assignment.stall_limit_ms else { return };
        let touched =
            self.job().run_file(PROGRESS).metadata().and_then(|file| file.modified()).ok();
        let (signs, now_ms) = (
            (self.launcher.logs.bytes_seen(), touched, self.lifecycle.has_launched()),
            self.job_ms(),
        );
        if signs != self.signs.last || self.lifecycle.is_paused() {
            self.signs = Signs { last: signs, seen_at_ms: now_ms };
        }
        self.report.is_quiet = now_ms - self.signs.seen_at_ms >= limit_ms;
    }
}
