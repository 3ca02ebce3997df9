//! The jobs that have a task ready to start, filed by pool, user and class.
//!
//! A job is here once, however many tasks it has. Jobs of one class fit or fail alike, so a pass
//! looks only at the first of each.

use super::{Core, Job, JobId, Time, reservation::Reservation, shape::Shape};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class {
    pub shape: Shape,
    /// Its time limit and grace.
    pub longest_ms: Option<Time>,
}

/// A job's place among its user's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub level: Reverse<i32>,
    pub priority: Reverse<i32>,
    pub job: JobId,
}

pub(super) type Filing = (Arc<Class>, Rank);

#[derive(Default)]
pub(super) struct Queue {
    pub pools: BTreeMap<String, PoolQueue>,
    /// When to look at a waiting task again.
    timers: BTreeSet<(Time, JobId, u32)>,
    /// For each job that has not ended, those that wait for it.
    pub dependents: BTreeMap<JobId, BTreeSet<JobId>>,
    pub backlogs: super::backlog::Backlogs,
    pub pass_due: bool,
}

#[derive(Default)]
pub(super) struct PoolQueue {
    pub users: BTreeMap<String, Line>,
    pub reservation: Option<Reservation>,
}

/// One user's jobs.
pub(super) struct Line {
    pub classes: BTreeMap<Arc<Class>, BTreeSet<Rank>>,
    /// When the line last moved.
    pub since: Time,
}

impl Queue {
    pub fn wake(&mut self) {
        self.pass_due = true;
    }

    pub fn remind(&mut self, at: Time, job: JobId, task: u32) {
        self.timers.insert((at, job, task));
    }

    fn add(&mut self, user: &str, class: Class, rank: Rank, now: Time) -> Filing {
        let users = &mut self.pools.entry(class.shape.pool.clone()).or_default().users;
        let line =
            users.entry(user.to_owned()).or_insert(Line { classes: BTreeMap::new(), since: now });
        let entry = line.classes.entry(Arc::new(class));
        let class = entry.key().clone();
        entry.or_default().insert(rank);
        (class, rank)
    }

    fn remove(&mut self, user: &str, (class, rank): &Filing) {
        let Some(pool) = self.pools.get_mut(&class.shape.pool) else { return };
        let Some(line) = pool.users.get_mut(user) else { return };
        if line.classes.get_mut(class).is_some_and(|ranks| ranks.remove(rank) && ranks.is_empty()) {
            line.classes.remove(class);
        }
        if line.classes.is_empty() {
            pool.users.remove(user);
        }
    }
}

impl Job {
    pub(super) fn rank(&self) -> Rank {
        Rank { level: Reverse(self.level), priority: Reverse(self.spec.priority.0), job: self.id }
    }
}

impl Core {
    /// To be called whenever the job may have gained or lost a task that can start.
    pub(super) fn refile(&mut self, id: JobId) {
        let Some(job) = self.live_job(id) else { return };
        let wanted = job.next_task().map(|index| {
            let longest_ms =
                job.spec.time_limit.map(|limit| (limit.millis() + job.spec.grace.millis()) as Time);
            (Class { shape: self.shape_for(job, index), longest_ms }, job.rank())
        });
        let Some(job) = self.state.jobs.get_mut(&id) else { return };
        self.queue.wake();
        if job.live.filed.as_ref().map(|(class, rank)| (&**class, rank))
            != wanted.as_ref().map(|(class, rank)| (class, rank))
        {
            // In this order, so that the user's line keeps its age.
            let new = wanted.map(|(class, rank)| self.queue.add(&job.user, class, rank, self.now));
            if let Some(old) = std::mem::replace(&mut job.live.filed, new) {
                self.queue.remove(&job.user, &old);
            }
        }
    }

    pub(super) fn ring_timers(&mut self) {
        let due: Vec<_> = self.queue.timers.extract_if(..(self.now + 1, 0, 0), |_| true).collect();
        for (_, job, task) in due {
            self.offer_task((job, task));
        }
    }
}
