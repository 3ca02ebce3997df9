//! Switches a pool's VMs on for queued work, and off when they are idle.
//!
//! Each step is stored before its command runs, and a command that a restart cut short is run
//! again. Until a stop has succeeded, the VM counts as on, since it may still be billed.

use super::{Core, Effect, Node, Refusal, RowKey, Time};
use ranq_proto::v1::NodeState;
use ranq_spec::{Duration, Power};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

const LONGEST_BACK_OFF_MS: Time = 600_000;
/// For a lost node to finish a reboot, before it is stopped and can be replaced.
const LOST_PATIENCE_MS: Time = 180_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Step {
    #[default]
    Off,
    Starting,
    /// The start has failed, perhaps halfway.
    Unsure,
    /// The start has passed, and its agent has yet to connect.
    Booting,
    On,
    Stopping,
    Deleting,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub(super) step: Step,
    since: Time,
    /// False until it is created, and after it is deleted.
    exists: bool,
    failures: u32,
    pub(super) not_before: Time,
    trouble: Option<String>,
    #[serde(skip)]
    pub(super) is_commanded: bool,
    /// The pool is over its size, so it takes no more jobs.
    #[serde(skip)]
    pub(super) is_retiring: bool,
    /// A user wants files that only it can give.
    #[serde(skip)]
    wanted_until: Time,
}

#[derive(Debug)]
pub struct PowerCommand {
    pub node: String,
    pub verb: &'static str,
    pub words: Vec<String>,
    pub time_limit: Duration,
}

impl Machine {
    /// What the node reads, where that is not up to its agent.
    pub(super) fn state(&self) -> Option<(NodeState, &'static str)> {
        Some(match self.step {
            Step::Off if self.exists => (NodeState::Off, ""),
            Step::Off => (NodeState::Off, "it has no VM now"),
            Step::Starting => (NodeState::Starting, "switching on"),
            Step::Unsure => (NodeState::Lost, "it may be on or off"),
            Step::Booting => (NodeState::Starting, "switched on, and its agent has yet to connect"),
            Step::Stopping => (NodeState::Drained, "switching off"),
            Step::Deleting => (NodeState::Drained, "deleting its VM"),
            Step::On if self.is_retiring => (NodeState::Drained, "its pool is shrinking"),
            Step::On => return None,
        })
    }

    pub(super) fn trouble(&self) -> Option<&str> {
        self.trouble.as_deref()
    }

    /// Whether it counts towards the pool's `max`.
    pub(super) fn is_billed(&self) -> bool {
        !matches!(self.step, Step::Off | Step::Unsure)
    }

    pub(super) fn is_serving(&self) -> bool {
        matches!(self.step, Step::Starting | Step::Booting | Step::On)
    }

    fn go(&mut self, step: Step, now: Time) {
        (self.step, self.since, self.is_retiring) = (step, now, false);
    }

    fn fail(&mut self, why: String, now: Time) {
        self.failures += 1;
        self.not_before = now + (1000 << self.failures.min(10)).min(LONGEST_BACK_OFF_MS);
        self.trouble = Some(format!("{why} (failure {})", self.failures));
    }

    /// Its agent has connected, whoever switched it on.
    pub(super) fn arrived(&mut self, now: Time) {
        self.exists = true;
        if matches!(self.step, Step::Off | Step::Unsure | Step::Booting) && !self.is_commanded {
            self.go(Step::On, now);
        }
    }
}

impl Core {
    /// Gives each name of the pool's `power` a node, so that it shows before it has ever joined.
    pub(super) fn list_machines(&mut self, pool: &str) {
        let power = self.state.pools.get(pool).and_then(|pool| pool.spec.power.as_ref());
        let names = BTreeSet::from_iter(power.map(Power::names).unwrap_or_default());
        let always_exist = power.is_some_and(|power| power.create.is_none());
        for name in &names {
            self.state.nodes.entry(name.clone()).or_insert_with(|| Node {
                name: name.clone(),
                pool: pool.into(),
                ..Node::default()
            });
        }
        for node in self.state.nodes.values_mut().filter(|node| node.pool == pool) {
            if node.power.is_some() != names.contains(&node.name) {
                let has_joined = !node.key_hash.is_empty();
                let (step, exists) =
                    (if has_joined { Step::On } else { Step::Off }, has_joined || always_exist);
                node.power = node.power.is_none().then(|| Machine {
                    step,
                    exists,
                    since: self.now,
                    ..Machine::default()
                });
                node.live.last_busy = self.now;
                self.changed.insert(RowKey::Node(node.name.clone()));
            }
        }
        self.state.nodes.retain(|_, node| node.power.is_some() || !node.key_hash.is_empty());
    }

