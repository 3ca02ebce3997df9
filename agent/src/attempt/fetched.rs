//! Copies of the files that jobs were sent here, so that a sweep's code arrives once.
//!
//! They are in `user-caches/fetched/ACCOUNT/`, named by their digests. A job gets a copy of its own,
//! which is checked like a download. So nothing here is synced, and any of it can go at any time.

use super::cache;
use crate::{account::RunAs, hardware::disk_space, state_dir::StateDir};
use prost::Message;
use ranq_files::{
    BlobStore, Folder, Remote, Source, TransferError, check_blob, create_private_dir,
};
use ranq_proto::v1::{Assignment, Blob, BlobRange, Manifest};
use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Read},
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::{Duration, Instant, SystemTime},
};
use tokio::{sync::OwnedMutexGuard, task::spawn_blocking};

/// For all accounts together, and no more than a tenth of the disk.
const MOST_BYTES: u64 = 10 << 30;
/// The least that a file counts for, which bounds their number.
const LEAST_CHARGE: u64 = 32 << 10;
/// From a file's last use.
const LIFE: Duration = Duration::from_secs(24 * 3600);
const COUNT_EVERY: Duration = Duration::from_secs(3600);

type Turn = tokio::sync::Mutex<()>;

pub struct Fetched {
    state: StateDir,
    count: Mutex<Count>,
    /// By the path of the first file that is being fetched.
    turns: Mutex<HashMap<PathBuf, Weak<Turn>>>,
}

#[derive(Default)]
struct Count {
    /// It may be too high, until the next count.
    stored: u64,
    arriving: u64,
    counted_at: Option<Instant>,
}

fn charge(bytes: u64) -> u64 {
    bytes.max(LEAST_CHARGE)
}

fn total_charge(blobs: &[Blob]) -> u64 {
    blobs.iter().map(|blob| charge(blob.size)).fold(0, u64::saturating_add)
}

impl Fetched {
    pub fn new(state: &StateDir) -> Self {
        Self { state: state.clone(), count: Mutex::default(), turns: Mutex::default() }
    }

    pub fn shelf(self: &Arc<Self>, assignment: &Assignment, run_as: &RunAs) -> Shelf {
        Shelf { all: self.clone(), dir: self.state.fetched().join(cache::name(assignment, run_as)) }
    }

    fn count(&self) -> MutexGuard<'_, Count> {
        self.count.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn limit(&self) -> u64 {
        disk_space(&self.state.cache()).map_or(0, |(total, _)| MOST_BYTES.min(total / 10))
    }

    /// One job's files must leave room for others'.
    fn takes(&self, bytes: u64) -> bool {
        bytes <= self.limit() / 2
    }

    /// Blocks. Gives way to this many bytes of other files.
    pub fn make_room(&self, bytes: u64) {
        self.trim(&mut self.count(), u64::MAX, cache::shortfall(&self.state, bytes));
    }

    /// Removes the least recently used, until no more than `most` are left and `to_free` are freed.
    fn trim(&self, count: &mut Count, most: u64, mut to_free: u64) {
        let is_known = count.counted_at.is_some_and(|at| at.elapsed() < COUNT_EVERY);
        if is_known && count.stored <= most && (to_free == 0 || count.stored == 0) {
            return;
        }
        let within = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
        let describe = |entry: fs::DirEntry| {
            let file = entry.metadata().ok()?;
            Some((file.modified().ok()?, file.len(), entry.path()))
        };
        let entries = within(self.state.fetched()).flat_map(|shelf| within(shelf.path()));
        let mut files = Vec::from_iter(entries.filter_map(describe));
        files.sort();
        count.stored = files.iter().map(|(_, bytes, _)| charge(*bytes)).sum();
        count.counted_at = Some(Instant::now());
        // A quarter more goes, so that a full store is not counted for every job.
        let most = if count.stored > most { most - most / 4 } else { most };
        for (used_at, bytes, path) in files {
            if count.stored <= most && to_free == 0 && !used_at.elapsed().is_ok_and(|it| it > LIFE)
            {
                break;
            } else if fs::remove_file(path).is_ok() {
                count.stored -= charge(bytes);
                to_free = to_free.saturating_sub(bytes);
            }
        }
    }

    fn reserve(&self, bytes: u64) -> bool {
        let (mut count, limit) = (self.count(), self.limit());
        let Some(most) = limit.checked_sub(count.arriving.saturating_add(bytes)) else {
            return false;
        };
        self.trim(&mut count, most, 0);
        let fits = cache::shortfall(&self.state, count.arriving + bytes) == 0;
        count.arriving += if fits { bytes } else { 0 };
        fits
    }
}

