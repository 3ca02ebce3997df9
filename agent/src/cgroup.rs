//! One cgroup (v2) for each attempt, beneath the agent's own. It is the net under the
//! supervisor: it holds the job's processes even if that is killed, or may not signal them.

use crate::process::Process;
use nix::sys::signal::Signal;
use std::{
    fs, io,
    path::{Path, PathBuf},
};

pub struct Cgroup(pub PathBuf);

/// The agent's own cgroup, if it may make others beneath it.
pub fn own() -> Option<PathBuf> {
    let listing = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = listing.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new);
    let path = roots.into_iter().find(|root| root.join("cgroup.controllers").exists())?.join(own);
    let writable = |path: &Path| nix::unistd::access(path, nix::unistd::AccessFlags::W_OK).is_ok();
    (writable(&path) && writable(&path.join("cgroup.procs"))).then_some(path)
}

impl Cgroup {
    pub fn enter(&self) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        fs::write(self.0.join("cgroup.procs"), "0")
    }

    pub fn members(&self) -> Vec<Process> {
        let pids = fs::read_to_string(self.0.join("cgroup.procs")).unwrap_or_default();
        pids.lines().filter_map(|pid| Process::find(pid.parse().ok()?)).collect()
    }

    pub fn kill(&self) {
        // Kernels before 5.14 have no cgroup.kill.
        if fs::write(self.0.join("cgroup.kill"), "1").is_err() {
            self.members().into_iter().for_each(|process| process.signal(Signal::SIGKILL));
        }
    }

    /// False while it has processes.
    pub fn remove(&self) -> bool {
        fs::remove_dir(&self.0).err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound)
    }
}
