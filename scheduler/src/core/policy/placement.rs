//! The pass that gives a task all of its nodes or none.
//!
//! Users take turns by fair share, and each user's jobs go by priority and age. The first job of
//! a pool that has to wait reserves nodes and keeps its turn until it starts, so it cannot starve.

use super::{admission, capacity, fair_share, limits, ranges, reservation};
use crate::core::{
    model::{Class, Grant, Job, JobId, Millis, Position, Shape, StoreRoom},
    tables::{Reservation, Tables},
};
use ranq_proto::v1::AttemptId;
use std::{
    cmp::{Ordering, Reverse},
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    ops::Bound,
    sync::Arc,
};

pub enum Decision {
    /// Start the job's next task on these nodes, with so many more behind it as a range. It is the
    /// user's turn, unless it passed an earlier job of theirs.
    Start { job: JobId, gang: Vec<(String, Grant)>, followers: u32, uses_turn: bool },
    /// Stop these attempts to make room for the job.
    Preempt { job: JobId, victims: BTreeSet<AttemptId> },
    /// A limit holds the user back, so they earn no credit for waiting.
    AtLimit { user: Arc<str> },
}

/// One pass over a pool's queue. Each decision is to be carried out before the next is asked for.
pub struct Pass {
    pool: String,
    turns: BinaryHeap<Reverse<Turn>>,
    total_use: f64,
    /// The turn that has just started a task, with that task's job and class.
    started: Option<(Turn, JobId, Arc<Class>)>,
    /// The last pass's reservation, until its job starts.
    old: Option<Reservation>,
    new: Option<Reservation>,
    /// Whether the pass has yet to come to the job of the old reservation.
    is_old_pending: bool,
    /// For each shape that found no room, the shortest time limit with which it was tried.
    failed: BTreeMap<Shape, Millis>,
    /// No class before this one may fit.
    first_hopeful: Bound<Arc<Class>>,
}

/// A user's place in the pass. The least goes first.
struct Turn {
    /// That of their first job.
    level: Reverse<i32>,
    holds_reservation: bool,
    score: f64,
    user: Arc<str>,
    /// The first job of each class, once it has been their turn. The flag is false for the job
    /// that has the reservation.
    heads: BTreeSet<(Reverse<i32>, Reverse<i32>, bool, JobId)>,
    /// A job of theirs that could run has been passed over.
    is_held_up: bool,
}

impl Ord for Turn {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.level, !self.holds_reservation)
            .cmp(&(other.level, !other.holds_reservation))
            .then(self.score.total_cmp(&other.score))
            .then_with(|| self.user.cmp(&other.user))
    }
}

impl PartialOrd for Turn {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Turn {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Turn {}

fn queued(t: &Tables, id: JobId) -> Option<(&Job, &Arc<Class>)> {
    let job = t.jobs.find(id)?;
    Some((job, &job.live.queued_as.as_ref()?.0))
}

impl Pass {
    pub fn new(t: &Tables, pool: &str) -> Self {
        let old = t.jobs.queue().reservation(pool).cloned();
        let reserver = old.as_ref().and_then(|old| queued(t, old.job)).map(|(job, _)| &job.user);
        let reserver = reserver.filter(|user| admission::admits(t, pool, user));
        let users = || t.jobs.queue().pools().get(pool).into_iter().flat_map(|it| &it.users);
        let users = || users().filter(|(user, _)| admission::admits(t, pool, user));
        let uses = Vec::from_iter(users().map(|(user, _)| fair_share::recent_use(t, pool, user)));
        let total_use = fair_share::total(uses.iter().copied());
        let turns = users().zip(uses).filter_map(|((user, queue), used)| {
            Some(Reverse(Turn {
                level: queue.heads().map(|(_, at)| at.level).min()?,
                holds_reservation: reserver.is_some_and(|reserver| **reserver == **user),
                score: fair_share::score(t, used / total_use, queue),
                user: user.clone(),
                heads: BTreeSet::new(),
                is_held_up: false,
            }))
        });
        Self {
            pool: pool.into(),
            turns: turns.collect(),
            total_use,
            started: None,
            is_old_pending: reserver.is_some(),
            old,
            new: None,
            failed: BTreeMap::new(),
            first_hopeful: Bound::Unbounded,
        }
    }

    /// The reservation that the pool has after this pass.
    pub fn finish(self) -> Option<Reservation> {
        self.new.or(self.old.filter(|_| self.is_old_pending))
    }

    pub fn next(&mut self, t: &Tables) -> Option<Decision> {
        self.follow_start(t);
        while let Some(Reverse(mut turn)) = self.turns.pop() {
            if turn.heads.is_empty() {
                self.find_heads(t, &mut turn);
            }
            let Some((.., id)) = turn.heads.pop_first() else { continue };
            if self.old.as_ref().is_some_and(|old| old.job == id) {
                (turn.holds_reservation, self.is_old_pending) = (false, false);
            }
            let Some((job, class)) = queued(t, id) else {
                self.requeue(turn);
                continue;
            };
            let decision = self.decide(t, &mut turn, job, class);
            match decision {
                Some(Decision::Start { .. }) => self.started = Some((turn, id, class.clone())),
                Some(Decision::AtLimit { .. }) => {}
                _ => self.requeue(turn),
            }
            if decision.is_some() {
                return decision;
            }
        }
        None
    }

