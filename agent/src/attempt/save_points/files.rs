//! One node's part of a save point, on disk. Everything here blocks.

use super::activity::{Activity, Disk, Seen};
use crate::{
    attempt::{
        hashing::Hasher,
        listing::{Entries, Entry, Listing, MOST_WORK_FILES, Stamp, examples},
        record::Record,
        restored::Restored,
    },
    clock,
    supervisor::{OUTPUT, WORK, baseline::Baseline},
};
use anyhow::{Context, Result, ensure};
use cap_std::fs::{Dir, Metadata, OpenOptions};
use ranq_files::{Contents, Skipped, Source, open_regular, top_of};
use ranq_proto::v1::{FileKind, SaveAnswer};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fs,
    hash::{DefaultHasher, Hasher as _},
    io,
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::{Path, PathBuf},
    sync::Arc,
};

/// A file that is open can be sent even after the job has deleted or replaced it.
const MOST_OPEN_FILES: usize = 256;
const SAMPLE_BYTES: u64 = 512;
/// A log is sent whole each time, so it is worth a save point only this often.
const LOG_GAP_MS: u64 = 20_000;
const LOG_BYTES_PER_MS: u64 = 1 << 10;
/// A stable copy must leave the job room for its next checkpoint.
const SPARE_BYTES: u64 = 1 << 30;

pub struct Files {
    record: Record,
    work_limit: u64,
    restored: Restored,
    baseline: Option<Baseline>,
    activity: Activity,
    /// What the scheduler has, with digests. `None` until the first listing.
    saved: Option<Entries>,
    saved_at_ms: u64,
    /// Working files and folders that could not be read, and are left out from then on.
    unreadable: BTreeMap<PathBuf, String>,
}

/// The files at one moment.
pub struct Snapshot {
    pub entries: Entries,
    pub answer: SaveAnswer,
    /// At the top of the working folder.
    pub left_out: Vec<PathBuf>,
    /// As `Activity` had counted them.
    changes: usize,
    /// Those that have to be read, as they were seen then.
    unsaved: BTreeMap<PathBuf, Seen>,
    opened: BTreeMap<PathBuf, fs::File>,
}

impl Files {
    pub fn new(record: Record, work_limit: u64, restored: Restored) -> Self {
        Self {
            record,
            work_limit,
            restored,
            baseline: None,
            activity: Activity::default(),
            saved: None,
            saved_at_ms: clock::boot_ms(),
            unreadable: BTreeMap::new(),
        }
    }

    pub fn set_saved(&mut self, entries: Entries) {
        (self.saved, self.saved_at_ms) = (Some(entries), clock::boot_ms());
    }

    /// Returns the files, and each file or folder at the top that is left out, with the words for that.
    fn look(&mut self, dir: &Dir, now_ms: u64) -> Result<(Entries, BTreeMap<PathBuf, String>)> {
        self.baseline = self.baseline.take().or_else(|| Baseline::load(dir));
        let disk = JobDisk { dir, unix_ms: clock::unix_ms() };
        let mut listing = Listing::take(dir, &self.record, self.baseline.as_ref());
        listing.hold_back_beyond(self.work_limit, &self.restored);
        listing.unreadable.iter().try_for_each(|skipped| self.leave_out(skipped))?;
        let limit = ranq_spec::Size(self.work_limit);
        let held = listing.entries.values().filter(|entry| entry.file.on_node);
        let held = BTreeSet::from_iter(held.map(|entry| top_of(&entry.file)));
        let too_large = |top: &Path| {
            format!(
                "{WORK}/{} (past the limit of {limit} or {MOST_WORK_FILES} files)",
                top.display()
            )
        };
        let left_out =
            held.into_iter().map(|top| (top.into(), too_large(top))).chain(self.unreadable.clone());
        let left_out = left_out.collect();
        listing.entries.retain(|_, Entry { file, .. }| {
            !(file.on_node || (file.from_work && self.unreadable.contains_key(top_of(file))))
        });
        self.activity.observe(&listing.entries, now_ms, &disk);
        Ok((listing.entries, left_out))
    }

