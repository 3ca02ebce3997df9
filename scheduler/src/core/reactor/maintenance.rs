//! Maintenance windows are planned, drain their nodes while they last, and go.

use super::for_each;
use crate::core::{
    Core,
    model::{Checked, Millis, Node, Refusal, Time, Window},
    policy::maintenance,
    tables::Tables,
};
use ranq_proto::v1::AddWindowRequest;
use std::collections::BTreeSet;

/// For one pool, and for one node. They are part of its row.
const MOST_WINDOWS: usize = 32;
const LONGEST_REASON: usize = 200;
/// The admin's clock may be behind the scheduler's.
const CLOCK_SLACK: Millis = Millis::minutes(5);
const HORIZON: Millis = Millis::hours(3650 * 24);

pub fn on_add_window(core: &mut Core, request: &AddWindowRequest) -> Result<Window, Refusal> {
    let t = &mut core.tables;
    let window = new_window(t, request)?;
    let nodes = BTreeSet::from_iter(&request.nodes);
    if request.pool.is_some() != nodes.is_empty() {
        return Err(Refusal::Invalid(
            "a window is for a pool or for nodes; give one of them".into(),
        ));
    }
    let check_room = |kind, name, windows: &[Window]| match windows.len() {
        ..MOST_WINDOWS => Ok(()),
        _ => Err(Refusal::NotNow(format!(
            "{kind} {name} has {MOST_WINDOWS} windows already; first `ranq maintenance remove` one"
        ))),
    };
    nodes.iter().try_for_each(|&name| check_room("node", name, &t.node(name)?.windows))?;
    if let Some(name) = &request.pool {
        check_room("pool", name, &t.pool(name)?.windows)?;
        t.pools.edit(name).into_iter().for_each(|pool| pool.windows.push(window.clone()));
    }
    for name in nodes {
        t.nodes.edit(name)?.windows.push(window.clone());
    }
    t.cluster.edit().last_window = window.id;
    set_all_drains(core);
    Ok(window)
}

fn new_window(t: &Tables, request: &AddWindowRequest) -> Result<Window, Refusal> {
    let from = request.starts_at.map_or(t.now, Time::from);
    let until = from + Millis::from_wire(request.length_ms);
    let mistake = if until <= from {
        "a window must last longer than zero; give `--for` a time such as 4h".into()
    } else if from < t.now - CLOCK_SLACK || until <= t.now {
        "that time has passed; give a later one, such as `tomorrow 02:00`, or `now`".into()
    } else if until > t.now + HORIZON {
        "a window must end within ten years".into()
    } else if request.reason.chars().count() > LONGEST_REASON {
        format!("the reason may have {LONGEST_REASON} characters; shorten it")
    } else {
        let reason = ranq_proto::printable(&request.reason);
        return Ok(Window { id: t.cluster.last_window + 1, from, until, reason });
    };
    Err(Refusal::Invalid(mistake))
}

/// An open window's nodes return at once.
pub fn on_remove_window(core: &mut Core, id: u64) -> Result<(), Refusal> {
    if !forget(core, |window| window.id == id) {
        let why = format!("there is no window {id}; `ranq maintenance list` shows them");
        return Err(Refusal::NotFound(why));
    }
    set_all_drains(core);
    Ok(())
}

/// Returns whether there was such a window.
fn forget(core: &mut Core, is_gone: impl Fn(&Window) -> bool) -> bool {
    let t = &mut core.tables;
    let pools = t.pools.iter().filter(|(_, pool)| pool.windows.iter().any(&is_gone));
    let pools = Vec::from_iter(pools.map(|(name, _)| name.clone()));
    let nodes = t.nodes.names_where(|node| node.windows.iter().any(&is_gone));
    let was_found = !pools.is_empty() || !nodes.is_empty();
    for name in pools {
        t.pools.edit(&name).into_iter().for_each(|pool| pool.windows.retain(|it| !is_gone(it)));
    }
    for_each(core, nodes, |core, name| {
        core.tables.nodes.edit(&name).map(|node| node.windows.retain(|it| !is_gone(it)))
    });
    was_found
}

/// To be called about once a second, with the time of the last call.
pub(super) fn follow_time(core: &mut Core, last: Time) {
    let now = core.tables.now;
    forget(core, |window| window.until <= now);
    set_all_drains(core);
    if has_job_run_out_of_time(&core.tables, last) {
        core.tables.jobs.queue_mut().set_pass_due(true);
    }
}

/// Whether a queued job has stopped fitting before a window since then. Others may have been
/// waiting behind it, for its reservation or for its user's limit.
fn has_job_run_out_of_time(t: &Tables, since: Time) -> bool {
    let of_pools = t.pools.values().flat_map(|pool| &pool.windows);
    let windows = t.nodes.iter().flat_map(|node| &node.windows).chain(of_pools);
    let starts = BTreeSet::from_iter(windows.map(|window| window.from));
    let classes = t.jobs.queue().pools().values().flat_map(|pool| pool.classes.keys());
    let is_passed = |longest| starts.range(since + longest..t.now + longest).next().is_some();
    !starts.is_empty() && classes.filter_map(|class| class.longest).any(is_passed)
}

pub(super) fn set_all_drains(core: &mut Core) {
    let t = &core.tables;
    let names = t.nodes.names_where(|node| due_drain(t, node).is_some());
    for_each(core, names, |core, name| set_drain(core, &name));
}

/// What the node's `window_drain` must become, if that is to change.
fn due_drain(t: &Tables, node: &Node) -> Option<Option<String>> {
    let open = maintenance::next_window(t, node).filter(|window| window.from <= t.now);
    Some(open.map(|window| format!("drained for {window}")))
        .filter(|wanted| *wanted != node.window_drain)
}

/// The node may have been removed.
pub(super) fn set_drain(core: &mut Core, name: &str) -> Checked {
    let t = &mut core.tables;
    if let Some(drain) = t.nodes.find(name).and_then(|node| due_drain(t, node)) {
        t.nodes.edit(name)?.window_drain = drain;
    }
    Ok(())
}
