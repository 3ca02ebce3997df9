//! A job's own view of its node, which its supervisor enters while it still has the agent's rights.
//!
//! The view is a mount namespace and an IPC namespace. The job's processes keep their pids, so
//! that `ps`, NVML and the agent agree on them, and /proc hides other accounts' instead.

mod folders;
pub mod hosts;
mod temporary;

pub use folders::Folder;
pub use temporary::{OWN_FOLDERS, Temporary};

use crate::{account::RunAs, process};
use anyhow::{Context, Result};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    unistd::{Gid, Uid, setfsgid, setfsuid},
};
use std::{
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
};

/// Part of a supervisor's plan.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Isolation {
    #[prost(bool, tag = "1")]
    pub has_private_tmp: bool,
    /// Paths that the job needs, and that stay in sight even beneath /tmp.
    #[prost(string, repeated, tag = "2")]
    pub needed: Vec<String>,
    #[prost(bool, tag = "3")]
    pub hides_processes: bool,
    /// It takes the place of /etc/hosts.
    #[prost(string, optional, tag = "4")]
    pub hosts_file: Option<String>,
    #[prost(message, repeated, tag = "5")]
    pub folders: Vec<Folder>,
    /// The same as `needed`, for its home and the node's folders that it mounts. They may be links.
    #[prost(string, repeated, tag = "6")]
    pub mounted: Vec<String>,
}

/// What the agent's rights and the kernel allow.
#[derive(Clone, Copy, Default)]
pub struct Abilities {
    pub has_namespaces: bool,
    pub hides_processes: bool,
    pub guards_folders: bool,
    has_linked_tmp: bool,
}

impl Abilities {
    /// It tries each, in a thread whose namespaces go with it.
    pub fn find() -> Self {
        let try_all = || {
            enter_mount_namespace().and_then(|()| unshare(CloneFlags::CLONE_NEWIPC)).ok()?;
            Some(Self {
                has_namespaces: true,
                guards_folders: folders::is_supported(),
                has_linked_tmp: !temporary::covers_all(),
                hides_processes: mount_proc().is_ok(),
            })
        };
        let tried = std::thread::Builder::new().spawn(try_all).ok();
        tried.and_then(|thread| thread.join().ok()?).unwrap_or_default()
    }

    pub fn shortcomings(self) -> Option<String> {
        let lacks = [
            (self.has_namespaces, "they share /tmp, /dev/shm and /etc/hosts"),
            (self.hides_processes, "they see each other's processes"),
            (self.guards_folders, "a /path storage does not hold them to its --users or to :ro"),
        ];
        let lacks = Vec::from_iter(lacks.iter().filter(|(has, _)| !has).map(|(_, lack)| *lack));
        let need = if self.has_namespaces { "Linux 5.12" } else { "root, with the right to mount" };
        let linked =
            "jobs share /tmp or /var/tmp, which is a link to a folder that is not named tmp";
        (!lacks.is_empty())
            .then(|| format!("jobs are not kept apart: {}; that needs {need}", lacks.join(", ")))
            .or(self.has_linked_tmp.then(|| linked.into()))
    }
}

impl Isolation {
    pub fn enter(&self, job_dir: &Path, run_as: &RunAs) -> Result<Temporary> {
        if self.hides_processes {
            process::keep_whole_view()?;
        }
        enter_mount_namespace().context("cannot make its mount namespace")?;
        // A node with no /etc/hosts has nothing to bind it to.
        if let Some(file) = self.hosts_file.as_ref().filter(|_| Path::new(hosts::FILE).exists()) {
            bind(file, hosts::FILE).context("cannot give it its /etc/hosts")?;
        }
        // Before /tmp is covered, since a storage may lie there.
        folders::apply(&self.folders, run_as)?;
        let temporary = match self.has_private_tmp {
            true => {
                let real = |path| std::fs::canonicalize(path).ok();
                let real =
                    as_account(run_as, || Vec::from_iter(self.mounted.iter().filter_map(real)));
                let named = self.needed.iter().chain(&self.mounted).map(PathBuf::from);
                Temporary::cover(job_dir, &Vec::from_iter(named.chain(real)), run_as)?
            }
            false => Temporary::default(),
        };
        if self.hides_processes {
            mount_proc().context("cannot mount its /proc")?;
        }
        Ok(temporary)
    }
}

fn enter_mount_namespace() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    // What the node mounts and unmounts later still reaches the job, and nothing goes the other way.
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_SLAVE | MsFlags::MS_REC, None::<&str>)
}

/// Kernels that would apply `hidepid` to the whole machine know only its numbers, and refuse the word.
fn mount_proc() -> nix::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("proc"), "/proc", Some("proc"), flags, Some("hidepid=invisible"))
}

fn bind(source: &str, target: &str) -> nix::Result<()> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
}

/// A share may refuse root what it allows the account, and a link must not borrow root's rights.
fn as_account<T>(run_as: &RunAs, work: impl FnOnce() -> T) -> T {
    let (gid, uid) = (setfsgid(Gid::from_raw(run_as.gid)), setfsuid(Uid::from_raw(run_as.uid)));
    let result = work();
    setfsuid(uid);
    setfsgid(gid);
    result
}

/// A path that leads to the open file, whatever becomes of its name.
fn through(file: &impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}
