//! Which new nodes the scheduler has tested next.

use crate::core::{
    model::{Millis, Node, Unverified},
    tables::Tables,
};
use ranq_proto::v1::NodeState;
use std::collections::BTreeMap;

/// Nodes that come together are tested together, so that each has others to be compared with.
const GAP_BETWEEN_JOINS: Millis = Millis::seconds(5);
const LONGEST_WAIT_FOR_OTHERS: Millis = Millis::minutes(5);

#[derive(Default)]
struct Batch<'a> {
    due: Vec<&'a Node>,
    may_grow: bool,
    is_overdue: bool,
}

/// By pool.
pub fn due(t: &Tables) -> BTreeMap<&str, Vec<&Node>> {
    let mut batches = BTreeMap::<_, Batch>::new();
    for node in t.nodes.iter().filter(|node| node.drain().is_none()) {
        let is_due = match node.unverified {
            Some(Unverified::New { .. }) => true,
            Some(Unverified::Inconclusive { retry_at, .. }) => retry_at <= t.now,
            _ => continue,
        };
        let batch = batches.entry(&*node.pool).or_default();
        match node.state() {
            NodeState::Starting | NodeState::Preparing => batch.may_grow = true,
            NodeState::Unverified if is_due => {
                let waited = t.now - node.live.testable_since.unwrap_or(t.now);
                batch.due.push(node);
                batch.may_grow |= waited < GAP_BETWEEN_JOINS;
                batch.is_overdue |= waited >= LONGEST_WAIT_FOR_OTHERS;
            }
            _ => {}
        }
    }
    batches.retain(|_, batch| !batch.due.is_empty() && (batch.is_overdue || !batch.may_grow));
    batches.into_iter().map(|(pool, batch)| (pool, batch.due)).collect()
}

/// The user whose jobs the tests are: the admin who applied the pool's file, or else another.
pub fn tester<'a>(t: &'a Tables, pool: &str) -> Option<&'a String> {
    let applied_by = &t.pools.get(pool)?.applied_by;
    let admins = t.users.iter().filter(|(_, user)| user.admin).map(|(name, _)| name);
    admins.min_by_key(|name| *name != applied_by)
}
