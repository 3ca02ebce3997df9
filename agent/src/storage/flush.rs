//! Keeps a volume's caches from hiding anything: what others wrote, or what has yet to be uploaded.

use super::{
    POLL, Volume,
    cache::{Cache, Unsent},
    rclone,
};
use crate::{process::Process, tool};
use anyhow::Result;
use ranq_spec::Mounter;
use std::{
    collections::{HashMap, HashSet},
    fs,
    path::PathBuf,
    time::Duration,
};
use tokio::{sync::watch, time::sleep};

const SETTLING: Duration = Duration::from_millis(500);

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

    pub async fn unsent(&self, path: &str) -> Result<Vec<Unsent>> {
        let (cache, path) = (Cache::of(&self.dir), path.to_owned());
        Ok(tokio::task::spawn_blocking(move || {
            cache.map_or(Ok(Vec::new()), |cache| cache.unsent(&path))
        })
        .await??)
    }

    /// Returns once what has been written beneath `path` is on the server. `earlier` was unsent
    /// before the caller began, and is not its business unless it has changed.
    pub async fn flush(
        &self,
        path: &str,
        earlier: &[Unsent],
        waiting: &watch::Sender<Waiting>,
    ) -> Result<()> {
        let Some(cache) = Cache::of(&self.dir) else { return Ok(()) };
        let mut left = self.unsent(path).await?;
        if !left.is_empty() {
            // The kernel tells rclone of a close a moment later, and only then does a record change.
            sleep(SETTLING).await;
            let earlier: HashSet<_> =
                earlier.iter().filter(|file| file.version.is_some()).collect();
            left = self
                .unsent(path)
                .await?
                .into_iter()
                .filter(|file| !earlier.contains(file))
                .collect();
        }
        let mut versions = HashMap::<PathBuf, HashSet<String>>::new();
        for round in 1u32.. {
            if left.is_empty() {
                break;
            }
            waiting.send_replace(
                self.waiting_for(ranq_proto::count(left.len(), "file"), self.upload_error(&left)),
            );
            sleep((POLL * round).min(POLL * 25)).await;
            let (others, cache) = (self.views_of_others(), cache.clone());
            let has_others = others.is_some();
            left = tokio::task::spawn_blocking(move || {
                let open = others
                    .as_deref()
                    .filter(|_| round % 8 == 0)
                    .map(Process::files_open_in)
                    .unwrap_or_default();
                left.into_iter()
                    .filter(|file| !open.contains(&file.path))
                    .filter_map(|file| cache.still_unsent(file.path))
                    .collect()
            })
            .await?;
            // A file that another job holds open, or writes again and again, may be dirty for a week.
            left.retain(|file: &Unsent| {
                let seen = versions.entry(file.path.clone()).or_default();
                seen.extend(file.version.clone());
                !has_others || seen.len() < 3
            });
        }
        Ok(())
    }

    pub fn waiting_for(&self, what: String, error: Option<String>) -> Waiting {
        Waiting {
            what: format!("{what} to reach storage {}", self.definition.storage.name),
            trouble: self.fault().or(error),
        }
    }

    /// Of a file that has failed more than once.
    fn upload_error(&self, files: &[Unsent]) -> Option<String> {
        let log = tool::tail(&fs::File::open(self.dir.log()).ok()?);
        let is_ours = |line: &&str| {
            files
                .iter()
                .take(100)
                .any(|file| line.contains(&format!("{}: vfs cache", file.path.display())))
        };
        let error = log
            .lines()
            .filter(|line| line.contains("failed to upload") && !line.contains("try #1,"))
            .rfind(is_ours)?;
        Some(tool::words(&self.definition.redact(error)))
    }
}
