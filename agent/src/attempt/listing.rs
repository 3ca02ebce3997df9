//! Lists what a job has written: all of `$RANQ_OUTPUT`, and the working files that its command made
//! or changed.

use super::{record::Record, restored::Restored};
use crate::supervisor::{OUTPUT, WORK, baseline::Baseline};
use cap_std::fs::{Dir, MetadataExt};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use ranq_files::{Found, Skipped, link_stays_inside, open_regular, path_of, top_of, walk_only};
use ranq_proto::v1::{Collected, File, FileKind};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io::{self, Read},
    path::{Component, Path, PathBuf},
};

/// So that a job which unpacks a data set does not flood the scheduler with small files.
pub const MOST_WORK_FILES: u64 = 10_000;
const EXAMPLES: usize = 3;
const CACHE_NAMES: [&str; 2] = ["__pycache__", "node_modules"];
/// A folder with one of these in it is an environment or a cache.
const CACHE_MARKS: [&str; 3] = ["pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"];
const LONGEST_IGNORE_FILE: u64 = 1 << 20;

/// It changes whenever its file does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub modified_unix_ns: i64,
    /// A program can set the time above, but not this one.
    pub changed_unix_ns: i64,
}

impl Stamp {
    pub fn of(file: &cap_std::fs::Metadata) -> Self {
        let nanos = |seconds: i64, rest| seconds.saturating_mul(1_000_000_000).saturating_add(rest);
        Self {
            inode: file.ino(),
            size: file.len(),
            modified_unix_ns: nanos(file.mtime(), file.mtime_nsec()),
            changed_unix_ns: nanos(file.ctime(), file.ctime_nsec()),
        }
    }
}

#[derive(Clone)]
pub struct Entry {
    pub file: File,
    pub stamp: Stamp,
    /// Its size without its holes, roughly.
    pub stored_bytes: u64,
}

/// By their paths in the job's folder.
pub type Entries = BTreeMap<PathBuf, Entry>;

#[derive(Default)]
pub struct Listing {
    pub entries: Entries,
    /// Nothing that could be kept: sockets, and links that lead away.
    pub odd: Vec<Skipped>,
    pub unreadable: Vec<Skipped>,
}

pub fn place_of(file: &File) -> PathBuf {
    Path::new(if file.from_work { WORK } else { OUTPUT }).join(path_of(&file.path))
}

/// A folder that is `on_node` stands for whatever it holds.
pub fn placeholder(path: PathBuf, from_work: bool) -> File {
    let (path, kind) = (path.into_os_string().into_encoded_bytes(), FileKind::Folder.into());
    File { path, kind, from_work, on_node: true, ..File::default() }
}

