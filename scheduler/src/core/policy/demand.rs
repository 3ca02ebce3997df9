//! Works out which of a pool's VMs its queue needs, by placing the waiting tasks on paper.

use super::{admission, capacity, limits, maintenance, rollout};
use crate::core::{
    model::{Class, Grant, Job, Millis, Node, PowerStep, Shape},
    tables::Tables,
};
use ranq_proto::v1::{Hardware, NodeState};
use std::collections::{BTreeMap, BTreeSet};

/// Bounds the work. More nodes are started once these jobs have left the queue.
const JOBS_PER_CLASS: usize = 10_000;

/// A node, with the tasks that it has and would get.
struct Paper {
    node: Node,
    grants: Vec<Grant>,
    is_on: bool,
    is_wanted: bool,
    /// How long a job may take there, if a maintenance window is ahead.
    time_left: Option<Millis>,
}

impl Paper {
    fn has_room(&self, shape: &Shape) -> bool {
        match self.node.hardware.cpus {
            // Of a pool's first VM nothing is known, so it is tried with one task.
            0 => self.grants.is_empty(),
            _ => shape.has_room_on(&self.node, self.grants.iter()),
        }
    }

    fn suits(&self, shape: &Shape) -> bool {
        match self.node.is_known() {
            true => shape.may_use(&self.node),
            false => shape.allows(&self.node) && !shape.awaits_mounts_on(&self.node),
        }
    }

    fn is_clear(&self, class: &Class) -> bool {
        self.time_left.is_none_or(|left| class.longest.unwrap_or(Millis::MAX) <= left)
            || class.shape.is_let_in(&self.node)
    }
}

struct Plan {
    /// Those that are on or coming first, and then the best to start.
    nodes: Vec<Paper>,
    /// How many more may be started.
    room: usize,
}

impl Plan {
    /// Takes the first nodes from `from` on that `is_fit` passes, if there are enough. Returns the first's place.
    fn take(
        &mut self,
        shape: &Shape,
        size: usize,
        from: usize,
        is_fit: impl Fn(&Paper) -> bool,
    ) -> Option<usize> {
        let fit = (from..self.nodes.len())
            .filter(|&at| self.nodes[at].suits(shape) && is_fit(&self.nodes[at]));
        let is_named = |at: &usize| shape.on_nodes.contains(&self.nodes[*at].node.name);
        let named = Vec::from_iter(fit.clone().filter(is_named).take(shape.on_nodes.len()));
        let others =
            size.checked_sub(named.len()).filter(|_| named.len() == shape.on_nodes.len())?;
        let mut gang = Vec::from_iter(fit.filter(|at| !is_named(at)).take(others).chain(named));
        gang.sort_unstable();
        let started = gang.iter().filter(|&&at| !self.nodes[at].is_on).count();
        self.room = self.room.checked_sub(started).filter(|_| gang.len() == size)?;
        for &at in &gang {
            let paper = &mut self.nodes[at];
            let whole = Grant { exclusive: true, ..Grant::default() };
            paper.grants.push(shape.grant_on(&paper.node, paper.grants.iter()).unwrap_or(whole));
            (paper.is_on, paper.is_wanted) = (true, true);
        }
        gang.first().copied()
    }
}

/// The nodes that are to be on, or to stay on.
pub fn wanted_nodes(t: &Tables, pool: &str, least: u32, most: u32) -> BTreeSet<String> {
    let mut plan = plan(t, pool, most);
    let mut working =
        plan.nodes.iter().filter(|paper| paper.is_on && paper.node.power.is_some()).count() as u32;
    for paper in &mut plan.nodes {
        if !paper.is_on
            && plan.room > 0
            && (working < least || paper.node.live.wanted_until > t.now)
        {
            (paper.is_on, paper.is_wanted) = (true, true);
            (plan.room, working) = (plan.room - 1, working + 1);
        }
    }
    let is_blind = plan.nodes.iter().all(|paper| !paper.node.is_known());
    let mut held = BTreeMap::new();
    let mut has_waiting_gang = false;
    for (class, jobs) in waiting_classes(t, pool) {
        let mut jobs = jobs.filter(|job| t.store_room.admits(job)).peekable();
        let Some(first) = jobs.peek() else { continue };
        let (shape, needs) =
            (&limits::within(t, first, &class.shape), limits::needs(t, &class.shape));
        let (size, mut from) = (capacity::gang_size(t, shape), 0);
        'class: for job in jobs {
            let held = held.entry(&job.user).or_insert_with(|| t.ledger.held(pool, &job.user));
            for _ in 0..job.startable() {
                if limits::excess_over(t, job, *held, needs).is_some() {
                    break 'class;
                }
                let is_clear = |paper: &Paper| paper.is_clear(class);
                let is_free = |paper: &Paper| is_clear(paper) && paper.has_room(shape);
                let Some(first) = plan.take(shape, size, from, is_free) else {
                    // It can reserve busy nodes only once the rest of its gang is up too.
                    let is_up = capacity::clear_for(t, shape, class.longest).count() >= size;
                    has_waiting_gang = has_waiting_gang
                        || (!is_up && plan.take(shape, size, 0, is_clear).is_some());
                    break 'class;
                };
                from = first;
                *held = *held + needs;
                if is_blind {
                    return wanted(plan);
                }
            }
        }
    }
    let reserved = t.jobs.queue().reservation(pool);
    wanted(plan)
        .into_iter()
        .chain(reserved.into_iter().flat_map(|kept| kept.nodes.iter().cloned()))
        .collect()
}

