//! Keeps a volume's caches from hiding anything: what others wrote, or what has yet to be uploaded.

use super::{POLL, Volume, cache::Cache, rclone};
use crate::{clock, process::Process, tool};
use anyhow::Result;
use ranq_spec::Mounter;
use std::fs;
use tokio::{sync::watch, time::sleep};

/// How a flush stands.
#[derive(Clone, Default)]
pub struct Waiting {
    what: String,
    pub trouble: Option<String>,
}

impl std::fmt::Display for Waiting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "waiting for {}", self.what)?;
        self.trouble.iter().try_for_each(|why| write!(f, " ({why})"))
    }
}

impl Volume {
    /// So that what other nodes have written shows at once.
    pub async fn forget_listings(&self) -> Result<()> {
        if self.definition.storage.mounter() == Mounter::Rclone {
            rclone::call(&self.dir, "vfs/forget").await?;
        }
        Ok(())
    }

    /// Returns once what has been written beneath `path` is on the server.
    pub async fn flush(&self, path: &str, waiting: &watch::Sender<Waiting>) -> Result<()> {
        let Some(cache) = Cache::of(&self.dir) else { return Ok(()) };
        let (began, path, listing) = (clock::unix_ms(), path.to_owned(), cache.clone());
        let logged = self.upload_errors().len();
        let mut left = tokio::task::spawn_blocking(move || listing.unsent(&path)).await??;
        for round in 1u32.. {
            if left.is_empty() {
                break;
            }
            let errors = self.upload_errors();
            let error =
                errors.last().filter(|_| errors.len() > logged + left.len().min(16)).cloned();
            waiting.send_replace(self.waiting_for(ranq_proto::count(left.len(), "file"), error));
            sleep((POLL * round).min(POLL * 25)).await;
            // A file that another job holds open, or has written since, may be dirty for a week.
            let others = self.views_of_others();
            let cache = cache.clone();
            left = tokio::task::spawn_blocking(move || {
                let open = others
                    .as_deref()
                    .filter(|_| round % 8 == 0)
                    .map(Process::files_open_in)
                    .unwrap_or_default();
                let unsent = left.into_iter().filter_map(|file| cache.still_unsent(file.path));
                unsent
                    .filter(|file| {
                        others.is_none()
                            || (file.written_unix_ms <= Some(began) && !open.contains(&file.path))
                    })
                    .collect()
            })
            .await?;
        }
        Ok(())
    }

    pub fn waiting_for(&self, what: String, error: Option<String>) -> Waiting {
        Waiting {
            what: format!("{what} to reach storage {}", self.definition.storage.name),
            trouble: self.fault().or(error),
        }
    }

    fn upload_errors(&self) -> Vec<String> {
        let log = fs::read(self.dir.log()).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let errors = log.lines().filter(|line| line.contains("failed to upload"));
        errors.map(|line| tool::words(&self.definition.redact(line))).collect()
    }
}