impl Listing {
    /// Without a baseline the command never started, and has no working files.
    pub fn take(dir: &Dir, record: &Record, baseline: Option<&Baseline>) -> Self {
        let mut listing = Self::default();
        for found in walk_only(dir, Path::new(OUTPUT), &mut listing.unreadable, |_, _| true) {
            listing.add(dir, record, OUTPUT, &found);
        }
        if let Some(baseline) = baseline {
            let mut rules = HashMap::new();
            let is_wanted = |path: &Path, is_folder| !is_left_out(dir, &mut rules, path, is_folder);
            for found in walk_only(dir, Path::new(WORK), &mut listing.unreadable, is_wanted) {
                if !found.metadata.is_dir() && !baseline.has(&found) {
                    listing.add(dir, record, WORK, &found);
                }
            }
        }
        // The job has removed these, or put a link in their place.
        let is_gone = |skipped: &mut Skipped| match dir.symlink_metadata(&skipped.path) {
            Ok(there) => there.is_symlink(),
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        listing.odd.extend(listing.unreadable.extract_if(.., is_gone));
        listing
    }

    fn add(&mut self, dir: &Dir, record: &Record, root: &str, found: &Found) {
        let at = Path::new(root).join(&found.path);
        let described =
            found.describe(dir, &at).map(|file| File { from_work: root == WORK, ..file });
        match described.and_then(|file| settle_link(record, root, file)) {
            Ok(file) => {
                let stored_bytes = file.size.min(found.metadata.blocks().saturating_mul(512));
                let stamp = Stamp::of(&found.metadata);
                self.entries.insert(at, Entry { file, stamp, stored_bytes });
            }
            Err(error) => self.odd.push(Skipped::new(at, error)),
        }
    }

    /// Marks the working files that are past the limit as `on_node`. Each file or folder at the top
    /// goes whole or not at all, since a retry must not find a part of one. The smallest go first.
    pub fn hold_back_beyond(&mut self, limit: u64, restored: &Restored) {
        let mut costs = BTreeMap::<&Path, (u64, u64)>::new();
        let work = self.entries.values().filter(|entry| entry.file.from_work);
        for entry in work.filter(|entry| restored.untouched(&entry.file).is_none()) {
            let (bytes, files) = costs.entry(top_of(&entry.file)).or_default();
            (*bytes, *files) = (bytes.saturating_add(entry.stored_bytes), *files + 1);
        }
        let mut costs = Vec::from_iter(costs);
        costs.sort_by_key(|(_, cost)| *cost);
        let (mut left, mut held) = ((limit, MOST_WORK_FILES), BTreeSet::new());
        for (top, (bytes, files)) in costs {
            match left.0.checked_sub(bytes).zip(left.1.checked_sub(files)) {
                Some(rest) => left = rest,
                None => _ = held.insert(top.to_owned()),
            }
        }
        for file in self.entries.values_mut().map(|entry| &mut entry.file) {
            file.on_node = file.from_work && held.contains(top_of(file));
        }
    }
}

/// `path` is within the working folder. `rules` keeps the `.ranqignore` of each folder.
fn is_left_out(
    dir: &Dir,
    rules: &mut HashMap<PathBuf, Option<Gitignore>>,
    path: &Path,
    is_folder: bool,
) -> bool {
    let has = |mark| dir.symlink_metadata(Path::new(WORK).join(path).join(mark)).is_ok();
    if is_folder && (CACHE_NAMES.iter().any(|it| path.ends_with(it)) || CACHE_MARKS.iter().any(has))
    {
        return true;
    }
    // As in git, the nearest file that has a rule for it decides.
    let verdict = |folder: &Path| {
        let own = rules.entry(folder.into()).or_insert_with(|| read_rules(dir, folder)).as_ref()?;
        let matched = own.matched(path.strip_prefix(folder).ok()?, is_folder);
        (!matched.is_none()).then(|| matched.is_ignore())
    };
    path.ancestors().skip(1).find_map(verdict).unwrap_or(false)
}

/// A line that is not understood leaves nothing out.
fn read_rules(dir: &Dir, folder: &Path) -> Option<Gitignore> {
    let file = open_regular(dir, Path::new(WORK).join(folder).join(".ranqignore")).ok()?;
    let (mut bytes, mut rules) = (Vec::new(), GitignoreBuilder::new("."));
    file.take(LONGEST_IGNORE_FILE).read_to_end(&mut bytes).ok()?;
    for line in String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines() {
        let _ = rules.add_line(None, line);
    }
    rules.build().ok()
}

/// Makes a link within its own tree relative, and refuses any other.
fn settle_link(record: &Record, root: &str, mut file: File) -> io::Result<File> {
    if file.kind() != FileKind::Link {
        return Ok(file);
    }
    let (path, mut target) = (path_of(&file.path), path_of(&file.link_target).to_owned());
    let homes = [&record.task_dir, &record.own_dir];
    if let Some(within) = homes.iter().find_map(|home| target.strip_prefix(home.join(root)).ok()) {
        let up = std::iter::repeat_n(Component::ParentDir, path.components().count() - 1);
        target = [Component::CurDir].into_iter().chain(up).chain(within.components()).collect();
    }
    if link_stays_inside(path, &target) {
        file.link_target = target.into_os_string().into_encoded_bytes();
        return Ok(file);
    }
    Err(io::Error::other(format!("a link that leads out, to {}", target.display())))
}

/// All of a `Collected` but its manifest.
pub fn totals(files: &[File]) -> Collected {
    let total = |on_node: bool| {
        let counts = |file: &&File| on_node || file.kind() != FileKind::Folder;
        let files = files.iter().filter(|file| file.on_node == on_node).filter(counts);
        files.fold((0, 0u64), |(count, bytes), file| (count + 1, bytes.saturating_add(file.size)))
    };
    let working_files = files.iter().filter(|file| file.from_work).count() as u64;
    let ((files, bytes), (files_on_node, bytes_on_node)) = (total(false), total(true));
    Collected { files, bytes, files_on_node, bytes_on_node, working_files, ..Collected::default() }
}

pub fn examples(all: &[impl ToString]) -> String {
    let named: Vec<_> = all.iter().take(EXAMPLES).map(ToString::to_string).collect();
    match all.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}
