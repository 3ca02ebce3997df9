//! What there is one of: the cluster's own row, and the scheduler's settings.

use super::{Attempt, Job, JobId, Millis, Time};
use crate::vault::Vault;
use ranq_proto::v1::{AttemptId, Goal};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// After a restore job ids skip this many, and one more for each `AGE_PER_SKIPPED_ID` of the
/// backup's age. So a second restore of one backup also clears the ids that followed the first.
const SKIPPED_IDS: u64 = 1_000_000;
const AGE_PER_SKIPPED_ID: Millis = Millis(10);
/// Jobs with more ranks than this share that many log limits between them.
const FULL_LOG_RANKS: u64 = 16;
const LEAST_LOG_BYTES: u64 = 1 << 20;
const TASKS_OF_SMALL_JOB: u32 = 100;

#[derive(Clone, Debug)]
pub struct Settings {
    pub lease: Millis,
    pub log_limit_bytes: u64,
    pub work_limit_bytes: u64,
    /// `Millis::MAX` unless an admin has set a time.
    pub keep_on_node: Millis,
    /// How much of an array's work a node is given at once.
    pub range_time: Millis,
    pub vault: Vault,
}

impl Settings {
    /// Long against a commit, and short against what a waiting user notices.
    pub const RANGE_TIME: Millis = Millis(250);
}

/// How much room the store has. Each task that starts adds a row to it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum StoreRoom {
    #[default]
    Plenty,
    ForSmallJobs,
    /// What is left is for the commits that end and remove jobs.
    None,
}

impl StoreRoom {
    /// Whether one more of the job's tasks may start.
    pub fn admits(self, job: &Job) -> bool {
        let is_small = job.progress.as_ref().is_none_or(|it| it.started < TASKS_OF_SMALL_JOB);
        self == Self::Plenty || (self == Self::ForSmallJobs && is_small)
    }
}

impl Settings {
    /// The limit for each of the attempt's streams.
    pub fn log_limit(&self, job: &Job, attempt: &Attempt) -> u64 {
        let ranks = u64::from(attempt.followed_ranks(&job.spec)).max(1);
        let shared = self.log_limit_bytes.saturating_mul(FULL_LOG_RANKS) / ranks;
        shared.max(LEAST_LOG_BYTES).min(self.log_limit_bytes)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cluster {
    pub incarnation: String,
    pub epoch: u64,
    pub last_job: JobId,
    #[serde(default)]
    pub last_window: u64,
    /// The lease that the last scheduler gave, which nodes may still hold.
    #[serde(rename = "lease_ms")]
    pub lease: Millis,
    pub ca_certificate_pem: String,
    pub ca_key_pem: String,
    /// The certificates of its earlier CAs, the oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_cas: Vec<String>,
    /// The key of the last of those, for as long as that CA is trusted too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub old_ca_key_pem: Option<String>,
    #[serde(default)]
    pub restoration: Option<Restoration>,
    /// The last event that the webhook has dealt with, if there is a webhook.
    #[serde(default)]
    pub last_announced: Option<u64>,
}

/// What a cluster that was restored from a backup has found out about the time since.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Restoration {
    pub backup_at: Time,
    pub restored_at: Time,
    pub last_known_job: JobId,
    /// Every node has said what it runs, or has lost its lease.
    pub is_settled: bool,
    /// The keys of the nodes that were let back in. Each is only once, so that a removal holds.
    pub readmitted: BTreeSet<String>,
    /// Keyed by their ids as text.
    #[serde(rename = "strays")]
    pub orphans: BTreeMap<String, Orphan>,
}

/// An attempt that nodes run and the backup lacks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Orphan {
    pub id: AttemptId,
    pub goal: Goal,
    pub nodes: BTreeSet<String>,
}

impl Cluster {
    pub fn restored(self, incarnation: String, backup_at: Time, now: Time) -> Self {
        let skipped = SKIPPED_IDS + (now - backup_at).to_wire() / AGE_PER_SKIPPED_ID.to_wire();
        let restoration = Restoration {
            backup_at,
            restored_at: now,
            last_known_job: self.last_job,
            ..Restoration::default()
        };
        let last_job = JobId(self.last_job.0 + skipped);
        Self { incarnation, last_job, restoration: Some(restoration), ..self }
    }

    /// It marks the cluster's files, so it must not change with the CA.
    pub fn first_ca(&self) -> &str {
        self.former_cas.first().unwrap_or(&self.ca_certificate_pem)
    }

    /// The certificate and the key of the CA that is being replaced.
    pub fn old_ca(&self) -> Option<(&str, &str)> {
        self.former_cas.last().map(String::as_str).zip(self.old_ca_key_pem.as_deref())
    }

    /// Whether a file of certificates has one that is or was this cluster's.
    pub fn has_had_ca(&self, certificates_pem: &str) -> bool {
        let mut all = self.former_cas.iter().chain([&self.ca_certificate_pem]);
        all.any(|certificate| certificates_pem.contains(certificate))
    }

    pub fn orphans(&self) -> impl Iterator<Item = &Orphan> {
        self.restoration.iter().flat_map(|it| it.orphans.values())
    }

    pub fn orphan(&self, id: AttemptId) -> Option<&Orphan> {
        self.restoration.as_ref()?.orphans.get(&id.to_string())
    }

    /// While this is true nothing starts, since a node may be running it already.
    pub fn awaits_nodes(&self) -> bool {
        self.restoration.as_ref().is_some_and(|it| !it.is_settled)
    }
}
