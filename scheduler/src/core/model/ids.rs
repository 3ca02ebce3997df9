//! Ids. An attempt's is the API's own `AttemptId`, which holds its job's and its task's.

use ranq_proto::v1::AttemptId;
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct JobId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId {
    pub job: JobId,
    pub index: u32,
}

/// One connection of an agent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

impl JobId {
    pub const MAX: Self = Self(u64::MAX);

    pub fn task(self, index: u32) -> TaskId {
        TaskId { job: self, index }
    }
}

impl TaskId {
    pub fn attempt(self, number: u32) -> AttemptId {
        AttemptId { job: self.job.0, task: self.index, number }
    }
}

impl From<AttemptId> for JobId {
    fn from(attempt: AttemptId) -> Self {
        Self(attempt.job)
    }
}

impl From<AttemptId> for TaskId {
    fn from(attempt: AttemptId) -> Self {
        JobId(attempt.job).task(attempt.task)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.index)
    }
}

impl std::str::FromStr for JobId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}
