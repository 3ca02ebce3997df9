//! Follows a job's files from listing to listing, to tell when none of them is being written.
//!
//! A *log* is a file that has only grown, slowly and for some time. It never counts as being written.

use crate::attempt::listing::{Entries, Stamp};
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

/// A new version of a file this small, such as a progress file, is a minor change.
const SMALL_BYTES: u64 = 64 << 10;
const YOUNGEST_LOG_MS: u64 = 10_000;
/// A checkpoint also only grows while it is written, but faster than this.
const LOG_BYTES_PER_MS: u64 = 20 << 10;
/// A file that has grown for this long is a log at any speed.
const LONGEST_WRITE_MS: u64 = 600_000;

/// What the files say beyond their listing.
pub trait Disk {
    /// A digest of a few of the file's first `size` bytes, from their start and their end.
    fn sample(&self, path: &Path, size: u64) -> Option<u64>;
    /// For how long the file, or else the nearest folder above it, had been unchanged when it was listed.
    fn age_ms(&self, path: &Path, stamp: Option<Stamp>) -> u64;
}

#[derive(Clone, Copy)]
pub struct Seen {
    stamp: Stamp,
    pub sample: Option<u64>,
    /// When it was made, or last changed in another way than by growing.
    pub since_ms: u64,
    pub is_log: bool,
    /// The job has written over it, so it may do that again while the file is read.
    pub is_overwritten: bool,
}

#[derive(Default)]
pub struct Activity {
    pub files: BTreeMap<PathBuf, Seen>,
    /// How many changes it has seen, not counting logs that have grown.
    pub changes: usize,
    pub last_change_ms: u64,
    pub last_major_change_ms: u64,
    pub last_changed: PathBuf,
}

impl Activity {
    pub fn observe(&mut self, entries: &Entries, now_ms: u64, disk: &impl Disk) {
        let gone = self.files.extract_if(.., |path, _| !entries.contains_key(path));
        let mut changes = Vec::from_iter(gone.map(|(path, _)| (path, None, true)));
        for (path, stamp) in entries.iter().map(|(path, entry)| (path, entry.stamp)) {
            let old = self.files.get(path).copied();
            if old.is_some_and(|old| old.stamp == stamp) {
                continue;
            }
            let same_file = old.filter(|old| old.stamp.inode == stamp.inode);
            let grown = same_file.filter(|old| {
                old.stamp.size < stamp.size && disk.sample(path, old.stamp.size) == old.sample
            });
            let since_ms = grown.map_or(now_ms, |old| old.since_ms);
            let write_ms = (YOUNGEST_LOG_MS + stamp.size / LOG_BYTES_PER_MS).min(LONGEST_WRITE_MS);
            let is_log = now_ms - since_ms >= write_ms;
            let is_overwritten = same_file.is_some_and(|old| {
                let is_written = old.stamp.modified_unix_ns != stamp.modified_unix_ns;
                old.is_overwritten || (grown.is_none() && is_written)
            });
            let sample = disk.sample(path, stamp.size);
            self.files
                .insert(path.clone(), Seen { stamp, sample, since_ms, is_log, is_overwritten });
            if !is_log {
                changes.push((
                    path.clone(),
                    Some(stamp),
                    old.is_none() || stamp.size > SMALL_BYTES,
                ));
            }
        }
        self.changes += changes.len();
        for (path, stamp, is_major) in changes {
            let at_ms = now_ms.saturating_sub(disk.age_ms(&path, stamp));
            if is_major {
                self.last_major_change_ms = self.last_major_change_ms.max(at_ms);
            }
            if at_ms >= self.last_change_ms {
                (self.last_change_ms, self.last_changed) = (at_ms, path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::attempt::listing::Entry;

    /// One file, whose sample is the number of times that it was written afresh.
    struct Versions(u64);

    impl Disk for Versions {
        fn sample(&self, _: &Path, _: u64) -> Option<u64> {
            Some(self.0)
        }

        fn age_ms(&self, _: &Path, _: Option<Stamp>) -> u64 {
            0
        }
    }

    /// Lists the file each second for a minute. Returns the last second in which it counted as written.
    fn last_write(file_at: impl Fn(u64) -> (u64, u64)) -> (u64, Activity) {
        let mut activity = Activity::default();
        for second in 1..=60 {
            let (version, size) = file_at(second);
            let stamp = Stamp { size, modified_unix_ns: second as i64, ..Stamp::default() };
            let entry = Entry { file: Default::default(), stamp, stored_bytes: size };
            activity.observe(&[("f".into(), entry)].into(), second * 1000, &Versions(version));
        }
        (activity.last_change_ms / 1000, activity)
    }

    #[test]
    fn only_a_file_that_grows_slowly_becomes_a_log() {
        assert_eq!(last_write(|second| (0, second * 100)).0, 10);
        assert_eq!(last_write(|second| (0, second * (100 << 20))).0, 60);
    }

    #[test]
    fn a_file_that_is_written_afresh_is_no_log_even_if_it_grows() {
        let (last, activity) = last_write(|second| (second, second * 100));
        assert_eq!((last, activity.last_major_change_ms), (60, 1000));
        assert!(activity.files[Path::new("f")].is_overwritten);
    }
}
