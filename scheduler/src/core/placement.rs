//! The pass that gives a task all of its nodes or none.
//!
//! Users take turns by fair share, and each user's jobs go by priority and age. The first job of
//! a pool that has to wait reserves nodes and keeps its turn until it starts, so it cannot starve.

use super::{
    Core, Job, JobId, Node, Time,
    job::Grant,
    queue::{Class, Rank},
    reservation::Reservation,
    shape::Shape,
};
use ranq_proto::v1::NodeState;
use ranq_spec::Count;
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

/// Bounds a pass, so that heartbeats are not kept waiting.
const STARTS_PER_PASS: usize = 256;
/// Waiting this long outweighs any difference in use.
const PATIENCE_MS: f64 = 86_400_000.0;

/// A user's line during a pass.
struct Turn {
    user: String,
    /// The first job of each class. The flag is false for the one with the reservation.
    heads: BTreeSet<(Reverse<i32>, Reverse<i32>, bool, JobId)>,
    /// The lowest goes first.
    score: f64,
    /// A job of theirs that could run has been passed over.
    is_held_up: bool,
}

impl Turn {
    fn add(&mut self, rank: Rank, reserver: Option<JobId>) {
        self.heads.insert((rank.level, rank.priority, Some(rank.job) != reserver, rank.job));
    }
}

impl Core {
    /// Makes no pass unless something has changed that could let a task start.
    pub fn place(&mut self) {
        self.tell_of_changed_nodes();
        if self.queue.pass_due && !self.awaits_nodes() {
            let pools: Vec<_> = self.queue.pools.keys().cloned().collect();
            let most_started = pools.iter().map(|pool| self.place_in(pool)).max();
            self.queue.pass_due = most_started == Some(STARTS_PER_PASS);
        }
    }

    /// The user's part of the recent use by those who now wait, less a credit for time waited.
    pub(super) fn score(&self, pool: &str, user: &str, total_use: f64) -> f64 {
        let line = self.queue.pools.get(pool).and_then(|queue| queue.users.get(user));
        self.recent_use(pool, user) / total_use
            - line.map_or(0.0, |line| (self.now - line.since) as f64 / PATIENCE_MS)
    }

    pub(super) fn total_use(&self, pool: &str) -> f64 {
        let users = self.queue.pools.get(pool).into_iter().flat_map(|queue| queue.users.keys());
        users.map(|user| self.recent_use(pool, user)).sum::<f64>().max(1e-9)
    }

    fn turns(&self, pool: &str, reserver: Option<&Job>, total_use: f64) -> Vec<Turn> {
        let turn = |(user, line): (&String, &super::queue::Line)| {
            let mut turn = Turn {
                user: user.clone(),
                heads: BTreeSet::new(),
                score: self.score(pool, user, total_use),
                is_held_up: false,
            };
            let firsts = line.classes.values().filter_map(|ranks| ranks.first().copied());
            let reserved = reserver.filter(|job| job.user == *user).map(Job::rank);
            firsts.chain(reserved).for_each(|rank| turn.add(rank, reserver.map(|job| job.id)));
            turn
        };
        self.queue.pools.get(pool).into_iter().flat_map(|queue| &queue.users).map(turn).collect()
    }

    /// Returns how many tasks it started.
    fn place_in(&mut self, pool: &str) -> usize {
        let mut old = self.queue.pools.get_mut(pool).and_then(|queue| queue.reservation.take());
        let reserver = old
            .as_ref()
            .and_then(|old| self.live_job(old.job))
            .filter(|job| job.live.filed.is_some());
        let total_use = self.total_use(pool);
        let mut turns = self.turns(pool, reserver, total_use);
        let mut goes_first = reserver.map(|job| (job.user.clone(), job.id));
        let (mut reservation, mut started) = (None, 0);
        // For each shape that found no room, the shortest time limit with which it was tried.
        let mut failed = BTreeMap::<Shape, Time>::new();

        while started < STARTS_PER_PASS {
            let order = |turn: &Turn| {
                (
                    turn.heads.first().map(|head| head.0),
                    goes_first.as_ref().is_none_or(|(user, _)| *user != turn.user),
                )
            };
            let waiting = turns.iter_mut().filter(|turn| !turn.heads.is_empty());
            let Some(turn) =
                waiting.min_by(|a, b| order(a).cmp(&order(b)).then(a.score.total_cmp(&b.score)))
            else {
                break;
            };
            let Some((.., id)) = turn.heads.pop_first() else { break };
            goes_first.take_if(|(_, job)| *job == id);
            let Some((job, (class, _))) =
                self.live_job(id).and_then(|job| Some((job, job.live.filed.clone()?)))
            else {
                continue;
            };

            if let Some(excess) = self.excess(job, &class.shape) {
                // Or their small jobs could keep their large one over the limit for ever.
                if !excess.is_hopeless && self.fits_when_idle(&class.shape) {
                    turn.heads.clear();
                    self.line_moved(pool, &turn.user);
                }
                continue;
            }
            let longest_ms = class.longest_ms.unwrap_or(Time::MAX);
            let may_fit = failed.get(&class.shape).is_none_or(|&shortest| longest_ms < shortest);
            let Some(gang) =
                may_fit.then(|| self.find_gang(job, &class, reservation.as_ref())).flatten()
            else {
                if may_fit {
                    failed.insert(class.shape.clone(), longest_ms);
                    if reservation.is_none() {
                        reservation = self.reserve(id, &class.shape, old.as_ref());
                    }
                }
                turn.is_held_up =
                    turn.is_held_up || (reservation.is_some() && self.fits_when_idle(&class.shape));
                continue;
            };
            self.start_attempt(id, &class, gang);
            started += 1;
            old.take_if(|old| old.job == id);
            if !turn.is_held_up {
                self.line_moved(pool, &turn.user);
            }
            turn.score = self.score(pool, &turn.user, total_use);
            let line = self.queue.pools.get(pool).and_then(|queue| queue.users.get(&turn.user));
            let next_of_class = line.and_then(|line| line.classes.get(&class)?.first().copied());
            let again = self.live_job(id).filter(|job| job.live.filed.is_some()).map(Job::rank);
            next_of_class
                .into_iter()
                .chain(again)
                .for_each(|rank| turn.add(rank, old.as_ref().map(|old| old.job)));
        }
        if let Some(queue) = self.queue.pools.get_mut(pool) {
            queue.reservation = reservation.or(old.filter(|_| goes_first.is_some()));
        }
        self.queue.pools.retain(|_, queue| !queue.users.is_empty());
        started
    }

