//! How much the scheduler keeps, and for how long: each user's quota, and jobs past their time.

use super::{Services, disk_failed, removal::Remover};
use crate::core::{
    model::{JobId, Millis},
    view::wait::NO_ROOM,
};
use ranq_proto::v1::{self, JobState};
use ranq_spec::{Duration, Size};
use tonic::Status;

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
        job: u64,
        state: JobState,
        has_tasks: bool,
        reason: &mut String,
    ) {
        // A finishing task's reason has its node's own words for this already.
        let is_said = state == JobState::Finishing && !has_tasks;
        if is_said || state.has_ended() || !self.data.room.holds_up(JobId(job)) {
            return;
        }
        let separator = if reason.is_empty() { "" } else { "; " };
        *reason += &format!("{separator}its logs or files wait, since {NO_ROOM}");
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
        let ended_before = self.clock.now() - Millis::from(keep);
        for id in self.history.read(move |store| store.jobs_ended_before(ended_before)).await? {
            match self.remove(Remover::Age(ended_before), id, false).await {
                Ok(_) => tracing::info!("job {id} is removed, having ended more than {keep} ago"),
                Err(status) => tracing::debug!("job {id} is kept: {}", status.message()),
            }
        }
        Ok(())
    }
}
