//! Pauses a mount's daemon while an attempt that writes through it has no lease, as the supervisor
//! does the job. It is a process of its own, since the supervisor's account must not reach the
//! storage's key, and the agent may be the very thing that has died.

use crate::{clock::boot_ms, shell::exit_of};
use anyhow::{Context, Result};
use nix::sys::{
    prctl,
    signal::{Signal, kill},
};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    os::unix::{fs::FileExt, process::CommandExt},
    path::Path,
    process::Command,
    time::Duration,
};

const POLL: Duration = Duration::from_millis(100);

/// In place, so that it is never read as empty and needs no room on a full disk.
pub fn write_lease(file: &Path, until_boot_ms: u64) -> io::Result<()> {
    let file = File::options().write(true).create(true).truncate(false).open(file)?;
    file.write_all_at(&until_boot_ms.to_be_bytes(), 0)
}

pub fn has_expired(lease_file: &Path) -> bool {
    let bytes = fs::read(lease_file).ok().and_then(|bytes| bytes.try_into().ok());
    bytes.is_some_and(|bytes| boot_ms() >= u64::from_be_bytes(bytes))
}

/// `leases` is a folder with a link to the lease file of each writer.
pub fn is_fenced(leases: &Path) -> bool {
    fs::read_dir(leases).into_iter().flatten().flatten().any(|link| has_expired(&link.path()))
}

/// Returns the daemon's exit code.
pub fn run_fenced(leases: &Path, daemon: &[OsString]) -> Result<u8> {
    let holds = || !is_fenced(leases);
    while !holds() {
        std::thread::sleep(POLL);
    }
    let (program, arguments) = daemon.split_first().context("no program is named")?;
    let mut command = Command::new(program);
    // SAFETY: it makes one system call.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let mut child = command.args(arguments).spawn()?;
    let (pid, mut is_paused) = (nix::unistd::Pid::from_raw(child.id() as i32), false);
    loop {
        std::thread::sleep(POLL);
        if let Some(status) = child.try_wait()? {
            return Ok(exit_of(status).code as u8);
        } else if holds() == is_paused {
            is_paused = !is_paused;
            kill(pid, if is_paused { Signal::SIGSTOP } else { Signal::SIGCONT })?;
        } else if is_paused {
            // Again and again, since on a busy machine its threads may be slow to stop.
            reset_connections(Pid::from_child(&child));
        }
    }
}

/// The kernel would deliver an upload that is waiting in a socket as soon as the network is
/// back, even if its sender is dead by then, and so overwrite what a retry has written.
fn reset_connections(daemon: Pid) {
    let Ok(process) = pidfd_open(daemon, PidfdFlags::empty()) else { return };
    for entry in
        fs::read_dir(format!("/proc/{}/fd", daemon.as_raw_pid())).into_iter().flatten().flatten()
    {
        let is_socket = fs::read_link(entry.path())
            .is_ok_and(|file| file.to_string_lossy().starts_with("socket:"));
        let number = entry.file_name().to_string_lossy().parse().ok().filter(|_| is_socket);
        if let Some(socket) =
            number.and_then(|number| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok())
        {
            let _ = rustix::net::connect_unspec(socket);
        }
    }
}
