//! One run of a task. It has a share on each of its nodes.

use super::{Checked, Impossible, Outcome, Quiet, Time, Timeline};
use ranq_proto::v1::{
    AttemptId, Fabric, Failure, FailureKind, Goal, NumberedSignal, Peers, Phase, Report,
    ResourceSummary, Signal, StackGroup,
};
use ranq_spec::Launch;
use serde::{Deserialize, Serialize};
use std::{cmp::Reverse, collections::BTreeMap, ops::Range};

/// A node that is out of reach while more than this many are sent misses the oldest.
const SIGNALS_KEPT: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub id: AttemptId,
    pub started_at: Time,
    #[serde(flatten)]
    state: AttemptState,
    #[serde(flatten)]
    stopped_by: StoppedBy,
    /// Whether it got past prep on every node.
    pub launched: bool,
    pub shares: Vec<Share>,
    #[serde(default)]
    pub timeline: Timeline,
    /// Why its save points fail, or what they leave out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub save_trouble: Option<String>,
    /// Set while it is quiet far beyond its habit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quiet: Option<Quiet>,
    /// Where its ranks were, just before a stall or its time limit stopped it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stacks: Option<Box<LastStacks>>,
    /// The latest that users have asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub signals: Vec<NumberedSignal>,
    /// The first task of its range, if it is in one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub range_from: Option<u32>,
    /// It is behind another of its range, and holds nothing. Its node may have started it even so.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_queued: bool,
    #[serde(skip)]
    pub live: LiveAttempt,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastStacks {
    pub taken_at: Time,
    pub groups: Vec<StackGroup>,
    pub problems: Vec<String>,
}

/// What is known of an attempt only while the scheduler runs.
#[derive(Clone, Debug, Default)]
pub struct LiveAttempt {
    pub is_taking_stacks: bool,
    /// From a node's word of new files, until a round finds that none has changed.
    pub has_unsaved_files: bool,
    /// When its lost nodes were last heard, once the others have been told to prepare for a retry.
    pub prefetched_for: Option<Time>,
    /// The nodes that are preparing to take the place of lost ones, by those ones' node ranks.
    pub spares: BTreeMap<usize, String>,
}

/// It only moves down this list, and may skip any. Each but the last is a `Goal` for its nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "StateRow", into = "StateRow")]
pub enum AttemptState {
    Preparing,
    Running,
    Stopping,
    Collecting,
    /// It collects for a cancelled job, and so does not wait for the scheduler to take its files.
    GivingUp,
    Ended(Box<Ending>),
}

#[derive(Clone, Debug)]
pub struct Ending {
    pub outcome: Outcome,
    /// Whether its failure was held against the job's `retries`.
    pub spent_retry: bool,
    /// `None` if it was never sampled.
    pub resources: Option<Box<ResourceSummary>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StopRow", into = "StopRow")]
pub enum StoppedBy {
    /// It runs, or has ended by itself.
    Nobody,
    Cancel,
    /// For a stall, for a requeue, or to make room for another job.
    Scheduler(Box<Failure>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    pub node: String,
    pub address: String,
    pub boot_id: String,
    pub grant: Grant,
    pub fabric: Fabric,
    pub first_rank: u32,
    pub ranks: u32,
    pub report: Report,
    /// The node was given up on, and its reports no longer count.
    pub written_off: bool,
    /// It only collects files now, and other jobs may have its GPUs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_freed: bool,
    /// It is done, but still holds its node, for the sake of a retry.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_kept: bool,
}

/// What a share holds of its node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Grant {
    pub cpus: u32,
    pub memory_bytes: u64,
    pub gpus: Vec<String>,
    pub exclusive: bool,
    /// The node's other GPUs, which an exclusive share keeps from everyone. `Nodes::hold` sets it.
    #[serde(skip)]
    pub blocked_gpus: u32,
    /// When its time limit and grace are over.
    #[serde(default)]
    pub ends_at: Option<Time>,
    #[serde(default)]
    pub preemptible: bool,
    #[serde(default)]
    pub node_thousandths: u32,
    /// It holds nothing, and is in the way of no other.
    #[serde(skip)]
    pub is_freed: bool,
}

impl Grant {
    pub fn memory_limit(&self) -> Option<u64> {
        Some(self.memory_bytes).filter(|bytes| *bytes > 0)
    }

