//! Frees the scheduler's disk: `ranq rm`, jobs past their time, and each user's quota. It also
//! says which jobs wait for room there.

use super::{Services, disk_failed};
use crate::{
    core::{Attempt, Job, JobId},
    data::{NO_ROOM, Owner},
    engine::store_failed,
    store::TaskKind,
};
use ranq_proto::v1::{self, JobState, RemoveJobResponse, question::Topic};
use ranq_spec::{Duration, Size};
use tonic::{Code, Status};

const LONGEST_GAP_MS: u64 = 3_600_000;
const LARGEST_UPLOAD: Size = Size(64 << 30);

#[derive(Clone, Copy)]
pub struct Retention {
    pub keep_jobs: Option<Duration>,
    pub quota: Option<Size>,
}

/// What is left of an upload's limit.
#[derive(Clone)]
pub(super) struct UploadLimit {
    bytes: u64,
    /// If that is the nearer limit.
    quota: Option<Size>,
}

impl UploadLimit {
    const WHOLE: Self = Self { bytes: LARGEST_UPLOAD.0, quota: None };
    pub const NONE: Self = Self { bytes: u64::MAX, quota: None };

    pub fn take(&mut self, bytes: u64) -> Result<(), Status> {
        self.bytes = self.bytes.checked_sub(bytes).ok_or_else(|| {
            let why = match self.quota {
                Some(quota) => {
                    format!("would go past the quota of {quota}; `ranq rm` old jobs, or")
                }
                None => format!("are more than {LARGEST_UPLOAD};"),
            };
            Status::resource_exhausted(format!(
                "the files to send {why} put large data on storage with `ranq storage upload`"
            ))
        })?;
        Ok(())
    }
}

impl Services {
    /// The files go first: if that is cut short, the job is still there to be removed again.
    pub(super) async fn remove(&self, job: Job, force: bool) -> Result<RemoveJobResponse, Status> {
        let id = job.id;
        if job.outcome.is_none() {
            return Err(Status::failed_precondition(format!(
                "job {id} has not ended; `ranq cancel {id}` first"
            )));
        }
        let tasks = self
            .engine
            .call(move |state| {
                state.store.tasks(id, TaskKind::WithLeftFiles, 0, u32::MAX).map_err(store_failed)
            })
            .await?;
        let attempts: Vec<_> = tasks.into_iter().flat_map(|task| task.attempts).collect();
        if !force {
            self.check_collected(&job, &attempts).await?;
        }
        let freed_bytes = self.data.remove_job(&Owner::of(&job)).await.map_err(disk_failed)?;
        let output_folder = job.output_root().map(|folder| folder.to_string());
        let forget = self.engine.call(move |state| {
            state.core.forget_job(id)?;
            for attempt in attempts {
                for link in
                    attempt.shares.iter().filter_map(|share| state.core.session_of(&share.node))
                {
                    drop(state.links.ask(link, Topic::Discard(attempt.id)));
                }
            }
            Ok(())
        });
        forget.await.map(|()| RemoveJobResponse { freed_bytes, output_folder })
    }

    async fn check_collected(&self, job: &Job, attempts: &[Attempt]) -> Result<(), Status> {
        let (now, keep_ms) = self
            .engine
            .call(|state| Ok((state.core.now(), state.core.settings().keep_on_node_ms)))
            .await?;
        for attempt in attempts.iter().filter(|attempt| attempt.launched) {
            if attempt.outcome.as_ref().is_some_and(|outcome| now.abs_diff(outcome.at) > keep_ms) {
                continue;
            }
            let nodes = match self.current_manifests(&job.user, attempt).await {
                // An earlier removal got as far as its lists of files.
                Err(status) if status.code() == Code::NotFound => continue,
                nodes => nodes?,
            };
            if let Some(file) = nodes.iter().flat_map(|node| &node.files).find(|file| file.on_node)
            {
                let task = job
                    .progress
                    .as_ref()
                    .map(|_| format!(" --task {}", attempt.id.task))
                    .unwrap_or_default();
                let (id, number, node) = (job.id, attempt.id.number, &file.node);
                return Err(Status::failed_precondition(format!(
                    "job {id} has files on {node} that were never collected; \
                     `ranq get {id}{task} --attempt {number}` fetches them, and --force loses them"
                )));
            }
        }
        Ok(())
    }

    /// How much more the user may upload at once. What running jobs send is never refused,
    /// since that would lose their work.
    pub(super) async fn check_quota(&self, user: &str) -> Result<UploadLimit, Status> {
        let Some(quota) = self.retention.quota else { return Ok(UploadLimit::WHOLE) };
        let used = self.data.blobs.bytes_of(user).await.map_err(disk_failed)?;
        match quota.0.checked_sub(used) {
            Some(left) if left < LARGEST_UPLOAD.0 => {
                Ok(UploadLimit { bytes: left, quota: Some(quota) })
            }
            Some(_) => Ok(UploadLimit::WHOLE),
            None => Err(Status::resource_exhausted(format!(
                "{user}'s files on the scheduler take {}, and the quota is {quota}; `ranq rm` old jobs",
                Size(used >> 10 << 10)
            ))),
        }
    }

    pub(super) fn note_wait_for_room(&self, job: &mut v1::Job) {
        self.add_wait_for_room(job.id, job.state(), job.tasks.is_some(), &mut job.reason);
    }

    /// The scheduler says this itself, so that it holds for an agent of any version.
    pub(super) fn add_wait_for_room(
        &self,
        job: JobId,
        state: JobState,
        has_tasks: bool,
        reason: &mut String,
    ) {
        // A finishing task's reason has its node's own words for this already.
        let is_said = state == JobState::Finishing && !has_tasks;
        let may_start = state == JobState::Queued || (has_tasks && state == JobState::Running);
        let what = if may_start && self.ballast.was_short() {
            "no task can start"
        } else if !is_said && !state.has_ended() && self.data.room.holds_up(job) {
            "its logs or files wait"
        } else {
            return;
        };
        let separator = if reason.is_empty() { "" } else { "; " };
        *reason += &format!("{separator}{what}, since {NO_ROOM}");
    }

    /// Never returns.
    pub async fn keep_house(&self) {
        let gap_ms = self
            .retention
            .keep_jobs
            .map_or(LONGEST_GAP_MS, |keep| keep.millis().clamp(1000, LONGEST_GAP_MS));
        loop {
            if let Err(status) =
                self.remove_expired().await.and(self.data.claims.sweep().await.map_err(disk_failed))
            {
                tracing::warn!("cannot tidy up: {}", status.message());
            }
            tokio::time::sleep(std::time::Duration::from_millis(gap_ms)).await;
        }
    }

    async fn remove_expired(&self) -> Result<(), Status> {
        let Some(keep) = self.retention.keep_jobs else { return Ok(()) };
        let expired: Vec<JobId> = self
            .engine
            .call(move |state| {
                state
                    .store
                    .jobs_ended_before(state.core.now() - keep.millis() as i64)
                    .map_err(store_failed)
            })
            .await?;
        for id in expired {
            let remove = async {
                self.remove(
                    self.engine.call(move |state| Ok(state.job(id)?.into_owned())).await?,
                    false,
                )
                .await
            };
            match remove.await {
                Ok(_) => tracing::info!("job {id} is removed, having ended more than {keep} ago"),
                Err(status) => tracing::debug!("job {id} is kept: {}", status.message()),
            }
        }
        Ok(())
    }
}
