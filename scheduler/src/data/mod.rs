//! What the scheduler keeps on disk for jobs, outside the database, and the room for it.
//!
//! Nothing here waits for the engine. Every write first asks `room`, and no deletion does.

mod backup_lock;
mod ballast;
mod blobs;
mod claims;
mod disk;
mod logs;
pub mod outputs;
mod retrieved;
mod room;

pub use backup_lock::hold_for_backup;
pub use ballast::Ballast;
pub use logs::{log_dir, set_unknown_logs_aside};
pub use room::Room;

use crate::core::model::{Job, JobId};
use blobs::Blobs;
use cap_std::fs::Dir;
use claims::Claims;
use logs::Logs;
use ranq_files::{Folder, walk};
use ranq_proto::v1::{AttemptId, Blob, Manifest};
use retrieved::Retrieved;
use std::{
    io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

#[derive(Clone)]
pub struct Data {
    pub logs: Logs,
    pub blobs: Blobs,
    pub claims: Claims,
    pub retrieved: Retrieved,
    pub room: Room,
    path: PathBuf,
}

/// Whom a write is for.
#[derive(Clone)]
pub struct Owner {
    pub user: String,
    /// `None` for the files of a job that is not submitted yet.
    pub job: Option<JobId>,
    /// `None` if nothing is to be claimed.
    pub claim_key: Option<String>,
}

impl Owner {
    pub fn of(job: &Job) -> Self {
        Self { user: job.user.clone(), job: Some(job.id), claim_key: Some(job.claim_key()) }
    }

    pub fn user(user: String) -> Self {
        Self { user, job: None, claim_key: None }
    }

    /// Its claims lie within the job's, and so go with those at the latest.
    pub fn for_save_point(&self, task: u32, claim: &str) -> Self {
        let claim_key = self.claim_key.as_ref().map(|job| format!("{job}/task-{task}/{claim}"));
        Self { claim_key, ..self.clone() }
    }
}

impl Data {
    /// Call it after the first commit: the folder of claims shows that a cluster has lived here.
    pub fn open(path: &Path, has_quota: bool) -> io::Result<Self> {
        let (folder, room) = (Folder::open(path)?, Room::new(path.into()));
        backup_lock::create(path)?;
        let blobs = Blobs::new(folder.clone(), room.clone(), has_quota);
        Ok(Self {
            logs: Logs::new(folder.clone(), room.clone()),
            claims: Claims::open(folder.clone(), room.clone(), blobs.clone())?,
            retrieved: Retrieved::new(folder),
            blobs,
            room,
            path: path.into(),
        })
    }

    /// While this is true, no file of a removed job may be deleted.
    pub async fn is_backup_running(&self) -> io::Result<bool> {
        let path = self.path.clone();
        tokio::task::spawn_blocking(move || backup_lock::is_backup_running(&path)).await?
    }

    /// Deletes a job's logs, and the blobs and partial uploads that no other job needs. Returns
    /// the bytes freed.
    ///
    /// It needs no free space, and a repeat finishes what a crash or an error cut short. It holds
    /// up no other user, and this user's uploads only for one list of claims at a time.
    pub async fn remove_job(&self, owner: &Owner) -> io::Result<u64> {
        let mut freed = self.claims.release(owner).await?;
        if let Some(job) = owner.job {
            self.retrieved.remove(job).await?;
            freed += self.logs.remove(job).await?;
        }
        self.room.forget(owner, freed);
        Ok(freed)
    }

    /// Deletes the blobs that only a save point needed.
    pub async fn free(&self, save_point: &Owner) -> io::Result<()> {
        self.claims.release(save_point).await.map(|freed| self.room.give_back(save_point, freed))
    }

    /// Stores a manifest that the scheduler has made. It goes when its job does.
    pub async fn write_manifest(&self, owner: &Owner, manifest: &Manifest) -> io::Result<Blob> {
        let blob = ranq_files::blob_of_manifest(manifest);
        self.claims.add(owner, std::slice::from_ref(&blob)).await?;
        if !self.blobs.missing_or_damaged(&owner.user, vec![blob.clone()]).await?.is_empty() {
            self.blobs.writer(owner).write_manifest(manifest).await?;
        }
        Ok(blob)
    }
}

fn share_dir(root: &str, id: AttemptId, node_rank: usize) -> PathBuf {
    format!("{root}/{}/{}.{}/{node_rank}", id.job, id.task, id.number).into()
}

fn bytes_in(root: &Dir, folder: &Path) -> u64 {
    let found = walk(root, folder, &mut Vec::new());
    found.iter().filter(|found| found.metadata.is_file()).map(|file| file.metadata.len()).sum()
}

/// Visits the names in a folder without holding them all. A folder that is absent has none.
fn each_name(
    root: &Dir,
    folder: &Path,
    mut visit: impl FnMut(&str) -> io::Result<()>,
) -> io::Result<()> {
    let Some(mut entries) = absent_is_empty(root.read_dir(folder).map(Some))? else {
        return Ok(());
    };
    entries.try_for_each(|entry| visit(&entry?.file_name().to_string_lossy()))
}

pub fn absent_is_empty<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        other => other,
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
