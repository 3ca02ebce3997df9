//! A volume's folder, which is all that a later agent knows of it.

use super::{Definition, POLL, cache::Cache, clerk::unmount_all};
use crate::{process::Process, shell::KillGroup};
use anyhow::{Context, Result};
use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};
use tokio::time::{Instant, sleep};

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
            let unsent = Cache::of(&dir).map_or(Ok(0), |cache| cache.set_aside(&folder, &place))?;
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
