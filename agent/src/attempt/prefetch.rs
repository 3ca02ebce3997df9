//! Gathers the files that a task's next attempt is likely to need here: from the scheduler and the
//! other nodes while a lost node's lease runs out, and from the folder of an attempt that has just failed.
//!
//! They wait in `jobs/JOB.TASK.prefetched`, named by their digests, as a download leaves them. So
//! the next attempt only moves that folder into its own, and downloads what is still missing.

use super::{
    listing::place_of,
    record::Record,
    restored::Restored,
    setup,
    supply::{Stock, Supply, blobs_of, total_bytes},
};
use crate::{container::Runtime, node::Node, state_dir::StateDir, supervisor::WORK};
use anyhow::{Result, anyhow, ensure};
use cap_std::fs::{Dir, MetadataExt};
use ranq_files::{
    BlobStore, Folder, Remote, STAGING, blob_of, blob_of_reader, open_regular, path_of,
};
use ranq_proto::v1::{Assignment, AttemptId, Blob, File};
use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::{DirBuilderExt, MetadataExt as _},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};
use tokio::{
    sync::oneshot,
    task::{JoinHandle, spawn_blocking},
};

const EXTENSION: &str = "prefetched";
/// Less than this is downloaded in a moment.
const LEAST_BYTES: u64 = 4 << 20;
/// The jobs that run here need their disk more.
const SPARE_BYTES: u64 = 1 << 30;
const PREFETCH_LIFE: Duration = Duration::from_secs(600);
/// A retry follows within this time, or there is none.
const CARRY_OVER_LIFE: Duration = Duration::from_secs(90);

/// By job and task.
#[derive(Default)]
pub struct Prefetches(Mutex<BTreeMap<(u64, u32), Prefetch>>);

struct Prefetch {
    dir: PathBuf,
    expires_at: Instant,
    download: Option<JoinHandle<()>>,
}

impl Drop for Prefetch {
    fn drop(&mut self) {
        self.download.iter().for_each(JoinHandle::abort);
        // It moves first, since the task's next prefetch may begin at once.
        let aside = self.dir.with_extension(format!("{:x}.{EXTENSION}", crate::clock::boot_ms()));
        if fs::rename(&self.dir, &aside).is_ok() {
            std::thread::spawn(move || fs::remove_dir_all(aside));
        }
    }
}

impl Prefetches {
    /// An earlier agent's files are not trusted, since a power cut may have damaged them.
    pub fn remove_all(state: &StateDir) {
        for entry in fs::read_dir(state.jobs()).into_iter().flatten().flatten() {
            if entry.path().extension().is_some_and(|it| it == EXTENSION) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }

    fn all(&self) -> MutexGuard<'_, BTreeMap<(u64, u32), Prefetch>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn remove_expired(&self) {
        self.all().retain(|_, prefetch| Instant::now() < prefetch.expires_at);
    }

    /// As in `Question.discard`.
    pub fn discard(&self, id: AttemptId) {
        self.all().retain(|&(job, _), _| id.job != 0 && id.job != job);
    }

    fn open(&self, record: &Record, (uid, gid): (u32, u32), life: Duration) -> io::Result<Folder> {
        let (mut all, expires_at) = (self.all(), Instant::now() + life);
        let dir = record.task_dir.with_added_extension(EXTENSION);
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let entry = all.entry((record.id.job, record.id.task));
        let prefetch = entry.or_insert_with(|| Prefetch { dir, expires_at, download: None });
        prefetch.expires_at = prefetch.expires_at.max(expires_at);
        std::os::unix::fs::chown(&prefetch.dir, Some(uid), Some(gid))?;
        Ok(Folder::open(&prefetch.dir)?.as_account(uid, gid))
    }

