//! Which nodes a task could have, and which it gets.

use super::{blame, leases, maintenance, topology::Topology};
use crate::core::{
    model::{Attempt, Grant, Job, Millis, Node, Pool, Shape},
    tables::{Reservation, Tables},
};
use ranq_proto::v1::{self, NodeState};
use ranq_spec::{Count, Fabric};
use std::collections::BTreeMap;

/// The most VMs that the pool may have on, if it switches them.
pub fn most_on(t: &Tables, pool: &str) -> Option<usize> {
    t.pools.get(pool).and_then(Pool::size_range).map(|(_, most)| most as usize)
}

pub fn gang_size(t: &Tables, shape: &Shape) -> usize {
    if let Count::Exactly(nodes) = shape.nodes {
        return nodes as usize;
    }
    let in_service = |node: &&Node| {
        node.drain().is_none()
            && !node.has_not_passed()
            && node.state() != NodeState::Unhealthy
            && !leases::is_over(t, node)
    };
    let members = t.nodes.in_pool(&shape.pool);
    let members =
        members.filter(|node| shape.has_labels(node) && shape.allows(node) && !node.is_kept_out());
    let switched =
        members.clone().filter(|node| node.power.is_some() && !node.has_barred_vm()).count();
    let others = members.filter(|node| node.power.is_none()).filter(in_service).count();
    (switched.min(most_on(t, &shape.pool).unwrap_or(0)) + others).max(1)
}

pub fn ready_for<'a>(t: &'a Tables, shape: &'a Shape) -> impl Iterator<Item = &'a Node> {
    t.nodes.iter().filter(|node| shape.may_use(node) && shape.state_of(node) == NodeState::Ready)
}

/// Those that a job of this length would leave before their next maintenance window.
pub fn clear_for<'a>(
    t: &'a Tables,
    shape: &'a Shape,
    longest: Option<Millis>,
) -> impl Iterator<Item = &'a Node> {
    ready_for(t, shape).filter(move |node| maintenance::is_clear(t, node, shape, longest))
}

pub fn fits_when_idle(t: &Tables, shape: &Shape, longest: Option<Millis>) -> bool {
    shape.pick(gang_size(t, shape), clear_for(t, shape, longest)).is_some()
}

/// Takes the fullest nodes that have room, so that whole ones stay free. A retry first takes
/// other nodes than those on which it failed, and of those the ones that have its files.
pub fn find_gang(
    t: &Tables,
    job: &Job,
    (shape, longest): (&Shape, Option<Millis>),
    reservation: Option<&Reservation>,
) -> Option<Vec<(String, Grant)>> {
    let ends_at = longest.map(|longest| t.now + longest);
    let open = t.nodes.iter().filter(|node| {
        shape.has_room_on(node, node.grants())
            && reservation.is_none_or(|kept| kept.admits(node, ends_at))
            && shape.may_use(node)
            && shape.state_of(node) == NodeState::Ready
            && maintenance::is_clear(t, node, shape, longest)
    });
    let mut open = Vec::from_iter(open);
    let task = job.next_task().and_then(|index| job.task(index));
    let failures = task.map(blame::failures_by_node).unwrap_or_default();
    let last = task.and_then(|task| task.attempts.last());
    let old_ranks = last.map(old_node_ranks).unwrap_or_default();
    let fitness = |node: &Node| {
        let old_rank = old_ranks.get(&*node.name).map_or(2, |&(is_spare, _)| u8::from(is_spare));
        (failures.get(&*node.name), old_rank, node.gpu_count() > 0)
    };
    let room = |node: &Node| {
        (
            node.live.held.is_empty(),
            node.gpu_count().saturating_sub(node.gpus_used()),
            node.hardware.cpus.saturating_sub(node.cpus_used()),
        )
    };
    open.sort_by_cached_key(|node| (fitness(node), room(node)));
    let size = gang_size(t, shape);
    let mut gang = shape.pick(size, open.iter().copied())?;
    if let Some(topology) = Topology::of(t, &shape.pool) {
        // A gang gains more from being close than the pool does from full nodes.
        let merit = |node| (fitness(node), (size == 1).then(|| room(node)));
        gang = topology.gather(shape, gang, &open, merit);
        topology.sort(&mut gang);
    } else {
        gang.sort_by_key(|node| &node.name);
    }
    let gang = in_old_order(gang, &old_ranks);
    let grant = |node: &Node| {
        let grant = shape.grant_on(node, node.grants())?;
        Some((node.name.clone(), Grant { ends_at, preemptible: job.spec.preemptible, ..grant }))
    };
    gang.into_iter().map(grant).collect()
}

/// For each node of the attempt, and each spare: whether it is a spare, and its node rank.
type OldRanks<'a> = BTreeMap<&'a str, (bool, usize)>;

fn old_node_ranks(attempt: &Attempt) -> OldRanks<'_> {
    let members = attempt.shares.iter().enumerate().map(|(at, it)| (&*it.node, (false, at)));
    attempt.live.spares.iter().map(|(&at, node)| (&**node, (true, at))).chain(members).collect()
}

/// A node that had a node rank gets it again, so that the files which it has are its own.
fn in_old_order<'a>(mut gang: Vec<&'a Node>, old_ranks: &OldRanks<'_>) -> Vec<&'a Node> {
    gang.sort_by_key(|node| old_ranks.get(&*node.name).is_none_or(|&(is_spare, _)| is_spare));
    let mut places = vec![None; gang.len()];
    gang.retain(|&node| {
        let place = old_ranks.get(&*node.name).and_then(|&(_, at)| places.get_mut(at));
        place.filter(|place| place.is_none()).map(|place| *place = Some(node)).is_none()
    });
    let mut rest = gang.into_iter();
    places.into_iter().filter_map(|place| place.or_else(|| rest.next())).collect()
}

/// The fabric is on for every node of a gang or for none, since a mixed gang hangs.
pub fn fabrics(wanted: Fabric, gang: &[&Node]) -> Vec<v1::Fabric> {
    let shared = gang.first().and_then(|first| first.partition());
    let shared = shared
        .filter(|_| wanted != Fabric::Tcp && gang.iter().all(|node| node.partition() == shared));
    let has_rdma = gang.iter().any(|node| !node.hardware.infiniband.is_empty());
    let of_node = |node: &&Node| {
        let ports = node.hardware.active_fabric_ports();
        v1::Fabric {
            ports: ports.filter(|port| Some(port.partition()) == shared).cloned().collect(),
            force_tcp: wanted == Fabric::Tcp || (shared.is_none() && has_rdma),
        }
    };
    gang.iter().map(of_node).collect()
}
