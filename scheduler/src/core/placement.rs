//! The queue, and the pass that gives a task all of its nodes or none.
//!
//! Tasks go in order of submission. The oldest one of each pool that has to wait reserves
//! nodes that suit it, and later ones may use only the others, so it cannot starve.

use super::{Core, JobId, Node, Time, job::Grant, shape::Shape};
use ranq_proto::{count, v1::NodeState, word};
use ranq_spec::{Fabric, NodeCount, Size};
use std::collections::{BTreeMap, BTreeSet};

/// Bounds a pass, so that heartbeats are not kept waiting.
const STARTS_PER_PASS: usize = 256;

pub(super) type TaskKey = (JobId, u32);

#[derive(Default)]
pub(super) struct Queue {
    waiting: BTreeMap<Shape, BTreeSet<TaskKey>>,
    backing_off: BTreeMap<(Time, TaskKey), Shape>,
    reservations: BTreeMap<String, Reservation>,
    pass_due: bool,
}

struct Reservation {
    job: JobId,
    nodes: BTreeSet<String>,
}

impl Queue {
    pub fn wake(&mut self) {
        self.pass_due = true;
    }

    pub fn push(&mut self, shape: Shape, task: TaskKey, not_before: Time, now: Time) {
        if not_before > now {
            self.backing_off.insert((not_before, task), shape);
        } else {
            self.waiting.entry(shape).or_default().insert(task);
            self.wake();
        }
    }

    pub fn remove(&mut self, shape: &Shape, task: TaskKey, not_before: Time) {
        self.backing_off.remove(&(not_before, task));
        if self.waiting.get_mut(shape).is_some_and(|tasks| tasks.remove(&task) && tasks.is_empty())
        {
            self.waiting.remove(shape);
        }
        self.wake();
    }

    pub fn tick(&mut self, now: Time) {
        let due: Vec<_> = self.backing_off.extract_if(..(now + 1, (0, 0)), |_, _| true).collect();
        for ((_, task), shape) in due {
            self.push(shape, task, now, now);
        }
        // The size of `nodes: all` changes by itself as a lost node's lease runs out.
        self.pass_due |= self.waiting.keys().any(|shape| shape.nodes == NodeCount::All);
    }

    fn first(&self, shape: &Shape) -> Option<TaskKey> {
        self.waiting.get(shape)?.first().copied()
    }

    /// The older job for which the node is kept, if there is one.
    fn reserver(&self, node: &Node, job: JobId) -> Option<JobId> {
        let reservation = self.reservations.get(&node.pool)?;
        (reservation.job < job && reservation.nodes.contains(&node.name)).then_some(reservation.job)
    }
}

impl Core {
    /// Does nothing unless something has changed that could let a task start.
    pub fn place(&mut self) {
        if !std::mem::take(&mut self.queue.pass_due) {
            return;
        }
        self.queue.reservations.clear();
        let shapes = self.queue.waiting.keys();
        let mut heads: BTreeMap<_, _> =
            shapes.filter_map(|shape| Some((self.queue.first(shape)?, shape.clone()))).collect();
        let mut started = 0;
        while let Some((task, shape)) = heads.pop_first().filter(|_| started < STARTS_PER_PASS) {
            let Some(gang) = self.find_gang(&shape, task.0) else {
                self.reserve(&shape, task.0);
                continue;
            };
            self.queue.remove(&shape, task, 0);
            self.start_attempt(task, &shape, gang);
            started += 1;
            heads.extend(self.queue.first(&shape).map(|next| (next, shape)));
        }
        self.queue.pass_due = started == STARTS_PER_PASS;
    }

    fn gang_size(&self, shape: &Shape) -> usize {
        let in_service = |node: &&Node| match node.state() {
            NodeState::Drained | NodeState::Unhealthy => false,
            _ => node.drained.is_none() && !self.lease_is_over(node),
        };
        match shape.nodes {
            NodeCount::Exactly(nodes) => nodes as usize,
            NodeCount::All => self
                .nodes()
                .filter(|node| node.pool == shape.pool)
                .filter(in_service)
                .count()
                .max(1),
        }
    }

    fn ready_for<'a>(&'a self, shape: &'a Shape) -> impl Iterator<Item = &'a Node> {
        self.nodes().filter(|node| {
            shape.suits(node)
                && node.state() == NodeState::Ready
                && shape.storage_fault_on(node).is_none()
        })
    }

