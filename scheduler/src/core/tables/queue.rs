//! The jobs that have a task ready to start, by pool, user and class. A job is here once, however
//! many tasks it has. `Jobs` keeps it up to date.

use crate::core::model::{Class, JobId, Node, Position, Time};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

#[derive(Default)]
pub struct Queue {
    pools: BTreeMap<String, PoolQueue>,
    is_pass_due: bool,
}

#[derive(Default)]
pub struct PoolQueue {
    pub users: BTreeMap<Arc<str>, UserQueue>,
    /// How many users have jobs of each class.
    pub classes: BTreeMap<Arc<Class>, usize>,
    pub reservation: Option<Reservation>,
}

pub struct UserQueue {
    pub classes: BTreeMap<Arc<Class>, BTreeSet<Position>>,
    /// When the user last had their turn.
    pub since: Time,
}

/// The nodes that are kept for the first job that has to wait.
#[derive(Clone)]
pub struct Reservation {
    pub job: JobId,
    pub nodes: BTreeSet<String>,
    /// The latest known end of a job in its way.
    pub not_before: Time,
    /// Whether every job in its way has a time limit, so that it starts then at the latest.
    pub is_certain: bool,
}

impl Reservation {
    /// Whether another job, which ends by then, may use the node.
    pub fn admits(&self, node: &Node, ends_at: Option<Time>) -> bool {
        !self.nodes.contains(&node.name) || ends_at.is_some_and(|end| end <= self.not_before)
    }
}

impl UserQueue {
    /// The first job of each class.
    pub fn heads(&self) -> impl Iterator<Item = (&Arc<Class>, Position)> {
        self.classes.iter().filter_map(|(class, jobs)| Some((class, *jobs.first()?)))
    }
}

impl Queue {
    pub fn pools(&self) -> &BTreeMap<String, PoolQueue> {
        &self.pools
    }

    pub fn of_user(&self, pool: &str, user: &str) -> Option<&UserQueue> {
        self.pools.get(pool)?.users.get(user)
    }

    pub fn reservation(&self, pool: &str) -> Option<&Reservation> {
        self.pools.get(pool)?.reservation.as_ref()
    }

    /// Whether something has changed that could let a task start.
    pub fn is_pass_due(&self) -> bool {
        self.is_pass_due
    }

    pub fn set_pass_due(&mut self, is_due: bool) {
        self.is_pass_due = is_due;
    }

    pub fn set_reservation(&mut self, pool: &str, reservation: Option<Reservation>) {
        if let Some(queue) = self.pools.get_mut(pool) {
            queue.reservation = reservation;
        }
    }

    /// The user's credit for waiting starts again. One who no longer waits has none.
    pub fn had_turn(&mut self, pool: &str, user: &str, now: Time) {
        if let Some(own) = self.pools.get_mut(pool).and_then(|queue| queue.users.get_mut(user)) {
            own.since = now;
        }
    }

    /// Returns the class as all of its jobs share it.
    pub(super) fn add(&mut self, user: &str, class: Class, at: Position, now: Time) -> Arc<Class> {
        let pool = self.pools.entry(class.shape.pool.clone()).or_default();
        let shared = pool.classes.entry(Arc::new(class));
        let (class, users_of_class) = (shared.key().clone(), shared.or_default());
        let new = UserQueue { classes: BTreeMap::new(), since: now };
        let jobs =
            pool.users.entry(user.into()).or_insert(new).classes.entry(class.clone()).or_default();
        *users_of_class += usize::from(jobs.is_empty());
        jobs.insert(at);
        class
    }

    pub(super) fn remove(&mut self, user: &str, class: &Arc<Class>, at: Position) {
        let Some(pool) = self.pools.get_mut(&class.shape.pool) else { return };
        let Some(own) = pool.users.get_mut(user) else { return };
        if own.classes.get_mut(class).is_some_and(|jobs| jobs.remove(&at) && jobs.is_empty()) {
            own.classes.remove(class);
            if *pool.classes.entry(class.clone()).and_modify(|users| *users -= 1).or_default() == 0
            {
                pool.classes.remove(class);
            }
        }
        if own.classes.is_empty() {
            pool.users.remove(user);
        }
        if pool.users.is_empty() {
            self.pools.remove(&class.shape.pool);
        }
    }
}
