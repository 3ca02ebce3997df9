//! Rows of state. `rows` has the SQL, which is the same for both databases.

mod database;
mod events;
mod postgres;
mod rows;
mod search;
mod sqlite;

pub use database::{Database, copy};
pub use events::EventFilter;
pub use postgres::{LeaderWatch, Postgres, Server};
pub use rows::write;
pub use search::{JobFilter, JobPage, index_old_jobs};
pub use sqlite::Sqlite;

use crate::core::{
    model::{Cluster, Job, JobId, Meter, Task, TaskId, Time},
    tables::{Row, Snapshot},
};
use anyhow::Result;
use ranq_proto::v1::{AttemptId, Event};
use std::collections::BTreeMap;

#[derive(Clone, Copy)]
pub enum TaskKind {
    Any,
    Failed,
    /// Failed or cancelled.
    Unsuccessful,
    WithFiles,
    /// See `Task::has_left_files`.
    WithLeftFiles,
}

pub trait Store: Database {
    /// `None` if nothing was ever committed.
    fn load(&self) -> Result<Option<Snapshot>>;

    fn cluster(&self) -> Result<Option<Cluster>>;

    /// Returns once all of the rows are durable, or none is.
    fn commit(&mut self, rows: &[Row<'_>]) -> Result<()>;

    /// A job with one task comes with it, and one with many with none of them.
    fn job(&self, id: JobId) -> Result<Option<Job>>;
    fn task(&self, id: TaskId) -> Result<Option<Task>>;
    /// The index that follows `count` of the job's tasks from this one on.
    fn task_after(&self, from: TaskId, count: u32) -> Result<Option<u32>>;
    /// In order of index, starting at `from`.
    fn tasks(&self, job: JobId, kind: TaskKind, from: u32, limit: u32) -> Result<Vec<Task>>;

    /// A page may be short, or empty, and still not be the last.
    fn find_jobs(&self, filter: &JobFilter, before: JobId, limit: usize) -> Result<JobPage>;
    /// The ended jobs that this one's end had cancelled, in whole or in part.
    fn jobs_cancelled_for(&self, id: JobId) -> Result<Vec<JobId>>;

    fn jobs_ended_before(&self, time: Time) -> Result<Vec<JobId>>;
    /// The user's jobs that have these idempotency keys.
    fn jobs_with_keys(&self, user: &str, keys: &[&str]) -> Result<BTreeMap<String, JobId>>;

    fn meter(&self, attempt: AttemptId) -> Result<Option<Meter>>;
    fn events(&self, filter: &EventFilter) -> Result<Vec<Event>>;
}

#[derive(Debug, thiserror::Error)]
#[error(
    "it has schema version {found}, and this ranq knows up to {known}; run the newer ranq that wrote it"
)]
pub struct TooNew {
    found: usize,
    known: usize,
}