    fn find_gang(&self, shape: &Shape, job: JobId) -> Option<Vec<(String, Grant)>> {
        let size = self.gang_size(shape);
        let open = self.ready_for(shape).filter(|node| self.queue.reserver(node, job).is_none());
        let gang = shape.pick(size, open.filter(|node| shape.grant_on(node).is_some()))?;
        gang.into_iter().map(|node| Some((node.name.clone(), shape.grant_on(node)?))).collect()
    }

    /// A job that the ready nodes could not hold even when idle reserves nothing.
    fn reserve(&mut self, shape: &Shape, job: JobId) {
        if !self.queue.reservations.contains_key(&shape.pool) {
            let Some(nodes) = shape.pick(self.gang_size(shape), self.ready_for(shape)) else {
                return;
            };
            let nodes = nodes.into_iter().map(|node| node.name.clone()).collect();
            self.queue.reservations.insert(shape.pool.clone(), Reservation { job, nodes });
        }
    }

    /// Set if the pool's nodes could not hold the job even if all were idle and well.
    pub(super) fn why_unfit(&self, shape: &Shape) -> Option<String> {
        let (size, pool) = (self.gang_size(shape), &shape.pool);
        let members: Vec<_> = self.nodes().filter(|node| node.pool == *pool).collect();
        let suited: Vec<_> = members.iter().copied().filter(|node| shape.suits(node)).collect();
        let unseen = members.iter().filter(|node| node.hardware.cpus == 0).count();
        if size <= unseen || shape.pick(size - unseen, suited.iter().copied()).is_some() {
            return None;
        }
        let (needs, suited) =
            (format!("needs {}, but pool {pool} has", shape.describe(size)), suited.len() + unseen);
        let mut partitions = BTreeMap::<_, usize>::new();
        members
            .iter()
            .filter_map(|node| node.partition())
            .for_each(|key| *partitions.entry(key).or_default() += 1);
        let largest = partitions.into_values().max().unwrap_or(0);
        if shape.fabric == Fabric::Ib && (largest < size || suited >= size) {
            return Some(format!("{needs} at most {} in any one", largest.min(size - 1)));
        } else if suited == members.len() {
            return Some(format!("{needs} {}", count(suited, "node")));
        } else if shape.is_particular_about_gpus() {
            let gpus = members.iter().flat_map(|node| node.hardware.offered_gpus());
            let kinds: BTreeSet<_> = gpus
                .map(|gpu| {
                    format!(
                        "{} of {}",
                        gpu.parent.name(),
                        Size(gpu.memory_bytes.unwrap_or(0) >> 20 << 20)
                    )
                })
                .collect();
            let kinds =
                if kinds.is_empty() { "none".into() } else { Vec::from_iter(kinds).join(", ") };
            return Some(format!("{needs} {suited} such; its GPUs are: {kinds}"));
        }
        let most = |of: fn(&Node) -> u64| members.iter().map(|node| of(node)).max().unwrap_or(0);
        Some(format!(
            "{needs} {suited} that large; the most that a node has is {}, {} and {} of memory",
            count(most(|node| node.hardware.offered_gpus().count() as u64), "GPU"),
            count(most(|node| node.hardware.cpus.into()), "CPU"),
            Size(most(|node| node.hardware.memory_bytes) >> 20 << 20),
        ))
    }

    pub(super) fn why_waiting(&self, shape: &Shape, job: JobId) -> String {
        self.why_unfit(shape).unwrap_or_else(|| {
            let mut tally = BTreeMap::<String, usize>::new();
            for node in self.nodes().filter(|node| shape.suits(node)) {
                let standing = match (node.state(), self.queue.reserver(node, job)) {
                    (NodeState::Ready, _) if let Some(fault) = shape.storage_fault_on(node) => {
                        format!("where {}", fault.detail)
                    }
                    (NodeState::Ready, _) if shape.grant_on(node).is_none() => "busy".to_owned(),
                    (NodeState::Ready, Some(older)) => format!("kept for job {older}"),
                    (NodeState::Ready, None) => "free".to_owned(),
                    (state, _) => word(state),
                };
                *tally.entry(standing).or_default() += 1;
            }
            let tally: Vec<_> =
                tally.iter().map(|(standing, nodes)| format!("{nodes} {standing}")).collect();
            let tally =
                if tally.is_empty() { "nodes are starting".to_owned() } else { tally.join(", ") };
            format!(
                "waiting for {} in pool {}: {tally}",
                shape.describe(self.gang_size(shape)),
                shape.pool
            )
        })
    }
}
