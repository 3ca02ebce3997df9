//! How much each user has submitted that has not ended, and so is held in memory.

use crate::core::model::{Job, JobId, Refusal};
use ranq_spec::Size;
use std::collections::BTreeMap;

const MOST_JOBS: usize = 250_000;
const MOST_BYTES: usize = 512 << 20;

#[derive(Default)]
pub struct Backlogs(BTreeMap<String, Backlog>);

#[derive(Default)]
struct Backlog {
    weights: BTreeMap<JobId, usize>,
    bytes: usize,
}

fn weight(job: &Job) -> usize {
    let private_env = job.private_env.as_ref().map_or(0, |sealed| sealed.stored_bytes());
    job.spec.json_bytes() + private_env + job.files.iter().map(String::len).sum::<usize>()
}

fn too_much_text(user: &str) -> Refusal {
    Refusal::NotNow(format!(
        "{user}'s jobs that have not ended would be more than {} of text; \
         wait, cancel some, or `send` their data as files",
        Size(MOST_BYTES as u64)
    ))
}

impl Backlogs {
    /// Whether the user may have these jobs too.
    pub fn admit(&self, user: &str, more: &[Job]) -> Result<(), Refusal> {
        let (jobs, bytes) = self.0.get(user).map_or((0, 0), |own| (own.weights.len(), own.bytes));
        if jobs + more.len() > MOST_JOBS {
            Err(Refusal::NotNow(format!(
                "{user} may have {MOST_JOBS} jobs that have not ended, which is the limit; \
                 wait, cancel some, or make them one job with an `array`"
            )))
        } else if bytes + more.iter().map(weight).sum::<usize>() > MOST_BYTES {
            Err(too_much_text(user))
        } else {
            Ok(())
        }
    }

    /// Whether a job may be changed so.
    pub fn admit_growth(&self, old: &Job, new: &Job) -> Result<(), Refusal> {
        let bytes = self.0.get(&old.user).map_or(0, |own| own.bytes);
        let is_within = bytes + weight(new).saturating_sub(weight(old)) <= MOST_BYTES;
        if is_within { Ok(()) } else { Err(too_much_text(&old.user)) }
    }

    pub fn jobs_of(&self, user: &str, before: JobId) -> impl DoubleEndedIterator<Item = JobId> {
        self.0
            .get(user)
            .into_iter()
            .flat_map(move |own| own.weights.range(..before))
            .map(|(id, _)| *id)
    }

    pub(super) fn insert(&mut self, job: &Job) {
        let (own, weight) = (self.0.entry(job.user.clone()).or_default(), weight(job));
        own.bytes += weight;
        own.bytes -= own.weights.insert(job.id, weight).unwrap_or(0);
    }

    /// Returns whether it was there.
    pub(super) fn remove(&mut self, job: &Job) -> bool {
        let Some(own) = self.0.get_mut(&job.user) else { return false };
        own.weights.remove(&job.id).inspect(|weight| own.bytes -= weight).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_has_only_so_many_jobs() {
        let job = |id| Job { id: JobId(id), user: "ada".into(), ..Job::default() };
        let weights = (1..MOST_JOBS as u64).map(|id| (JobId(id), 0)).collect();
        let mut backlogs = Backlogs([("ada".into(), Backlog { weights, bytes: 0 })].into());
        let two = [job(0), job(0)];
        backlogs.admit("ada", &two[..1]).unwrap();
        assert!(backlogs.admit("ada", &two).unwrap_err().to_string().contains("with an `array`"));
        backlogs.admit("bob", &two).unwrap();
        backlogs.remove(&job(1));
        backlogs.admit("ada", &two).unwrap();
    }

    #[test]
    fn large_jobs_count_until_they_end() {
        // Zeroed pages take no memory.
        let files = vec![String::from_utf8(vec![0; MOST_BYTES / 2 + 4096]).unwrap()];
        let (mut backlogs, large) = (Backlogs::default(), [Job { files, ..Job::default() }]);
        backlogs.admit("", &large).unwrap();
        backlogs.insert(&large[0]);
        assert!(backlogs.admit("", &large).unwrap_err().to_string().contains("512MiB of text"));
        backlogs.remove(&large[0]);
        backlogs.admit("", &large).unwrap();
    }
}
