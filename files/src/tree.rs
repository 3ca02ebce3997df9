//! From a folder to a manifest's entries, and back. One odd file never stops the rest.

use crate::{BlobStore, blob_of_reader, contents::spread, open_regular};
use cap_std::fs::{Dir, Metadata, MetadataExt};
use ranq_proto::v1::{Blob, File, FileKind};
use std::{
    collections::HashMap,
    ffi::OsStr,
    fmt, fs, io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Component, Path, PathBuf},
    time::{Duration, SystemTime},
};

/// A file that was left out, and why.
#[derive(Debug)]
pub struct Skipped {
    pub path: PathBuf,
    pub why: String,
    pub kind: io::ErrorKind,
}

impl Skipped {
    pub fn new(path: impl Into<PathBuf>, why: impl fmt::Display) -> Self {
        Self { path: path.into(), why: why.to_string(), kind: io::ErrorKind::Other }
    }

    pub fn unreadable(path: impl Into<PathBuf>, error: &io::Error) -> Self {
        Self { kind: error.kind(), ..Self::new(path, error) }
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path: String = self.path.to_string_lossy().chars().take(200).collect();
        write!(f, "{path} ({})", self.why)
    }
}

pub struct Found {
    /// Relative to the root of the walk.
    pub path: PathBuf,
    pub metadata: Metadata,
}

impl Found {
    /// Its entry in a manifest, with no digest yet. `at` is where it lies in `dir`.
    pub fn describe(&self, dir: &Dir, at: &Path) -> io::Result<File> {
        let metadata = &self.metadata;
        let mut file = File {
            path: self.path.as_os_str().as_bytes().to_vec(),
            mode: metadata.mode() & 0o777,
            modified_unix_ns: modified_unix_ns(metadata),
            ..File::default()
        };
        if metadata.is_dir() {
            file.set_kind(FileKind::Folder);
        } else if metadata.is_symlink() {
            file.set_kind(FileKind::Link);
            file.link_target = dir.read_link_contents(at)?.as_os_str().as_bytes().to_vec();
        } else if metadata.is_file() {
            file.size = metadata.len();
        } else {
            return Err(io::Error::other("a socket, pipe or device"));
        }
        Ok(file)
    }
}

pub(crate) fn modified_unix_ns(metadata: &Metadata) -> i64 {
    metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec())
}

/// Everything beneath `root`, in order of path. Links are not followed, and a folder is
/// listed only if it is empty.
pub fn walk(dir: &Dir, root: &Path, skipped: &mut Vec<Skipped>) -> Vec<Found> {
    walk_only(dir, root, skipped, |_, _| true)
}

/// `is_wanted` hears of each path and whether it is a folder. One that it refuses is not entered.
pub fn walk_only(
    dir: &Dir,
    root: &Path,
    skipped: &mut Vec<Skipped>,
    mut is_wanted: impl FnMut(&Path, bool) -> bool,
) -> Vec<Found> {
    let mut found = Vec::new();
    let mut pending = vec![(PathBuf::new(), None)];
    while let Some((folder, metadata)) = pending.pop() {
        let entries =
            dir.read_dir(root.join(&folder)).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        match (entries, metadata) {
            (Err(error), _) => {
                let path = PathBuf::from_iter(root.join(folder).components());
                skipped.push(Skipped::unreadable(path, &error))
            }
            (Ok(entries), Some(metadata)) if entries.is_empty() => {
                found.push(Found { path: folder, metadata })
            }
            (Ok(entries), _) => {
                for entry in entries {
                    let path = folder.join(entry.file_name());
                    match entry.metadata() {
                        Ok(metadata) if !is_wanted(&path, metadata.is_dir()) => {}
                        Ok(metadata) if metadata.is_dir() => pending.push((path, Some(metadata))),
                        Ok(metadata) => found.push(Found { path, metadata }),
                        Err(error) => skipped.push(Skipped::unreadable(root.join(path), &error)),
                    }
                }
            }
        }
    }
    found.sort_by(|a, b| a.path.cmp(&b.path));
    found
}

pub fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The first part of its path.
pub fn top_of(file: &File) -> &Path {
    Path::new(path_of(&file.path).iter().next().unwrap_or_default())
}

/// The contents that an entry refers to, if it has any on the scheduler.
pub fn blob_of(file: &File) -> Option<Blob> {
    let has_contents = file.kind() == FileKind::File && !file.on_node && !file.on_storage;
    let of_extents = file.extents.iter().map(|extent| extent.size).reduce(u64::saturating_add);
    has_contents
        .then(|| Blob { sha256: file.sha256.clone(), size: of_extents.unwrap_or(file.size) })
}

/// Whether a path names something beneath a folder, with no `..` or root in it.
pub fn is_within(path: &Path) -> bool {
    path.file_name().is_some() && path.components().all(|part| matches!(part, Component::Normal(_)))
}

/// Whether a path that a user gave names this file, or a folder above it.
pub fn selects(wanted: &[u8], file: &File) -> bool {
    let wanted: PathBuf =
        path_of(wanted).components().filter(|part| *part != Component::CurDir).collect();
    path_of(&file.path).starts_with(wanted)
}

/// Whether a link at `path` in a tree points within that tree. A `..` after a name is
/// refused, since that name may itself be a link.
pub fn link_stays_inside(path: &Path, target: &Path) -> bool {
    let parts = || target.components().filter(|part| *part != Component::CurDir);
    let ups = parts().take_while(|part| *part == Component::ParentDir).count();
    ups < path.components().count()
        && parts().skip(ups).all(|part| matches!(part, Component::Normal(_)))
}