    /// There is no save point without all of the outputs.
    fn leave_out(&mut self, skipped: &Skipped) -> Result<()> {
        let is_for_good = skipped.kind == io::ErrorKind::PermissionDenied;
        let top = skipped.path.iter().nth(1).filter(|_| !skipped.path.starts_with(OUTPUT));
        let top = top.filter(|_| is_for_good).with_context(|| format!("cannot read {skipped}"))?;
        self.unreadable.insert(top.into(), skipped.to_string());
        Ok(())
    }

    pub fn list(&mut self, dir: &Dir) -> Result<Snapshot> {
        let now_ms = clock::boot_ms();
        let (mut entries, left_out) = self.look(dir, now_ms)?;
        let as_restored = |(path, entry): (&PathBuf, &Entry)| {
            let file = self.restored.untouched(&entry.file)?.clone();
            Some((path.clone(), Entry { file, ..entry.clone() }))
        };
        let saved =
            self.saved.get_or_insert_with(|| entries.iter().filter_map(as_restored).collect());
        let (mut unsaved, mut bytes) = (BTreeMap::new(), 0u64);
        for ((path, entry), seen) in entries.iter_mut().zip(self.activity.files.values()) {
            match saved.get(path).filter(|old| old.stamp == entry.stamp) {
                Some(old) => entry.file = old.file.clone(),
                None => {
                    unsaved.insert(path.clone(), *seen);
                    bytes = bytes.saturating_add(entry.stored_bytes);
                }
            }
        }
        let are_logs_due =
            now_ms.saturating_sub(self.saved_at_ms) >= LOG_GAP_MS + bytes / LOG_BYTES_PER_MS;
        let answer = SaveAnswer {
            has_changes: unsaved.values().any(|seen| !seen.is_log || are_logs_due)
                || saved.keys().any(|path| !entries.contains_key(path)),
            quiet_ms: now_ms - self.activity.last_change_ms,
            major_quiet_ms: now_ms - self.activity.last_major_change_ms,
            unsaved_bytes: bytes,
            last_changed: self.activity.last_changed.to_string_lossy().into(),
            left_out: examples(&Vec::from_iter(left_out.values())),
            ..SaveAnswer::default()
        };
        Ok(Snapshot {
            entries,
            answer,
            changes: self.activity.changes,
            left_out: left_out.into_keys().collect(),
            unsaved,
            opened: BTreeMap::new(),
        })
    }

    /// Returns whether the files are still as in the snapshot.
    pub fn confirm(&mut self, dir: &Dir, snapshot: &mut Snapshot) -> Result<bool> {
        let mut wanted = Vec::from_iter(snapshot.unsaved.iter());
        wanted.sort_by_key(|(path, seen)| {
            Reverse((seen.is_overwritten, snapshot.entries[*path].stamp.size))
        });
        let open = |(path, _): (&PathBuf, _)| Some((path.clone(), open_regular(dir, path).ok()?));
        snapshot.opened = wanted.into_iter().take(MOST_OPEN_FILES).filter_map(open).collect();
        self.look(dir, clock::boot_ms())?;
        snapshot.answer.last_changed = self.activity.last_changed.to_string_lossy().into();
        Ok(self.activity.changes == snapshot.changes)
    }