    fn line_moved(&mut self, pool: &str, user: &str) {
        if let Some(line) =
            self.queue.pools.get_mut(pool).and_then(|queue| queue.users.get_mut(user))
        {
            line.since = self.now;
        }
    }

    pub(super) fn gang_size(&self, shape: &Shape) -> usize {
        let in_service = |node: &&Node| match node.state() {
            NodeState::Drained | NodeState::Unhealthy => false,
            _ => node.drained.is_none() && !self.lease_is_over(node),
        };
        match shape.nodes {
            Count::Exactly(nodes) => nodes as usize,
            Count::All => {
                let members = || {
                    self.nodes().filter(|node| node.pool == shape.pool && shape.has_labels(node))
                };
                let powered = self
                    .pool(&shape.pool)
                    .ok()
                    .and_then(super::Pool::size_range)
                    .map_or(0, |(_, most)| most as usize);
                let powered = powered.min(
                    members().filter(|node| node.power.is_some() && node.drained.is_none()).count(),
                );
                (powered + members().filter(|node| node.power.is_none()).filter(in_service).count())
                    .max(1)
            }
        }
    }

    pub(super) fn ready_for<'a>(&'a self, shape: &'a Shape) -> impl Iterator<Item = &'a Node> {
        self.nodes().filter(|node| shape.may_use(node) && node.state() == NodeState::Ready)
    }

    pub(super) fn fits_when_idle(&self, shape: &Shape) -> bool {
        shape.pick(self.gang_size(shape), self.ready_for(shape)).is_some()
    }

    /// The fullest nodes that have room, so that whole ones stay free; but first, for a retry, other ones.
    fn find_gang(
        &self,
        job: &Job,
        class: &Class,
        reservation: Option<&Reservation>,
    ) -> Option<Vec<(String, Grant)>> {
        let shape = &class.shape;
        let ends_at = class.longest_ms.map(|longest| self.now + longest);
        let is_open = |node: &&Node| reservation.is_none_or(|kept| kept.admits(node, ends_at));
        let mut open: Vec<_> = self
            .nodes()
            .filter(|node| shape.has_room_on(node, node.grants()))
            .filter(is_open)
            .collect();
        open.retain(|node| shape.may_use(node) && node.state() == NodeState::Ready);
        let failures = job
            .next_task()
            .and_then(|index| job.task(index))
            .map(|task| task.failures_by_node())
            .unwrap_or_default();
        open.sort_by_cached_key(|node| {
            let (gpus, cpus) = (node.hardware.offered_gpus().count() as u32, node.hardware.cpus);
            (
                failures.get(&*node.name),
                gpus > 0,
                node.live.held.is_empty(),
                gpus.saturating_sub(node.gpus_used()),
                cpus.saturating_sub(node.cpus_used()),
            )
        });
        let grant = |node: &Node| {
            Some((
                node.name.clone(),
                Grant {
                    ends_at,
                    preemptible: job.spec.preemptible,
                    ..shape.grant_on(node, node.grants())?
                },
            ))
        };
        let mut gang: Vec<_> = shape
            .pick(self.gang_size(shape), open.into_iter())?
            .into_iter()
            .map(grant)
            .collect::<Option<_>>()?;
        gang.sort_by(|a, b| a.0.cmp(&b.0));
        Some(gang)
    }
}
