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

#[derive(Clone, serde::Serialize, serde::Deserialize)]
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

    pub(super) fn mount_point(&self) -> PathBuf {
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

    pub fn remove_writer(&self, id: AttemptId) -> io::Result<()> {
        match self.has_writer(id) {
            true => fs::remove_file(self.leases().join(id.to_string())),
            false => Ok(()),
        }
    }

    /// Kills the daemon, and moves what it had not uploaded of `within` beneath `place` in `folder`.
    /// The volume is mounted again when it is next checked or used.
    pub async fn set_aside(&self, within: &str, folder: &Path, place: PathBuf) -> Result<()> {
        self.unmount().await?;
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
    pub(super) async fn unmount(&self) -> Result<()> {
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
