//! Each pool's jobs: how many there are, how long they wait, and how much of their work is unsaved.

use crate::{
    core::{
        model::{Job, JobId, Millis, Time},
        tables::Tables,
    },
    engine::Engine,
};
use ranq_monitor::{Durations, Sheet};
use ranq_proto::{v1::JobState, word};
use std::{cmp::Reverse, collections::BTreeMap};
use tonic::Status;

const JOBS_AT_ONCE: usize = 1024;
/// Only this many of a pool's jobs get a series of their own.
const MOST_SAVE_POINTS: usize = 50;

pub struct Census {
    pools: BTreeMap<String, Tally>,
    ended: [(JobState, u64); 3],
}

#[derive(Default)]
struct Tally {
    queued: u64,
    active: u64,
    longest_wait: Millis,
    /// The jobs with unsaved work, each with the age of its save point.
    unsaved: Vec<(Millis, JobId)>,
}

pub async fn count(engine: &Engine) -> Result<Census, Status> {
    let begin = engine.call(|state| {
        let t = state.tables();
        let pools = t.pools.keys().map(|pool| (pool.clone(), Tally::default())).collect();
        let ended = [JobState::Succeeded, JobState::Failed, JobState::Cancelled]
            .map(|state| (state, t.jobs.ended_as(state)));
        Ok((Census { pools, ended }, t.jobs.id_ranges(JOBS_AT_ONCE)))
    });
    let (mut census, ranges) = begin.await?;
    let parts = engine.map(ranges, |state, ids| Ok(tally(state.tables(), ids.clone()))).await?;
    for (pool, part) in parts.into_iter().flatten() {
        let all = census.pools.entry(pool).or_default();
        (all.queued, all.active) = (all.queued + part.queued, all.active + part.active);
        all.longest_wait = all.longest_wait.max(part.longest_wait);
        all.unsaved.extend(part.unsaved);
    }
    Ok(census)
}

fn tally(t: &Tables, ids: std::ops::Range<JobId>) -> Vec<(String, Tally)> {
    let mut pools = BTreeMap::<&str, Tally>::new();
    for job in t.jobs.range(ids).filter(|job| job.outcome.is_none()) {
        pools.entry(&job.spec.pool).or_default().add(job, t.now);
    }
    pools.into_iter().map(|(pool, tally)| (pool.to_owned(), tally)).collect()
}

impl Tally {
    fn add(&mut self, job: &Job, now: Time) {
        if job.live.running > 0 {
            self.active += 1;
            self.unsaved.extend(job.oldest_save_point().map(|at| (now - at, job.id)));
        } else {
            self.queued += 1;
            self.longest_wait = self.longest_wait.max(now - job.live.waiting_since.unwrap_or(now));
        }
    }
}

fn seconds(duration: Millis) -> f64 {
    duration.max(Millis::ZERO).ratio_to(Millis::seconds(1))
}

impl Census {
    pub fn describe(self, sheet: &mut Sheet, queue_waits: &Durations) {
        for (name, mut tally) in self.pools {
            let pool = ("pool", &*name);
            for (state, jobs) in [("queued", tally.queued), ("active", tally.active)] {
                let help = "Jobs that are queued, or active on nodes.";
                sheet.add("ranq_jobs", help, &[pool, ("state", state)], jobs as f64);
            }
            sheet.add_durations(queue_waits, &[&name]);
            let help = "How long the oldest job that is free to start has waited for nodes.";
            sheet.add("ranq_queue_oldest_wait_seconds", help, &[pool], seconds(tally.longest_wait));
            let help = "Running jobs with files that no save point holds.";
            sheet.add("ranq_jobs_unsaved", help, &[pool], tally.unsaved.len() as f64);
            tally.unsaved.sort_unstable_by_key(|&(age, job)| (Reverse(age), job));
            for &(age, job) in tally.unsaved.iter().take(MOST_SAVE_POINTS) {
                let help = "Since the last save point of a job with unsaved files, or its start.";
                let labels = [pool, ("job_id", &job.to_string())];
                sheet.add("ranq_job_save_point_age_seconds", help, &labels, seconds(age));
            }
        }
        for (state, jobs) in self.ended {
            let help = "Jobs that have ended since the scheduler started.";
            sheet.add("ranq_jobs_ended_total", help, &[("state", &word(state))], jobs as f64);
        }
    }
}
