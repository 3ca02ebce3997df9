//! Which nodes prepare for an attempt's retry while a lost node's lease runs out.

use super::{capacity, topology::Topology};
use crate::core::{
    model::{Attempt, Extension, Job, Node, Shape, Time},
    tables::Tables,
};
use ranq_proto::v1::AttemptId;
use ranq_spec::OnLost;
use std::collections::{BTreeMap, BTreeSet};

/// A node that has been away for this part of a lease is doing more than restart its agent.
const PARTS_OF_A_LEASE: i64 = 6;

fn is_in_doubt(t: &Tables, node: &Node) -> bool {
    let away = t.now - node.live.last_heard;
    // After a scheduler's start all nodes are away, and need some time to come back.
    let patience = t.settings.lease / if node.live.has_connected { PARTS_OF_A_LEASE } else { 2 };
    !node.is_connected() && away >= patience && node.live.extension == Extension::Undecided
}

/// The attempts that will be retried unless a node returns, with when the first such was last heard.
pub fn attempts_in_doubt(t: &Tables) -> BTreeMap<AttemptId, Time> {
    let mut attempts = BTreeMap::new();
    for node in t.nodes.iter().filter(|node| is_in_doubt(t, node)) {
        for (job, attempt) in node.live.held.keys().filter_map(|&id| t.jobs.find_active(id)) {
            if job.spec.on_lost == OnLost::Pause && !job.is_closing() {
                let since = attempts.entry(attempt.id).or_insert(Time::MAX);
                *since = node.live.last_heard.min(*since);
            }
        }
    }
    attempts
}

/// A spare for each lost node that has none, by node rank. A spare is not reserved, since the
/// lost node may well return.
pub fn choose(
    t: &Tables,
    job: &Job,
    attempt: &Attempt,
    taken: &BTreeSet<String>,
) -> Vec<(usize, String)> {
    let (shape, node_of) = (Shape::of(&job.spec), |name| t.nodes.find(name));
    let members = BTreeSet::from_iter(attempt.shares.iter().map(|share| &share.node));
    let partition = members.first().and_then(|name| node_of(name)?.partition());
    let mut free = Vec::from_iter(capacity::clear_for(t, &shape, job.longest()).filter(|node| {
        shape.has_room_on(node, node.grants())
            && !members.contains(&node.name)
            && !attempt.live.spares.values().any(|spare| *spare == node.name)
    }));
    let gang = Vec::from_iter(members.iter().filter_map(|name| node_of(name)));
    let distance = Topology::of(t, &shape.pool).map(|topology| topology.distance_to(&gang));
    free.sort_by_cached_key(|it| {
        let distance = distance.as_ref().map(|distance| distance(it));
        (it.partition() != partition, taken.contains(&it.name), distance, it.gpu_count())
    });
    let lost = attempt.shares.iter().enumerate().filter(|(at, share)| {
        !attempt.live.spares.contains_key(at)
            && node_of(&share.node).is_some_and(|node| is_in_doubt(t, node))
    });
    lost.zip(free).map(|((at, _), spare)| (at, spare.name.clone())).collect()
}
