//! Rows of state. The interface is narrow so that another database can stand behind it.

mod sqlite;

pub use sqlite::Sqlite;

use crate::core::{Job, JobId, Row, Snapshot, Task, Time};
use anyhow::Result;

pub struct JobFilter {
    /// `None` is everyone.
    pub user: Option<String>,
    pub before: JobId,
    pub limit: u32,
    pub only_active: bool,
}

#[derive(Clone, Copy)]
pub enum TaskKind {
    Any,
    Open,
    Failed,
    /// Failed or cancelled.
    Unsuccessful,
    WithFiles,
    /// See `Task::has_left_files`.
    WithLeftFiles,
}

pub trait Store: Send {
    /// `None` if nothing was ever committed.
    fn load(&self) -> Result<Option<Snapshot>>;

    /// Returns once all of the rows are durable, or none is.
    fn commit(&mut self, rows: &[Row<'_>]) -> Result<()>;

    /// Of a job with many tasks, only the open ones come with it.
    fn job(&self, id: JobId) -> Result<Option<Job>>;
    /// In order of index, starting at `from`.
    fn tasks(&self, job: JobId, kind: TaskKind, from: u32, limit: u32) -> Result<Vec<Task>>;

    /// Newest first.
    fn job_ids(&self, filter: &JobFilter) -> Result<Vec<JobId>>;

    fn jobs_ended_before(&self, time: Time) -> Result<Vec<JobId>>;
    fn job_with_key(&self, user: &str, idempotency_key: &str) -> Result<Option<JobId>>;
}
