//! When a pool's VM is switched on or off, and by which command.

use super::{admission, capacity, leases};
use crate::core::{
    model::{Machine, Millis, Node, PowerStep, PowerVerb},
    tables::Tables,
};
use ranq_proto::v1::NodeState;
use ranq_spec::Power;

/// The time for a lost node to finish a reboot, before it is stopped and can be replaced.
const LOST_PATIENCE: Millis = Millis::minutes(3);

pub fn is_working(node: &Node) -> bool {
    !node.live.held.is_empty()
        || (node.is_connected() && node.live.is_transferring)
        || node.is_kept_out()
        || node.rollout.turn.is_some()
}

/// The pool's serving nodes, with those that it would miss the least at the end.
pub fn by_worth<'a>(t: &'a Tables, pool: &'a str) -> Vec<&'a Node> {
    let serving = t.nodes.machines(pool).filter(|(_, machine)| machine.is_serving());
    let mut nodes = Vec::from_iter(serving.map(|(node, _)| node));
    nodes.sort_by_key(|it| (!it.is_kept_out(), it.live.is_retiring, it.live.held.is_empty()));
    nodes
}

/// The node to switch on for a transfer. With no name it is any of the pool's, or with no pool of any.
/// With a `user`, its pool must admit that user.
pub fn to_wake<'a>(
    t: &'a Tables,
    name: Option<&str>,
    pool: &str,
    user: Option<&str>,
) -> Option<&'a Node> {
    let fits = |node: &Node, machine: &Machine| match name {
        Some(name) => node.name == name && machine.exists,
        None => pool.is_empty() || node.pool == pool,
    };
    let may_start = |node: &Node| {
        !node.is_kept_out() && !node.has_barred_vm() && capacity::most_on(t, &node.pool) > Some(0)
    };
    let machines = t.nodes.iter().filter_map(|node| Some((node, node.power.as_ref()?)));
    let best = machines
        .filter(|(node, machine)| fits(node, machine) && may_start(node))
        .filter(|(node, _)| user.is_none_or(|user| admission::admits(t, &node.pool, user)))
        .min_by_key(|(_, machine)| (!machine.is_serving(), machine.failures));
    best.map(|(node, _)| node)
}

/// The machine as it is to be now. `spare` is how many more working nodes the pool has than its
/// `min`, and counts down with each one that is let go.
pub fn next_state(
    t: &Tables,
    (node, machine): (&Node, &Machine),
    power: &Power,
    is_wanted: bool,
    spare: &mut u32,
) -> Machine {
    use PowerStep::*;
    let (now, idle, mut machine) = (t.now, Millis::from(power.idle), machine.clone());
    let down = match (&power.delete, &power.stop) {
        (Some(_), _) if !node.holds_files(now) => Some(Deleting),
        (_, stop) => stop.as_ref().map(|_| Stopping),
    };
    let next = match machine.step {
        Off | Unsure if is_wanted => Some(Starting),
        Off => down.filter(|step| *step == Deleting && machine.exists),
        Unsure => down.filter(|_| now >= machine.not_before + idle.max(Millis::seconds(2))),
        Booting if now - machine.since >= power.time_limit.into() => {
            let why = format!("its agent did not connect within {} of the start", power.time_limit);
            machine.fail(&why, None, now);
            down.or(Some(Unsure))
        }
        Booting if node.live.is_retiring => down,
        Stopping | Deleting if is_wanted => Some(On),
        On if is_working(node) => None,
        On if !node.is_connected() => down.filter(|_| {
            leases::is_over(t, node) && now - node.live.last_heard >= idle.min(LOST_PATIENCE)
        }),
        On if node.live.is_retiring => down,
        On if now - node.live.last_busy < idle.max(Millis(1)) || down.is_none() => None,
        On if !node.is_coming_or_fit() => {
            machine.fail("it was switched off as unfit for work", None, now);
            down
        }
        On if *spare > 0 => {
            *spare -= 1;
            down
        }
        _ => None,
    };
    match next {
        Some(step) => machine.go(step, now),
        None if machine.step == On
            && node.own_state() == NodeState::Ready
            && node.unverified.is_none() =>
        {
            machine = Machine {
                step: On,
                since: machine.since,
                exists: machine.exists,
                ..Machine::default()
            };
        }
        None => {}
    }
    machine
}

/// The command that is due for the machine's step, if any.
pub fn due_command(t: &Tables, machine: &Machine, power: &Power) -> Option<PowerVerb> {
    // The first try of a stop waits for no earlier failure's back-off, since the VM is billed meanwhile.
    if t.now < machine.not_before && machine.since != t.now {
        return None;
    }
    let must_create = power.create.is_some() && !(machine.exists && power.start.is_some());
    match machine.step {
        PowerStep::Starting if must_create => Some(PowerVerb::Create),
        PowerStep::Starting => Some(PowerVerb::Start),
        PowerStep::Stopping => Some(PowerVerb::Stop),
        PowerStep::Deleting => Some(PowerVerb::Delete),
        _ => None,
    }
}
