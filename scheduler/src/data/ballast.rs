//! Files that hold space in the state folder, for when something else fills its disk.
//!
//! They are given up one at a time, since whatever filled the disk may take what is freed. Being
//! several, they also hold the inodes that a start needs.

use super::disk::{Disk, MIB};
use crate::core::model::StoreRoom;
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

const FILES: u64 = 16;
const REFILL_GAP: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Ballast {
    state: PathBuf,
    /// Otherwise only a start writes to this disk.
    holds_database: bool,
    /// This is so that the log has each shortage once.
    was_short: Arc<AtomicBool>,
}

impl Ballast {
    pub fn new(state: &Path, holds_database: bool) -> Self {
        Self { state: state.into(), holds_database, was_short: Arc::default() }
    }

    fn folder(&self) -> PathBuf {
        self.state.join("ballast")
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> {
        (0..FILES).map(|index| self.folder().join(index.to_string()))
    }

    /// At most half of the reserve, so that it can be made again while jobs fill the disk.
    fn bytes(&self, disk: Disk) -> u64 {
        if self.holds_database { (disk.reserve() / 2).min(32 * MIB) } else { MIB }
    }

    /// Frees a little space. False if there is none left to free.
    pub fn release_some(&self) -> bool {
        let has_released = self.files().any(|file| fs::remove_file(file).is_ok());
        if has_released {
            tracing::warn!("the disk of {} is full; using its ballast", self.state.display());
        }
        has_released
    }

    /// Repeats a write that finds the disk full, for as long as there is space to free.
    pub fn retry<T>(&self, mut write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        loop {
            match write() {
                Err(error)
                    if matches!(error.kind(), StorageFull | QuotaExceeded)
                        && self.release_some() => {}
                done => return done,
            }
        }
    }

    /// How much room the database has. `reusable` gives the bytes that are free within its own file.
    pub fn room(&self, reusable: impl FnOnce() -> u64) -> StoreRoom {
        let plenty = |disk: &Disk| disk.reserve() + disk.margin();
        let disk = Disk::holding(&self.state).ok().filter(|disk| disk.free < plenty(disk));
        let room = disk.map_or(StoreRoom::Plenty, |disk| match disk.free + reusable() {
            free if free < self.bytes(disk) / 2 => StoreRoom::None,
            free if free < plenty(&disk) => StoreRoom::ForSmallJobs,
            _ => StoreRoom::Plenty,
        });
        let is_short = room == StoreRoom::None;
        if !self.was_short.swap(is_short, Ordering::Relaxed) && is_short {
            tracing::warn!("the disk of {} is nearly full; no job starts", self.state.display());
        }
        room
    }

    /// Makes the missing files whenever there is room for them. Never returns.
    pub async fn keep_filled(&self) {
        loop {
            let ballast = self.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || ballast.fill()).await {
                tracing::debug!("cannot make {}: {error}", self.folder().display());
            }
            tokio::time::sleep(REFILL_GAP).await;
        }
    }

    fn fill(&self) -> io::Result<()> {
        // An empty one was cut short by a crash.
        for path in self.files().filter(|path| !path.metadata().is_ok_and(|file| file.len() > 0)) {
            let disk = Disk::holding(&self.state)?;
            if disk.free < self.bytes(disk) || disk.free_inodes < 2 * FILES {
                break;
            } else if !self.folder().exists() {
                fs::create_dir(self.folder())?;
            }
            let length = (self.bytes(disk) / FILES) as i64;
            nix::fcntl::posix_fallocate(File::create(&path)?, 0, length)
                .inspect_err(|_| drop(fs::remove_file(&path)))?;
        }
        Ok(())
    }
}
