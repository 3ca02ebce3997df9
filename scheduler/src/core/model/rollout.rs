//! Work that could take a whole pool out of service, and so reaches its nodes a few at a time.

use super::{Millis, Node, Pool, Time};
use ranq_proto::v1::PrepState;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const USUAL_REBOOT_TIME_LIMIT: Millis = Millis::minutes(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// A pool file with a new prep, check, mount or the like.
    Settings,
    Reboot,
}

/// A pool has at most one for each kind of work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rollout {
    pub started_at: Time,
    /// A node has come through it fit, so whole batches may follow.
    pub is_proven: bool,
    /// How many turns have ended without stopping it.
    pub turns_done: u32,
    /// How each failed. While there is one, no other node's turn begins.
    pub failed: BTreeMap<String, String>,
}

impl Rollout {
    pub fn is_stopped(&self) -> bool {
        !self.failed.is_empty()
    }
}

/// A node's part in its pool's rollouts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeRollout {
    /// Which of its pool's earlier files it still follows.
    pub behind: Option<u64>,
    pub is_reboot_due: bool,
    /// Its turn at a reboot has ended, and it is still in the same boot.
    pub has_missed_reboot: bool,
    /// That reboot ran out of time and may yet come, so it is drained until a boot or a resume.
    pub is_reboot_overdue: bool,
    /// While it has one, it gets no new jobs.
    pub turn: Option<Turn>,
    /// Counts the times that it was told to run its checks afresh.
    pub trials: u64,
    /// It runs the `before: job` checks with no job, until they have passed.
    pub tries_job_checks: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    pub work: Work,
    pub step: Step,
    /// When the step began.
    pub since: Time,
    pub excuse: Excuse,
    /// How often the node has booted unasked during the turn.
    pub boots: u32,
}

/// The failures that say nothing of the work. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Excuse {
    None,
    /// The node was unhealthy already.
    Checks,
    /// Its prep had failed already.
    Prep,
    /// The work undoes a change, which may have broken this node for good.
    Undo,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// For its jobs to end. Nothing has been done to it yet.
    Waiting,
    /// Until it connects with another boot id.
    Rebooting,
    Preparing,
    Checking,
}

/// How much a job depends on the mounts that a rollout was bringing when it was submitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountNeed {
    /// Its scripts may use them. It waits for them, unless the rollout has stopped.
    Possible,
    /// Its file names one.
    Certain,
}

impl Node {
    pub fn step(&self) -> Option<Step> {
        self.rollout.turn.map(|turn| turn.step)
    }

    pub fn turn_at(&self, work: Work) -> Option<Turn> {
        self.rollout.turn.filter(|turn| turn.work == work)
    }

    pub fn is_due_for(&self, work: Work) -> bool {
        match work {
            Work::Settings => self.rollout.behind.is_some(),
            Work::Reboot => self.rollout.is_reboot_due,
        }
    }

    /// Whether its turn at the work is still to come, or under way.
    pub fn has_part_in(&self, work: Work) -> bool {
        self.is_due_for(work) || self.turn_at(work).is_some()
    }

    /// Whether its prep and checks pass. `None` until it has said so of its present settings.
    pub fn is_fit(&self) -> Option<bool> {
        match self.current_prep().filter(|_| self.is_connected())?.state() {
            PrepState::Running => None,
            PrepState::Failed => Some(false),
            PrepState::Passed => (self.live.judged_by.as_ref() == Some(&self.live.wanted_rules))
                .then(|| self.faults().next().is_none()),
        }
    }
}

impl Pool {
    /// The file whose prep, checks and mounts the node has.
    pub fn file_of(&self, node: &Node) -> &ranq_spec::Pool {
        node.rollout.behind.and_then(|number| self.earlier.get(&number)).unwrap_or(&self.spec)
    }

    /// How many of its nodes may have their turn at once.
    pub fn batch(&self, nodes: usize) -> usize {
        self.spec.rollout_batch.map_or(nodes / 10, |batch| batch as usize).max(1)
    }

    pub fn reboot_time_limit(&self) -> Millis {
        self.spec.reboot_time_limit.map_or(USUAL_REBOOT_TIME_LIMIT, Millis::from)
    }

    /// The names of the mounts that an earlier file lacks, or has at another place.
    pub fn mounts_since<'a>(&'a self, old: &'a ranq_spec::Pool) -> impl Iterator<Item = &'a str> {
        let mounts = self.spec.mounts.iter();
        mounts
            .filter(|(name, mount)| old.mounts.get(*name).is_none_or(|it| it.place != mount.place))
            .map(|(name, _)| &**name)
    }
}
