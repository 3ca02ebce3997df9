//! How long a node's jobs may run unheard, and when the node is given up.

use crate::core::{
    model::{Extension, Millis, Node},
    tables::Tables,
};
use ranq_proto::v1::NodeState;

const LONGEST_HEARTBEAT_GAP: Millis = Millis::seconds(2);
/// It takes this many, and half of the nodes, to suggest that the scheduler is the one cut off.
const FEWEST_IN_MASS_LOSS: usize = 2;

pub fn heartbeat_gap(t: &Tables) -> Millis {
    LONGEST_HEARTBEAT_GAP.min(t.settings.lease / 5)
}

/// The time for a supervisor to notice that its lease is over, and to pause.
fn margin(t: &Tables) -> Millis {
    (t.settings.lease / 6).clamp(Millis::seconds(2), Millis::seconds(10))
}

/// Whether it is certain that no rank runs on the node by right of a lease.
pub fn is_over(t: &Tables, node: &Node) -> bool {
    !node.is_connected() && t.now >= node.live.lease_until + margin(t)
}

pub fn is_due_to_be_given_up(t: &Tables, node: &Node) -> bool {
    is_over(t, node)
        && match node.live.extension {
            Extension::Undecided => true,
            Extension::Granted(_) => t.now >= node.live.lease_until + margin(t) + t.settings.lease,
            Extension::Over => !node.live.held.is_empty(),
        }
}

/// If a lease has just run out and many nodes are silent: those nodes, and how many there are in
/// all. Nodes that are off, or were given up earlier, count on neither side.
pub fn mass_loss(t: &Tables) -> Option<(Vec<String>, usize)> {
    t.nodes.iter().find(|node| node.live.extension == Extension::Undecided && is_over(t, node))?;
    let counts = |node: &Node| {
        node.live.extension != Extension::Over
            && node.revoked.is_none()
            && (node.is_connected() || node.state() == NodeState::Lost)
    };
    // A short lease runs out before a silent connection is closed.
    let is_silent =
        |node: &Node| !node.is_connected() || t.now - node.live.last_heard > heartbeat_gap(t) * 2;
    let silent = t.nodes.names_where(|node| counts(node) && is_silent(node));
    let all = t.nodes.iter().filter(|node| counts(node)).count();
    (silent.len() >= FEWEST_IN_MASS_LOSS.max(all.div_ceil(2))).then_some((silent, all))
}
