//! The VM of a node whose pool switches it on and off.

use super::{Millis, Time};
use ranq_proto::v1::NodeState;
use serde::{Deserialize, Serialize};
use std::fmt;

const LONGEST_BACK_OFF: Millis = Millis::minutes(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PowerStep {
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    pub step: PowerStep,
    pub since: Time,
    /// False until it is created, and after it is deleted.
    pub exists: bool,
    pub failures: u32,
    pub not_before: Time,
    pub trouble: Option<String>,
    /// The command whose failure `trouble` describes, if it was a command's.
    pub failed_command: Option<PowerVerb>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PowerVerb {
    Create,
    Start,
    Stop,
    Delete,
}

impl fmt::Display for PowerVerb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&ranq_proto::word(self))
    }
}

#[derive(Debug)]
pub struct PowerCommand {
    pub node: String,
    pub verb: PowerVerb,
    pub words: Vec<String>,
    pub time_limit: ranq_spec::Duration,
}

impl Machine {
    /// What the node reads, where that is not up to its agent.
    pub fn state(&self) -> Option<(NodeState, &'static str)> {
        use PowerStep::*;
        Some(match self.step {
            Off if self.exists => (NodeState::Off, ""),
            Off => (NodeState::Off, "it has no VM now"),
            Starting => (NodeState::Starting, "switching on"),
            Unsure => (NodeState::Lost, "it may be on or off"),
            Booting => (NodeState::Starting, "switched on, and its agent has yet to connect"),
            Stopping => (NodeState::Drained, "switching off"),
            Deleting => (NodeState::Drained, "deleting its VM"),
            On => return None,
        })
    }

    pub fn why_leaving(&self, is_retiring: bool) -> Option<&'static str> {
        match self.state() {
            Some((NodeState::Drained, doing)) => Some(doing),
            Some(_) => None,
            None => is_retiring.then_some("its pool is shrinking"),
        }
    }

    /// Whether it counts towards the pool's `max`.
    pub fn is_billed(&self) -> bool {
        !matches!(self.step, PowerStep::Off | PowerStep::Unsure)
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.step, PowerStep::Starting | PowerStep::Booting | PowerStep::On)
    }

    pub fn go(&mut self, step: PowerStep, now: Time) {
        (self.step, self.since) = (step, now);
    }

    pub fn fail(&mut self, why: &str, command: Option<PowerVerb>, now: Time) {
        self.failures += 1;
        self.not_before = now + Millis::back_off(self.failures as usize, LONGEST_BACK_OFF);
        self.trouble = Some(format!("{why} (failure {})", self.failures));
        self.failed_command = command;
    }
}
