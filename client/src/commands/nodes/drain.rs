//! Keeps a drain of a whole pool apart from the drains that its nodes had before.

use crate::{Usage, terminal::warn};
use ranq_proto::v1::Node;
use ranq_spec::foreign::slurm::hostlist::fold_sorted;
use std::collections::BTreeMap;

fn by_reason(nodes: &[Node]) -> BTreeMap<&str, String> {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for node in nodes.iter().filter(|node| node.awaits_resume) {
        names.entry(&*node.drain_reason).or_default().push(&node.name);
    }
    names.into_iter().map(|(why, names)| (why, fold_sorted(names))).collect()
}

/// A drain that ends by itself, such as a window's, does not count.
pub fn skip_drained(nodes: &mut Vec<Node>) {
    for (why, names) in by_reason(nodes) {
        warn(&format!("skipped {names}, drained already ({why})"));
    }
    nodes.retain(|node| !node.awaits_resume);
}

pub fn require_one_reason(nodes: &[Node]) -> Result<(), Usage> {
    let groups = by_reason(nodes);
    if groups.len() < 2 {
        return Ok(());
    }
    let groups = Vec::from_iter(groups.iter().map(|(why, names)| format!("'{names}' ({why})")));
    Err(Usage(format!(
        "the pool's nodes were drained for different reasons, so name those to resume: {}",
        groups.join(", ")
    )))
}
