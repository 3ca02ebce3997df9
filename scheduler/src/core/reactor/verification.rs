//! New nodes wait for `ranq pool verify`, and its results come back.

use super::events;
use crate::core::{
    Core,
    model::{Checked, Millis, Refusal, Unverified},
    tables::Tables,
};
use ranq_proto::v1::{EventKind, NodeState};

const FIRST_RETRY: Millis = Millis::minutes(1);
const LONGEST_RETRY: Millis = Millis::hours(1);

/// What a node starts as when it comes into this pool.
pub(super) fn on_entering(t: &Tables, pool: &str) -> Option<Unverified> {
    let is_required = t.pools.get(pool)?.spec.verify_new_nodes;
    is_required.then_some(Unverified::New { joined_at: t.now })
}

/// A pool that no longer asks for it lets its new nodes in, but none that is known to be bad.
pub(super) fn follow_pool(t: &mut Tables, name: &str) -> Checked {
    let node = t.nodes.get(name)?;
    let is_waiting = !matches!(node.unverified, None | Some(Unverified::Failed { .. }));
    if is_waiting && on_entering(t, &node.pool).is_none() {
        t.nodes.edit(name)?.unverified = None;
    }
    Ok(())
}

/// Its wait for other new nodes starts only now, since a prep can take longer than that wait.
pub(super) fn note_if_testable(t: &mut Tables, name: &str) -> Checked {
    let Some(node) = t.nodes.find(name) else { return Ok(()) };
    let is_testable = node.state() == NodeState::Unverified && node.drain().is_none();
    let since = is_testable.then_some(node.live.testable_since.unwrap_or(t.now));
    t.nodes.edit_quietly(name)?.testable_since = since;
    Ok(())
}

/// It does nothing to a node that has been let in meanwhile.
pub(super) fn reject(core: &mut Core, name: &str, why: &str) -> Checked {
    let Some(standing) = &mut core.tables.nodes.edit(name)?.unverified else { return Ok(()) };
    *standing = Unverified::Failed { why: format!("{why:.1000}") };
    let what = format!("stays out of service: {standing}");
    events::of_node(core, name, EventKind::NodeUnhealthy, &what)
}

/// An earlier failure stands.
pub fn on_inconclusive(core: &mut Core, name: &str, why: &str) -> Result<(), Refusal> {
    let t = &mut core.tables;
    let tries = match t.node(name)?.unverified {
        None | Some(Unverified::Failed { .. }) => return Ok(()),
        Some(Unverified::New { .. }) => 0,
        Some(Unverified::Inconclusive { tries, .. }) => tries,
    };
    let retry_at = t.now + LONGEST_RETRY.min(FIRST_RETRY * (1 << tries.min(10)));
    let standing =
        Unverified::Inconclusive { why: format!("{why:.1000}"), tries: tries + 1, retry_at };
    let what = format!("stays out of service: {standing}");
    t.nodes.edit(name)?.unverified = Some(standing);
    if tries + 1 == Unverified::TRIES_BEFORE_ALARM {
        events::of_node(core, name, EventKind::NodeUnhealthy, &what)?;
    }
    Ok(())
}
