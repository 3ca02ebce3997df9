//! The scheduler's start and stop, the passing of time, and the end of each turn.

use super::{
    attempts, blame, cancel, dependencies, events, for_each, jobs, leases, maintenance, membership,
    nodes, placement, pools, power, ranges, reports, restore, rollout, spares, verification,
};
use crate::core::{
    Core,
    model::{Held, Millis, Settings, StoreRoom, Time},
    outbox::Outbox,
    tables::{Snapshot, Tables},
};
use ranq_spec::Count;
use std::collections::BTreeMap;

const SLOW_TICK: Millis = Millis(900);
const COMPACT_EVERY: Millis = Millis::minutes(1);

/// Rebuilds what follows from the stored rows: the queue, and what each node and user holds.
pub fn on_start(settings: Settings, stored: Snapshot, now: Time) -> Core {
    let outbox = Outbox::new(restore::last_event_id(&stored));
    let tables = Tables::new(settings, stored, now);
    let reported_gangs = Default::default();
    let mut started = Core { tables, outbox, last_tick: now, last_slow_tick: now, reported_gangs };
    let core = &mut started;
    leases::restart(core);
    let cluster = core.tables.cluster.edit();
    (cluster.epoch, cluster.lease) = (cluster.epoch + 1, core.tables.settings.lease);
    pools::ensure_default(core);
    let names = core.tables.nodes.names_where(|_| true);
    for_each(core, names, |core, name| nodes::relabel(core, &name));
    let ids = Vec::from_iter(core.tables.jobs.iter().map(|job| job.id));
    for_each(core, ids, |core, id| {
        attempts::hold_again(core, id)?;
        jobs::offer_tasks(core, id)?;
        // The last scheduler may have stopped before it could pair these tasks.
        if !core.tables.jobs.get(id)?.spec.after_each.is_empty() {
            core.tables.jobs.review_all_tasks(id);
        }
        core.tables.jobs.compact_one(id);
        Ok(())
    });
    restore::hold_orphans_again(core);
    started
}

/// Lets jobs run on while the scheduler is away. Nothing may be fed in after this.
pub fn on_stop(core: &mut Core) {
    reports::act_on_gangs(core);
    core.tables.ledger.save();
    save_meters_and_phases(core, true);
    leases::lengthen_for_stop(core);
}

/// `blank` leads to this scheduler and its fellows. The tokens of jobs are made from it.
pub fn on_addresses(core: &mut Core, blank: ranq_proto::Token) {
    core.tables.blank_token = Some(blank);
    let connected = core.tables.nodes.names_where(|node| node.is_connected());
    for_each(core, connected, |core, name| membership::send(core, &name));
}

pub fn on_room(core: &mut Core, room: StoreRoom) {
    if std::mem::replace(&mut core.tables.store_room, room) != room {
        core.tables.jobs.queue_mut().set_pass_due(true);
    }
}

/// Comes after the turn's other calls, and before its commit.
pub fn on_turn_end(core: &mut Core) {
    reports::act_on_gangs(core);
    cancel::go_on_closing(core);
    dependencies::review_paired_tasks(core);
    if core.tables.nodes.is_any_touched() || core.tables.pools.has_changed() {
        rollout::advance_all(core);
    }
    membership::finish_moves(core);
    let touched = core.tables.nodes.take_touched();
    if !touched.is_empty() || core.tables.pools.has_changed() || core.tables.users.has_changed() {
        core.tables.jobs.queue_mut().set_pass_due(true);
    }
    for_each(core, &touched, |core, name| maintenance::set_drain(core, name));
    for_each(core, &touched, |core, name| verification::note_if_testable(&mut core.tables, name));
    for_each(core, touched, |core, name| events::node_state(core, &name));
    // Windows end on all their nodes at once, or `nodes: all` would mean the first to return.
    if core.tables.jobs.queue().is_pass_due() && has_job_for_all_nodes(&core.tables) {
        maintenance::set_all_drains(core);
    }
    if core.tables.jobs.queue().is_pass_due() {
        ranges::revoke_due(core);
    }
    placement::place(core);
}

fn has_job_for_all_nodes(t: &Tables) -> bool {
    let mut classes = t.jobs.queue().pools().values().flat_map(|pool| pool.classes.keys());
    classes.any(|class| class.shape.nodes == Count::All)
}

/// To be called a few times a second.
pub fn on_tick(core: &mut Core) {
    let now = core.tables.now;
    let gap = now - std::mem::replace(&mut core.last_tick, now);
    leases::watch_silence(core, gap);
    ranges::revoke_due(core);
    let due = core.tables.jobs.take_due_timers();
    for_each(core, due, jobs::offer_task);
    if now - core.last_slow_tick >= SLOW_TICK {
        let last = std::mem::replace(&mut core.last_slow_tick, now);
        if now.0 / COMPACT_EVERY.0 != last.0 / COMPACT_EVERY.0 {
            core.tables.jobs.compact();
        }
        slow_tick(core, last);
    }
}

fn slow_tick(core: &mut Core, last: Time) {
    count_idle(&mut core.tables);
    blame::pardon_nodes(core);
    restore::follow_up(core);
    maintenance::follow_time(core, last);
    rollout::advance_all(core);
    power::manage(core);
    spares::prepare_retries(core);
    events::all_node_states(core);
    save_meters_and_phases(core, false);
    // The size of `nodes: all` changes by itself as a lost node's lease runs out.
    if has_job_for_all_nodes(&core.tables) {
        core.tables.jobs.queue_mut().set_pass_due(true);
    }
}

fn count_idle(t: &mut Tables) {
    let mut idle = BTreeMap::from_iter(t.pools.keys().map(|pool| (pool, Held::default())));
    for node in t.nodes.iter().filter(|node| node.is_connected()) {
        idle.entry(&node.pool).and_modify(|total| {
            total.gpus += i64::from(node.gpu_count().saturating_sub(node.gpus_used()));
            total.cpus += i64::from(node.hardware.cpus.saturating_sub(node.cpus_used()));
            total.node_thousandths += 1000 * i64::from(node.live.held.is_empty());
        });
    }
    idle.into_iter().for_each(|(pool, held)| t.ledger.set_idle(pool, held));
}

fn save_meters_and_phases(core: &mut Core, is_last_chance: bool) {
    let t = &mut core.tables;
    t.meters.plot(|id| Some(t.jobs.find_active(id)?.1), t.now, is_last_chance);
    t.jobs.save_phases(is_last_chance);
}
