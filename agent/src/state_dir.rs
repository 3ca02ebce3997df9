//! The agent's state folder.
//!
//! `jobs/ID` belongs to the job's account, so nothing that the agent relies on is kept there.
//! That is in `records/ID`, which like `identity`, `prep` and `volumes` only the agent can enter.

use anyhow::{Context, Result, bail, ensure};
use ranq_files::{create_private_dir, lock_dir, write_readable};
use ranq_proto::{sha256_hex, v1::AttemptId};
use std::{
    fs::{self, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

const HELPER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/ranq-helper"));
/// Of everything in the folder. An agent refuses a higher one.
const FORMAT: u32 = 2;
/// Others may pass through, but not look.
const PASSAGE: u32 = 0o711;

#[derive(Clone)]
pub struct StateDir(PathBuf);

impl StateDir {
    /// Returns the lock too, which must be kept.
    pub fn open(path: &Path) -> Result<(Self, File)> {
        let cannot_use = || format!("cannot use {} as the state folder", path.display());
        fs::create_dir_all(path).with_context(cannot_use)?;
        let state = Self(path.canonicalize().with_context(cannot_use)?);
        ensure!(state.0.to_str().is_some(), "{}: its path is not UTF-8", cannot_use());
        let Some(lock) = lock_dir(&state.0).with_context(cannot_use)? else {
            bail!(
                "another ranq daemon is using {}; stop it, or give another --state",
                path.display()
            );
        };
        let format_file = state.0.join("format");
        let format = fs::read_to_string(&format_file).unwrap_or("0".into());
        let Some(format) = format.trim().parse().ok().filter(|format: &u32| *format <= FORMAT)
        else {
            bail!(
                "{}: it has format {:?}, and this ranq knows up to {FORMAT}; run the ranq that wrote it",
                cannot_use(),
                format.trim()
            );
        };
        // Format 2 only adds to format 1: an attempt may be in its task's folder, or in the journal.
        if format < FORMAT {
            write_readable(&format_file, format!("{FORMAT}\n").as_bytes())
                .with_context(cannot_use)?;
        }
        state.make_folders().with_context(cannot_use)?;
        Ok((state, lock))
    }

    /// For reading, while an agent may be running.
    pub fn at(path: &Path) -> Self {
        Self(path.to_owned())
    }

    /// Changes if the folder is copied, or its disk goes to another VM; not with a reboot.
    pub fn machine(&self) -> String {
        let ids = ["/sys/class/dmi/id/product_uuid", "/etc/machine-id"]
            .map(|file| fs::read_to_string(file).unwrap_or_default());
        let folder = self.identity().metadata().map_or(0, |folder| folder.ino());
        sha256_hex(format!("{ids:?} {folder}").as_bytes())
    }

    /// Only what the agent made, since an admin may have named any folder.
    pub fn remove_own_files(&self) -> Result<Vec<PathBuf>> {
        let mut removed = Vec::new();
        for path in fs::read_dir(&self.0)?.map(|entry| entry.map(|entry| entry.path())) {
            let path = path?;
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let result = match &*name {
                "identity" | "prep" | "records" | "bin" | "images" | "image-access"
                | "user-caches" | "agent-log" => fs::remove_dir_all(&path),
                "health.json" | "journal" | "journal.new" | "format" | "lock" => {
                    fs::remove_file(&path)
                }
                // Never with what is in them: that is users' data, and may be a mounted share.
                "volumes" | "mounts" => fs::remove_dir(&path),
                name if name == "jobs" || name.starts_with("jobs-before-") => fs::remove_dir(&path),
                _ => continue,
            };
            result.with_context(|| {
                format!("cannot remove {}; move what it holds elsewhere", path.display())
            })?;
            removed.push(path);
        }
        removed.sort();
        Ok(removed)
    }

    pub fn health_memory(&self) -> PathBuf {
        self.0.join("health.json")
    }

    pub fn journal(&self) -> PathBuf {
        self.0.join("journal")
    }

    pub fn own_log(&self) -> PathBuf {
        self.0.join("agent-log")
    }

    pub fn jobs(&self) -> PathBuf {
        self.0.join("jobs")
    }

    fn make_folders(&self) -> io::Result<()> {
        for private in
            [self.identity(), self.prep(), self.records(), self.volumes(), self.image_access()]
        {
            create_private_dir(&private)?;
        }
        for passage in [
            self.0.clone(),
            self.jobs(),
            self.bin(),
            self.0.join("mounts"),
            self.images(),
            self.cache(),
        ] {
            fs::DirBuilder::new().recursive(true).mode(PASSAGE).create(&passage)?;
            let mode = passage.metadata()?.permissions().mode();
            fs::set_permissions(&passage, fs::Permissions::from_mode(mode | PASSAGE))?;
        }
        create_private_dir(&self.evicted())
    }

    /// Named by its contents, so that jobs of an older agent keep theirs.
    pub fn install_helper(&self) -> Result<PathBuf> {
        let path = self.0.join(format!("bin/ranq-helper-{}", &sha256_hex(HELPER)[..12]));
        if !fs::read(&path).is_ok_and(|installed| installed == HELPER) {
            write_readable(&path, HELPER)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        Ok(path)
    }

    pub fn bin(&self) -> PathBuf {
        self.0.join("bin")
    }

    pub fn cache(&self) -> PathBuf {
        self.0.join("user-caches")
    }

    /// An entry of a cache moves here in one step, so that no job finds a part of it.
    pub fn evicted(&self) -> PathBuf {
        self.cache().join("evicted")
    }

    /// Copies of the files that jobs were sent. Only the agent can enter it.
    pub fn fetched(&self) -> PathBuf {
        self.cache().join("fetched")
    }

    pub fn image_access(&self) -> PathBuf {
        self.0.join("image-access")
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn identity(&self) -> PathBuf {
        self.0.join("identity")
    }

    pub fn prep(&self) -> PathBuf {
        self.0.join("prep")
    }

    pub fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    pub fn images(&self) -> PathBuf {
        self.0.join("images")
    }

    pub fn views(&self, id: AttemptId) -> PathBuf {
        self.0.join(format!("mounts/{}.{}", id.job, id.task))
    }

    fn records(&self) -> PathBuf {
        self.0.join("records")
    }

    pub fn record(&self, id: AttemptId) -> PathBuf {
        self.records().join(id.to_string())
    }

    pub fn has_records(&self) -> bool {
        fs::read_dir(self.records()).is_ok_and(|mut records| records.next().is_some())
    }

    pub fn recorded_attempts(&self) -> Vec<AttemptId> {
        let entries = fs::read_dir(self.records()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    /// Forgets an earlier identity's prep, and moves its jobs' folders away, since their ids may come again.
    pub fn set_jobs_aside(&self) -> io::Result<()> {
        fs::remove_dir_all(self.prep()).and_then(|()| create_private_dir(&self.prep()))?;
        if self.journal().exists() {
            fs::remove_file(self.journal())?;
        }
        if self.recorded_attempts().is_empty() {
            return Ok(());
        }
        let aside = self.0.join(format!("jobs-before-{}", crate::clock::unix_ms()));
        tracing::warn!("uncollected files from before this join are in {}", aside.display());
        fs::rename(self.jobs(), aside)?;
        fs::remove_dir_all(self.records())?;
        self.make_folders()
    }
}
