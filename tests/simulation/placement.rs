//! Checks where an attempt starts against the windows and the topology in the store.

use crate::{disk::Disk, witness::Promise};
use ranq_scheduler::core::model::{Attempt, Job, Window};
use std::collections::BTreeSet;

/// `disk` has the commit in which the attempt started.
pub fn check_place(job: &Job, attempt: &Attempt, disk: &Disk) -> Result<(), (Promise, String)> {
    let (id, start, pool) = (attempt.id, attempt.started_at, &disk.rows.pools["default"]);
    let nodes = Vec::from_iter(attempt.shares.iter().map(|share| &disk.rows.nodes[&share.node]));
    let length = job.spec.time_limit.map(|limit| limit.millis() + job.spec.grace.millis());
    let is_reached = |window: &&Window| {
        start < window.until && length.is_none_or(|it| start.0 + it as i64 > window.from.0)
    };
    let mut windows = nodes.iter().flat_map(|node| &node.windows).chain(&pool.windows);
    if let Some(window) = windows.find(is_reached) {
        return Err((Promise::WindowsAreKeptFree, format!("{id} may run into {window}")));
    }
    // A retry's nodes keep the node ranks that they had.
    let racks = Vec::from_iter(nodes.iter().map(|node| node.labels.get("rack")));
    let is_mixed = racks.chunk_by(PartialEq::eq).count() > BTreeSet::from_iter(&racks).len();
    if is_mixed && id.number == 1 && !pool.spec.topology.is_empty() {
        return Err((Promise::NeighboursAreClose, format!("{id} is on the racks {racks:?}")));
    }
    Ok(())
}
