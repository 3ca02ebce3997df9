//! Which nodes a maintenance window keeps a job off.

use crate::core::{
    model::{Attempt, Job, Millis, Node, Refusal, Shape, Time, Window},
    tables::Tables,
};
use ranq_proto::v1::NodeState;
use ranq_spec::Duration;

/// The first of the node's own windows and its pool's that has not ended. It may be open already.
pub fn next_window<'a>(t: &'a Tables, node: &'a Node) -> Option<&'a Window> {
    let of_pool = t.pools.get(&node.pool).into_iter().flat_map(|pool| &pool.windows);
    let ahead = node.windows.iter().chain(of_pool).filter(|window| window.until > t.now);
    ahead.min_by_key(|window| (window.from, window.id))
}

/// The latest start of a job that is to leave the node before its next window, if it has one.
pub fn last_start(t: &Tables, node: &Node, shape: &Shape, longest: Option<Millis>) -> Option<Time> {
    Some(
        next_window(t, node).filter(|_| !shape.is_let_in(node))?.from
            - longest.unwrap_or(Millis::MAX),
    )
}

/// The most that a VM which is off takes to boot and to run its pool's prep.
fn time_to_start(t: &Tables, node: &Node) -> Millis {
    let pool = t.pools.get(&node.pool).filter(|_| node.state() == NodeState::Off);
    let Some(pool) = pool.map(|pool| &pool.spec) else { return Millis::ZERO };
    let boot = pool.power.as_ref().map_or(Millis::ZERO, |power| power.time_limit.into());
    boot + pool.prep.as_ref().map_or(Millis::ZERO, |_| pool.prep_time_limit.into())
}

/// How long a job that got the node now could take, if a window is ahead.
pub fn time_left(t: &Tables, node: &Node) -> Option<Millis> {
    Some(next_window(t, node)?.from - t.now - time_to_start(t, node))
}

/// Whether such a job would leave the node before its next window. An `on_drained` one need not,
/// since testing the node is part of the work.
pub fn is_clear(t: &Tables, node: &Node, shape: &Shape, longest: Option<Millis>) -> bool {
    time_left(t, node).is_none_or(|left| longest.unwrap_or(Millis::MAX) <= left)
        || shape.is_let_in(node)
}

/// Refuses a longer time limit with which the attempt could run into a window, or further into one.
pub fn check_time_limit(
    t: &Tables,
    (job, attempt): (&Job, &Attempt),
    spec: &ranq_spec::Job,
) -> Result<(), Refusal> {
    let shape = Shape::of(spec);
    let nodes = attempt.held_shares().filter_map(|share| t.nodes.find(&share.node));
    let nodes = nodes.filter(|node| !shape.is_let_in(node));
    let first = nodes.filter_map(|node| next_window(t, node)).min_by_key(|window| window.from);
    let Some((window, old)) = first.zip(job.spec.time_limit) else { return Ok(()) };
    let room = window.from - attempt.timed_from().unwrap_or(t.now) - spec.grace.into();
    let most = old.max(Duration::from_secs(room.to_wire() / 1000));
    if spec.time_limit.is_some_and(|limit| limit <= most) {
        return Ok(());
    }
    Err(Refusal::NotNow(format!(
        "a `time_limit` above {most} would run into {window}; `--continuations` lets the job go on \
         afterwards, and an admin can `ranq maintenance remove {}`",
        window.id
    )))
}
