//! Keeps nodes for the first job that has to wait, and takes them from jobs that must give way.

use super::{Core, Job, JobId, Node, Time, shape::Shape};
use ranq_proto::v1::{AttemptId, FailureKind, Goal};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

pub(super) struct Reservation {
    pub job: JobId,
    pub nodes: BTreeSet<String>,
    /// The latest known end of a job in its way.
    pub not_before: Time,
    /// Whether every job in its way has a time limit, so that it starts then at the latest.
    pub is_certain: bool,
}

impl Reservation {
    pub fn admits(&self, node: &Node, ends_at: Option<Time>) -> bool {
        !self.nodes.contains(&node.name) || ends_at.is_some_and(|end| end <= self.not_before)
    }
}

impl Job {
    fn gives_way_to(&self, other: &Self) -> bool {
        let is_lower = self.level < other.level
            || (self.level == other.level
                && self.user == other.user
                && self.spec.priority < other.spec.priority);
        self.spec.preemptible && is_lower
    }
}

impl Core {
    /// A job that the ready nodes could not hold even when idle reserves nothing.
    pub(super) fn reserve(
        &mut self,
        job: JobId,
        shape: &Shape,
        old: Option<&Reservation>,
    ) -> Option<Reservation> {
        if let Some(reservation) = self.preempt_for(job, shape) {
            return Some(reservation);
        }
        let free_at: BTreeMap<_, _> =
            self.ready_for(shape).map(|node| (&node.name, self.free_at(shape, node))).collect();
        let mut nodes: Vec<_> = self.ready_for(shape).collect();
        // Where no end is known it keeps to the same nodes, or none would ever empty.
        nodes.sort_by_cached_key(|node| {
            (
                free_at[&node.name].unwrap_or(Time::MAX),
                old.is_none_or(|old| !old.nodes.contains(&node.name)),
                node.live.held.len(),
            )
        });
        let nodes = shape.pick(self.gang_size(shape), nodes.into_iter())?;
        let times = || nodes.iter().map(|node| free_at[&node.name]);
        Some(Reservation {
            job,
            not_before: times().flatten().max().unwrap_or(self.now),
            is_certain: times().all(|time| time.is_some()),
            nodes: nodes.iter().map(|node| node.name.clone()).collect(),
        })
    }

    /// When the node will have room, by its jobs' time limits.
    fn free_at(&self, shape: &Shape, node: &Node) -> Option<Time> {
        let mut grants: Vec<_> = node.grants().collect();
        grants.sort_by_key(|grant| grant.ends_at.unwrap_or(Time::MAX));
        match (0..=grants.len())
            .find(|&ended| shape.has_room_on(node, grants[ended..].iter().copied()))?
        {
            0 => Some(self.now),
            ended => Some(grants[ended - 1].ends_at?.max(self.now)),
        }
    }

    /// Stops jobs only if that makes room for the whole gang.
    fn preempt_for(&mut self, id: JobId, shape: &Shape) -> Option<Reservation> {
        self.ready_for(shape).find(|node| node.grants().any(|grant| grant.preemptible))?;
        let job = self.live_job(id)?;
        let victims: BTreeMap<_, _> = self
            .ready_for(shape)
            .filter_map(|node| Some((&node.name, self.victims_on(node, job, shape)?)))
            .collect();
        let mut nodes: Vec<_> =
            self.ready_for(shape).filter(|node| victims.contains_key(&node.name)).collect();
        // The nodes of one gang come together, and the youngest job has the least to lose.
        nodes.sort_by_key(|node| (victims[&node.name].len(), Reverse(victims[&node.name].first())));
        let nodes = shape.pick(self.gang_size(shape), nodes.into_iter())?;
        let stopped: BTreeSet<_> =
            nodes.iter().flat_map(|node| &victims[&node.name]).copied().collect();
        let nodes = nodes.iter().map(|node| node.name.clone()).collect();
        for attempt in stopped {
            self.interrupt(attempt, FailureKind::Preempted, format!("job {id}"));
        }
        Some(Reservation { job: id, nodes, not_before: self.now, is_certain: true })
    }

    /// The fewest attempts to stop, beside those that are stopping already. `None` if that would not do.
    fn victims_on(&self, node: &Node, job: &Job, shape: &Shape) -> Option<Vec<AttemptId>> {
        let held = node.live.held.keys().filter_map(|&id| Some((id, self.live_job(id.job)?)));
        let (mut gone, mut candidates) = (BTreeSet::new(), Vec::new());
        for (id, holder) in held {
            match holder.attempt(id) {
                Some(attempt) if attempt.goal >= Goal::Stop => gone.extend([id]),
                Some(attempt) if holder.gives_way_to(job) => {
                    candidates.push((holder.rank(), attempt.started_at, id))
                }
                _ => {}
            }
        }
        let has_room = |gone: &BTreeSet<_>| {
            shape.has_room_on(
                node,
                node.live.held.iter().filter(|(id, _)| !gone.contains(*id)).map(|(_, grant)| grant),
            )
        };
        gone.extend(candidates.iter().map(|(.., id)| *id));
        has_room(&gone).then_some(())?;
        // The most important are spared first.
        candidates.sort();
        let is_needed = |id: &AttemptId| gone.remove(id) && !has_room(&gone) && gone.insert(*id);
        Some(candidates.into_iter().map(|(.., id)| id).filter(is_needed).collect())
    }
}