    pub fn gpus_taken(&self) -> u32 {
        self.gpus.len() as u32 + self.blocked_gpus
    }
}

impl From<Goal> for AttemptState {
    fn from(goal: Goal) -> Self {
        match goal {
            Goal::Prepare => Self::Preparing,
            Goal::Run => Self::Running,
            Goal::Stop => Self::Stopping,
            Goal::Finish => Self::Collecting,
            Goal::GiveUp => Self::GivingUp,
        }
    }
}

impl AttemptState {
    fn goal(&self) -> Option<Goal> {
        match self {
            Self::Preparing => Some(Goal::Prepare),
            Self::Running => Some(Goal::Run),
            Self::Stopping => Some(Goal::Stop),
            Self::Collecting => Some(Goal::Finish),
            Self::GivingUp => Some(Goal::GiveUp),
            Self::Ended(_) => None,
        }
    }
}

impl Attempt {
    pub fn new(id: AttemptId, shares: Vec<Share>, timeline: Timeline, now: Time) -> Self {
        // One node has no others to wait for, which saves a round trip.
        let state = if shares.len() == 1 { AttemptState::Running } else { AttemptState::Preparing };
        let stopped_by = StoppedBy::Nobody;
        Self {
            id,
            started_at: now,
            state,
            stopped_by,
            launched: false,
            shares,
            timeline,
            save_trouble: None,
            quiet: None,
            stacks: None,
            signals: Vec::new(),
            range_from: None,
            is_queued: false,
            live: LiveAttempt::default(),
        }
    }

    pub fn state(&self) -> &AttemptState {
        &self.state
    }

    /// What its nodes are told to do, or `None` once it has ended.
    pub fn goal(&self) -> Option<Goal> {
        self.state.goal()
    }

    pub fn ending(&self) -> Option<&Ending> {
        if let AttemptState::Ended(ending) = &self.state { Some(ending) } else { None }
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        Some(&self.ending()?.outcome)
    }

    pub fn has_ended(&self) -> bool {
        self.ending().is_some()
    }

    /// False once it has failed, finished or been told to stop.
    pub fn can_be_stopped(&self) -> bool {
        matches!(self.state, AttemptState::Preparing | AttemptState::Running)
            && self.stopped_by == StoppedBy::Nobody
    }

    pub fn is_cancelled(&self) -> bool {
        self.stopped_by == StoppedBy::Cancel
    }

    pub fn move_to(&mut self, next: AttemptState) -> Checked {
        let is_allowed = match (self.goal(), next.goal()) {
            (Some(goal), Some(next)) => next > goal,
            (Some(_), None) => self.open_shares().next().is_none(),
            (None, _) => false,
        };
        if !is_allowed {
            let (id, state) = (self.id, &self.state);
            return Err(Impossible(format!("attempt {id} cannot go from {state:?} to {next:?}")));
        }
        self.state = next;
        Ok(())
    }

    pub fn stop(&mut self, by: StoppedBy) -> Checked {
        if !self.can_be_stopped() {
            return Err(Impossible(format!("attempt {} is past being stopped", self.id)));
        }
        self.stopped_by = by;
        Ok(())
    }

    /// Unlike a stop, it also counts for one that is ending already: a script may ask for it from its
    /// handler of the stop signal, or just before it exits.
    pub fn requeue(&mut self, why: Failure) {
        if !self.is_cancelled() {
            self.stopped_by = StoppedBy::Scheduler(why.into());
        }
    }

