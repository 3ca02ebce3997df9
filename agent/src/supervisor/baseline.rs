//! What the working folder held when the command started, which tells its files from those of `send` and `prep`.

use super::WORK;
use cap_std::fs::{Dir, MetadataExt};
use ranq_files::{Found, open_regular, walk};
use std::{
    collections::HashSet,
    io::{self, Read},
    path::Path,
};

const FILE: &str = "run/baseline";

/// Stored as stamps that each end in NUL.
pub struct Baseline(HashSet<Vec<u8>>);

fn stamp(found: &Found) -> Vec<u8> {
    let file = &found.metadata;
    let numbers = format!("{} {} {}.{} ", file.ino(), file.len(), file.mtime(), file.mtime_nsec());
    [numbers.as_bytes(), found.path.as_os_str().as_encoded_bytes()].concat()
}

impl Baseline {
    pub fn take(job_dir: &Dir) -> io::Result<()> {
        let found = walk(job_dir, Path::new(WORK), &mut Vec::new());
        job_dir.write(FILE, super::wire::join(found.iter().map(stamp)))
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
