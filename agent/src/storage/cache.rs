//! Which writes are still only in rclone's cache. Closing a file does not upload it, and an empty
//! upload queue proves nothing; only the `Dirty` flag in each file's record does. That is
//! rclone's own format, which the tests on real servers pin. All of this blocks.

use super::VolumeDir;
use cap_std::fs::Dir;
use ranq_files::{Folder, walk};
use serde::{Deserialize, Serialize};
use std::{
    fs, io,
    path::{Path, PathBuf},
};

/// Where the cache of a mount's top lies, as `vfs/stats` says.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cache {
    path: PathBuf,
    path_meta: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Record {
    dirty: bool,
    mod_time: String,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Unsent {
    /// From the mount's top.
    pub path: PathBuf,
    /// Its time, which differs after each writing; `None` if its record is being rewritten.
    pub version: Option<String>,
}

impl Cache {
    pub fn of(dir: &VolumeDir) -> Option<Self> {
        serde_json::from_slice(&fs::read(dir.cache_note()).ok()?).ok()
    }

    pub fn unsent(&self, within: &str) -> io::Result<Vec<Unsent>> {
        let dir = match Dir::open_ambient_dir(
            self.path_meta.join(within),
            cap_std::ambient_authority(),
        ) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            dir => dir?,
        };
        let found = walk(&dir, Path::new("."), &mut Vec::new())
            .into_iter()
            .filter(|found| found.metadata.is_file());
        Ok(found
            .filter_map(|found| self.still_unsent(Path::new(within).join(found.path)))
            .collect())
    }

    pub fn still_unsent(&self, path: PathBuf) -> Option<Unsent> {
        let record = match fs::read(self.path_meta.join(&path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            // One that is being rewritten cannot be read, and counts as dirty.
            bytes => bytes.ok().and_then(|bytes| serde_json::from_slice::<Record>(&bytes).ok()),
        };
        let version = record.as_ref().map(|record| record.mod_time.clone());
        record.is_none_or(|record| record.dirty).then_some(Unsent { path, version })
    }

    /// Moves those of `within` beneath `place` in a folder, whose owner gets them. Returns how many there were.
    pub fn set_aside(&self, within: &str, owners_folder: &Path, place: &Path) -> io::Result<usize> {
        let mut unsent = self.unsent(within)?;
        unsent.retain(|file| self.path.join(&file.path).is_file());
        for Unsent { path, .. } in &unsent {
            use std::os::unix::fs::MetadataExt;
            let (owner, folder) = (fs::metadata(owners_folder)?, Folder::open(owners_folder)?);
            let (from, to) = (
                Dir::open_ambient_dir(&self.path, cap_std::ambient_authority())?,
                place.join(path),
            );
            folder
                .clone()
                .as_account(owner.uid(), owner.gid())
                .enter(|dir| dir.create_dir_all(to.parent().unwrap_or(place)))?;
            std::os::unix::fs::chown(self.path.join(path), Some(owner.uid()), Some(owner.gid()))?;
            folder.enter(|dir| from.rename(path, dir, &to))?;
            fs::remove_file(self.path_meta.join(path))?;
        }
        Ok(unsent.len())
    }
}
