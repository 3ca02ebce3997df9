//! Renews the leases of nodes that are heard, and gives up those that stay silent.

use super::{events, for_each, nodes, reporting, reports};
use crate::core::{
    Core,
    model::{Checked, Extension, LiveNode, Millis, Node, SessionId},
    policy::leases,
    tables::Tables,
};
use ranq_proto::v1::{Heartbeat, Lease, to_agent::Body};
use ranq_spec::OnLost;

const SILENCE: Millis = Millis::seconds(10);
/// A longer gap between ticks means that this process was frozen, and heard nothing.
const FROZEN: Millis = Millis::seconds(3);
const CLEAN_STOP_LEASE: Millis = Millis::minutes(30);

/// Each lease counts afresh, since this scheduler's clock need not agree with the last one's.
pub(super) fn restart(core: &mut Core) {
    let names = core.tables.nodes.names_where(|_| true);
    for_each(core, names, |core, name| {
        let t = &mut core.tables;
        let longest = t.settings.lease.max(t.nodes.get(&name)?.long_lease);
        if t.cluster.lease > longest {
            t.nodes.edit(&name)?.long_lease = t.cluster.lease;
        }
        *t.nodes.edit_quietly(&name)? = LiveNode {
            why_lost: "not connected since the scheduler started",
            last_heard: t.now,
            last_busy: t.now,
            lease_until: t.now + longest.max(t.cluster.lease),
            ..LiveNode::default()
        };
        Ok(())
    });
}

pub fn on_heartbeat(core: &mut Core, name: &str, session: SessionId, beat: Heartbeat) {
    if core.tables.nodes.on_session(name, session).is_some() {
        reporting(core, |core| renew(core, name, beat));
    }
}

fn renew(core: &mut Core, name: &str, beat: Heartbeat) -> Checked {
    let t = &mut core.tables;
    let (live, until) = (t.nodes.edit_quietly(name)?, t.now + t.settings.lease);
    (live.last_heard, live.last_beat_sent_at) = (t.now, Some(beat.sent_at_ms));
    live.extension = Extension::Undecided;
    // The answer may never arrive, so the lease that the node still holds counts too.
    let held_until =
        beat.lease_left_ms.map_or(live.lease_until, |it| t.now + Millis::from_wire(it));
    live.lease_until = held_until.max(until);
    if held_until <= until {
        forget_long_lease(t, name)?;
    }
    let node = t.nodes.get(name)?;
    core.outbox.send(node, lease(node, beat.sent_at_ms, t.settings.lease));
    Ok(())
}

fn lease(node: &Node, sent_at_ms: u64, length: Millis) -> Body {
    Body::Lease(Lease {
        sent_at_ms,
        duration_ms: length.to_wire(),
        is_drained: node.drain().is_some(),
    })
}

fn forget_long_lease(t: &mut Tables, name: &str) -> Checked {
    if t.nodes.get(name)?.long_lease > Millis::ZERO {
        t.nodes.edit(name)?.long_lease = Millis::ZERO;
    }
    Ok(())
}

/// `gap` is the time since the last call.
pub(super) fn watch_silence(core: &mut Core, gap: Millis) {
    let (now, t) = (core.tables.now, &mut core.tables);
    if gap > FROZEN {
        for live in t.nodes.edit_all_quietly() {
            (live.last_heard, live.lease_until) =
                ((live.last_heard + gap).min(now), live.lease_until + gap);
        }
    }
    let silent = t.nodes.names_where(|it| it.is_connected() && now - it.live.last_heard >= SILENCE);
    for_each(core, silent, |core, name| nodes::disconnect(core, &name, "no heartbeat for 10s"));
    if let Some((silent, all)) = leases::mass_loss(&core.tables) {
        let why = format!("{} of {all} nodes fell silent together", silent.len());
        core.outbox
            .log(format!("{why}; they get one more lease, in case this scheduler is cut off"));
        for_each(core, silent, |core, name| {
            core.tables.nodes.edit_live(&name)?.extension = Extension::Granted(why.clone());
            nodes::touch_jobs(&mut core.tables, &name)
        });
    }
    let due =
        core.tables.nodes.names_where(|node| leases::is_due_to_be_given_up(&core.tables, node));
    for_each(core, due, |core, name| give_up(core, &name));
}

fn give_up(core: &mut Core, name: &str) -> Checked {
    let t = &mut core.tables;
    let more = match std::mem::replace(&mut t.nodes.edit_quietly(name)?.extension, Extension::Over)
    {
        Extension::Granted(why) => format!(", and one more since {why}"),
        _ => String::new(),
    };
    // A node that is shut out never returns, so no job waits for it.
    let (is_revoked, what) = match &t.nodes.get(name)?.revoked {
        Some(why) => (true, format!("was shut out: {why}")),
        None => (
            false,
            format!("was out of reach for longer than its lease of {}{more}", t.settings.lease),
        ),
    };
    forget_long_lease(t, name)?;
    events::node_state(core, name)?;
    reports::write_off(core, name, &what, |job, _| {
        is_revoked || job.spec.on_lost == OnLost::Pause || job.cancelled_by.is_some()
    });
    Ok(())
}

pub(super) fn lengthen_for_stop(core: &mut Core) {
    let length = CLEAN_STOP_LEASE.max(core.tables.settings.lease);
    let busy =
        core.tables.nodes.iter().filter(|node| node.is_connected() && !node.live.held.is_empty());
    let busy =
        Vec::from_iter(busy.filter_map(|it| Some((it.name.clone(), it.live.last_beat_sent_at?))));
    for_each(core, busy, |core, (name, sent_at_ms)| {
        let node = core.tables.nodes.edit(&name)?;
        node.long_lease = node.long_lease.max(length);
        core.outbox.send(node, lease(node, sent_at_ms, length));
        Ok(())
    });
}
