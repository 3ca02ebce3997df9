//! Maintenance windows, with the nodes that they cover and the jobs in their way.

use crate::core::{
    model::{Grant, Node, Time, Window},
    tables::Tables,
};
use ranq_proto::v1;
use std::collections::{BTreeMap, BTreeSet};

/// Those that are wanted and have not ended, the earliest first.
pub fn windows(t: &Tables, is_wanted: impl Fn(u64) -> bool) -> Vec<v1::Window> {
    let is_shown = |window: &&Window| window.until > t.now && is_wanted(window.id);
    let mut all = BTreeMap::<_, (&Window, Option<&String>, Vec<&Node>)>::new();
    for (name, pool) in t.pools.iter() {
        for window in pool.windows.iter().filter(is_shown) {
            let nodes = t.nodes.in_pool(name).collect();
            all.insert((window.from, window.id), (window, Some(name), nodes));
        }
    }
    for node in t.nodes.iter() {
        for window in node.windows.iter().filter(is_shown) {
            all.entry((window.from, window.id)).or_insert((window, None, Vec::new())).2.push(node);
        }
    }
    all.into_values().map(|(window, pool, nodes)| whole(t, window, pool, &nodes)).collect()
}

/// A time limit counts only once the attempt has its image and its files.
fn latest_end(t: &Tables, id: v1::AttemptId, grant: &Grant) -> Option<Time> {
    let Some((job, attempt)) = t.jobs.find_active(id) else { return grant.ends_at };
    Some(attempt.timed_from().unwrap_or(t.now) + job.longest()?)
}

fn whole(t: &Tables, window: &Window, pool: Option<&String>, nodes: &[&Node]) -> v1::Window {
    let held = nodes.iter().flat_map(|node| &node.live.held);
    let in_the_way =
        held.filter(|(id, it)| !it.is_freed && window.is_reached_by(latest_end(t, **id, it)));
    v1::Window {
        id: window.id,
        starts_at: Some(window.from.timestamp()),
        ends_at: Some(window.until.timestamp()),
        pool: pool.cloned(),
        nodes: nodes.iter().filter(|_| pool.is_none()).map(|node| node.name.clone()).collect(),
        reason: window.reason.clone(),
        jobs: Vec::from_iter(BTreeSet::from_iter(in_the_way.map(|(id, _)| id.job))),
    }
}
