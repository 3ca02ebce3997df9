//! How much each user has submitted that has not ended, and so is held in memory.

use super::{Job, JobId, Refusal};
use ranq_spec::Size;
use std::collections::BTreeMap;

const MOST_JOBS: usize = 250_000;
const MOST_BYTES: usize = 512 << 20;

#[derive(Default)]
pub(super) struct Backlogs(BTreeMap<String, Backlog>);

#[derive(Default)]
struct Backlog {
    weights: BTreeMap<JobId, usize>,
    bytes: usize,
}

fn weight(job: &Job) -> usize {
    job.spec.json_bytes() + job.files.iter().map(String::len).sum::<usize>()
}

impl Backlogs {
    pub fn admit(&mut self, job: &Job) -> Result<(), Refusal> {
        let (user, weight) = (&job.user, weight(job));
        let (jobs, bytes) = self.0.get(user).map_or((0, 0), |own| (own.weights.len(), own.bytes));
        if jobs >= MOST_JOBS {
            return Err(Refusal::NotNow(format!(
                "{user} has {MOST_JOBS} jobs that have not ended, which is the limit; \
                 wait, cancel some, or make them one job with an `array`"
            )));
        } else if bytes + weight > MOST_BYTES {
            return Err(Refusal::NotNow(format!(
                "{user}'s jobs that have not ended would be more than {} of text; \
                 wait, cancel some, or `send` their data as files",
                Size(MOST_BYTES as u64)
            )));
        }
        self.insert(job, weight);
        Ok(())
    }

    /// A job that was acknowledged stays, whatever the limits are now.
    pub fn restore(&mut self, job: &Job) {
        self.insert(job, weight(job));
    }

    fn insert(&mut self, job: &Job, weight: usize) {
        let own = self.0.entry(job.user.clone()).or_default();
        own.bytes += weight;
        own.bytes -= own.weights.insert(job.id, weight).unwrap_or(0);
    }

    pub fn remove(&mut self, job: &Job) {
        if let Some(own) = self.0.get_mut(&job.user) {
            own.bytes -= own.weights.remove(&job.id).unwrap_or(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        core::{Core, Settings, Snapshot, Submission},
        vault::Vault,
    };

    #[test]
    fn a_user_has_only_so_many_jobs() {
        let job = |id, user: &str| Job { id, user: user.into(), ..Job::default() };
        let (mut backlogs, mut next) = (Backlogs::default(), job(1, "ada"));
        while next.id < MOST_JOBS as JobId {
            backlogs.insert(&next, 1);
            next.id += 1;
        }
        backlogs.admit(&next).unwrap();
        next.id += 1;
        assert!(backlogs.admit(&next).unwrap_err().to_string().contains("with an `array`"));
        backlogs.admit(&job(next.id + 1, "bob")).unwrap();
        backlogs.remove(&job(1, "ada"));
        backlogs.admit(&next).unwrap();
    }

    #[test]
    fn large_jobs_count_until_they_end_and_across_a_restart() {
        let settings = Settings {
            lease_ms: 1,
            log_limit_bytes: 1,
            work_limit_bytes: 1,
            keep_on_node_ms: 1,
            vault: Vault::new(&"00".repeat(32)).unwrap(),
        };
        let submit = |core: &mut Core| {
            // Zeroed pages take no memory.
            let files = vec![String::from_utf8(vec![0; MOST_BYTES / 2 - 4096]).unwrap()];
            core.submit(Submission { user: "ada".into(), files, ..Submission::default() })
        };
        let mut core = Core::restore(settings.clone(), Snapshot::default(), 0);
        core.add_user("ada", false, None).unwrap();
        assert_eq!([submit(&mut core), submit(&mut core)], [Ok(1), Ok(2)]);
        let mut core = Core::restore(settings, core.state, 0);
        assert!(submit(&mut core).unwrap_err().to_string().contains("512MiB of text"));
        core.cancel(1, "ada");
        assert_eq!(submit(&mut core), Ok(3));
    }
}
