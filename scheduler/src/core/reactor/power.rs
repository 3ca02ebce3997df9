//! Switches a pool's VMs on for queued work, and off when they are idle.
//!
//! Each step is stored before its command runs, and a command that a restart cut short is run
//! again. Until a stop has succeeded, the VM counts as on, since it may still be billed.

use super::{for_each, nodes, reporting};
use crate::core::{
    Core, Effect,
    model::{Checked, Machine, Millis, Node, PowerCommand, PowerStep, PowerVerb, Time},
    policy::{demand, power},
    tables::Tables,
};
use ranq_proto::v1::NodeState;
use ranq_spec::Power;
use std::collections::BTreeSet;

const KEPT_ON_FOR_TRANSFER: Millis = Millis::seconds(10);

/// Gives each name of the pool's `power` a node, so that it shows before it has ever joined.
pub(super) fn list_machines(core: &mut Core, pool: &str) -> Checked {
    let t = &mut core.tables;
    let power = t.pools.get(pool).and_then(|pool| pool.spec.power.as_ref());
    let names = BTreeSet::from_iter(power.map(Power::names).unwrap_or_default());
    let always_exist = power.is_some_and(|power| power.create.is_none());
    for name in &names {
        if t.nodes.find(name).is_none() {
            t.nodes.insert(Node { name: name.clone(), pool: pool.into(), ..Node::default() });
        }
    }
    let is_wrong = |it: &Node| it.pool == pool && it.power.is_some() != names.contains(&it.name);
    for name in t.nodes.names_where(is_wrong) {
        let node = t.nodes.edit(&name)?;
        let has_joined = !node.key_hash.is_empty();
        let step = if has_joined { PowerStep::On } else { PowerStep::Off };
        let new = Machine {
            step,
            exists: has_joined || always_exist,
            since: t.now,
            ..Machine::default()
        };
        node.power = node.power.is_none().then_some(new);
        (node.live.last_busy, node.live.is_commanded, node.live.is_retiring) =
            (t.now, false, false);
        if node.power.is_none() && !has_joined {
            t.nodes.remove(&name);
        }
    }
    Ok(())
}

/// Its agent has connected, whoever switched it on.
pub(super) fn agent_arrived(node: &mut Node, now: Time) {
    use PowerStep::{Booting, Off, On, Unsure};
    if let Some(machine) = &mut node.power {
        machine.exists = true;
        if matches!(machine.step, Off | Unsure | Booting) && !node.live.is_commanded {
            machine.go(On, now);
            node.live.is_retiring = false;
        }
    }
}

/// Has a node that is off switched on for a transfer, and returns its name. See `power::to_wake`.
pub fn on_transfer_wanted(
    core: &mut Core,
    name: Option<&str>,
    pool: &str,
    user: Option<&str>,
) -> Option<String> {
    let t = &mut core.tables;
    let name = power::to_wake(t, name, pool, user)?.name.clone();
    t.nodes.edit_quietly(&name).ok()?.wanted_until = t.now + KEPT_ON_FOR_TRANSFER;
    Some(name)
}

/// To be called about once a second.
pub(super) fn manage(core: &mut Core) {
    let pools = core.tables.pools.values().filter_map(|pool| {
        Some((pool.spec.name.clone(), pool.spec.power.clone()?, pool.size_range()?))
    });
    for (pool, power, (least, most)) in Vec::from_iter(pools) {
        let wanted = demand::wanted_nodes(&core.tables, &pool, least, most);
        reporting(core, |core| retire_excess(&mut core.tables, &pool, most));
        let machines = || core.tables.nodes.machines(&pool).map(|(node, _)| node);
        let working = machines().filter(|node| node.is_coming_or_fit()).count() as u32;
        let (names, mut spare) =
            (Vec::from_iter(machines().map(|it| it.name.clone())), working.saturating_sub(least));
        // The last names go first, as placement fills the first.
        for_each(core, names.into_iter().rev(), |core, name| {
            step(&mut core.tables, &name, &power, wanted.contains(&name), &mut spare)?;
            command(core, &name, &power)
        });
    }
}

fn retire_excess(t: &mut Tables, pool: &str, most: u32) -> Checked {
    let serving = power::by_worth(t, pool).into_iter().enumerate();
    let wrong = serving.filter(|(at, node)| node.live.is_retiring != (*at >= most as usize));
    for name in Vec::from_iter(wrong.map(|(_, node)| node.name.clone())) {
        t.nodes.edit_live(&name)?.is_retiring ^= true;
    }
    Ok(())
}