    /// Returns once the downloads have begun.
    pub async fn start(&self, node: &Arc<Node>, wanted: Assignment) -> Result<()> {
        let id = wanted.id.unwrap_or_default();
        let (serving, ended) = oneshot::channel::<()>();
        let mut supply = Supply::open(&wanted, async { drop(ended.await) });
        tokio::spawn(pull_image(node.clone(), wanted.clone()));
        let remote = Remote::new(node.data.clone(), id.job);
        let sent = match &wanted.inputs {
            Some(inputs) => remote.download_manifest(inputs).await?.files,
            None => Vec::new(),
        };
        let mut saved = match wanted.restore_outputs {
            true => Restored::download(node, id).await?.files,
            false => Vec::new(),
        };
        let running =
            Record::new(&node.state, AttemptId { number: id.number.saturating_sub(1), ..id });
        let running = running.folder().ok();
        let mut here = Vec::new();
        if let Some(running) = &running {
            // These come with `carry_over`, or with the attempt's own download if the guess is wrong.
            let sort = move |dir: &Dir| {
                Ok(saved.into_iter().partition(|file| looks_like(dir, &place_of(file), file)))
            };
            (here, saved) = running.run(sort).await?;
            here.iter_mut().for_each(|it: &mut File| {
                it.path = place_of(it).into_os_string().into_encoded_bytes()
            });
        }
        let blobs = blobs_of(sent.iter().chain(&saved));
        let bytes = total_bytes(&blobs);
        if bytes < LEAST_BYTES {
            return Ok(());
        }
        let disk = rustix::fs::statvfs(node.state.jobs())?;
        let free_bytes = disk.f_bavail.saturating_mul(disk.f_frsize);
        ensure!(free_bytes >= bytes.saturating_add(SPARE_BYTES), "the disk is too full");
        let run_as = setup::account(node, &wanted).await?;
        let folder =
            self.open(&Record::new(&node.state, id), (run_as.uid, run_as.gid), PREFETCH_LIFE)?;
        let (staging, shelf) =
            (BlobStore::staging(folder.clone(), "."), node.fetched.shelf(&wanted, &run_as));
        supply.offer(|| {
            let stock = Stock::new(staging.clone(), &blobs);
            running.iter().fold(stock, |stock, home| stock.with_files(home.clone(), &here))
        });
        let download = tokio::spawn(async move {
            if let Some(running) = running {
                let _ = spawn_blocking(move || copy_sent_files(&running, &folder, &sent)).await;
            }
            match supply.stage(&remote, &shelf, blobs, &staging).await {
                Ok(()) => tracing::info!("has fetched the files for attempt {id} ahead"),
                Err(error) => {
                    tracing::warn!("cannot fetch the files for attempt {id} ahead: {error}")
                }
            }
            // The other nodes can take its files for as long as it keeps them.
            drop(supply);
            let _serving = serving;
            std::future::pending().await
        });
        let superseded = match self.all().get_mut(&(id.job, id.task)) {
            Some(prefetch) => prefetch.download.replace(download),
            None => Some(download),
        };
        superseded.iter().for_each(JoinHandle::abort);
        Ok(())
    }

    /// Keeps the files of an attempt whose processes are gone, and whose folder is to be removed.
    pub(super) async fn carry_over(&self, record: &Record, files: Vec<File>) -> io::Result<()> {
        if total_bytes(&blobs_of(&files)) < LEAST_BYTES {
            return Ok(());
        }
        let owner = fs::symlink_metadata(record.job_dir())?;
        let to = self.open(record, (owner.uid(), owner.gid()), CARRY_OVER_LIFE)?;
        let link = move |from: &Dir| {
            for file in files.iter().filter(|it| blob_of(it).is_some() && it.extents.is_empty()) {
                // A file that has another name could still be changed through that one.
                if from.symlink_metadata(place_of(file)).is_ok_and(|it| it.nlink() == 1) {
                    let _ = to.enter(|to| from.hard_link(place_of(file), to, &file.sha256));
                }
            }
            Ok(())
        };
        record.folder()?.run(link).await
    }

    /// Moves what there is into the folder of an attempt that starts.
    pub(super) async fn hand_to(&self, record: &Record) {
        let Some(mut prefetch) = self.all().remove(&(record.id.job, record.id.task)) else {
            return;
        };
        if let Some(download) = prefetch.download.take() {
            download.abort();
            let _ = download.await;
        }
        let _ = fs::rename(&prefetch.dir, record.job_dir().join(STAGING));
    }
}

fn looks_like(dir: &Dir, path: &Path, file: &File) -> bool {
    let stamp = dir.symlink_metadata(path).map(|there| super::listing::Stamp::of(&there));
    stamp.is_ok_and(|it| (it.size, it.modified_unix_ns) == (file.size, file.modified_unix_ns))
}

/// The job is running and may change them, so each copy is checked.
fn copy_sent_files(running: &Folder, to: &Folder, sent: &[File]) {
    let copy = |from: &Dir, to: &Dir, file: &File, blob: Blob| {
        let (path, part) = (Path::new(WORK).join(path_of(&file.path)), "copy.tmp");
        if from.symlink_metadata(&path)?.len() == blob.size {
            io::copy(&mut open_regular(from, path)?, &mut to.create(part)?.into_std())?;
            if blob_of_reader(open_regular(to, part)?)? == blob {
                to.rename(part, to, &blob.sha256)?;
            }
        }
        io::Result::Ok(())
    };
    for (file, blob) in sent.iter().filter_map(|file| Some((file, blob_of(file)?))) {
        let _ = running.enter(|from| to.enter(|to| copy(from, to, file, blob)));
    }
}

/// The attempt's own pull waits for this one, and then finds the image.
async fn pull_image(node: Arc<Node>, wanted: Assignment) -> Result<()> {
    let Some(container) = wanted.container else { return Ok(()) };
    let wanted = container.image.unwrap_or_default();
    let image = wanted.name.parse().map_err(|why: String| anyhow!(why))?;
    if !matches!(image, ranq_spec::Image::File(_)) {
        let runtime = Runtime::find(&wanted.runtime, &image, container.host_mpirun).await?;
        node.images.fetch(&runtime, &wanted, &Default::default()).await?;
    }
    Ok(())
}