    pub fn resize_pool(&mut self, name: &str, size: Option<u32>) -> Result<(), Refusal> {
        let Some(names) = self.pool(name)?.spec.power.as_ref().map(Power::names) else {
            return Err(Refusal::Invalid(format!(
                "pool {name} has no `power` in its file, so ranq cannot start or stop its VMs"
            )));
        };
        if size.is_some_and(|size| size as usize > names.len()) {
            return Err(Refusal::Invalid(format!(
                "pool {name} names only {} in `power.nodes`; add more there",
                names.len()
            )));
        }
        self.state.pools.entry(name.into()).and_modify(|pool| pool.size = size);
        self.changed.insert(RowKey::Pool(name.into()));
        self.queue.wake();
        Ok(())
    }

    /// Has a node that is off switched on for a transfer. With no name, any of the pool's; with no pool, of any.
    pub fn wake_node(&mut self, name: Option<&str>, pool: &str) -> Option<String> {
        let may_grow = |node: &Node| {
            self.pool(&node.pool)
                .ok()
                .and_then(super::Pool::size_range)
                .is_some_and(|(_, most)| most > 0)
        };
        let fits = |node: &&Node| match (name, &node.power) {
            (Some(name), Some(machine)) => node.name == name && machine.exists,
            (None, Some(_)) => pool.is_empty() || node.pool == pool,
            (_, None) => false,
        };
        let nodes =
            self.nodes().filter(fits).filter(|node| node.drained.is_none() && may_grow(node));
        let name = nodes
            .min_by_key(|node| {
                node.power.as_ref().map(|machine| (!machine.is_serving(), machine.failures))
            })?
            .name
            .clone();
        self.state.nodes.get_mut(&name)?.power.as_mut()?.wanted_until = self.now + 10_000;
        Some(name)
    }

    /// To be called about once a second.
    pub(super) fn manage_power(&mut self) {
        let pools = self.state.pools.values().filter_map(|pool| {
            Some((pool.spec.name.clone(), pool.spec.power.clone()?, pool.size_range()?))
        });
        for (pool, power, (least, most)) in pools.collect::<Vec<_>>() {
            let asked_for = self
                .machines(&pool)
                .filter(|(_, machine)| machine.wanted_until > self.now)
                .map(|(node, _)| node.name.as_str());
            let wanted = self.demand(&pool, least, most, asked_for.collect());
            self.retire_excess(&pool, most);
            let mut spare =
                (self.machines(&pool).filter(|(node, _)| node.is_coming_or_fit()).count() as u32)
                    .saturating_sub(least);
            // The last names go first, as placement fills the first.
            for name in self
                .machines(&pool)
                .map(|(node, _)| node.name.clone())
                .collect::<Vec<_>>()
                .into_iter()
                .rev()
            {
                self.move_machine(&name, &power, wanted.contains(&name), &mut spare);
                self.command_machine(&name, &power);
            }
        }
    }

