//! A volume's folder, which is all that a later agent knows of it.

use super::{Definition, POLL, cache::Cache, worker::unmount_all};
use crate::{process::Process, shell::KillGroup};
use anyhow::{Context, Result};
use ranq_proto::v1::AttemptId;
use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};
use tokio::time::{Instant, sleep};

/// How the folders of `VolumeDir::unsent_place` begin.
pub(super) const UNSENT_PREFIX: &str = "unsent-";

#[derive(Clone)]
pub struct VolumeDir(pub PathBuf);

impl VolumeDir {
    pub(super) fn daemon_pid(&self) -> PathBuf {
        self.0.join("daemon.pid")
    }

    pub(super) fn definition_file(&self) -> PathBuf {
        self.0.join("credentials.json")
    }

    pub(super) fn generation_file(&self) -> PathBuf {
        self.0.join("generation")
    }

    pub(super) fn log(&self) -> PathBuf {
        self.0.join("log")
    }

    pub fn mount_point(&self) -> PathBuf {
        self.0.join("at")
    }

    pub(super) fn credentials(&self) -> PathBuf {
        self.0.join("credentials.yaml")
    }

    pub(super) fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    pub(super) fn cache_note(&self) -> PathBuf {
        self.0.join("cache.json")
    }

    /// It is there if the daemon runs under a fence. A shared one of agent state 1 does not.
    pub(super) fn fence_mark(&self) -> PathBuf {
        self.0.join("fenced")
    }

    pub(super) fn leases(&self) -> PathBuf {
        self.0.join("leases")
    }

    /// From now on the daemon pauses while this lease has expired.
    pub fn add_writer(&self, id: AttemptId, lease_file: &Path) -> io::Result<()> {
        ranq_files::create_private_dir(&self.leases())?;
        match self.has_writer(id) {
            true => Ok(()),
            false => std::os::unix::fs::symlink(lease_file, self.leases().join(id.to_string())),
        }
    }

    pub fn has_writer(&self, id: AttemptId) -> bool {
        self.leases().join(id.to_string()).is_symlink()
    }

    pub fn writers(&self) -> usize {
        fs::read_dir(self.leases()).map_or(0, Iterator::count)
    }

    pub fn remove_writer(&self, id: AttemptId) -> io::Result<()> {
        match self.has_writer(id) {
            true => fs::remove_file(self.leases().join(id.to_string())),
            false => Ok(()),
        }
    }

    /// The folder of all volumes.
    fn above(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    pub fn others(&self) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(self.above()).into_iter().flatten().flatten();
        entries.map(|entry| Self(entry.path())).filter(|other| other.0 != self.0)
    }

    /// Within the folder of all volumes, for writes that no job can be given.
    pub(super) fn unsent_place(&self) -> PathBuf {
        let name = self.definition().map(|definition| definition.storage.name).unwrap_or_default();
        format!("{UNSENT_PREFIX}{name}-{}", crate::clock::unix_ms()).into()
    }

    pub async fn set_all_aside(&self) -> Result<()> {
        self.set_aside("", self.above(), self.unsent_place()).await
    }

    /// Moves what was not uploaded of `within` beneath `place` in `folder`. It must be unmounted.
    pub async fn set_aside(&self, within: &str, folder: &Path, place: PathBuf) -> Result<()> {
        let Some(cache) = Cache::of(self) else { return Ok(()) };
        let (within, folder) = (within.to_owned(), folder.to_owned());
        tokio::task::spawn_blocking(move || cache.set_aside(&within, &folder, &place)).await??;
        Ok(())
    }

    pub(super) fn daemon(&self) -> Option<Process> {
        Process::recall(&self.daemon_pid())
    }

    pub fn definition(&self) -> Option<Definition> {
        serde_json::from_slice(&fs::read(self.definition_file()).ok()?).ok()
    }

    /// Names the present mount, and differs after each new one. `None` if it is not of this boot.
    pub(super) fn generation(&self, boot_id: &str) -> Option<String> {
        fs::read_to_string(self.generation_file()).ok().filter(|text| text.starts_with(boot_id))
    }

    /// This also frees whatever waits on the mount.
    pub async fn unmount(&self) -> Result<()> {
        if let Some(daemon) = self.daemon() {
            drop(KillGroup(Some(daemon.pid)));
            let deadline = Instant::now() + Duration::from_secs(10);
            while daemon.is_alive() && Instant::now() < deadline {
                sleep(POLL).await;
            }
        }
        unmount_all(&self.0).await
    }

    /// Unmounts it for good, and moves what was never uploaded beneath `place` in `folder`.
    /// Returns how many files that is.
    pub async fn close(&self, folder: &Path, place: PathBuf) -> Result<usize> {
        if !self.0.exists() {
            return Ok(0);
        }
        self.unmount().await?;
        let (dir, folder) = (self.clone(), folder.to_owned());
        let tidy = move || {
            let unsent =
                Cache::of(&dir).map_or(Ok(0), |cache| cache.set_aside("", &folder, &place))?;
            // This fails on a mount that a late helper has made after all, and so spares its files.
            if dir.mount_point().exists() {
                fs::remove_dir(dir.mount_point())?;
            }
            fs::remove_dir_all(&dir.0).map(|()| unsent)
        };
        tokio::task::spawn_blocking(tidy)
            .await?
            .with_context(|| format!("cannot clear {}", self.0.display()))
    }
}
