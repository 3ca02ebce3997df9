//! A job has tasks, a task has attempts, and an attempt has a share on each of its nodes.
//! These types are the stored format: a new field needs a default.

use super::{Refusal, Time};
use ranq_proto::sha256_hex;
use ranq_proto::v1::{
    Account, AttemptId, Blob, Fabric, Failure, FailureKind, Goal, JobState, Peer, Phase, Report,
};
use ranq_spec::StoragePath;
use serde::{Deserialize, Serialize};
use std::ops::Range;

pub type JobId = u64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub user: String,
    pub account: Account,
    pub spec: ranq_spec::Job,
    pub inputs: Option<Blob>,
    pub idempotency_key: Option<String>,
    /// Each attempt's gang secret is derived from it.
    pub secret: String,
    pub submitted_at: Time,
    pub cancelled_by: Option<String>,
    pub outcome: Option<Outcome>,
    /// Rows of their own, in order of index.
    #[serde(skip)]
    pub tasks: Vec<Task>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Task {
    pub index: u32,
    pub attempts: Vec<Attempt>,
    /// The earliest time for the next attempt.
    pub not_before: Time,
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
    pub shares: Vec<Share>,
    pub outcome: Option<Outcome>,
    /// Whether its failure was held against the job's `retries`.
    pub spent_retry: bool,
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

    pub fn output_folder(&self, _task: u32) -> Option<StoragePath> {
        self.output_root()
    }

    pub fn task(&self, index: u32) -> Option<&Task> {
        self.tasks.iter().find(|task| task.index == index)
    }

    pub fn get_task(&self, index: u32) -> Result<&Task, Refusal> {
        self.task(index)
            .ok_or_else(|| Refusal::NotFound(format!("job {} has no task {index}", self.id)))
    }

    pub(super) fn task_mut(&mut self, index: u32) -> Option<&mut Task> {
        self.tasks.iter_mut().find(|task| task.index == index)
    }

    pub fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        self.task(id.task)?.attempts.iter().find(|attempt| attempt.id == id)
    }

    pub fn attempts(&self) -> impl DoubleEndedIterator<Item = &Attempt> {
        self.tasks.iter().flat_map(|task| &task.attempts)
    }

    pub fn is_placed(&self) -> bool {
        self.tasks.iter().any(|task| task.live_attempt().is_some())
    }

    pub fn ran_on(&self, node: &str) -> bool {
        self.attempts().any(|attempt| attempt.node_rank(node).is_some())
    }
}

impl Task {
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

    pub(super) fn peers(&self) -> Vec<Peer> {
        self.shares.iter().map(|share| share.report.peer.clone().unwrap_or_default()).collect()
    }

    /// The failure that caused the others, and the place of the node where it happened.
    pub fn cause(&self) -> Option<(usize, &Failure)> {
        let failures = self
            .shares
            .iter()
            .enumerate()
            .filter_map(|(at, share)| Some((at, share.report.failure.as_ref()?)));
        // mpirun fails whenever anything else does, so it is blamed last.
        let (reporter, failure) = failures
            .min_by_key(|(_, failure)| {
                (failure.kind() == FailureKind::Launcher, failure.at_unix_ms)
            })
            .filter(|_| !self.cancelled)?;
        let home = failure.rank.and_then(|rank| {
            self.shares.iter().position(|share| share.rank_range().contains(&rank))
        });
        Some((home.unwrap_or(reporter), failure))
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

    pub(super) fn has_reached(&self, phase: Phase) -> bool {
        self.written_off || self.report.phase() >= phase
    }
}
