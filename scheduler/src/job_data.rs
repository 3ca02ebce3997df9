//! Where logs and blobs lie: `logs/JOB/TASK.ATTEMPT/NODE_RANK/` and `blobs/USER/`.
//! An empty file `retrieved/JOB/TASK.ATTEMPT/NODE_RANK/SHA256.SIZE` names each manifest that a
//! node has sent since its attempt ended.

use crate::{
    claims::absent_is_empty,
    core::JobId,
    engine::Clock,
    store::{Store, TaskKind},
};
use cap_std::fs::Dir;
use ranq_files::{BlobStore, Folder, log, walk};
use ranq_proto::v1::{AttemptId, Blob, LogAppend, LogPosition, LogStream};
use std::{
    fs, io,
    path::{Path, PathBuf},
};

pub const BLOBS: &str = "blobs";
const LAST_LINES: usize = 10;
const LAST_LINES_BYTES: usize = 4096;

#[derive(Clone)]
pub struct JobData(pub Folder);

pub fn log_dir(id: AttemptId, node_rank: usize) -> PathBuf {
    share_dir("logs", id, node_rank)
}

fn share_dir(root: &str, id: AttemptId, node_rank: usize) -> PathBuf {
    format!("{root}/{}/{}.{}/{node_rank}", id.job, id.task, id.number).into()
}

fn bytes_in(root: &Dir, folder: &Path) -> u64 {
    let found = walk(root, folder, &mut Vec::new());
    found.iter().filter(|found| found.metadata.is_file()).map(|file| file.metadata.len()).sum()
}

/// After a restore, an attempt that the backup lacks may be made again, and must start with no log.
pub fn set_unknown_logs_aside(data: &Path, store: &dyn Store) -> anyhow::Result<()> {
    let aside = data.join(format!("logs-before-restore-{}", Clock::start().now()));
    let list = |folder: &Path| -> io::Result<Vec<String>> {
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
        absent_is_empty(fs::read_dir(folder).and_then(|entries| entries.map(name).collect()))
    };
    for job in list(&data.join("logs"))? {
        let logs = data.join("logs").join(&job);
        for attempt in list(&logs)? {
            let Ok(id) = format!("{job}.{attempt}").parse::<AttemptId>() else { continue };
            let task = store.tasks(id.job, TaskKind::Any, id.task, 1)?.pop();
            if !task.is_some_and(|it| it.index == id.task && it.get_attempt(id.number).is_ok()) {
                fs::create_dir_all(aside.join(&job))?;
                fs::rename(logs.join(&attempt), aside.join(&job).join(&attempt))?;
            }
        }
    }
    Ok(())
}

impl JobData {
    pub fn blobs(&self, user: &str) -> BlobStore {
        BlobStore::durable(self.0.clone(), Path::new(BLOBS).join(user))
    }

    pub async fn blob_bytes(&self, user: &str) -> io::Result<u64> {
        let blobs = Path::new(BLOBS).join(user);
        self.0.run(move |root| Ok(bytes_in(root, &blobs))).await
    }

    /// All but its blobs. Returns the bytes freed.
    pub async fn remove_job(&self, job: JobId) -> io::Result<u64> {
        self.0
            .run(move |root| {
                let logs = PathBuf::from(format!("logs/{job}"));
                let freed = bytes_in(root, &logs);
                absent_is_empty(root.remove_dir_all(format!("retrieved/{job}")))?;
                absent_is_empty(root.remove_dir_all(logs)).map(|()| freed)
            })
            .await
    }

    pub async fn note_retrieved(
        &self,
        id: AttemptId,
        node_rank: usize,
        manifest: Blob,
    ) -> io::Result<()> {
        ranq_files::check_blob(&manifest)?;
        let (dir, name) = (
            share_dir("retrieved", id, node_rank),
            format!("{}.{}", manifest.sha256, manifest.size),
        );
        self.0
            .run(move |root| {
                root.create_dir_all(&dir).and_then(|()| root.write(dir.join(name), ""))
            })
            .await
    }

    pub async fn retrieved(&self, id: AttemptId, node_rank: usize) -> io::Result<Vec<Blob>> {
        let parse = |name: std::ffi::OsString| {
            let (sha256, size) = name.to_str()?.split_once('.')?;
            Some(Blob { sha256: sha256.into(), size: size.parse().ok()? })
        };
        let dir = share_dir("retrieved", id, node_rank);
        self.0
            .run(move |root| {
                Ok(root
                    .read_dir(dir)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .filter_map(|entry| parse(entry.file_name()))
                    .collect())
            })
            .await
    }

    /// Applies the appends that continue their stream, and says where each stream then ends.
    pub async fn append_logs(
        &self,
        path: PathBuf,
        appends: Vec<LogAppend>,
        limit: u64,
        sync: bool,
    ) -> io::Result<Vec<LogPosition>> {
        self.0
            .run(move |root| {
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
        let tail = self.0.run(move |root| {
            let dir = root.open_dir(path)?;
            log::list(&dir)?
                .get(&stream)
                .map_or(Ok(Vec::new()), |log| log.tail(&dir, LAST_LINES_BYTES))
        });
        let tail = String::from_utf8_lossy(&tail.await.unwrap_or_default()).into_owned();
        // Of a line that a progress bar has redrawn, only the last state was ever on screen.
        let lines = tail
            .lines()
            .filter_map(|line| line.rsplit('\r').find(|state| !state.trim().is_empty()));
        let lines: Vec<_> = lines.map(String::from).collect();
        lines[lines.len().saturating_sub(LAST_LINES)..].to_vec()
    }
}
