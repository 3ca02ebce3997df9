//! A job has tasks, a task has attempts, and an attempt has a share on each of its nodes.
//! These types are the stored format: a new field needs a default.

use super::{Progress, Refusal, Time, folded::Spec, phases::Timeline, queue::Filing};
use ranq_proto::sha256_hex;
use ranq_proto::v1::{
    Account, AttemptId, Blob, Fabric, Failure, FailureKind, Goal, JobState, Outputs, Peers, Phase,
    Report, ResourceSummary,
};
use ranq_spec::StoragePath;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

pub type JobId = u64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub user: String,
    pub account: Account,
    pub spec: Spec,
    pub inputs: Option<Blob>,
    pub idempotency_key: Option<String>,
    /// Each attempt's gang secret is derived from it.
    pub secret: String,
    pub submitted_at: Time,
    pub cancelled_by: Option<String>,
    pub outcome: Option<Outcome>,
    /// What `each_file` has matched.
    #[serde(default)]
    pub files: Vec<String>,
    /// Its priority against other users' jobs.
    #[serde(default)]
    pub level: i32,
    #[serde(default)]
    pub level_by_admin: bool,
    /// The jobs that it still waits for, and whether each must succeed.
    #[serde(default)]
    pub blockers: BTreeMap<JobId, bool>,
    /// A row of its own.
    #[serde(skip)]
    pub progress: Option<Box<Progress>>,
    /// Rows of their own. With `progress`, only those that have started and not ended.
    #[serde(skip)]
    pub tasks: BTreeMap<u32, Box<Task>>,
    #[serde(skip)]
    pub(super) live: Live,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Live {
    /// Tasks whose next attempt is due.
    pub ready: BTreeSet<u32>,
    pub running: u32,
    /// Shares of it that run unknown to a restored backup.
    pub strays: u32,
    pub filed: Option<Filing>,
    pub failed_on: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Task {
    pub index: u32,
    pub attempts: Vec<Attempt>,
    /// The earliest time for the next attempt.
    pub not_before: Time,
    /// How many attempts it had had at the last `ranq retry`.
    #[serde(default)]
    pub round_start: u32,
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub id: AttemptId,
    pub started_at: Time,
    pub goal: Goal,
    /// Whether it got past prep on every node.
    pub launched: bool,
    /// Whether a cancel is what stopped it.
    pub cancelled: bool,
    /// Set if the scheduler stopped it, for a stall or for another job.
    #[serde(default)]
    pub interruption: Option<Failure>,
    pub shares: Vec<Share>,
    pub outcome: Option<Outcome>,
    /// Whether its failure was held against the job's `retries`.
    pub spent_retry: bool,
    #[serde(default)]
    pub timeline: Timeline,
    /// Set at its end, if it was ever sampled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<Box<ResourceSummary>>,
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
}

/// What a share holds of its node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Grant {
    pub cpus: u32,
    pub memory_bytes: u64,
    pub gpus: Vec<String>,
    pub exclusive: bool,
    /// By its time limit.
    #[serde(default)]
    pub ends_at: Option<Time>,
    #[serde(default)]
    pub preemptible: bool,
    #[serde(default)]
    pub node_thousandths: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub state: JobState,
    pub exit_code: i32,
    pub reason: String,
    pub at: Time,
}

/// Names a job's claims on blobs, before it has an id.
pub fn claim_key(secret: &str) -> String {
    sha256_hex(format!("claims {secret}").as_bytes())[..32].to_owned()
}

impl Job {
    pub fn claim_key(&self) -> String {
        claim_key(&self.secret)
    }

    /// The random part keeps another cluster's job of the same id from resuming from its files.
    pub fn output_root(&self) -> Option<StoragePath> {
        Some(self.spec.output_to.as_ref()?.join(&format!("{}-{}", self.id, &self.claim_key()[..6])))
    }

    pub fn output_folder(&self, task: u32) -> Option<StoragePath> {
        let root = self.output_root()?;
        Some(if self.progress.is_some() { root.join(&format!("task-{task}")) } else { root })
    }

    pub fn task(&self, index: u32) -> Option<&Task> {
        self.tasks.get(&index).map(|task| &**task)
    }

    pub fn get_task(&self, index: u32) -> Result<&Task, Refusal> {
        self.task(index).ok_or_else(|| {
            Refusal::NotFound(format!(
                "job {0} has no task {index}; `ranq tasks {0}` lists them",
                self.id
            ))
        })
    }

    pub(super) fn task_mut(&mut self, index: u32) -> Option<&mut Task> {
        self.tasks.get_mut(&index).map(|task| &mut **task)
    }

    pub fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        self.task(id.task)?.attempts.iter().find(|attempt| attempt.id == id)
    }

    pub fn attempts(&self) -> impl DoubleEndedIterator<Item = &Attempt> {
        self.tasks.values().flat_map(|task| &task.attempts)
    }

    pub fn is_placed(&self) -> bool {
        self.live.running > 0
    }

    pub fn fold(&mut self) {
        if !self.is_placed() {
            self.spec.fold();
        }
    }

    pub fn ran_on(&self, node: &str) -> bool {
        self.attempts().any(|attempt| attempt.node_rank(node).is_some())
    }
}

