//! Reads the store without the engine, through connections that cannot write.
//!
//! It sees what is committed. On PostgreSQL it ends with its leader's term, as all services do.

mod cache;
mod events;

use crate::{
    core::{
        model::{Job, JobId, Refusal, Task, TaskId},
        tables::Row,
    },
    store::{Postgres, Store, TaskKind},
};
use anyhow::Result;
use cache::Cache;
use futures_util::{Stream, TryStreamExt, stream};
use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};
use tokio::sync::Semaphore;
use tonic::{Code, Status};

const MOST_CONNECTIONS: usize = 3;
const TASKS_PER_PAGE: u32 = 1000;
const CACHED_FOR: Duration = Duration::from_secs(5);

type Connect = dyn Fn() -> Result<Box<dyn Store>> + Send + Sync;

pub enum Key {
    Job(JobId),
    Task(TaskId),
}

#[derive(Clone)]
pub struct History(Arc<Inner>);

struct Inner {
    connect: Box<Connect>,
    idle: Mutex<Vec<Box<dyn Store>>>,
    turns: Arc<Semaphore>,
    jobs: Cache<JobId, Job>,
    tasks: Cache<TaskId, Task>,
}

pub fn store_failed(error: anyhow::Error) -> Status {
    tracing::error!("cannot read the store: {error:#}");
    // Callers try again, and so reach whichever scheduler leads next.
    let code = if Postgres::is_outage(&error) { Code::Unavailable } else { Code::Internal };
    Status::new(code, format!("the scheduler cannot read its store: {error:#}"))
}

/// A task has no row until it starts, and shares the fate of its job until then.
pub fn or_unstarted(stored: Option<Arc<Task>>, job: &Job, index: u32) -> Result<Arc<Task>, Status> {
    let unstarted = || Task { index, outcome: job.outcome.clone(), ..Task::default() }.into();
    stored.or_else(|| job.has_task(index).then(unstarted)).ok_or_else(|| {
        let (first, last) =
            (job.spec.task_index_at(0), job.spec.task_index_at(job.task_count().saturating_sub(1)));
        Status::not_found(format!(
            "job {} has no task {index}; its first is {first}, and its last is {last}",
            job.id
        ))
    })
}

impl History {
    /// It makes its first connection now, since later a flood may have taken every open file.
    pub fn open(
        connect: impl Fn() -> Result<Box<dyn Store>> + Send + Sync + 'static,
    ) -> Result<Self> {
        Ok(Self(Arc::new(Inner {
            idle: vec![connect()?].into(),
            connect: Box::new(connect),
            turns: Semaphore::new(MOST_CONNECTIONS).into(),
            jobs: Cache::default(),
            tasks: Cache::default(),
        })))
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Box<dyn Store>>> {
        self.0.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn close(&self) {
        self.0.turns.close();
        self.idle().clear();
    }

    pub async fn read<R: Send + 'static>(
        &self,
        query: impl FnOnce(&dyn Store) -> Result<R> + Send + 'static,
    ) -> Result<R, Status> {
        let turn = self.0.turns.clone().acquire_owned().await;
        let (turn, history) =
            (turn.map_err(|_| Status::unavailable("the scheduler is stopping"))?, self.clone());
        let read = move || {
            let (_turn, idle) = (turn, history.idle().pop());
            let store = idle.map_or_else(&history.0.connect, Ok)?;
            // After an error a connection is fit only to be dropped.
            query(&*store).inspect(|_| history.idle().push(store))
        };
        tokio::task::spawn_blocking(read).await.map_err(std::io::Error::from)?.map_err(store_failed)
    }

    /// Of a job that has not ended, only the fields that never change are up to date.
    pub async fn job(&self, id: JobId) -> Result<Arc<Job>, Status> {
        Ok(self.find_job(id).await?.ok_or_else(|| Refusal::no_job(id))?)
    }

    async fn find_job(&self, id: JobId) -> Result<Option<Arc<Job>>, Status> {
        self.0.jobs.get_or_read(id, self.read(move |store| store.job(id))).await
    }

    /// `None` if it has not started.
    pub async fn find_task(&self, id: TaskId) -> Result<Option<Arc<Task>>, Status> {
        self.0.tasks.get_or_read(id, self.read(move |store| store.task(id))).await
    }

    /// The job's tasks of this kind, a page at a time.
    pub fn tasks(
        &self,
        job: JobId,
        kind: TaskKind,
    ) -> impl Stream<Item = Result<Task, Status>> + Unpin + use<'_> {
        let pages = stream::try_unfold(Some(0), move |from| async move {
            let Some(from) = from else { return Ok::<_, Status>(None) };
            let (page, next) = self.page_of_tasks(job, kind, from).await?;
            Ok(Some((stream::iter(page.into_iter().map(Ok)), next)))
        });
        Box::pin(pages.try_flatten())
    }

    /// Also returns where the next page begins.
    async fn page_of_tasks(
        &self,
        job: JobId,
        kind: TaskKind,
        from: u32,
    ) -> Result<(Vec<Task>, Option<u32>), Status> {
        let page = self.read(move |store| store.tasks(job, kind, from, TASKS_PER_PAGE)).await?;
        let next = page.get(TASKS_PER_PAGE as usize - 1).and_then(|last| last.index.checked_add(1));
        Ok((page, next))
    }

    pub async fn load(&self, keys: Vec<Key>) -> Result<(), Status> {
        for key in keys {
            match key {
                Key::Job(id) => drop(self.find_job(id).await?),
                Key::Task(id) => drop(self.find_task(id).await?),
            }
        }
        Ok(())
    }

    pub fn cached_job(&self, id: JobId) -> Option<Option<Arc<Job>>> {
        self.0.jobs.peek(&id)
    }

    pub fn cached_task(&self, id: TaskId) -> Option<Option<Arc<Task>>> {
        self.0.tasks.peek(&id)
    }

    /// The engine calls this after each commit, before anyone hears of it. So what the engine
    /// finds in the cache is what the store holds.
    pub fn forget(&self, committed: &[Row<'_>]) {
        for row in committed {
            match *row {
                Row::Job(job) => self.0.jobs.forget(&job.id),
                Row::Removal(id, _) => self.0.jobs.forget(&id),
                Row::Task(job, task) => self.0.tasks.forget(&job.task(task.index)),
                _ => {}
            }
        }
    }

    /// Never returns.
    pub async fn keep_cache_small(&self) {
        loop {
            tokio::time::sleep(CACHED_FOR).await;
            self.0.jobs.age();
            self.0.tasks.age();
        }
    }
}
