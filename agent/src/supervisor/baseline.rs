//! What the working folder held when the command started, which tells its files from those of `send` and `prep`.

use super::{RESTORED, WORK};
use cap_std::fs::{Dir, MetadataExt};
use ranq_files::{Found, open_regular, walk};
use std::{
    collections::HashSet,
    io::{self, Read},
    path::Path,
};

const FILE: &str = "run/baseline";
const NEW_FILE: &str = "run/baseline.new";

/// Stored as stamps that each end in NUL.
pub struct Baseline(HashSet<Vec<u8>>);

fn stamp(found: &Found) -> Vec<u8> {
    let file = &found.metadata;
    let numbers = format!("{} {} {}.{} ", file.ino(), file.len(), file.mtime(), file.mtime_nsec());
    [numbers.as_bytes(), found.path.as_os_str().as_encoded_bytes()].concat()
}

impl Baseline {
    /// It then puts back the working files of an earlier attempt. So prep has found the folder as
    /// it did the first time, and those files count as the command's again.
    pub fn take(job_dir: &Dir) -> io::Result<()> {
        let found = walk(job_dir, Path::new(WORK), &mut Vec::new());
        let stamps = super::wire::join(found.iter().map(stamp));
        if job_dir.exists(RESTORED) {
            move_over(job_dir, Path::new(RESTORED), Path::new(WORK))?;
        }
        // The agent may be looking, and must not read a part of it.
        if stamps.is_empty() {
            return job_dir.write(FILE, stamps);
        }
        job_dir.write(NEW_FILE, stamps).and_then(|()| job_dir.rename(NEW_FILE, job_dir, FILE))
    }

    pub fn load(job_dir: &Dir) -> Option<Self> {
        let mut stored = Vec::new();
        open_regular(job_dir, FILE)
            .ok()?
            .take(ranq_files::MAX_MANIFEST_BYTES)
            .read_to_end(&mut stored)
            .ok()?;
        Some(Self(super::wire::split(&stored).map(<[u8]>::to_vec).collect()))
    }

    /// Whether the file was there, and is unchanged.
    pub fn has(&self, found: &Found) -> bool {
        self.0.contains(&stamp(found))
    }
}

/// Merges folders, and replaces whatever else is in the way.
fn move_over(dir: &Dir, from: &Path, to: &Path) -> io::Result<()> {
    let is_folder = |path| dir.symlink_metadata(path).map(|there| there.is_dir());
    match (is_folder(from)?, is_folder(to).ok()) {
        (true, Some(true)) => {
            for entry in Vec::from_iter(dir.read_dir(from)?) {
                let name = entry?.file_name();
                move_over(dir, &from.join(&name), &to.join(&name))?;
            }
            return dir.remove_dir(from);
        }
        (true, Some(false)) => dir.remove_file(to)?,
        (false, Some(true)) => dir.remove_dir_all(to)?,
        _ => {}
    }
    dir.rename(from, dir, to)
}
