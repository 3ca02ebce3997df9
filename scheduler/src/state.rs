//! What a request sees and changes on the engine's thread.

use crate::{
    core::{
        Core,
        model::{Job, JobId, Refusal, Task},
        tables::Tables,
    },
    history::{self, History, Key},
    links::Links,
    store::Store,
};
use std::{cell::RefCell, ops::Deref, sync::Arc};
use tonic::Status;

pub struct State {
    pub core: Core,
    /// The writer's connection. Any other reading goes through `History`.
    pub store: Box<dyn Store>,
    pub history: History,
    pub links: Links,
    /// Set by the last request; see `reactor::on_stop`.
    pub stopped: bool,
    /// The rows that the present request has missed.
    pub missed: RefCell<Vec<Key>>,
}

/// A row that is in the core's memory, or has been read from the store.
pub enum Found<'a, T> {
    Live(&'a T),
    Stored(Arc<T>),
}

impl<T> Deref for Found<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        match self {
            Self::Live(row) => row,
            Self::Stored(row) => row,
        }
    }
}

impl State {
    pub fn tables(&self) -> &Tables {
        self.core.tables()
    }

    /// This never waits for the store. For a row that is not at hand it fails, and `Engine::ask`
    /// then has that row read and repeats the request.
    pub fn job(&self, id: JobId) -> Result<Found<'_, Job>, Status> {
        if let Some(job) = self.tables().jobs.find(id) {
            return Ok(Found::Live(job));
        }
        let stored = self.history.cached_job(id).ok_or_else(|| self.miss(Key::Job(id)))?;
        let stored = stored.filter(|_| !self.tables().removals.contains_key(&id));
        Ok(Found::Stored(stored.ok_or_else(|| Refusal::no_job(id))?))
    }

    /// Also one that has left memory, or has yet to start. It can miss as `job` does.
    pub fn task<'a>(&self, job: &'a Job, index: u32) -> Result<Found<'a, Task>, Status> {
        if let Some(task) = job.task(index) {
            return Ok(Found::Live(task));
        }
        let id = job.id.task(index);
        let stored = self.history.cached_task(id).ok_or_else(|| self.miss(Key::Task(id)))?;
        history::or_unstarted(stored, job, index).map(Found::Stored)
    }

    /// This lets a request look up many rows, and miss them all in one go.
    pub fn check_nothing_missed(&self) -> Result<(), Status> {
        if self.missed.borrow().is_empty() { Ok(()) } else { Err(not_read()) }
    }

    fn miss(&self, key: Key) -> Status {
        self.missed.borrow_mut().push(key);
        not_read()
    }
}

fn not_read() -> Status {
    Status::internal("a row of the store was needed, and was not read")
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Unknown(why) => Self::unauthenticated(why),
            Refusal::Forbidden(why) => Self::permission_denied(why),
            Refusal::NotFound(why) => Self::not_found(why),
            Refusal::Invalid(why) => Self::invalid_argument(why),
            Refusal::NotNow(why) => Self::failed_precondition(why),
            Refusal::Reconnect(why) => Self::unavailable(why),
            Refusal::Impossible(impossible) => {
                tracing::error!("{impossible}");
                Self::internal(impossible.to_string())
            }
        }
    }
}
