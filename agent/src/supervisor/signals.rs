//! A supervisor shares its job's account, so a script's `pkill` or `kill $PPID` can reach it.
//! It shrugs those off, and heeds only the SIGTERM with which the system shuts down.

use nix::{
    libc::{c_int, c_void, siginfo_t},
    sys::signal::{SIGTERM, SaFlags, SigAction, SigHandler, SigSet, sigaction},
};
use std::{
    io,
    sync::atomic::{AtomicBool, Ordering},
};
use tokio::signal::unix::{Signal, SignalKind, signal};

static SENT_BY_INIT: AtomicBool = AtomicBool::new(false);

extern "C" fn note_sender(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: with SA_SIGINFO the kernel passes a valid pointer.
    let sender = unsafe { (*info).si_pid() };
    SENT_BY_INIT.fetch_or(sender == 1, Ordering::Relaxed);
}

pub struct Shutdown(Signal);

impl Shutdown {
    pub fn listen() -> io::Result<Self> {
        let action = SigAction::new(
            SigHandler::SigAction(note_sender),
            SaFlags::SA_RESTART,
            SigSet::empty(),
        );
        // SAFETY: the handler only updates an atomic. Tokio's handler, set next, calls it first.
        unsafe { sigaction(SIGTERM, &action) }?;
        // Catching these also undoes an "ignore" that the agent may have inherited, and ranks would.
        for kind in [
            SignalKind::hangup,
            SignalKind::interrupt,
            SignalKind::quit,
            SignalKind::user_defined1,
            SignalKind::user_defined2,
        ] {
            drop(signal(kind())?);
        }
        signal(SignalKind::terminate()).map(Self)
    }

    pub async fn begins(&mut self) {
        while self.0.recv().await.is_some() && !SENT_BY_INIT.swap(false, Ordering::Relaxed) {}
    }
}