    pub(super) fn machines<'a>(
        &'a self,
        pool: &'a str,
    ) -> impl Iterator<Item = (&'a Node, &'a Machine)> {
        self.nodes()
            .filter(move |node| node.pool == pool)
            .filter_map(|node| Some((node, node.power.as_ref()?)))
    }

    fn retire_excess(&mut self, pool: &str, most: u32) {
        let mut serving: Vec<_> = self
            .state
            .nodes
            .values_mut()
            .filter(|node| {
                node.pool == pool && node.power.as_ref().is_some_and(Machine::is_serving)
            })
            .collect();
        serving.sort_by_key(|node| {
            (
                node.drained.is_none(),
                node.power.as_ref().map(|machine| machine.is_retiring),
                node.live.held.is_empty(),
            )
        });
        for (at, machine) in serving.into_iter().filter_map(|node| node.power.as_mut()).enumerate()
        {
            if std::mem::replace(&mut machine.is_retiring, at >= most as usize)
                != machine.is_retiring
            {
                self.queue.wake();
            }
        }
    }

    /// `spare` is how many more working nodes the pool has than its `min`.
    fn move_machine(&mut self, name: &str, power: &Power, is_wanted: bool, spare: &mut u32) {
        let (now, idle_ms, keep_ms) =
            (self.now, power.idle.millis() as Time, self.settings.keep_on_node_ms as Time);
        let lease_is_over = self.node(name).is_ok_and(|node| self.lease_is_over(node));
        let Some(node) = self.state.nodes.get_mut(name) else { return };
        let (health, is_fit, holds_files) =
            (node.own_state(), node.is_coming_or_fit(), node.holds_files(now));
        let is_connected = node.live.session.is_some();
        let is_working = !node.live.held.is_empty()
            || (is_connected && node.live.is_transferring)
            || node.drained.is_some();
        if is_working || is_wanted || health == NodeState::Preparing {
            node.live.last_busy = now;
        }
        let idle_for = now - node.live.last_busy;
        let Some(machine) = node.power.as_mut().filter(|machine| !machine.is_commanded) else {
            return;
        };
        let before = (machine.step, machine.failures);
        let down = match (&power.delete, &power.stop) {
            (Some(_), _) if !holds_files => Some(Step::Deleting),
            (_, stop) => stop.as_ref().map(|_| Step::Stopping),
        };
        let next = match machine.step {
            Step::Off | Step::Unsure if is_wanted => Some(Step::Starting),
            Step::Off => down.filter(|step| *step == Step::Deleting && machine.exists),
            Step::Unsure => down.filter(|_| now >= machine.not_before + idle_ms.max(2000)),
            Step::Booting if now - machine.since >= power.time_limit.millis() as Time => {
                machine.fail(
                    format!("its agent did not connect within {} of the start", power.time_limit),
                    now,
                );
                down.or(Some(Step::Unsure))
            }
            Step::Booting if machine.is_retiring => down,
            Step::Stopping | Step::Deleting if is_wanted => Some(Step::On),
            Step::On if is_working => None,
            Step::On if !is_connected => down.filter(|_| {
                lease_is_over && now - node.live.last_heard >= idle_ms.min(LOST_PATIENCE_MS)
            }),
            Step::On if machine.is_retiring => down,
            Step::On if idle_for < idle_ms.max(1) || down.is_none() => None,
            Step::On if !is_fit => {
                machine.fail("it was switched off as unfit for work".into(), now);
                down
            }
            Step::On if *spare > 0 => {
                *spare -= 1;
                down
            }
            _ => None,
        };
        if let Some(step) = next {
            machine.go(step, now);
            self.queue.wake();
        } else if machine.step == Step::On && health == NodeState::Ready {
            (machine.failures, machine.not_before, machine.trouble) = (0, 0, None);
        }
        if before != (machine.step, machine.failures) {
            if is_connected {
                node.files_until = if holds_files { now + keep_ms } else { 0 };
            }
            self.changed.insert(RowKey::Node(name.into()));
        }
    }

    fn command_machine(&mut self, name: &str, power: &Power) {
        let Some(machine) = self.state.nodes.get_mut(name).and_then(|node| node.power.as_mut())
        else {
            return;
        };
        // The first try of a stop waits for no earlier failure's back-off, since the VM is billed meanwhile.
        if machine.is_commanded || (self.now < machine.not_before && machine.since != self.now) {
            return;
        }
        let (verb, command) = match machine.step {
            Step::Starting
                if power.create.is_some() && !(machine.exists && power.start.is_some()) =>
            {
                ("create", &power.create)
            }
            Step::Starting => ("start", &power.start),
            Step::Stopping => ("stop", &power.stop),
            Step::Deleting => ("delete", &power.delete),
            _ => return,
        };
        // The pool's file has lost that command since the step began.
        let Some(command) = command else { return machine.go(Step::On, self.now) };
        machine.is_commanded = true;
        let words = Power::words(command, name);
        self.effects.push(Effect::Power(PowerCommand {
            node: name.into(),
            verb,
            words,
            time_limit: power.time_limit,
        }));
    }

    /// `failure` completes "its stop command ...".
    pub fn power_commanded(&mut self, name: &str, verb: &str, failure: Option<String>) {
        let (now, session) = (self.now, self.session_of(name));
        let Some(machine) = self.state.nodes.get_mut(name).and_then(|node| node.power.as_mut())
        else {
            return;
        };
        if !std::mem::take(&mut machine.is_commanded) {
            return;
        }
        let told = format!("its {verb} command {}", failure.as_deref().unwrap_or("passed"));
        match (machine.step, failure.is_some()) {
            (Step::Starting, _) if session.is_some() => machine.go(Step::On, now),
            (Step::Starting, false) => {
                machine.exists = true;
                machine.go(Step::Booting, now);
            }
            (Step::Starting, true) => {
                machine.fail(told.clone(), now);
                machine.go(Step::Unsure, now);
            }
            (_, true) => {
                machine.fail(told.clone(), now);
                machine.since = 0;
            }
            (step, false) => {
                machine.exists &= step != Step::Deleting;
                machine
                    .trouble
                    .take_if(|trouble| trouble.starts_with(&format!("its {verb} command")));
                machine.go(Step::Off, now);
                session.inspect(|&session| self.disconnect(name, session, "it was switched off"));
            }
        }
        self.changed.insert(RowKey::Node(name.into()));
        self.note(format!("node {name}: {told}"));
        self.queue.wake();
    }
}