/// Whether the file is beneath `root` already, with the right contents.
pub fn is_in_place(dir: &Dir, root: &str, file: &File) -> bool {
    let path = Path::new(root).join(path_of(&file.path));
    blob_of(file).filter(|_| file.extents.is_empty()).is_some_and(|blob| {
        dir.symlink_metadata(&path).is_ok_and(|there| there.is_file() && there.len() == blob.size)
            && open_regular(dir, &path).and_then(blob_of_reader).is_ok_and(|there| there == blob)
    })
}

/// Moves staged blobs to their paths beneath `root`.
pub fn lay_out(dir: &Dir, root: &str, staging: &BlobStore, files: &[File]) -> Vec<Skipped> {
    let last_use: HashMap<_, _> =
        files.iter().enumerate().map(|(at, file)| (&file.sha256, at)).collect();
    let mut skipped = Vec::new();
    for (at, file) in files.iter().enumerate() {
        let is_last = last_use.get(&file.sha256) == Some(&at);
        if let Err(error) = place(dir, root, staging, file, is_last) {
            skipped.push(Skipped::new(path_of(&file.path), error));
        }
    }
    // This fails, rightly, while it holds anything that a later try could use.
    let _ = dir.remove_dir(&staging.path);
    skipped
}

fn place(
    dir: &Dir,
    root: &str,
    staging: &BlobStore,
    file: &File,
    is_last_use: bool,
) -> io::Result<()> {
    let path = make_room(dir, root, file)?;
    let Some(blob) = blob_of(file) else { return place_without_contents(dir, &path, file) };
    let mut staged = staging.whole(&blob);
    if !file.extents.is_empty() {
        let sparse = staging.temporary();
        let (data, to) = (open_regular(dir, &staged)?, dir.create(&sparse)?.into_std());
        spread(&data, &to, &file.extents, file.size)?;
        is_last_use.then(|| dir.remove_file(&staged)).transpose()?;
        staged = sparse;
    } else if !is_last_use {
        let copy = staging.temporary();
        dir.copy(&staged, dir, &copy)?;
        staged = copy;
    }
    set_mode_and_time(&open_regular(dir, &staged)?, file);
    dir.rename(&staged, dir, &path)
}

/// Makes the folders above an entry, and returns its path.
pub(crate) fn make_room(dir: &Dir, root: &str, file: &File) -> io::Result<PathBuf> {
    if !is_within(path_of(&file.path)) {
        return Err(io::Error::other("the path leads out of the folder"));
    }
    let path = Path::new(root).join(path_of(&file.path));
    dir.create_dir_all(path.parent().unwrap_or(&path))?;
    Ok(path)
}

pub(crate) fn place_without_contents(dir: &Dir, path: &Path, file: &File) -> io::Result<()> {
    match file.kind() {
        FileKind::Folder if !file.on_node => dir.create_dir_all(path),
        FileKind::Folder | FileKind::File => Err(io::Error::other("it is still on its node")),
        FileKind::Link => {
            if dir.symlink_metadata(path).is_ok_and(|there| there.is_symlink()) {
                dir.remove_file(path)?;
            }
            dir.symlink_contents(path_of(&file.link_target), path)
        }
    }
}

/// Some file systems keep neither, and the contents are what matters.
pub(crate) fn set_mode_and_time(opened: &fs::File, file: &File) {
    let _ = opened.set_permissions(fs::Permissions::from_mode(file.mode & 0o777 | 0o400));
    if let Ok(nanos @ 1..) = u64::try_from(file.modified_unix_ns) {
        let _ = opened.set_modified(SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Folder, blob_of_bytes};

    #[test]
    fn only_links_within_the_tree_pass() {
        for (path, target, inside) in [
            ("latest", "step-5", true),
            ("a/b", "../c", true),
            ("a", "../c", false),
            ("a", "/etc/passwd", false),
            ("a/b", "c/../../..", false),
        ] {
            assert_eq!(link_stays_inside(Path::new(path), Path::new(target)), inside, "{target}");
        }
    }

    #[test]
    fn no_entry_writes_outside_and_the_rest_are_placed() {
        let outer = tempfile::tempdir().unwrap();
        let inner = outer.path().join("inner");
        let blob = blob_of_bytes(b"x");
        fs::create_dir_all(inner.join("staged")).unwrap();
        fs::write(inner.join("staged").join(&blob.sha256), "x").unwrap();
        let file = |path: &str| File {
            path: path.into(),
            sha256: blob.sha256.clone(),
            size: 1,
            ..File::default()
        };
        let link = File {
            path: "up".into(),
            kind: FileKind::Link.into(),
            link_target: "..".into(),
            ..File::default()
        };
        let files = [file("../a"), link, file("up/b"), file("/c"), file("d/good"), file("also")];

        let folder = Folder::open(&inner).unwrap();
        let staging = BlobStore::staging(folder.clone(), "staged");
        let skipped = folder.enter(|dir| lay_out(dir, ".", &staging, &files));

        let skipped: Vec<_> = skipped.iter().map(|skip| skip.path.to_str().unwrap()).collect();
        assert_eq!(skipped, ["../a", "up/b", "/c"]);
        assert_eq!(fs::read_dir(outer.path()).unwrap().count(), 1);
        assert_eq!(fs::read(inner.join("d/good")).unwrap(), b"x");
        assert_eq!(fs::read(inner.join("also")).unwrap(), b"x");
    }
}
