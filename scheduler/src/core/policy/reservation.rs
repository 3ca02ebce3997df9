//! Keeps nodes for the first job that has to wait, and takes them from jobs that must give way.

use super::{
    capacity::{clear_for, gang_size},
    maintenance,
    topology::Topology,
};
use crate::core::{
    model::{Job, Millis, Node, Shape, Time},
    tables::{Reservation, Tables},
};
use ranq_proto::v1::AttemptId;
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

/// Bounds the work where many nodes have windows of their own.
const TRIES_BEFORE_WINDOWS: usize = 4;

/// A job that the ready nodes could not hold even when idle reserves nothing. Nor does it reserve
/// a node that it would get too late to leave before a maintenance window.
pub fn by_waiting(
    t: &Tables,
    job: &Job,
    shape: &Shape,
    old: Option<&Reservation>,
) -> Option<Reservation> {
    let longest = job.longest();
    let mut nodes = Vec::from_iter(clear_for(t, shape, longest));
    let free_at = BTreeMap::from_iter(nodes.iter().map(|it| (&it.name, free_at(t, shape, it))));
    // Where no end is known it keeps to the same nodes, or none would ever empty.
    nodes.sort_by_cached_key(|node| {
        (
            free_at[&node.name].unwrap_or(Time::MAX),
            old.is_none_or(|old| !old.nodes.contains(&node.name)),
            node.live.held.len(),
        )
    });
    for tries in 0..=TRIES_BEFORE_WINDOWS {
        let gang = shape.pick(gang_size(t, shape), nodes.iter().copied())?;
        let times = || gang.iter().map(|node| free_at[&node.name]);
        let not_before = times().flatten().max().unwrap_or(t.now);
        let last_start =
            |node| maintenance::last_start(t, node, shape, longest).unwrap_or(Time::MAX);
        if gang.iter().all(|node| not_before <= last_start(node)) {
            return Some(Reservation {
                job: job.id,
                not_before,
                is_certain: times().all(|time| time.is_some()),
                nodes: gang.iter().map(|node| node.name.clone()).collect(),
            });
        }
        // The last try is on nodes that have no window.
        let start = if tries + 1 < TRIES_BEFORE_WINDOWS { not_before } else { Time::MAX };
        nodes.retain(|node| start <= last_start(node));
    }
    None
}

/// When the node will have room, by its jobs' time limits.
fn free_at(t: &Tables, shape: &Shape, node: &Node) -> Option<Time> {
    let mut grants: Vec<_> = node.grants().collect();
    grants.sort_by_key(|grant| grant.ends_at.unwrap_or(Time::MAX));
    let has_room_after = |&ended: &usize| shape.has_room_on(node, grants[ended..].iter().copied());
    match (0..=grants.len()).find(has_room_after)? {
        0 => Some(t.now),
        ended => Some(grants[ended - 1].ends_at?.max(t.now)),
    }
}

/// Also returns the attempts to stop. It stops jobs only if that makes room for the whole gang,
/// and soon enough for it to end before a maintenance window.
pub fn by_preempting(
    t: &Tables,
    job: &Job,
    shape: &Shape,
) -> Option<(Reservation, BTreeSet<AttemptId>)> {
    let ready = || clear_for(t, shape, job.longest());
    ready().find(|node| node.grants().any(|grant| grant.preemptible))?;
    let victims: BTreeMap<_, _> =
        ready().filter_map(|node| Some((&node.name, victims_on(t, node, job, shape)?))).collect();
    let mut nodes = Vec::from_iter(ready().filter(|it| victims.contains_key(&it.name)));
    // The nodes of one gang come together, and the youngest job has the least to lose.
    nodes.sort_by_key(|node| (victims[&node.name].len(), Reverse(victims[&node.name].first())));
    let stopped_on = |gang: &[&Node]| {
        BTreeSet::from_iter(gang.iter().flat_map(|node| &victims[&node.name]).copied())
    };
    let is_in_time = |node: &Node, grace: Millis| {
        maintenance::is_clear(t, node, shape, job.longest().map(|longest| longest + grace))
    };
    nodes.retain(|node| is_in_time(node, longest_grace(t, &victims[&node.name])));
    for _ in 0..=TRIES_BEFORE_WINDOWS {
        let mut gang = shape.pick(gang_size(t, shape), nodes.iter().copied())?;
        if let Some(topology) = Topology::of(t, &shape.pool) {
            let close = topology.gather(shape, gang.clone(), &nodes, |it| victims[&it.name].len());
            let cost = |gang: &[&Node]| (stopped_on(gang).len(), topology.spans(gang));
            if cost(&close) < cost(&gang) {
                gang = close;
            }
        }
        let stopped = stopped_on(&gang);
        let grace = longest_grace(t, &stopped);
        if gang.iter().all(|node| is_in_time(node, grace)) {
            let nodes = gang.iter().map(|node| node.name.clone()).collect();
            let kept = Reservation { job: job.id, nodes, not_before: t.now, is_certain: true };
            return Some((kept, stopped));
        }
        nodes.retain(|node| is_in_time(node, grace));
    }
    None
}

/// How long these attempts may take to stop.
fn longest_grace<'a>(t: &Tables, victims: impl IntoIterator<Item = &'a AttemptId>) -> Millis {
    let jobs = victims.into_iter().filter_map(|&id| t.jobs.find_active(id));
    jobs.map(|(job, _)| job.spec.grace.into()).max().unwrap_or(Millis::ZERO)
}

fn gives_way(holder: &Job, to: &Job) -> bool {
    let is_lower = holder.level < to.level
        || (holder.level == to.level
            && holder.user == to.user
            && holder.spec.priority < to.spec.priority);
    holder.spec.preemptible && is_lower
}

/// The fewest attempts to stop, beside those that are stopping already. `None` if that would not do.
fn victims_on(t: &Tables, node: &Node, job: &Job, shape: &Shape) -> Option<Vec<AttemptId>> {
    let (mut gone, mut candidates) = (BTreeSet::new(), Vec::new());
    for (holder, attempt) in node.live.held.keys().filter_map(|&id| t.jobs.find_active(id)) {
        if !attempt.can_be_stopped() {
            gone.insert(attempt.id);
        } else if gives_way(holder, job) {
            candidates.push((holder.position(), attempt.started_at, attempt.id));
        }
    }
    let has_room = |gone: &BTreeSet<_>| {
        let staying = node.live.held.iter().filter(|(id, _)| !gone.contains(*id));
        shape.has_room_on(node, staying.map(|(_, grant)| grant))
    };
    gone.extend(candidates.iter().map(|(.., id)| *id));
    has_room(&gone).then_some(())?;
    // The most important are spared first.
    candidates.sort();
    let is_needed = |id: &AttemptId| gone.remove(id) && !has_room(&gone) && gone.insert(*id);
    Some(candidates.into_iter().map(|(.., id)| id).filter(is_needed).collect())
}
