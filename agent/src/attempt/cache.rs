//! Each user's `$RANQ_CACHE`, which outlives jobs and gives way before the disk fills.
//!
//! What a running job has of it cannot be told, so a user with a job here keeps all of it.

use super::{
    deletion::empty_out,
    record::{Note, Record},
    retire::unretired,
};
use crate::{
    account::RunAs, hardware::disk_space, health::disk::files_in, node::Node, state_dir::StateDir,
};
use ranq_files::create_private_dir;
use ranq_proto::v1::Assignment;
use std::{
    fs, io,
    os::unix::fs::{MetadataExt, chown},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

/// Entries are evicted while less than a tenth of the disk is free, and less than this.
const AMPLE_BYTES: u64 = 50 << 30;
/// This many of an entry's files tell when it was last used.
const MOST_FILES: usize = 200_000;

/// Held from the look at who runs here until an entry has moved.
static EVICTING: Mutex<()> = Mutex::new(());

/// A user's jobs as root get one apart, since the others could not change its files.
pub fn folder(state: &StateDir, assignment: &Assignment, run_as: &RunAs) -> PathBuf {
    state.cache().join(name(assignment, run_as))
}

pub fn name(assignment: &Assignment, run_as: &RunAs) -> String {
    let account = assignment.account.clone().unwrap_or_default().name;
    format!("{}-{}", run_as.uid, account.replace('/', "_"))
}

pub fn open(record: &Record, folder: &Path, run_as: &RunAs) -> io::Result<()> {
    let _no_eviction = EVICTING.lock().unwrap_or_else(PoisonError::into_inner);
    record.write_json(Note::Cache, &folder.file_name().map(|name| name.to_string_lossy()))?;
    create_private_dir(folder).and_then(|()| chown(folder, Some(run_as.uid), Some(run_as.gid)))
}

fn is_short(state: &StateDir) -> bool {
    shortfall(state, 0) > 0
}

/// How much would have to be evicted if this many more bytes were written.
pub fn shortfall(state: &StateDir, more: u64) -> u64 {
    let lacking = |(total, free): (u64, u64)| {
        AMPLE_BYTES.min(total / 10).saturating_add(more).saturating_sub(free)
    };
    disk_space(&state.cache()).map_or(0, lacking)
}

/// It looks whenever the node's health is looked at. Never returns.
pub async fn keep_room(node: &Node) {
    let mut view = node.health.view.subscribe();
    while view.changed().await.is_ok() {
        let (state, fetched) = (node.state.clone(), node.fetched.clone());
        let make_room = move || {
            fetched.make_room(0);
            if is_short(&state) { evict(&state) } else { Ok(()) }
        };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(make_room).await {
            tracing::warn!("cannot make room in the cache: {error}");
        }
    }
    std::future::pending().await
}

fn evict(state: &StateDir) -> io::Result<()> {
    let evicted = state.evicted();
    empty_out(&evicted, |_| true)?;
    let within =
        |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    let users = within(&state.cache()).filter(|it| *it != evicted && *it != state.fetched());
    let idle = users.filter(|it| !is_in_use(state, it));
    let mut entries = Vec::from_iter(idle.flat_map(|folder| within(&folder)));
    entries.sort_by_cached_key(|entry| last_used(entry));
    for entry in entries {
        if !is_short(state) {
            break;
        }
        let moved = {
            let _no_start = EVICTING.lock().unwrap_or_else(PoisonError::into_inner);
            entry.parent().is_some_and(|folder| !is_in_use(state, folder))
                && fs::rename(&entry, evicted.join("entry")).is_ok()
        };
        if moved {
            tracing::info!("evicting {} to make room", entry.display());
            empty_out(&evicted, |_| true)?;
        }
    }
    Ok(())
}

fn is_in_use(state: &StateDir, folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let cache_of = |id| Record::new(state, id).read_json::<String>(Note::Cache);
    unretired(state).into_iter().filter_map(cache_of).any(|it| it == name)
}

/// Listing a folder changes its time of access, so only files' count.
fn last_used(entry: &Path) -> Option<(i64, i64)> {
    let used = |it: fs::Metadata| {
        let read = it.is_file().then(|| (it.atime(), it.atime_nsec()));
        (it.ctime(), it.ctime_nsec()).max(read.unwrap_or_default())
    };
    match entry.symlink_metadata().ok()? {
        found if found.is_dir() => files_in(entry).take(MOST_FILES).map(used).max(),
        found => Some(used(found)),
    }
}
