//! Gives a job its own /tmp, /var/tmp, /dev/shm and System V objects.
//!
//! The first two lie in the job's folder, on the jobs' disk. The others go with its last process.

use super::{as_account, bind, through};
use crate::account::RunAs;
use anyhow::{Context, Result};
use nix::{
    errno::Errno,
    fcntl::{OFlag, open, openat},
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::{
        stat::{Mode, mkdirat, umask},
        statvfs::statvfs,
    },
};
use ranq_spec::TEMPORARY_FOLDERS;
use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

/// Within the job's folder, for the first of `TEMPORARY_FOLDERS`. The last is in memory.
pub const OWN_FOLDERS: [&str; 2] = ["own-tmp", "own-var-tmp"];
const MESSAGE_QUEUES: &str = "/dev/mqueue";
const FOLDER: OFlag = OFlag::O_PATH.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);

/// The folders that were covered, each with the number of entries that it started with.
#[derive(Clone, Default)]
pub struct Temporary(Vec<(PathBuf, usize)>);

impl Temporary {
    pub(super) fn cover(job_dir: &Path, needed: &[PathBuf], run_as: &RunAs) -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWIPC).context("cannot make its IPC namespace")?;
        let (job_dir, mut covered) = (open(job_dir, FOLDER, Mode::empty())?, Vec::new());
        for (at, name) in TEMPORARY_FOLDERS.into_iter().enumerate() {
            let Some(place) = real_place(name) else { continue };
            let within = needed.iter().filter_map(|path| {
                path.strip_prefix(&place).or_else(|_| path.strip_prefix(name)).ok()
            });
            let entries = Option::<BTreeSet<_>>::from_iter(within.map(|path| path.iter().next()));
            // A job that has mounted the whole folder as a storage must get the node's.
            if let Some(entries) = entries.filter(|_| covered.iter().all(|(it, _)| *it != place)) {
                let kept = cover(&place, &job_dir, OWN_FOLDERS.get(at).copied(), entries, run_as)
                    .with_context(|| format!("cannot give it its own {name}"))?;
                covered.push((place, kept));
            }
        }
        // A node without that folder still has the queues, and they are the job's own already.
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        let _ = mount(Some("mqueue"), MESSAGE_QUEUES, Some("mqueue"), flags, None::<&str>);
        Ok(Self(covered))
    }

    pub fn is_private(&self) -> bool {
        !self.0.is_empty()
    }

    /// Whether another task would find nothing of the last.
    pub fn is_as_new(&self) -> bool {
        let is_unchanged = |(place, kept): &(PathBuf, usize)| {
            fs::read_dir(place).is_ok_and(|it| it.count() == *kept)
        };
        let has_only_heading =
            |table| fs::read_to_string(table).unwrap_or_default().lines().count() <= 1;
        let tables = ["/proc/sysvipc/shm", "/proc/sysvipc/sem", "/proc/sysvipc/msg"];
        !self.is_private()
            || (self.0.iter().all(is_unchanged) && tables.into_iter().all(has_only_heading))
    }
}

/// One may be a link to another, or to a larger disk. If it leads to a folder that is not named as
/// temporary, such as /scratch, that may hold work which must not go with the job.
fn real_place(name: &str) -> Option<PathBuf> {
    fs::canonicalize(name).ok().filter(|real| real.file_name() == Path::new(name).file_name())
}

pub(super) fn covers_all() -> bool {
    TEMPORARY_FOLDERS.iter().all(|name| !Path::new(name).exists() || real_place(name).is_some())
}

/// Returns how many of the entries are kept in sight.
fn cover(
    place: &Path,
    job_dir: &OwnedFd,
    own: Option<&str>,
    entries: BTreeSet<&OsStr>,
    run_as: &RunAs,
) -> nix::Result<usize> {
    let reach = |name| Some((name, open(&place.join(name), FOLDER, Mode::empty()).ok()?));
    // An entry may be a link of the user's, which must lead no further than the user could go.
    let kept = as_account(run_as, || Vec::from_iter(entries.into_iter().filter_map(reach)));
    match own {
        Some(name) => {
            let own = make_folder(job_dir, name.as_ref(), 0o1777)?;
            mount(Some(&*through(&own)), place, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
        }
        None => {
            let node = statvfs(place)?;
            let options = format!("mode=1777,size={}", node.blocks() * node.fragment_size());
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
            mount(Some("tmpfs"), place, Some("tmpfs"), flags, Some(&*options))?;
        }
    }
    for (name, source) in &kept {
        let target = make_folder(open(place, FOLDER, Mode::empty())?, name, 0o755)?;
        bind(&through(source), &through(&target))?;
    }
    Ok(kept.len())
}

/// Another job of the same account could swap it for a link, so none is followed.
fn make_folder(parent: impl AsFd, name: &OsStr, mode: u32) -> nix::Result<OwnedFd> {
    let mask = umask(Mode::empty());
    let made = mkdirat(&parent, name, Mode::from_bits_truncate(mode));
    umask(mask);
    match made {
        Ok(()) | Err(Errno::EEXIST) => {
            openat(parent, name, FOLDER | OFlag::O_NOFOLLOW, Mode::empty())
        }
        Err(error) => Err(error),
    }
}
