//! Ctrl-C and its kin.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub const EXIT_CANCELLED: u8 = 130;

/// The signals that ask for a cancel. A hang-up does so only where the cluster would end
/// with us: a closed laptop must not cancel a week's run.
pub struct Stops {
    pub interrupt: Signal,
    terminate: Signal,
    hangup: Option<Signal>,
    is_pending: bool,
}

impl Stops {
    pub fn catch(hangup_too: bool) -> Result<Self> {
        let hangup =
            if hangup_too && !is_nohup() { Some(signal(SignalKind::hangup())?) } else { None };
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup,
            is_pending: false,
        })
    }

    pub async fn next(&mut self) {
        if !std::mem::take(&mut self.is_pending) {
            tokio::select! {
                _ = self.interrupt.recv() => {}
                _ = self.terminate.recv() => {}
                Some(()) = async { self.hangup.as_mut()?.recv().await } => {}
            }
        }
    }

    /// If this is dropped after one signal, that one is kept for `next`.
    pub async fn twice(&mut self) {
        self.next().await;
        self.is_pending = true;
        self.interrupt.recv().await;
    }
}

/// Whether we were started with SIGHUP, the lowest bit, ignored.
fn is_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & 1 == 1)
}
