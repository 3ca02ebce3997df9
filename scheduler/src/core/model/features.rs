//! What an agent supports, and what a job needs of it.

use ranq_proto::v1::Feature;
use serde::{Deserialize, Serialize};

type IsNeeded = fn(&ranq_spec::Job) -> bool;

/// Each feature, what users call it, and which jobs need it.
const FEATURES: [(Feature, &str, IsNeeded); 9] = [
    (Feature::Containers, "`image`", |job| job.image.is_some()),
    (Feature::Storage, "storage", |job| !job.storage_names().is_empty()),
    (Feature::Roles, "`roles`", |job| !job.roles.is_empty()),
    (Feature::Fetch, "`fetch`", |job| !job.fetch.is_empty()),
    (Feature::Interactive, "`interactive`", |job| job.interactive),
    (Feature::StallLimit, "`stall_limit`", |job| job.stall_limit.is_some()),
    (Feature::Slurm, "Slurm scripts", |job| job.slurm.is_some()),
    (Feature::Signals, "`early_signal`", |job| job.early_signal.is_some()),
    (Feature::JobInputs, "`inputs`", |job| !job.inputs.is_empty()),
];

/// A set of them, with one bit for each number of the enum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Features(u64);

impl Default for Features {
    /// Those of release 0.1.0, whose agents list none.
    fn default() -> Self {
        Self::from_numbers(Feature::Containers as i32..=Feature::StallLimit as i32)
    }
}

impl Features {
    fn from_numbers(numbers: impl IntoIterator<Item = i32>) -> Self {
        let bit = |number: i32| 1u64.checked_shl(number as u32).unwrap_or(0);
        Self(numbers.into_iter().map(bit).fold(0, |all, bit| all | bit))
    }

    pub(super) fn of(feature: Feature) -> Self {
        Self::from_numbers([feature as i32])
    }

    pub fn listed(numbers: &[i32]) -> Self {
        if numbers.is_empty() {
            Self::default()
        } else {
            Self::from_numbers(numbers.iter().copied())
        }
    }

    pub fn needed_by(job: &ranq_spec::Job) -> Self {
        let needed = FEATURES.iter().filter(|(.., is_needed)| is_needed(job));
        Self::from_numbers(needed.map(|(feature, ..)| *feature as i32))
    }

    pub fn includes(self, other: Self) -> bool {
        other.0 & !self.0 == 0
    }

    /// The names of those that `supported` lacks.
    pub fn missing_from(self, supported: Self) -> impl Iterator<Item = &'static str> {
        let missing = Self(self.0 & !supported.0);
        let is_missing = move |feature| missing.includes(Self::of(feature));
        FEATURES.into_iter().filter(move |(it, ..)| is_missing(*it)).map(|(_, name, _)| name)
    }
}
