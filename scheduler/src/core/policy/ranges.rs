//! How many short tasks a node gets at once, and when it must give the rest back.

use super::maintenance;
use crate::core::{
    model::{Grant, Job, Millis, Node, Shape, TaskRange},
    tables::{Reservation, Tables},
};
use ranq_proto::v1::{Feature, NodeState};
use ranq_spec::OnLost;

const LONGEST: u32 = 128;
/// An agent that reconnects answers for all of them at once, and its queue is bounded.
const MOST_QUEUED_ON_NODE: u32 = 1024;

/// After this long, what a range has not started is taken back.
fn life(t: &Tables) -> Millis {
    t.settings.range_time * 2
}

/// How many more tasks are to follow the job's next one, which is about to start on this gang.
pub fn followers(
    t: &Tables,
    (job, shape): (&Job, &Shape),
    gang: &[(String, Grant)],
    reservation: Option<&Reservation>,
) -> u32 {
    let [(name, grant)] = gang else { return 0 };
    let Some(node) = t.nodes.find(name) else { return 0 };
    let longest = job.longest().map(|longest| longest + life(t));
    // Whether a lost node had started a queued task is unknown, so it must be safe to run again.
    let may_run_again = job.spec.requeue && job.spec.on_lost == OnLost::Pause;
    let is_suited = job.live.pace.streak > 1
        && may_run_again
        && job.next_task_for_range().is_some()
        && grant.gpus.is_empty()
        && node.supports(Feature::Ranges)
        && is_welcome(job, node)
        && maintenance::is_clear(t, node, shape, longest)
        && reservation.is_none_or(|kept| kept.admits(node, longest.map(|it| t.now + it)));
    if !is_suited {
        return 0;
    }
    let queued = node.queued_attempts().count();
    let length = (t.settings.range_time.ratio_to(job.live.pace.each.max(Millis(1))) as u32)
        .min(job.live.pace.streak)
        // Ranges shrink towards the array's end, so that all nodes finish together.
        .min(job.due_tasks() / (job.live.running + 1) / 2)
        .min(LONGEST);
    length.saturating_sub(1).min(MOST_QUEUED_ON_NODE.saturating_sub(queued as u32))
}

fn is_welcome(job: &Job, node: &Node) -> bool {
    node.state() == NodeState::Ready && !job.spec.hold && !job.is_closing()
}

pub fn must_be_revoked(t: &Tables, job: &Job, node: &Node, range: &TaskRange) -> bool {
    !range.is_revoked && (t.now - range.given_at >= life(t) || !is_welcome(job, node))
}
