//! Removes ended jobs: for `ranq rm`, and when they are past `--keep-jobs`.
//!
//! One commit marks the job, which is then gone for everyone. Its files and tasks follow, and a
//! scheduler that finds a mark goes on with that.

use super::{Services, credential::Credential, disk_failed};
use crate::{
    core::{
        model::{Act, Job, JobId, Refusal, Removal, Time},
        reactor,
    },
    data::Owner,
    state::State,
    store::TaskKind,
};
use futures_util::TryStreamExt;
use ranq_proto::v1::{EventKind, RemoveJobResponse};
use std::{
    collections::HashSet,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};
use tonic::{Code, Status};

const TASKS_PER_COMMIT: u32 = 500;
const RESUME_GAP: Duration = Duration::from_secs(1);
const GAP_AFTER_FAILURE: Duration = Duration::from_secs(30);

/// The removals that some task is working on.
#[derive(Clone, Default)]
pub struct UnderWay(Arc<Mutex<HashSet<JobId>>>);

struct Claim(UnderWay, JobId);

impl UnderWay {
    fn claim(&self, id: JobId) -> Option<Claim> {
        let is_free = self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(id);
        is_free.then(|| Claim(self.clone(), id))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.1);
    }
}

#[derive(Clone)]
pub(super) enum Remover {
    User(Credential),
    /// `--keep-jobs`, which is for the jobs that ended before this time.
    Age(Time),
}

fn has_run_again(id: JobId) -> Status {
    Status::failed_precondition(format!("job {id} has run again meanwhile, and is kept"))
}

impl Services {
    pub(super) async fn remove(
        &self,
        by: Remover,
        id: JobId,
        force: bool,
    ) -> Result<RemoveJobResponse, Status> {
        let remover = by.clone();
        let ended_at = move |state: &State| -> Result<_, Status> {
            let job = match &by {
                Remover::User(credential) => credential.job(state, id)?,
                Remover::Age(_) => state.job(id)?,
            };
            let running = || Refusal::not_ended(id, &format!("`ranq cancel {id}` first"));
            match (job.outcome.as_ref().ok_or_else(running)?.at, &by) {
                (at, Remover::Age(before)) if at >= *before => Err(has_run_again(id)),
                (at, _) => Ok(at),
            }
        };
        let look = ended_at.clone();
        let checked = self.engine.ask(move |state| look(state)).await?;
        let job = self.history.job(id).await?;
        if !force {
            self.check_collected(&job).await?;
        }
        let removal = Removal { user: job.user.clone(), claim_key: job.claim_key() };
        let (marked, under_way) = (removal.clone(), self.removals.clone());
        let act = Act::new(EventKind::JobRemoved, "removed").on_job(&job, None);
        let mark = move |state: &mut State| {
            if ended_at(state)? != checked {
                return Err(has_run_again(id));
            }
            reactor::on_remove(&mut state.core, id, marked.clone())?;
            if let Remover::User(credential) = &remover {
                let by = credential.user(state)?;
                reactor::on_act(&mut state.core, &by, act.clone());
            }
            Ok(under_way.claim(id))
        };
        let (claim, services) = (self.engine.ask(mark).await?, self.clone());
        // It goes on if the caller leaves.
        let finish = tokio::spawn(async move { services.finish_removal(id, removal, claim).await });
        let freed = finish.await.map_err(std::io::Error::from)??;
        Ok(RemoveJobResponse {
            freed_bytes: freed.unwrap_or(0),
            waits_for_backup: freed.is_none(),
            output_folder: job.output_root().map(|folder| folder.to_string()),
        })
    }

    async fn check_collected(&self, job: &Job) -> Result<(), Status> {
        let mut tasks = self.history.tasks(job.id, TaskKind::WithLeftFiles);
        while let Some(task) = tasks.try_next().await? {
            let is_kept = |ended| self.clock.now() - ended <= self.settings.keep_on_node;
            let attempts = task.attempts.iter().filter(|attempt| attempt.launched);
            for attempt in attempts.filter(|it| it.outcome().is_none_or(|end| is_kept(end.at))) {
                let nodes = match self.current_manifests(&job.user, attempt).await {
                    // Without its lists of files, which a backup may lack, nothing can be fetched.
                    Err(status) if status.code() == Code::NotFound => continue,
                    nodes => nodes?,
                };
                if let Some(file) = nodes.iter().flat_map(|node| &node.files).find(|it| it.on_node)
                {
                    let task = job.progress.as_ref().map(|_| format!(" --task {}", task.index));
                    let (id, task, number) = (job.id, task.unwrap_or_default(), attempt.id.number);
                    return Err(Status::failed_precondition(format!(
                        "job {id} has files on {} that were never collected; \
                         `ranq get {id}{task} --attempt {number}` fetches them, and --force loses them",
                        file.node
                    )));
                }
            }
        }
        Ok(())
    }

    /// Returns the bytes freed, or `None` if it has to wait. Each step is safe to repeat.
    async fn finish_removal(
        &self,
        id: JobId,
        removal: Removal,
        claim: Option<Claim>,
    ) -> Result<Option<u64>, Status> {
        if claim.is_none() || self.data.is_backup_running().await.map_err(disk_failed)? {
            return Ok(None);
        }
        // The files go first, since on a full disk the commits need their room.
        let owner = Owner { user: removal.user, job: Some(id), claim_key: Some(removal.claim_key) };
        let freed = self.data.remove_job(&owner).await.map_err(disk_failed)?;
        self.discard_on_nodes(id).await?;
        let mut next = Some(0);
        while let Some(from) = next {
            next = self
                .history
                .read(move |store| store.task_after(id.task(from), TASKS_PER_COMMIT))
                .await?;
            let purge = move |state: &mut State| {
                let last = next.map_or(u32::MAX, |next| next - 1);
                reactor::on_purge_tasks(&mut state.core, id, from..=last).map_err(Refusal::from)?;
                if next.is_none() {
                    reactor::on_removed(&mut state.core, id);
                }
                Ok(())
            };
            self.engine.call(purge).await?;
        }
        Ok(Some(freed))
    }

    async fn discard_on_nodes(&self, id: JobId) -> Result<(), Status> {
        let mut pages =
            self.history.tasks(id, TaskKind::WithLeftFiles).try_chunks(TASKS_PER_COMMIT as usize);
        while let Some(page) = pages.try_next().await.map_err(|failed| failed.1)? {
            let discard = move |state: &mut State| {
                for attempt in page.iter().flat_map(|task| &task.attempts) {
                    for share in &attempt.shares {
                        if share.has_left_files() {
                            reactor::on_discard(&mut state.core, &share.node, attempt.id);
                        }
                    }
                }
                Ok(())
            };
            self.engine.call(discard).await?;
        }
        Ok(())
    }

    /// Finishes the removals that a restart, a backup or a failure has held up. Never returns.
    pub async fn resume_removals(&self) {
        loop {
            let under_way = self.removals.clone();
            let waiting = self.engine.call(move |state| {
                let claim =
                    |(&id, removal): (_, &Removal)| Some((under_way.claim(id)?, removal.clone()));
                Ok(Vec::from_iter(state.tables().removals.iter().filter_map(claim)))
            });
            let mut gap = RESUME_GAP;
            for (claim, removal) in waiting.await.unwrap_or_default() {
                let id = claim.1;
                if let Err(status) = self.finish_removal(id, removal, Some(claim)).await {
                    tracing::warn!("cannot finish the removal of job {id}: {}", status.message());
                    gap = GAP_AFTER_FAILURE;
                }
            }
            tokio::time::sleep(gap).await;
        }
    }
}
