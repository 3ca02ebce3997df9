//! Rows of state. The interface is narrow so that another database can stand behind it.

mod sqlite;

pub use sqlite::Sqlite;

use crate::core::{Job, JobId, Row, Snapshot, Time};
use anyhow::Result;

pub struct JobFilter {
    /// `None` is everyone.
    pub user: Option<String>,
    pub before: JobId,
    pub limit: u32,
    pub only_active: bool,
}

pub trait Store: Send {
    /// `None` if nothing was ever committed.
    fn load(&self) -> Result<Option<Snapshot>>;

    /// Returns once all of the rows are durable, or none is.
    fn commit(&mut self, rows: &[Row<'_>]) -> Result<()>;

    fn job(&self, id: JobId) -> Result<Option<Job>>;

    /// Newest first.
    fn job_ids(&self, filter: &JobFilter) -> Result<Vec<JobId>>;

    fn jobs_ended_before(&self, time: Time) -> Result<Vec<JobId>>;
    fn job_with_key(&self, user: &str, idempotency_key: &str) -> Result<Option<JobId>>;
}
