//! Jobs' logs, in `logs/JOB/TASK.ATTEMPT/NODE_RANK/`.

use super::{Owner, Room, absent_is_empty, bytes_in, disk::BLOCK_BYTES, each_name, share_dir};
use crate::{clock::Clock, core::model::JobId, store::Store};
use cap_std::fs::Dir;
use ranq_files::{Folder, log};
use ranq_proto::{
    v1::{AttemptId, LogAppend, LogPosition, LogStream},
    without_escapes,
};
use std::{
    fs, io,
    path::{Path, PathBuf},
};

const LAST_LINES: usize = 10;
const LAST_LINES_BYTES: usize = 4096;

#[derive(Clone)]
pub struct Logs {
    pub folder: Folder,
    room: Room,
}

pub fn log_dir(id: AttemptId, node_rank: usize) -> PathBuf {
    share_dir("logs", id, node_rank)
}

/// After a restore, an attempt that the backup lacks may be made again, and must start with no log.
pub fn set_unknown_logs_aside(data: &Path, store: &dyn Store) -> anyhow::Result<()> {
    let aside = data.join(format!("logs-before-restore-{}", Clock::start().now().0));
    let list = |folder: &Path| -> io::Result<Vec<String>> {
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
        absent_is_empty(fs::read_dir(folder).and_then(|entries| entries.map(name).collect()))
    };
    for job in list(&data.join("logs"))? {
        let logs = data.join("logs").join(&job);
        for attempt in list(&logs)? {
            let Ok(id) = format!("{job}.{attempt}").parse::<AttemptId>() else { continue };
            let task = store.task(id.into())?;
            if task.is_none_or(|it| it.attempt(id.number).is_err()) {
                fs::create_dir_all(aside.join(&job))?;
                fs::rename(logs.join(&attempt), aside.join(&job).join(&attempt))?;
            }
        }
    }
    Ok(())
}

impl Logs {
    pub(super) fn new(folder: Folder, room: Room) -> Self {
        Self { folder, room }
    }

    /// Returns the bytes freed.
    pub(super) async fn remove(&self, job: JobId) -> io::Result<u64> {
        let remove = move |root: &Dir| {
            let (logs, mut freed) = (PathBuf::from(format!("logs/{job}")), 0);
            // One attempt at a time, so that a large array takes no memory.
            each_name(root, &logs, |attempt| {
                freed += bytes_in(root, &logs.join(attempt));
                absent_is_empty(root.remove_dir_all(logs.join(attempt)))
            })?;
            absent_is_empty(root.remove_dir_all(logs)).map(|()| freed)
        };
        self.folder.run(remove).await
    }

    /// Applies the appends that continue their stream, and says where each stream then ends.
    /// Without room it applies none, and the node keeps them.
    pub async fn append(
        &self,
        owner: Owner,
        path: PathBuf,
        appends: Vec<LogAppend>,
        limit: u64,
        sync: bool,
    ) -> io::Result<Vec<LogPosition>> {
        let room = self.room.clone();
        // A new stream needs a file, and perhaps its folders.
        let cost = |append: &LogAppend| {
            append.data.len() as u64 + if append.expected_end == 0 { 3 * BLOCK_BYTES } else { 0 }
        };
        self.folder
            .run(move |root| {
                let _grant = room.take(&owner, appends.iter().map(cost).sum())?;
                root.create_dir_all(&path)?;
                let dir = root.open_dir(&path)?;
                let mut logs = log::list(&dir)?;
                for LogAppend { stream, expected_end, offset, data } in appends {
                    let stream = stream.unwrap_or_default();
                    let log = logs.entry(stream).or_insert_with(|| log::Log::new(stream));
                    if log.end() == expected_end {
                        log.write(&dir, offset, &data, limit)?;
                    }
                }
                if sync {
                    log::sync(&dir)?;
                    path.ancestors()
                        .skip(1)
                        .try_for_each(|above| root.open(above.join("."))?.sync_all())?;
                }
                Ok(logs
                    .iter()
                    .map(|(&stream, log)| LogPosition { stream: Some(stream), offset: log.end() })
                    .collect())
            })
            .await
    }

    /// Empty if the stream is, or cannot be read.
    pub async fn last_lines(&self, path: PathBuf, stream: LogStream) -> Vec<String> {
        let tail = self.folder.run(move |root| {
            let dir = root.open_dir(path)?;
            log::list(&dir)?
                .get(&stream)
                .map_or(Ok(Vec::new()), |log| log.tail(&dir, LAST_LINES_BYTES))
        });
        let tail = without_escapes(&String::from_utf8_lossy(&tail.await.unwrap_or_default()));
        // Of a line that a progress bar has redrawn, only the last state was ever on screen.
        let lines = tail
            .lines()
            .filter_map(|line| line.rsplit('\r').find(|state| !state.trim().is_empty()));
        let lines: Vec<_> = lines.map(String::from).collect();
        lines[lines.len().saturating_sub(LAST_LINES)..].to_vec()
    }
}
