//! Whether other jobs let a job, or one of its tasks, start.

use crate::core::{
    model::{Job, JobId},
    tables::Tables,
};

/// How a task stands with its partners: those of its index in the jobs of `after_each`.
#[derive(Clone, Copy, PartialEq)]
pub enum Partners {
    Passed,
    Awaited,
    FailedIn(JobId),
}

pub fn partners(t: &Tables, job: &Job, index: u32) -> Partners {
    let ended = job.ruled_out.iter().map(|(&other, tasks)| (other, Some(!tasks.contains(index))));
    let open =
        job.paired_with().map(|id| (id, t.jobs.find(id).and_then(|it| it.has_passed(index))));
    let mut standing = Partners::Passed;
    for (other, has_passed) in ended.chain(open) {
        match has_passed {
            Some(false) => return Partners::FailedIn(other),
            Some(true) => {}
            None => standing = Partners::Awaited,
        }
    }
    standing
}

/// The job that a `singleton` must wait for now. It is the nearest before it, so that the end of
/// one in a long line wakes only the next.
pub fn namesake_in_the_way(t: &Tables, job: &Job) -> Option<JobId> {
    if !job.spec.singleton {
        return None;
    }
    let earlier = t.jobs.namesakes(job, JobId(0)..job.id).next_back();
    // A later one may have gone ahead while this one had ended.
    let later = || {
        let mut all = t.jobs.namesakes(job, job.id..JobId::MAX).take_while(|_| job.was_retried);
        all.find(|other| other.id != job.id && other.behind.is_none() && other.spec.singleton)
    };
    earlier.or_else(later).map(|other| other.id)
}