    /// Gives each file its digest. Returns what is to be sent, or `None` if a file has changed.
    pub fn read(
        &mut self,
        dir: &Dir,
        hasher: &Hasher<'_>,
        snapshot: &mut Snapshot,
    ) -> Result<Option<Vec<Source>>> {
        let Snapshot { entries, answer, unsaved, opened, .. } = snapshot;
        let files = entries.iter_mut().filter(|(_, entry)| entry.file.kind() == FileKind::File);
        let mut wanted = Vec::from_iter(files.filter_map(|it| Some((unsaved.get(it.0)?, it))));
        // The copies are made first, the small ones before the large, since their files change soonest.
        wanted.sort_by_key(|(seen, (_, entry))| (!seen.is_overwritten, entry.stamp.size));
        let mut copies = BTreeMap::new();
        for (seen, (path, entry)) in wanted.iter().filter(|(seen, _)| seen.is_overwritten) {
            let Some(file) = opened.get(*path) else { continue };
            notice_mapped_writes(file);
            let copy = stable_copy(dir, file, entry).ok();
            copies.extend(copy.filter(|_| is_as_listed(file, entry, seen)).map(|it| (*path, it)));
        }
        let mut sources = Vec::new();
        for (seen, (path, entry)) in wanted {
            if let Some(copy) = copies.remove(path) {
                sources.push(hasher.hash(&mut entry.file, copy.into(), true)?);
                continue;
            }
            let open = opened.remove(path);
            let stays_open = open.is_some();
            let read = || {
                let file = open.map_or_else(|| open_regular(dir, path), Ok)?;
                notice_mapped_writes(&file);
                let contents = Arc::new(Contents::of(file, entry.stamp.size)?);
                let source = hasher.hash(&mut entry.file, contents.clone(), stays_open)?;
                Ok(Some(source).filter(|_| is_as_listed(contents.file(), entry, seen)))
            };
            let source = match read() {
                Err(error) if !shows_change(&error) => {
                    self.leave_out(&Skipped::unreadable(path, &error)).map(|()| None)?
                }
                source => source.unwrap_or(None),
            };
            let Some(source) = source else {
                answer.last_changed = path.to_string_lossy().into();
                return Ok(None);
            };
            sources.push(source);
        }
        entries.values_mut().for_each(|entry| self.restored.mark(&mut entry.file));
        Ok(Some(sources))
    }
}

/// A write through a mapping changes the file's time only if its page is clean. Starting the
/// write-back makes every page so.
fn notice_mapped_writes(file: &fs::File) {
    use nix::libc::{SYNC_FILE_RANGE_WAIT_BEFORE, SYNC_FILE_RANGE_WRITE, sync_file_range};
    // SAFETY: it takes no pointer, and the descriptor is open.
    unsafe {
        sync_file_range(file.as_raw_fd(), 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE)
    };
}

pub fn shows_change(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof)
}

/// Renaming or deleting a file changes its `changed_unix_ns`, and not what it holds.
fn is_as_listed(file: &fs::File, entry: &Entry, seen: &Seen) -> bool {
    let (Ok(now), then) = (Metadata::from_file(file).map(|it| Stamp::of(&it)), entry.stamp) else {
        return false;
    };
    let is_same = (now.size, now.modified_unix_ns) == (then.size, then.modified_unix_ns);
    let has_grown = now.size > then.size && sample(file, then.size) == seen.sample;
    now.inode == then.inode && (is_same || has_grown)
}

/// It has no name, so it goes when it is closed.
fn stable_copy(dir: &Dir, file: &fs::File, entry: &Entry) -> Result<Contents> {
    let disk = rustix::fs::fstatvfs(file)?;
    let needed = entry.stored_bytes.saturating_mul(2).saturating_add(SPARE_BYTES);
    ensure!(disk.f_bavail.saturating_mul(disk.f_frsize) >= needed, "the disk is too full");
    let name = format!(".copy-{}", ranq_proto::random_hex(8)?);
    let copy = dir.open_with(&name, OpenOptions::new().read(true).write(true).create_new(true))?;
    dir.remove_file(name)?;
    Ok(Contents::of(file.try_clone()?, entry.stamp.size)?.copy_to(copy.into_std())?)
}

fn sample(file: &fs::File, size: u64) -> Option<u64> {
    let (mut bytes, mut digest) = (vec![0; size.min(SAMPLE_BYTES) as usize], DefaultHasher::new());
    for offset in [0, size - bytes.len() as u64] {
        file.read_exact_at(&mut bytes, offset).ok()?;
        digest.write(&bytes);
    }
    Some(digest.finish())
}

struct JobDisk<'a> {
    dir: &'a Dir,
    /// When the listing began.
    unix_ms: i64,
}

impl Disk for JobDisk<'_> {
    fn sample(&self, path: &Path, size: u64) -> Option<u64> {
        sample(&open_regular(self.dir, path).ok()?, size)
    }

    fn age_ms(&self, path: &Path, stamp: Option<Stamp>) -> u64 {
        let above = || path.ancestors().find_map(|it| self.dir.symlink_metadata(it).ok());
        let changed = stamp.or_else(|| above().map(|folder| Stamp::of(&folder)));
        changed.map_or(0, |it| (self.unix_ms - it.changed_unix_ns / 1_000_000).max(0) as u64)
    }
}
