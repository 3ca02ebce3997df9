//! The head of the queue, for the overview: what runs, and what is likely to start next.

use super::{
    PageRequest,
    answer::{self, Answer},
};
use ranq_proto::v1::{Job, JobState, ListJobsRequest, WaitCause};
use serde_json::json;
use std::cmp::Reverse;
use tonic::Status;

const ROWS: usize = 10;
/// Queued jobs get this many of the rows, however many jobs run.
const ROWS_FOR_QUEUED: usize = 3;

fn active(before: u64, limit: usize) -> ListJobsRequest {
    ListJobsRequest { only_active: true, before, limit: limit as u32, ..Default::default() }
}

fn head_of(mut jobs: Vec<Job>) -> Vec<Job> {
    jobs.sort_by_key(|job| job.id);
    jobs.dedup_by_key(|job| job.id);
    let (mut queued, mut head): (Vec<_>, Vec<_>) =
        jobs.into_iter().partition(|job| job.state() == JobState::Queued);
    let cannot_start = |job: &Job| {
        use WaitCause::{Dependency, Held, Maintenance, NoSuchNodes, NotAllowed, OverUserLimit};
        matches!(
            job.wait_cause(),
            Dependency | Held | Maintenance | NoSuchNodes | NotAllowed | OverUserLimit
        )
    };
    queued.sort_by_key(|job| (cannot_start(job), Reverse(job.priority)));
    head.truncate(ROWS - queued.len().min(ROWS_FOR_QUEUED));
    head.extend(queued.into_iter().take(ROWS - head.len()));
    head
}

impl PageRequest<'_> {
    pub(super) async fn queue(&self) -> Answer {
        let newest = self.list(active(0, 0)).await?;
        let (mut jobs, has_more) = (newest.jobs, newest.next_before > 0);
        let count = jobs.len();
        let queued = jobs.iter().filter(|job| job.state() == JobState::Queued).count();
        if has_more {
            let states = vec![JobState::Running.into()];
            let running = ListJobsRequest { states, ..active(newest.next_before, 0) };
            jobs.extend(self.list(running).await?.jobs);
            jobs.extend(self.oldest_active(newest.next_before).await?);
        }
        let jobs = head_of(jobs);
        answer::json(
            &json!({"jobs": jobs, "active": count, "queued": queued, "has_more": has_more}),
        )
    }

    /// Lists run from the newest, so this bisects for the id at which their last page starts.
    async fn oldest_active(&self, below: u64) -> Result<Vec<Job>, Status> {
        let (mut fits, mut too_many, mut oldest) = (1, below + 1, Vec::new());
        while fits + 1 < too_many {
            let middle = fits.midpoint(too_many);
            let page = self.list(active(middle, 10 * ROWS)).await?;
            match page.next_before {
                0 => (fits, oldest) = (middle, page.jobs),
                _ => too_many = middle,
            }
        }
        Ok(oldest)
    }
}
