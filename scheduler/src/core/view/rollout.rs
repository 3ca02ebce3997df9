//! How far a rollout has come, and what an admin can do when it has stopped.

use crate::core::{
    model::{Node, Pool, Step, Work},
    tables::Tables,
};
use ranq_proto::{count, v1};

const NODES_NAMED: usize = 3;

pub fn noun(work: Work) -> &'static str {
    match work {
        Work::Settings => "rollout",
        Work::Reboot => "reboot",
    }
}

pub fn whole(t: &Tables, pool: &Pool, work: Work) -> Option<v1::Rollout> {
    let (rollout, name) = (pool.rollouts.get(&work)?, &pool.spec.name);
    let members = t.nodes.in_pool(name);
    let in_turn = Vec::from_iter(members.clone().filter(|node| node.turn_at(work).is_some()));
    let is_left = |node: &&Node| node.has_part_in(work) || rollout.failed.contains_key(&node.name);
    let left = members.clone().filter(is_left).count() as u32;
    let done = match work {
        Work::Settings => members.count() as u32 - left,
        Work::Reboot => rollout.turns_done,
    };
    let failures = rollout.failed.iter().map(|(node, how)| format!("{node} {how}"));
    let detail = match work {
        _ if rollout.is_stopped() => list(failures),
        _ if !in_turn.is_empty() => list(in_turn.iter().map(|node| doing(node))),
        Work::Settings if !rollout.is_proven => "it waits for a node that can try it".into(),
        _ => "it waits for nodes that are starting, or lost within their lease".into(),
    };
    let way_back = match work {
        Work::Settings => "applying the old file undoes it".into(),
        Work::Reboot => format!("`ranq node reboot --cancel --pool {name}` calls it off"),
    };
    let way_out = format!("`ranq pool resume {name}` goes on with the other nodes, and {way_back}");
    Some(v1::Rollout {
        stopped: rollout.is_stopped(),
        nodes_done: done,
        nodes_total: done + left,
        current_nodes: in_turn.iter().map(|node| node.name.clone()).collect(),
        failed_nodes: rollout.failed.keys().cloned().collect(),
        detail,
        way_out: if rollout.is_stopped() { way_out } else { String::new() },
        started_at: Some(rollout.started_at.timestamp()),
    })
}

fn list(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().saturating_sub(NODES_NAMED);
    let more = (more > 0).then(|| format!("and {}", count(more, "more node")));
    Vec::from_iter(items.take(NODES_NAMED).chain(more)).join("; ")
}

fn doing(node: &Node) -> String {
    let doing = match node.step() {
        Some(Step::Rebooting) => "is rebooting",
        _ if !node.is_connected() => "is not connected",
        Some(Step::Preparing) => "runs the prep",
        Some(Step::Checking) => "runs its checks",
        Some(Step::Waiting) | None => "waits for its jobs to end",
    };
    format!("{} {doing}", node.name)
}

/// For `ranq why`: a sentence for each rollout in the pool.
pub(super) fn remarks(t: &Tables, pool: &str) -> Vec<String> {
    let remark = |work| {
        let rollout = whole(t, t.pools.get(pool)?, work)?;
        Some(format!("A {} in pool {pool} {}.", noun(work), rollout.progress()))
    };
    [Work::Settings, Work::Reboot].into_iter().filter_map(remark).collect()
}
