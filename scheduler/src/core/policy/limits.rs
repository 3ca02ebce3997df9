//! The most that one user may hold of a pool at once.

use super::capacity;
use crate::core::{
    model::{Class, Held, Job, Node, Shape},
    tables::Tables,
};
use ranq_proto::v1::Hardware;
use ranq_spec::Limits;
use std::borrow::Cow;

/// A limit that keeps a job back.
pub struct Excess {
    pub unit: &'static str,
    pub limit: i64,
    pub held: i64,
    pub needed: i64,
}

impl Excess {
    /// Whether the job is over the limit by itself.
    pub fn is_hopeless(&self) -> bool {
        self.needed > self.limit
    }
}

/// `None` if the job's user has no limits in its pool. An admin's tests of nodes have none.
pub fn of(t: &Tables, job: &Job) -> Option<Limits> {
    let limits = t.pools.get(&job.spec.pool)?.spec.limits_of(&job.user);
    Some(limits).filter(|limits| *limits != Limits::default() && !job.spec.on_drained)
}

fn for_gang(each: Held, nodes: usize) -> Held {
    let times = |each: i64| each.saturating_mul(nodes as i64);
    Held { gpus: times(each.gpus), cpus: times(each.cpus), ..Held::TASK }
}

/// What one task is charged for, on the smallest nodes that there are enough of.
pub fn needs(t: &Tables, shape: &Shape) -> Held {
    let size = capacity::gang_size(t, shape);
    let suited = t.nodes.iter().filter(|node| shape.suits(node));
    let mut charges = Vec::from_iter(suited.map(|node| shape.charge_on(&node.hardware)));
    charges.sort_unstable_by_key(|charge| (charge.gpus, charge.cpus));
    let most = |a: Held, b: Held| Held { gpus: a.gpus.max(b.gpus), cpus: a.cpus.max(b.cpus), ..a };
    let each = charges.into_iter().take(size).reduce(most);
    for_gang(each.unwrap_or_else(|| shape.charge_on(&Hardware::default())), size)
}

pub fn excess(t: &Tables, job: &Job, shape: &Shape) -> Option<Excess> {
    of(t, job)?;
    excess_over(t, job, t.ledger.held(&shape.pool, &job.user), needs(t, shape))
}

pub fn excess_over(t: &Tables, job: &Job, held: Held, needed: Held) -> Option<Excess> {
    over(of(t, job)?, held, needed)
}

fn over(limits: Limits, held: Held, needed: Held) -> Option<Excess> {
    let kinds = [
        ("GPU", limits.gpus, held.gpus, needed.gpus),
        ("CPU", limits.cpus, held.cpus, needed.cpus),
        ("task", limits.tasks, held.tasks, needed.tasks),
    ];
    let excess = |(unit, limit, held, needed): (_, Option<u32>, i64, i64)| {
        let limit =
            limit.map(i64::from).filter(|&it| needed > 0 && held.saturating_add(needed) > it)?;
        Some(Excess { unit, limit, held, needed })
    };
    kinds.into_iter().filter_map(excess).max_by_key(Excess::is_hopeless)
}

/// Whether only what its user holds keeps it from a pool that is otherwise idle.
pub fn holds_back(t: &Tables, job: &Job, Class { shape, longest }: &Class) -> bool {
    let fits = |held| capacity::fits_when_idle(t, &within_holding(t, job, shape, held), *longest);
    of(t, job).is_some()
        && match excess(t, job, shape) {
            Some(excess) => !excess.is_hopeless(),
            None => !fits(t.ledger.held(&shape.pool, &job.user)),
        }
        && fits(Held::default())
}

/// The shape, kept off the nodes that are so large that it would be over a limit on them.
pub fn within<'a>(t: &Tables, job: &Job, shape: &'a Shape) -> Cow<'a, Shape> {
    within_holding(t, job, shape, t.ledger.held(&shape.pool, &job.user))
}

fn within_holding<'a>(t: &Tables, job: &Job, shape: &'a Shape, held: Held) -> Cow<'a, Shape> {
    let mut within = Cow::Borrowed(shape);
    if let Some(limits) = of(t, job) {
        let size = capacity::gang_size(t, shape);
        let is_too_large = |node: &&Node| {
            shape.suits(node)
                && over(limits, held, for_gang(shape.charge_on(&node.hardware), size)).is_some()
        };
        for node in t.nodes.iter().filter(is_too_large) {
            within.to_mut().avoided.insert(node.name.clone());
        }
    }
    within
}