/// Each class of each user with its jobs, the most urgent first.
fn waiting_classes<'a>(
    t: &'a Tables,
    pool: &str,
) -> impl Iterator<Item = (&'a Class, impl Iterator<Item = &'a Job>)> {
    let users = t.jobs.queue().pools().get(pool).into_iter().flat_map(|queue| &queue.users);
    let users = users.filter(|(user, _)| admission::admits(t, pool, user));
    let mut classes: Vec<_> = users.flat_map(|(_, own)| &own.classes).collect();
    classes.sort_by_key(|(_, jobs)| jobs.first().map(|at| (at.level, at.job)));
    classes.into_iter().map(|(class, jobs)| {
        (&**class, jobs.iter().take(JOBS_PER_CLASS).filter_map(|at| t.jobs.find(at.job)))
    })
}

fn plan(t: &Tables, pool: &str, most: u32) -> Plan {
    let members = || t.nodes.in_pool(pool);
    let usual = members().find(|node| node.is_known());
    let billed = t.nodes.machines(pool).filter(|(_, machine)| machine.is_billed()).count();
    let paper = |node: &Node| {
        let (is_on, order) = match &node.power {
            _ if node.is_kept_out() || node.has_barred_vm() => return None,
            Some(_) if node.live.is_retiring => return None,
            _ if node.is_coming_or_fit() => (true, 0),
            Some(_) if node.live.is_commanded => return None,
            // Its stop has failed, so it may as well work.
            Some(machine) if machine.is_billed() => (node.own_state() == NodeState::Ready
                && node.unverified.is_none()
                && node.eviction().is_none()
                && billed <= most as usize)
                .then_some((true, 1))?,
            Some(machine) if machine.not_before <= t.now => {
                (false, if machine.step == PowerStep::Unsure { 2 } else { 3 })
            }
            _ => return None,
        };
        let like = Some(node).filter(|node| node.is_known()).or(usual);
        let (hardware, labels) = like.map_or((Hardware::default(), BTreeMap::new()), |like| {
            (like.hardware.inventory(), like.live.labels.clone())
        });
        let mut copy = Node {
            name: node.name.clone(),
            pool: pool.into(),
            hardware,
            features: node.features,
            power: node.power.clone(),
            ..Node::default()
        };
        copy.live.wanted_until = node.live.wanted_until;
        copy.live.barred_need = rollout::lasting_barred_need(t.pools.get(pool)?, node);
        (copy.live.labels, copy.live.storage_faults) =
            (labels, if is_on { node.live.storage_faults.clone() } else { Vec::new() });
        let grants = node.grants().cloned().collect();
        let time_left = maintenance::time_left(t, node);
        Some((order, Paper { node: copy, grants, is_on, is_wanted: false, time_left }))
    };
    let mut nodes: Vec<_> = members().filter_map(paper).collect();
    nodes.sort_by_key(|(order, paper)| {
        (
            *order,
            paper.node.power.as_ref().map(|machine| machine.not_before),
            paper.grants.is_empty(),
        )
    });
    Plan {
        nodes: nodes.into_iter().map(|(_, paper)| paper).collect(),
        room: (most as usize).saturating_sub(billed),
    }
}

fn wanted(plan: Plan) -> BTreeSet<String> {
    plan.nodes.into_iter().filter(|paper| paper.is_wanted).map(|paper| paper.node.name).collect()
}