/// The node's machine, unless a command for it is under way.
fn at_rest(node: &Node) -> Option<&Machine> {
    node.power.as_ref().filter(|_| !node.live.is_commanded)
}

fn set_machine(t: &mut Tables, name: &str, machine: Machine) -> Checked {
    let node = t.nodes.edit(name)?;
    node.live.is_retiring &= node.power.as_ref().is_some_and(|old| old.step == machine.step);
    node.power = Some(machine);
    Ok(())
}

fn step(t: &mut Tables, name: &str, power: &Power, is_wanted: bool, spare: &mut u32) -> Checked {
    let node = t.nodes.get(name)?;
    if is_wanted || power::is_working(node) || node.own_state() == NodeState::Preparing {
        t.nodes.edit_quietly(name)?.last_busy = t.now;
    }
    let node = t.nodes.get(name)?;
    let next =
        at_rest(node).map(|machine| power::next_state(t, (node, machine), power, is_wanted, spare));
    if let Some(next) = next.filter(|next| Some(next) != node.power.as_ref()) {
        if node.is_connected() {
            let until = node.holds_files(t.now).then_some(t.now + t.settings.keep_on_node);
            t.nodes.edit(name)?.files_until = until.unwrap_or_default();
        }
        set_machine(t, name, next)?;
    }
    Ok(())
}

fn command(core: &mut Core, name: &str, power: &Power) -> Checked {
    let t = &mut core.tables;
    let machine = at_rest(t.nodes.get(name)?);
    let Some((machine, verb)) =
        machine.and_then(|it| Some((it, power::due_command(t, it, power)?)))
    else {
        return Ok(());
    };
    let command = match verb {
        PowerVerb::Create => &power.create,
        PowerVerb::Start => &power.start,
        PowerVerb::Stop => &power.stop,
        PowerVerb::Delete => &power.delete,
    };
    let Some(command) = command else {
        // The pool's file has lost that command since the step began.
        return set_machine(
            t,
            name,
            Machine { step: PowerStep::On, since: t.now, ..machine.clone() },
        );
    };
    t.nodes.edit_quietly(name)?.is_commanded = true;
    let (words, time_limit) = (Power::words(command, name), power.time_limit);
    core.outbox.push(Effect::Power(PowerCommand { node: name.into(), verb, words, time_limit }));
    Ok(())
}

/// `failure` completes "its stop command ...". The node may have left its pool's `power` meanwhile.
pub fn on_power_result(core: &mut Core, name: &str, verb: PowerVerb, failure: Option<String>) {
    let node = core.tables.nodes.find(name).filter(|node| node.live.is_commanded);
    if let Some(machine) = node.and_then(|node| node.power.clone()) {
        reporting(core, |core| take_result(core, name, machine, verb, failure));
    }
}

fn take_result(
    core: &mut Core,
    name: &str,
    mut machine: Machine,
    verb: PowerVerb,
    failure: Option<String>,
) -> Checked {
    let (now, is_connected) = (core.tables.now, core.tables.nodes.get(name)?.is_connected());
    let told = format!("its {verb} command {}", failure.as_deref().unwrap_or("passed"));
    match (machine.step, failure.is_some()) {
        (PowerStep::Starting, _) if is_connected => machine.go(PowerStep::On, now),
        (PowerStep::Starting, false) => {
            machine.exists = true;
            machine.go(PowerStep::Booting, now);
        }
        (PowerStep::Starting, true) => {
            machine.fail(&told, Some(verb), now);
            machine.go(PowerStep::Unsure, now);
        }
        (_, true) => {
            machine.fail(&told, Some(verb), now);
            machine.since = Time::default();
        }
        (step, false) => {
            machine.exists &= step != PowerStep::Deleting;
            machine.trouble.take_if(|_| machine.failed_command == Some(verb));
            machine.go(PowerStep::Off, now);
        }
    }
    let is_off = machine.step == PowerStep::Off;
    core.tables.nodes.edit_quietly(name)?.is_commanded = false;
    set_machine(&mut core.tables, name, machine)?;
    if is_off && is_connected {
        nodes::disconnect(core, name, "it was switched off")?;
    }
    core.outbox.log(format!("node {name}: {told}"));
    Ok(())
}
