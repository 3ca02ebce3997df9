//! The checks of the agent's own folders: whether jobs can run there, and who has taken the room.

use super::{Check, names::finding};
use crate::{hardware::disk_space, state_dir::StateDir};
use bytesize::ByteSize;
use nix::sys::statvfs::{FsFlags, statvfs};
use ranq_proto::v1::{Finding, Hardware};
use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
    time::{Duration, Instant, UNIX_EPOCH},
};

const LEAST_FREE_BYTES: u64 = 1 << 30;
/// A job is named only if it holds one in this many of the disk's bytes.
const NOTABLE_ONE_IN: u64 = 10;
/// For all folders together, so that the count ends well before a scan is taken to hang.
const COUNTING_TIME: Duration = Duration::from_secs(8);

/// The job that holds the most of a full disk.
#[derive(Clone, Copy)]
pub struct Filler {
    pub job: u64,
    pub bytes: u64,
    /// The boot time at which it was counted.
    pub at_ms: u64,
}

impl std::fmt::Display for Filler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "job {} holds {}", self.job, ByteSize(self.bytes))
    }
}

fn least_free_bytes(disk_bytes: u64) -> u64 {
    LEAST_FREE_BYTES.min(disk_bytes / 50)
}

pub fn check_disk(hardware: &Hardware, filler: Option<Filler>) -> Option<Finding> {
    let least = least_free_bytes(hardware.disk_bytes?);
    let named = filler.map(|filler| format!(", and {filler}")).unwrap_or_default();
    let detail = format!("the disk for jobs is full: less than {} is free{named}", ByteSize(least));
    (hardware.disk_free_bytes? < least).then(|| finding(Check::DiskFull, detail, []))
}

/// Blocks.
pub fn is_full(folder: &Path) -> bool {
    disk_space(folder).is_some_and(|(total, free)| free < least_free_bytes(total))
}

/// Blocks. A job also holds what its account has put in the cache since it started.
pub fn find_filler(state: &StateDir) -> Option<Filler> {
    let within = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
    let with_owner = |entry: fs::DirEntry| Some((entry.metadata().ok()?, entry));
    let (jobs, caches) = (within(state.jobs()).filter_map(with_owner), within(state.cache()));
    let (jobs, caches) = (Vec::from_iter(jobs), Vec::from_iter(caches.filter_map(with_owner)));
    let mut held = BTreeMap::<u64, u64>::new();
    for (folder, entry) in &jobs {
        let name = entry.file_name().to_string_lossy().into_owned();
        let Some(job) = name.split('.').next().and_then(|id| id.parse().ok()) else { continue };
        let started = folder.created().ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
        let is_new =
            |file: &fs::Metadata| started.is_some_and(|at| file.ctime() >= at.as_secs() as i64);
        let own = caches
            .iter()
            .filter(|(cache, _)| cache.uid() == folder.uid() && !held.contains_key(&job));
        let cached = own.flat_map(|(_, cache)| files_in(&cache.path())).filter(is_new);
        let until = Instant::now() + COUNTING_TIME / jobs.len() as u32;
        let files = files_in(&entry.path()).chain(cached).take_while(|_| Instant::now() < until);
        let bytes: u64 = files.map(|file| file.blocks() * 512).sum();
        *held.entry(job).or_default() += bytes;
    }
    let (job, bytes) = held.into_iter().max_by_key(|&(_, bytes)| bytes)?;
    let (total, _) = disk_space(&state.jobs())?;
    (bytes >= total / NOTABLE_ONE_IN).then(|| Filler { job, bytes, at_ms: crate::clock::boot_ms() })
}

/// With the path itself, and its folders. It follows no link within, and enters no mount.
pub fn files_in(path: &Path) -> impl Iterator<Item = fs::Metadata> + use<> {
    let walk =
        ignore::WalkBuilder::new(path).standard_filters(false).same_file_system(true).build();
    walk.flatten().filter_map(|entry| entry.metadata().ok())
}

/// `doctor` may look before the agent has made its folders.
pub fn nearest(folder: &Path) -> &Path {
    folder.ancestors().find(|folder| folder.exists()).unwrap_or(folder)
}

/// Blocks. What would make every job fail in these folders.
pub fn check_folders(folders: &[&Path], passage: Option<&Path>) -> Option<Finding> {
    let of_mount = folders.iter().map(|folder| nearest(folder)).find_map(|folder| {
        let (flags, folder) = (statvfs(folder).ok()?.flags(), folder.display());
        if flags.contains(FsFlags::ST_NOEXEC) {
            return Some(format!("{folder} is mounted noexec, and jobs run from there"));
        }
        let is_read_only = flags.contains(FsFlags::ST_RDONLY);
        is_read_only.then(|| format!("{folder} is mounted read-only, and jobs write there"))
    });
    let closed = || {
        let is_closed = |it: &&Path| it.metadata().is_ok_and(|it| it.permissions().mode() & 1 == 0);
        let closed = passage?.ancestors().find(is_closed)?.display();
        Some(format!("jobs' accounts cannot pass through {closed}, which needs `chmod o+x`"))
    };
    Some(finding(Check::StateFolder, of_mount.or_else(closed)?, []))
}