    pub fn is_requeued(&self) -> bool {
        matches!(&self.stopped_by, StoppedBy::Scheduler(why) if why.kind() == FailureKind::Requeued)
    }

    pub fn add_signal(&mut self, signal: Signal) {
        let number = self.signals.last().map_or(0, |last| last.number).saturating_add(1);
        self.signals.drain(..self.signals.len().saturating_sub(SIGNALS_KEPT - 1));
        self.signals.push(NumberedSignal { number, signal: Some(signal) });
    }

    /// It may have run to its end before the scheduler's order to stop reached it.
    pub fn forget_needless_stop(&mut self, ranks: u32) {
        let exits = self.shares.iter().flat_map(|share| &share.report.exits);
        let passed = exits.filter(|it| !it.stopped && it.exit.is_some_and(|exit| exit.code == 0));
        let is_optional = matches!(self.stopped_by, StoppedBy::Scheduler(_)) && !self.is_requeued();
        if is_optional && passed.count() == ranks as usize {
            self.stopped_by = StoppedBy::Nobody;
        }
    }

    pub fn held_shares(&self) -> impl Iterator<Item = &Share> {
        self.shares.iter().filter(|share| share.is_kept || !share.has_reached(Phase::Done))
    }

    /// The node rank that this node has, or is a spare for.
    pub fn node_rank_in_retry(&self, node: &str) -> Option<usize> {
        let spare = || self.live.spares.iter().find(|(_, spare)| *spare == node);
        self.node_rank(node).or_else(|| spare().map(|(&at, _)| at))
    }

    /// The shares whose nodes are not done yet.
    pub fn open_shares(&self) -> impl Iterator<Item = &Share> {
        self.shares.iter().filter(|share| !share.has_reached(Phase::Done))
    }

    /// The node ranks of the nodes that may still have processes.
    pub fn busy_node_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.shares.len()).filter(|&at| !self.shares[at].has_reached(Phase::Collecting))
    }

    pub fn node_rank(&self, node: &str) -> Option<usize> {
        // Unless a topology has ordered them, they are in the order of their names.
        let found = self.shares.binary_search_by(|share| share.node.as_str().cmp(node));
        found.ok().or_else(|| self.shares.iter().position(|share| share.node == node))
    }

    /// How many ranks ranq itself starts and keeps logs of.
    pub fn followed_ranks(&self, spec: &ranq_spec::Job) -> u32 {
        match spec.launch {
            Launch::Leader => 1,
            _ => self.shares.last().map_or(0, |share| share.rank_range().end),
        }
    }

    /// Empty unless the goal is to run. With `launch: ranks` a node needs only the first.
    pub fn peers(&self, launch: Launch) -> bytes::Bytes {
        if self.goal() != Some(Goal::Run) || self.shares.len() == 1 {
            return bytes::Bytes::new();
        }
        let needed = if launch == Launch::Ranks { 1 } else { self.shares.len() };
        let shares = self.shares.iter().take(needed);
        Peers::pack(shares.map(|share| share.report.peer.clone().unwrap_or_default()).collect())
    }

    /// The failure that caused the others, and the rank of the node where it happened.
    pub fn cause(&self) -> Option<(usize, &Failure)> {
        match &self.stopped_by {
            StoppedBy::Scheduler(failure) => return Some((0, failure)),
            StoppedBy::Cancel => return None,
            StoppedBy::Nobody => {}
        }
        let failures = (self.shares.iter().enumerate())
            .filter_map(|(at, share)| Some((at, share.report.failure.as_ref()?)));
        // mpirun fails whenever anything else does, so it is blamed last.
        let (reporter, failure) = failures.min_by_key(|&(at, failure)| {
            let is_launcher = failure.kind() == FailureKind::Launcher;
            let has_vanished = self.shares[at].vanished_at_work();
            (is_launcher, !has_vanished, Reverse(failure.onset()), failure.at_unix_ms)
        })?;
        let home = failure.rank.and_then(|rank| {
            self.shares.iter().position(|share| share.rank_range().contains(&rank))
        });
        Some((home.unwrap_or(reporter), failure))
    }

    pub fn failed_as(&self) -> Option<FailureKind> {
        self.cause().map(|(_, failure)| failure.kind())
    }

    /// `None` if it has not failed, or the scheduler stopped it.
    pub fn share_of_cause(&self) -> Option<&Share> {
        let (at, _) = self.cause().filter(|_| self.stopped_by == StoppedBy::Nobody)?;
        self.shares.get(at)
    }
}

