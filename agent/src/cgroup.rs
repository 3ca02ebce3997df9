//! One cgroup (v2) for each attempt. It enforces the job's limits, and is the net under the
//! supervisor: it holds the job's processes even if that is killed, or may not signal them.
//!
//! Where there are limits, the supervisor and the job each have a leaf in it, so that the
//! job's lack of memory never kills the one who must report it.

use crate::{device_filter, process::Process};
use anyhow::{Context, Result};
use nix::{
    sys::signal::Signal,
    unistd::{AccessFlags, access},
};
use ranq_proto::{random_hex, v1::AttemptId};
use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

pub const SUPERVISOR_LEAF: &str = "supervisor";
pub const JOB_LEAF: &str = "job";
/// In a delegated cgroup: the unit's own process, and whatever the pool's prep leaves running.
const HOLDER_LEAF: &str = "holder";
const ABANDONED_AFTER: Duration = Duration::from_secs(60);
pub(crate) const CONTROLLERS: [(&str, &str); 3] =
    [("memory", "memory"), ("cpuset", "CPU"), ("pids", "process")];

/// Where the attempts' cgroups go.
pub struct Parent {
    pub path: PathBuf,
    pub controllers: Vec<String>,
    pub filters_devices: bool,
    pub holder: Option<Cgroup>,
}

pub fn mount_point() -> Option<&'static Path> {
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
        .map(Path::new)
        .into_iter()
        .find(|root| root.join("cgroup.controllers").exists())
}

impl Parent {
    /// The agent's own cgroup, if it may make others beneath it. Its controllers are left as they are.
    pub fn own() -> Option<Self> {
        let listing = fs::read_to_string("/proc/self/cgroup").ok()?;
        let path = mount_point()?.join(listing.lines().find_map(|line| line.strip_prefix("0::/"))?);
        let is_writable = [&path, &path.join("cgroup.procs")]
            .into_iter()
            .all(|path| access(path, AccessFlags::W_OK).is_ok());
        is_writable.then(|| Self::at(path, None))
    }

    /// Takes over a cgroup that was delegated for jobs. `None` if the machine has no v2 tree.
    pub fn delegated(within_tree: &Path) -> Result<Option<Self>> {
        let Some(root) = mount_point() else { return Ok(None) };
        let path = root.join(within_tree.strip_prefix("/").unwrap_or(within_tree));
        let (unit, holder) = (Cgroup(path.clone()), Cgroup(path.join(HOLDER_LEAF)));
        let unusable =
            || format!("cannot use cgroup {}; is ranq-jobs.service running?", path.display());
        access(&path, AccessFlags::W_OK).with_context(unusable)?;
        fs::create_dir_all(&holder.0).with_context(unusable)?;
        // A cgroup that hands controllers down can hold no process itself.
        unit.own_members()
            .try_for_each(|process| holder.admit(process.pid))
            .with_context(unusable)?;
        for (controller, _) in CONTROLLERS {
            let _ = fs::write(path.join("cgroup.subtree_control"), format!("+{controller}"));
        }
        Ok(Some(Self::at(path, Some(holder))))
    }

    fn at(path: PathBuf, holder: Option<Cgroup>) -> Self {
        let enabled = fs::read_to_string(path.join("cgroup.subtree_control")).unwrap_or_default();
        let is_of_use = |name: &&str| CONTROLLERS.iter().any(|(controller, _)| controller == name);
        let controllers = enabled.split_whitespace().filter(is_of_use).map(String::from).collect();
        Self { path, controllers, filters_devices: device_filter::load(&[]).is_ok(), holder }
    }

    pub fn child_for(&self, attempt: AttemptId) -> io::Result<Cgroup> {
        // Local nodes share a parent, and a cgroup that was once killed must never be reused.
        Ok(Cgroup(self.path.join(format!("ranq-{attempt}-{}", random_hex(4)?))))
    }

    /// A local cluster that is killed leaves empty cgroups, and no record of them.
    pub fn remove_abandoned(&self) {
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let attempt = name
                .strip_prefix("ranq-")
                .and_then(|rest| rest.split_once('-')?.0.parse::<AttemptId>().ok());
            // A new one is empty for a moment too.
            let age = entry
                .metadata()
                .and_then(|folder| folder.modified())
                .ok()
                .and_then(|made| made.elapsed().ok());
            let cgroup = Cgroup(entry.path());
            if attempt.is_some() && age > Some(ABANDONED_AFTER) && cgroup.members().is_empty() {
                cgroup.remove();
            }
        }
    }

    pub fn controls(&self, controller: &str) -> bool {
        self.controllers.iter().any(|name| name == controller)
    }

    /// What a node with this parent, or with none, cannot do.
    pub fn shortcomings(parent: Option<&Self>) -> Option<String> {
        let Some(parent) = parent else {
            return Some("no limits are enforced, and processes are tracked by their supervisor alone: no cgroup v2 is writable".into());
        };
        let lacking = CONTROLLERS
            .iter()
            .filter(|(controller, _)| !parent.controls(controller))
            .map(|(_, limit)| *limit);
        let lacking: Vec<_> =
            lacking.chain((!parent.filters_devices).then_some("GPU device")).collect();
        let advice = "they need root, a pure cgroup v2 tree and a delegated --cgroup, which the systemd units give";
        (!lacking.is_empty())
            .then(|| format!("these limits are not enforced: {}; {advice}", lacking.join(", ")))
    }
}

#[derive(Clone)]
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    /// With v1 alone nothing is enforced, but systemd still goes by this tree. A process that is
    /// moved to the jobs' unit there outlives the agent's.
    pub fn of_legacy_unit(within_tree: &Path) -> Option<Self> {
        let path = Path::new("/sys/fs/cgroup/systemd").join(within_tree.strip_prefix("/").ok()?);
        (mount_point().is_none() && path.is_dir()).then_some(Self(path))
    }

    /// 0 is the calling process.
    pub fn admit(&self, pid: i32) -> io::Result<()> {
        fs::write(self.0.join("cgroup.procs"), pid.to_string())
    }

    /// The process moves here before its program runs, so none of its children is left behind.
    pub fn admit_on_start(&self, command: &mut tokio::process::Command) -> io::Result<()> {
        let mut door = fs::File::options().write(true).open(self.0.join("cgroup.procs"))?;
        // SAFETY: it makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || io::Write::write_all(&mut door, b"0")) };
        Ok(())
    }

    pub fn leaf(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    fn own_members(&self) -> impl Iterator<Item = Process> + use<> {
        let pids = fs::read_to_string(self.0.join("cgroup.procs")).unwrap_or_default();
        pids.lines()
            .filter_map(|pid| Process::find(pid.parse().ok()?))
            .collect::<Vec<_>>()
            .into_iter()
    }

    pub fn members(&self) -> Vec<Process> {
        self.own_members()
            .chain(self.leaf(SUPERVISOR_LEAF).own_members())
            .chain(self.leaf(JOB_LEAF).own_members())
            .collect()
    }

    pub fn kill(&self) {
        // Kernels before 5.14 have no cgroup.kill.
        if fs::write(self.0.join("cgroup.kill"), "1").is_err() {
            self.members().into_iter().for_each(|process| process.signal(Signal::SIGKILL));
        }
    }

    /// False while it has processes. A job that runs as root may have made cgroups of its own.
    pub fn remove(&self) -> bool {
        let beneath = fs::read_dir(&self.0)
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.path().is_dir());
        beneath.into_iter().all(|entry| Self(entry.path()).remove())
            && fs::remove_dir(&self.0)
                .err()
                .is_none_or(|error| error.kind() == io::ErrorKind::NotFound)
    }
}