impl Task {
    pub(super) fn is_waiting(&self) -> bool {
        self.outcome.is_none() && self.live_attempt().is_none()
    }

    pub fn outputs(&self) -> Outputs {
        let shares = self.last_collected(u32::MAX).map_or(&[][..], |attempt| &attempt.shares);
        let sum = |of: fn(&ranq_proto::v1::Collected) -> u64| {
            shares
                .iter()
                .filter_map(|share| share.report.collected.as_ref())
                .map(of)
                .fold(0, u64::saturating_add)
        };
        Outputs {
            files: sum(|part| part.files),
            bytes: sum(|part| part.bytes),
            files_on_nodes: sum(|part| part.files_on_node),
            bytes_on_nodes: sum(|part| part.bytes_on_node),
        }
    }

    /// Whether any node may hold files of it that the scheduler lacks.
    pub fn has_left_files(&self) -> bool {
        let shares = self.attempts.iter().flat_map(|attempt| &attempt.shares);
        shares.into_iter().any(|share| {
            share.is_uncollected()
                || share
                    .report
                    .collected
                    .as_ref()
                    .is_some_and(|collected| collected.files_on_node > 0)
        })
    }

    pub fn get_attempt(&self, number: u32) -> Result<&Attempt, Refusal> {
        self.attempts.iter().find(|attempt| attempt.id.number == number).ok_or_else(|| {
            let attempts = ranq_proto::count(self.attempts.len(), "attempt");
            Refusal::NotFound(format!("there is no attempt {number}; the job has had {attempts}"))
        })
    }

    pub(super) fn live_attempt(&self) -> Option<&Attempt> {
        self.attempts.last().filter(|attempt| attempt.outcome.is_none())
    }

    /// The last attempt before number `before` whose outputs were collected from any node.
    pub fn last_collected(&self, before: u32) -> Option<&Attempt> {
        let collected =
            |attempt: &Attempt| attempt.shares.iter().any(|share| share.report.collected.is_some());
        self.attempts.iter().rfind(|attempt| attempt.id.number < before && collected(attempt))
    }
}

impl Attempt {
    pub fn node_rank(&self, node: &str) -> Option<usize> {
        self.shares.iter().position(|share| share.node == node)
    }

    /// How many ranks ranq itself starts and keeps logs of.
    pub fn followed_ranks(&self, spec: &ranq_spec::Job) -> u32 {
        match spec.launch {
            ranq_spec::Launch::Leader => 1,
            _ => self.shares.last().map_or(0, |share| share.rank_range().end),
        }
    }

    /// Without a relay a node needs only the first, which keeps a large gang's start linear.
    pub(super) fn peers(&self, launch: ranq_spec::Launch) -> bytes::Bytes {
        let needed = if launch == ranq_spec::Launch::Ranks { 1 } else { self.shares.len() };
        let shares = self.shares.iter().take(needed);
        Peers::pack(shares.map(|share| share.report.peer.clone().unwrap_or_default()).collect())
    }

    /// The failure that caused the others, and the place of the node where it happened.
    pub fn cause(&self) -> Option<(usize, &Failure)> {
        if let Some(interruption) = &self.interruption {
            return Some((0, interruption));
        }
        let failures = self
            .shares
            .iter()
            .enumerate()
            .filter_map(|(at, share)| Some((at, share.report.failure.as_ref()?)));
        // mpirun fails whenever anything else does, so it is blamed last.
        let (reporter, failure) = failures
            .min_by_key(|&(at, failure)| {
                let is_launcher = failure.kind() == FailureKind::Launcher;
                (is_launcher, !self.shares[at].vanished_at_work(), failure.at_unix_ms)
            })
            .filter(|_| !self.cancelled)?;
        let home = failure.rank.and_then(|rank| {
            self.shares.iter().position(|share| share.rank_range().contains(&rank))
        });
        Some((home.unwrap_or(reporter), failure))
    }

    /// An interruption is the scheduler's doing, and has none.
    pub(super) fn node_of_cause(&self) -> Option<String> {
        let (at, _) = self.cause().filter(|_| self.interruption.is_none())?;
        Some(self.shares.get(at)?.node.clone())
    }
}

impl Share {
    pub fn rank_range(&self) -> Range<u32> {
        self.first_rank..self.first_rank.saturating_add(self.ranks)
    }

    /// Whether the node may hold files of which the scheduler has no list.
    pub fn is_uncollected(&self) -> bool {
        let not_stored = self
            .report
            .failure
            .as_ref()
            .is_some_and(|failure| failure.kind() == FailureKind::Upload);
        self.report.collected.is_none() && (self.written_off || not_stored)
    }

    /// When it did is unknown: a node may be last heard, or first missed, long after its ranks died.
    fn vanished_at_work(&self) -> bool {
        let is_node = |failure: &Failure| failure.kind() == FailureKind::Node;
        self.written_off
            && self.report.phase() < Phase::Exited
            && self.report.failure.as_ref().is_some_and(is_node)
    }

    pub(super) fn has_reached(&self, phase: Phase) -> bool {
        self.written_off || self.report.phase() >= phase
    }
}