impl Share {
    /// What it holds of its node now.
    pub fn held_grant(&self) -> Grant {
        if self.is_freed {
            Grant { is_freed: true, ..Grant::default() }
        } else {
            self.grant.clone()
        }
    }

    /// Whether its node may have files of it that the scheduler lacks.
    pub fn has_left_files(&self) -> bool {
        self.is_uncollected()
            || self.report.collected.as_ref().is_some_and(|it| it.files_on_node > 0)
    }

    pub fn rank_range(&self) -> Range<u32> {
        self.first_rank..self.first_rank.saturating_add(self.ranks)
    }

    fn has_failed_as(&self, kind: FailureKind) -> bool {
        self.report.failure.as_ref().is_some_and(|failure| failure.kind() == kind)
    }

    /// Whether the node may hold files of which the scheduler has no list.
    pub fn is_uncollected(&self) -> bool {
        let has_run = self.report.phase() == Phase::Done && !self.report.exits.is_empty();
        self.report.collected.is_none()
            && (self.written_off || has_run || self.has_failed_as(FailureKind::Upload))
    }

    /// When it vanished is unknown: a node may be last heard, or first missed, long after its
    /// ranks died.
    fn vanished_at_work(&self) -> bool {
        self.written_off
            && self.report.phase() < Phase::Exited
            && self.has_failed_as(FailureKind::Node)
    }

    pub fn has_reached(&self, phase: Phase) -> bool {
        self.written_off || self.report.phase() >= phase
    }
}

/// How a state is stored.
#[derive(Serialize, Deserialize)]
struct StateRow {
    goal: Goal,
    outcome: Option<Outcome>,
    spent_retry: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    resources: Option<Box<ResourceSummary>>,
}

impl From<StateRow> for AttemptState {
    fn from(StateRow { goal, outcome, spent_retry, resources }: StateRow) -> Self {
        let ended = |outcome| Self::Ended(Ending { outcome, spent_retry, resources }.into());
        outcome.map_or(goal.into(), ended)
    }
}

impl From<AttemptState> for StateRow {
    fn from(state: AttemptState) -> Self {
        let goal = state.goal().unwrap_or(Goal::Finish);
        let AttemptState::Ended(ending) = state else {
            return Self { goal, outcome: None, spent_retry: false, resources: None };
        };
        let Ending { outcome, spent_retry, resources } = *ending;
        Self { goal, outcome: Some(outcome), spent_retry, resources }
    }
}

/// How `StoppedBy` is stored.
#[derive(Serialize, Deserialize)]
struct StopRow {
    cancelled: bool,
    #[serde(default)]
    interruption: Option<Box<Failure>>,
}

impl From<StopRow> for StoppedBy {
    fn from(row: StopRow) -> Self {
        if row.cancelled {
            Self::Cancel
        } else {
            row.interruption.map_or(Self::Nobody, Self::Scheduler)
        }
    }
}

impl From<StoppedBy> for StopRow {
    fn from(by: StoppedBy) -> Self {
        let cancelled = by == StoppedBy::Cancel;
        let interruption =
            if let StoppedBy::Scheduler(failure) = by { Some(failure) } else { None };
        Self { cancelled, interruption }
    }
}