    fn decide(
        &mut self,
        t: &Tables,
        turn: &mut Turn,
        job: &Job,
        class: &Class,
    ) -> Option<Decision> {
        if !t.store_room.admits(job) {
            self.pass_over(t, turn, job, class);
            return None;
        } else if limits::holds_back(t, job, class) {
            // Their turn ends, or their small jobs could keep their large one over the limit for ever.
            return Some(Decision::AtLimit { user: turn.user.clone() });
        } else if limits::excess(t, job, &class.shape).is_some() {
            return None;
        }
        let (shape, mut decision) = (limits::within(t, job, &class.shape), None);
        if self.may_fit(&shape, class.longest) {
            let wanted = (&*shape, class.longest);
            if let Some(gang) = capacity::find_gang(t, job, wanted, self.new.as_ref()) {
                self.old.take_if(|old| old.job == job.id);
                let followers = ranges::followers(t, (job, &shape), &gang, self.new.as_ref());
                let uses_turn = !turn.is_held_up;
                return Some(Decision::Start { job: job.id, gang, followers, uses_turn });
            }
            self.failed.insert(shape.clone().into_owned(), class.longest.unwrap_or(Millis::MAX));
            decision = self.reserve(t, job, &shape);
            self.end_if_nothing_fits(t);
        }
        turn.is_held_up = turn.is_held_up
            || (self.new.is_some() && capacity::fits_when_idle(t, &shape, class.longest));
        decision
    }

    /// A small job of the class may have the room that a large one lacks.
    fn pass_over(&self, t: &Tables, turn: &mut Turn, job: &Job, class: &Class) {
        let queue = t.jobs.queue().of_user(&self.pool, &turn.user);
        let jobs =
            queue.filter(|_| t.store_room != StoreRoom::None).and_then(|it| it.classes.get(class));
        if let Some(&next) = jobs.and_then(|jobs| jobs.range(job.position()..).nth(1)) {
            self.add_head(turn, next);
        }
    }

    fn may_fit(&self, shape: &Shape, longest: Option<Millis>) -> bool {
        self.failed.get(shape).is_none_or(|&shortest| longest.unwrap_or(Millis::MAX) < shortest)
    }

    fn reserve(&mut self, t: &Tables, job: &Job, shape: &Shape) -> Option<Decision> {
        if self.new.is_some() {
            return None;
        }
        let Some((reservation, victims)) = reservation::by_preempting(t, job, shape) else {
            self.new = reservation::by_waiting(t, job, shape, self.old.as_ref());
            return None;
        };
        self.new = Some(reservation);
        Some(Decision::Preempt { job: job.id, victims })
    }

    /// On a full pool this keeps a pass short, however many users wait.
    fn end_if_nothing_fits(&mut self, t: &Tables) {
        let queue = t.jobs.queue().pools().get(&self.pool);
        let rest = (self.first_hopeful.clone(), Bound::Unbounded);
        let mut classes = queue.map(|queue| queue.classes.range(rest)).into_iter().flatten();
        match classes.find(|(class, _)| self.may_fit(&class.shape, class.longest)) {
            Some((class, _)) => self.first_hopeful = Bound::Included(class.clone()),
            None => {
                self.turns.clear();
                self.is_old_pending = false;
            }
        }
    }

    fn add_head(&self, turn: &mut Turn, at: Position) {
        let is_ordinary = self.old.as_ref().is_none_or(|old| old.job != at.job);
        turn.heads.insert((at.level, at.priority, is_ordinary, at.job));
    }

    fn find_heads(&self, t: &Tables, turn: &mut Turn) {
        let old = self.old.as_ref().filter(|_| turn.holds_reservation);
        let reserver = old.and_then(|old| queued(t, old.job)).map(|(job, _)| job.position());
        let queue = t.jobs.queue().of_user(&self.pool, &turn.user);
        let heads = Vec::from_iter(queue.into_iter().flat_map(|queue| queue.heads()));
        heads.into_iter().map(|(_, at)| at).chain(reserver).for_each(|at| self.add_head(turn, at));
    }

    /// After a start the user has a new score, and the class may have a new first job.
    fn follow_start(&mut self, t: &Tables) {
        let Some((mut turn, job, class)) = self.started.take() else { return };
        self.first_hopeful = Bound::Unbounded;
        let Some(queue) = t.jobs.queue().of_user(&self.pool, &turn.user) else { return };
        let used = fair_share::recent_use(t, &self.pool, &turn.user);
        turn.score = fair_share::score(t, used / self.total_use, queue);
        let next_of_class = queue.classes.get(&class).and_then(|jobs| jobs.first().copied());
        let again = queued(t, job).map(|(job, _)| job.position());
        next_of_class.into_iter().chain(again).for_each(|at| self.add_head(&mut turn, at));
        self.requeue(turn);
    }

    fn requeue(&mut self, turn: Turn) {
        if let Some(&(level, ..)) = turn.heads.first() {
            self.turns.push(Reverse(Turn { level, ..turn }));
        }
    }
}