/// One account's part. A digest alone never gets a job another account's file.
#[derive(Clone)]
pub struct Shelf {
    all: Arc<Fetched>,
    dir: PathBuf,
}

impl Shelf {
    fn path(&self, blob: &Blob) -> io::Result<PathBuf> {
        check_blob(blob).map(|()| self.dir.join(&blob.sha256))
    }

    fn store(&self) -> io::Result<BlobStore> {
        Ok(BlobStore::staging(Folder::open(&self.dir)?, "."))
    }

    /// Blocks. It counts as a use.
    fn has(&self, blob: &Blob) -> bool {
        let Ok(file) = self.path(blob).and_then(File::open) else { return false };
        let _ = file.set_modified(SystemTime::now());
        file.metadata().is_ok_and(|it| it.len() == blob.size)
    }

    pub async fn manifest(&self, remote: &Remote, name: &Blob) -> Result<Manifest, TransferError> {
        if self.has(name) {
            match async { self.store()?.read_manifest(name.clone()).await }.await {
                Ok(manifest) => return Ok(manifest),
                Err(_) => drop(self.path(name).and_then(fs::remove_file)),
            }
        }
        let manifest = remote.download_manifest(name).await?;
        let (shelf, name, bytes) = (self.clone(), name.clone(), manifest.encode_to_vec());
        spawn_blocking(move || shelf.add(vec![name], |_| Ok(&bytes[..])));
        Ok(manifest)
    }

    /// Tasks that start together would each fetch the same files. So the first gets the turn, to
    /// hold until it has kept them, and the others return once it has.
    pub async fn wait_for_turn(&self, blobs: &[Blob]) -> Option<OwnedMutexGuard<()>> {
        let (shelf, blobs) = (self.clone(), blobs.to_vec());
        let first_lacking = move || {
            let bytes = total_charge(&blobs);
            let will_be_kept =
                shelf.all.takes(bytes) && cache::shortfall(&shelf.all.state, bytes) == 0;
            shelf.path(blobs.iter().take_while(|_| will_be_kept).find(|it| !shelf.has(it))?).ok()
        };
        let key = spawn_blocking(first_lacking).await.ok()??;
        let turn = {
            let mut turns = self.all.turns.lock().unwrap_or_else(PoisonError::into_inner);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(key, Arc::downgrade(&turn));
            turn
        };
        let held = turn.clone().try_lock_owned().ok();
        if held.is_none() {
            drop(turn.lock().await);
        }
        held
    }

    /// What is here of these, after making room for the `bytes` that a job is about to be given.
    pub async fn sources(&self, wanted: Vec<BlobRange>, bytes: u64) -> io::Result<Vec<Source>> {
        let shelf = self.clone();
        let find = move || {
            shelf.all.make_room(bytes);
            let Ok(store) = shelf.store() else { return Vec::new() };
            let source = |range: BlobRange| {
                store.source(range.blob.filter(|blob| shelf.has(blob))?, range.offset).ok()
            };
            wanted.into_iter().filter_map(source).collect()
        };
        Ok(spawn_blocking(find).await?)
    }

    /// For when one of them is damaged.
    pub async fn forget(&self, ranges: Vec<BlobRange>) {
        let shelf = self.clone();
        let paths = ranges.into_iter().filter_map(move |range| shelf.path(&range.blob?).ok());
        let _ = spawn_blocking(move || paths.for_each(|path| drop(fs::remove_file(path)))).await;
    }

    /// Copies them if there is room. Call it before the job can change them.
    pub async fn keep(&self, blobs: Vec<Blob>, staging: &BlobStore) {
        let (shelf, staging) = (self.clone(), staging.clone());
        let _ = spawn_blocking(move || shelf.add(blobs, |blob| staging.open_so_far(blob))).await;
    }

    fn add<R: Read>(&self, mut blobs: Vec<Blob>, open: impl Fn(&Blob) -> io::Result<R>) {
        if !self.all.takes(total_charge(&blobs)) {
            return;
        }
        blobs.retain(|blob| !self.has(blob));
        let bytes = total_charge(&blobs);
        if bytes == 0 || !self.all.reserve(bytes) {
            return;
        }
        let _ = create_private_dir(&self.all.state.fetched()).and(create_private_dir(&self.dir));
        for blob in &blobs {
            // Another task may be reading a copy of its own making under the same name.
            let copy = |mut from| {
                let mut whole = tempfile::NamedTempFile::new_in(&self.dir)?;
                io::copy(&mut from, &mut whole)?;
                Ok(whole.persist(self.path(blob)?)?)
            };
            let _ = open(blob).and_then(copy);
        }
        let mut count = self.all.count();
        (count.stored, count.arriving) = (count.stored + bytes, count.arriving - bytes);
    }
}
