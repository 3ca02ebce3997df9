//! Each user's sent files and outputs, in `blobs/USER/`: how much they take, and whether they are
//! still what their names say.

use super::{Owner, Room, absent_is_empty, bytes_in, disk::BLOCK_BYTES, lock};
use cap_std::fs::{Dir, MetadataExt};
use ranq_files::{Accounting, BlobStore, Folder, blob_of_reader, open_regular};
use ranq_proto::v1::{Blob, BlobRange};
use std::{
    any::Any,
    collections::HashMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

pub(super) const BLOBS: &str = "blobs";
/// A larger blob is not read again for each node of a gang, or for each job of a sweep.
const MOST_BYTES_ALWAYS_READ: u64 = 8 << 20;
const CHECK_TRUSTED: Duration = Duration::from_secs(600);

/// The bytes in one user's folder. `None` until they are asked for.
type Usage = Arc<Mutex<Option<u64>>>;
/// A file's inode and the time of its last change.
type Version = (u64, i64, i64);
/// The version that was found intact. It is locked while the file is read.
type Check = Arc<Mutex<Option<Version>>>;

#[derive(Clone)]
pub struct Blobs {
    folder: Folder,
    room: Room,
    /// Only a quota needs it, and keeping it makes one user's writes take turns.
    usage: Option<Arc<Mutex<HashMap<String, Usage>>>>,
    checks: Arc<Mutex<HashMap<PathBuf, (Instant, Check)>>>,
}

pub(super) fn folder_of(user: &str) -> PathBuf {
    Path::new(BLOBS).join(user)
}

impl Blobs {
    pub(super) fn new(folder: Folder, room: Room, has_quota: bool) -> Self {
        Self { folder, room, usage: has_quota.then(Arc::default), checks: Arc::default() }
    }

    pub fn reader(&self, user: &str) -> BlobStore {
        self.writer(&Owner::user(user.into()))
    }

    pub fn writer(&self, owner: &Owner) -> BlobStore {
        BlobStore::durable(self.folder.clone(), folder_of(&owner.user))
            .with_accounting(Arc::new(Account { blobs: self.clone(), owner: owner.clone() }))
    }

    /// What a sender must send. A damaged blob is among it, so that the good copy replaces it.
    pub async fn missing_or_damaged(
        &self,
        user: &str,
        blobs: Vec<Blob>,
    ) -> io::Result<Vec<BlobRange>> {
        let this = self.clone();
        let is_intact = move |root: &Dir, path: &Path, blob: &Blob| {
            let is_intact = this.is_intact(root, path, blob).unwrap_or(false);
            if !is_intact {
                tracing::warn!("{} is damaged; asking its sender for a good copy", path.display());
            }
            is_intact
        };
        self.reader(user).missing_unless(blobs, is_intact).await
    }

    fn is_intact(&self, root: &Dir, path: &Path, blob: &Blob) -> io::Result<bool> {
        let read = || Ok(blob_of_reader(open_regular(root, path)?)? == *blob);
        if blob.size <= MOST_BYTES_ALWAYS_READ {
            return read();
        }
        let check = {
            let mut checks = lock(&self.checks);
            checks.retain(|_, (since, _)| since.elapsed() < CHECK_TRUSTED);
            checks.entry(path.into()).or_insert_with(|| (Instant::now(), Arc::default())).1.clone()
        };
        let mut intact = lock(&check);
        let file = root.metadata(path)?;
        let version = (file.ino(), file.ctime(), file.ctime_nsec());
        if *intact != Some(version) {
            *intact = read()?.then_some(version);
        }
        Ok(intact.is_some())
    }

    fn usage_of(&self, user: &str) -> Option<Usage> {
        Some(lock(self.usage.as_ref()?).entry(user.into()).or_default().clone())
    }

    /// The bytes of the user's blobs and partial uploads. Only the first call walks them.
    pub async fn bytes_of(&self, user: &str) -> io::Result<u64> {
        let (usage, folder) = (self.usage_of(user).unwrap_or_default(), folder_of(user));
        let count =
            move |root: &Dir| Ok(*lock(&usage).get_or_insert_with(|| bytes_in(root, &folder)));
        self.folder.run(count).await
    }

    /// Has the user's bytes counted afresh, in case an admin has deleted some by hand.
    pub(super) fn forget_usage(&self, user: &str) {
        self.usage_of(user).inspect(|usage| *lock(usage) = None);
    }

    /// Keeps the user's count right through a change to these files, even one that fails halfway.
    fn track(
        &self,
        root: &Dir,
        user: &str,
        paths: &[&Path],
        change: &mut dyn FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(usage) = self.usage_of(user) else { return change() };
        let mut usage = lock(&usage);
        let bytes = || paths.iter().map(|path| length(root, path)).sum::<u64>();
        let (before, changed) = (bytes(), change());
        *usage = usage.map(|usage| (usage + bytes()).saturating_sub(before));
        changed
    }

    /// Returns the bytes freed. It spares a partial file that an upload is writing to.
    pub(super) fn delete(&self, root: &Dir, user: &str, name: &str) -> io::Result<u64> {
        let path = folder_of(user).join(name);
        let partial = path.extension().and_then(|_| open_regular(root, &path).ok());
        if let Some(Err(std::fs::TryLockError::WouldBlock)) =
            partial.as_ref().map(|it| it.try_lock())
        {
            return Ok(0);
        }
        let freed = length(root, &path);
        self.track(root, user, &[&path], &mut || absent_is_empty(root.remove_file(&path)))?;
        Ok(freed)
    }
}

fn length(root: &Dir, path: &Path) -> u64 {
    root.metadata(path).map_or(0, |file| file.len())
}

struct Account {
    blobs: Blobs,
    owner: Owner,
}

impl Accounting for Account {
    fn reserve(&self, bytes: u64, new_files: u64) -> io::Result<Box<dyn Any>> {
        Ok(Box::new(self.blobs.room.take(&self.owner, bytes + new_files * BLOCK_BYTES)?))
    }

    fn track(
        &self,
        root: &Dir,
        paths: &[&Path],
        change: &mut dyn FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        self.blobs.track(root, &self.owner.user, paths, change)
    }
}
