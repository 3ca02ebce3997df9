//! Holds a job to what the node's /path storages allow it, at their real paths.
//!
//! Users can change these paths at any moment. So each is opened with the job's rights, and all
//! mounting goes by descriptors.

use super::{as_account, through};
use crate::account::RunAs;
use anyhow::{Context, Result, ensure};
use cap_std::fs::Dir;
use nix::{
    libc,
    mount::{MsFlags, mount},
    unistd::{getgroups, setgroups},
};
use ranq_proto::v1::FolderAccess;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};
use std::{
    fs, io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::{Path, PathBuf},
    sync::mpsc,
    time::Duration,
};

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq, prost::Message)]
pub struct Folder {
    #[prost(string, tag = "1")]
    pub root: String,
    /// Within `root`, out of which no link may lead.
    #[prost(string, tag = "2")]
    pub path: String,
    #[prost(enumeration = "FolderAccess", tag = "3")]
    pub access: i32,
    /// The job's own mount or folder, and not a storage as a whole.
    #[prost(bool, tag = "4")]
    pub is_jobs_own: bool,
}

/// A folder by its path with no links.
struct Found {
    path: PathBuf,
    access: FolderAccess,
    is_jobs_own: bool,
    dir: Dir,
}

pub(super) fn is_supported() -> bool {
    open(Path::new("/proc"), "").and_then(|dir| make_read_only(&copy_of(&dir)?)).is_ok()
}

pub(super) fn apply(folders: &[Folder], run_as: &RunAs) -> Result<()> {
    if folders.iter().all(|folder| folder.access() == FolderAccess::Writable) {
        return Ok(());
    }
    let groups = getgroups()?;
    setgroups(&run_as.groups())?;
    let changes = changes(find_all(folders, run_as)?);
    // These are taken before anything is hidden or read-only.
    let copies = io::Result::<Vec<_>>::from_iter(changes.iter().map(|it| copy_of(&it.dir)))?;
    for (change, copy) in changes.iter().zip(copies) {
        let path = &change.path;
        let inner = changes.iter().filter_map(|other| other.path.strip_prefix(path).ok());
        replace(change, copy, inner, run_as)
            .with_context(|| format!("cannot set its access to {}", path.display()))?;
    }
    Ok(setgroups(&groups)?)
}

/// A share may hang, so a thread looks.
fn find_all(folders: &[Folder], run_as: &RunAs) -> Result<Vec<Found>> {
    let ((sender, answers), mut found) = (mpsc::channel(), Vec::new());
    let (all, run_as) = (folders.to_vec(), run_as.clone());
    let look =
        move || as_account(&run_as, || all.iter().try_for_each(|it| sender.send(find(it)).ok()));
    let looking = std::thread::Builder::new().spawn(look)?;
    for Folder { root, .. } in folders {
        let answer =
            answers.recv_timeout(PATIENCE).with_context(|| format!("{root} does not answer"))?;
        found.extend(answer.with_context(|| format!("cannot open {root}"))?);
    }
    let _ = looking.join();
    Ok(found)
}

fn open(root: &Path, path: &str) -> io::Result<Dir> {
    let root = Dir::open_ambient_dir(root, cap_std::ambient_authority())?;
    if path.is_empty() { Ok(root) } else { root.open_dir(path) }
}

/// `None` if this node lacks it, or the account cannot reach it anyway.
fn find(folder: &Folder) -> io::Result<Option<Found>> {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    let dir = match open(folder.root.as_ref(), &folder.path) {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => {
            return Ok(None);
        }
        dir => dir?,
    };
    let (path, is_jobs_own) = (fs::read_link(through(&dir))?, folder.is_jobs_own);
    Ok(path.parent().is_some().then(|| Found { path, access: folder.access(), is_jobs_own, dir }))
}

/// Those at which the access changes, from the outside in.
fn changes(mut found: Vec<Found>) -> Vec<Found> {
    // Of those at one path, the job's own decides, and then the one that allows the most.
    found.sort_by(|a, b| {
        (&a.path, b.is_jobs_own, b.access).cmp(&(&b.path, a.is_jobs_own, a.access))
    });
    found.dedup_by(|later, first| later.path == first.path);
    let mut changes = Vec::<Found>::new();
    for folder in found {
        let around = changes.iter().rfind(|above| folder.path.starts_with(&above.path));
        if folder.access != around.map_or(FolderAccess::Writable, |above| above.access) {
            changes.push(folder);
        }
    }
    changes
}

fn replace<'a>(
    folder: &Found,
    copy: OwnedFd,
    inner: impl Iterator<Item = &'a Path>,
    run_as: &RunAs,
) -> Result<()> {
    let reopen = || {
        let dir = as_account(run_as, || open(&folder.path, ""))?;
        ensure!(fs::read_link(through(&dir))? == folder.path, "it has just been moved");
        Ok(dir)
    };
    if folder.access == FolderAccess::Hidden {
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("tmpfs"), &*through(&reopen()?), Some("tmpfs"), flags, Some("mode=711"))?;
        let cover = reopen()?;
        // The folders in it that are allowed need somewhere to appear.
        let mask = nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o066));
        let made =
            inner.filter(|it| it.parent().is_some()).try_for_each(|it| cover.create_dir_all(it));
        nix::sys::stat::umask(mask);
        return Ok(made.and_then(|()| make_read_only(&cover))?);
    } else if folder.access == FolderAccess::ReadOnly {
        make_read_only(&copy)?;
    }
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(copy, "", reopen()?, "", flags)?)
}

/// A bind of the folder and the mounts beneath it, which is attached nowhere yet.
fn copy_of(dir: &Dir) -> io::Result<OwnedFd> {
    use OpenTreeFlags as Flag;
    let flags = Flag::OPEN_TREE_CLONE | Flag::OPEN_TREE_CLOEXEC | Flag::AT_RECURSIVE;
    Ok(open_tree(dir, "", flags | Flag::AT_EMPTY_PATH)?)
}

/// With the mounts beneath it.
fn make_read_only(tree: &impl AsFd) -> io::Result<()> {
    // The kernel's `struct mount_attr`, whose first field holds the flags to set.
    let attributes: [u64; 4] = [libc::MOUNT_ATTR_RDONLY, 0, 0, 0];
    let (tree, flags) = (tree.as_fd().as_raw_fd(), libc::AT_EMPTY_PATH | libc::AT_RECURSIVE);
    let size = size_of_val(&attributes);
    // SAFETY: the kernel only reads the path and `size` bytes of `attributes`.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, tree, c"".as_ptr(), flags, attributes.as_ptr(), size)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
