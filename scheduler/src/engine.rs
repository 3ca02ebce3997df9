//! The one thread that owns the core and the store.
//!
//! It takes every request that is waiting, makes one placement pass and one commit for them
//! all, and only then sends effects and answers. A failed commit ends it, and so the process.

use crate::{
    core::{Core, Effect, Job, JobId, PowerCommand, Refusal, SessionId, Task, Time},
    links::Links,
    store::{Postgres, Store, TaskKind},
    watchers::Watchers,
};
use anyhow::Context;
use ranq_proto::v1::{AttemptId, Hello};
use std::{
    borrow::Cow,
    sync::Arc,
    time::{Instant, SystemTime},
};
use tokio::sync::{mpsc, oneshot};
use tonic::{Code, Status};

const QUEUE_LENGTH: usize = 4096;
const BATCH_LENGTH: usize = 1024;

pub struct State {
    pub core: Core,
    pub store: Box<dyn Store>,
    pub links: Links,
    pub power: mpsc::UnboundedSender<PowerCommand>,
    /// Set by the last request; see `Core::stopping`.
    pub stopped: bool,
}

impl State {
    pub fn job(&self, id: JobId) -> Result<Cow<'_, Job>, Status> {
        if let Some(job) = self.core.live_job(id) {
            return Ok(Cow::Borrowed(job));
        }
        let missing =
            || Refusal::NotFound(format!("there is no job {id}; `ranq jobs` lists them")).into();
        self.store.job(id).map_err(store_failed)?.map(Cow::Owned).ok_or_else(missing)
    }

    pub fn connect(&mut self, node: &str, mut hello: Hello) -> Result<SessionId, Status> {
        if self.core.is_unheard_since_restore(node) {
            hello.attempts.retain(|&id| !self.has_ended(id));
        }
        Ok(self.core.connect(node, hello)?)
    }

    fn has_ended(&self, id: AttemptId) -> bool {
        let Ok(job) = self.job(id.job) else { return false };
        let Ok(task) = self.task(&job, id.task) else { return false };
        task.get_attempt(id.number).is_ok_and(|attempt| attempt.outcome.is_some())
    }

    /// Also one that has left memory, or has yet to start.
    pub fn task<'a>(&self, job: &'a Job, index: u32) -> Result<Cow<'a, Task>, Status> {
        match job.get_task(index) {
            Err(_) if job.has_task(index) => {}
            found => return Ok(Cow::Borrowed(found?)),
        }
        let stored = self.store.tasks(job.id, TaskKind::Any, index, 1).map_err(store_failed)?.pop();
        let unstarted = || Task { index, outcome: job.outcome.clone(), ..Task::default() };
        Ok(Cow::Owned(stored.filter(|task| task.index == index).unwrap_or_else(unstarted)))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot save the scheduler's state")]
pub struct NotSaved;

pub fn store_failed(error: anyhow::Error) -> Status {
    tracing::error!("cannot read the store: {error:#}");
    // Callers try again, and so reach whichever scheduler leads next.
    let code = if Postgres::is_outage(&error) { Code::Unavailable } else { Code::Internal };
    Status::new(code, format!("the scheduler cannot read its store: {error:#}"))
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Unknown(why) => Self::unauthenticated(why),
            Refusal::Forbidden(why) => Self::permission_denied(why),
            Refusal::NotFound(why) => Self::not_found(why),
            Refusal::Invalid(why) => Self::invalid_argument(why),
            Refusal::NotNow(why) => Self::failed_precondition(why),
        }
    }
}

/// Wall time at the start, and monotonic from there, so that a stepped clock ends no lease.
#[derive(Clone, Copy)]
pub struct Clock(Time, Instant);

impl Clock {
    pub fn start() -> Self {
        let since_1970 =
            SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self(since_1970.as_millis() as Time, Instant::now())
    }

    pub fn now(self) -> Time {
        self.0 + self.1.elapsed().as_millis() as Time
    }
}

/// Runs after the commit, and sees the state as committed.
type Answer = Box<dyn FnOnce(&State) + Send>;
type Request = Box<dyn FnOnce(&mut State) -> Option<Answer> + Send>;

#[derive(Clone)]
pub struct Engine(mpsc::Sender<Request>);

impl Engine {
    /// The receiver hears why the engine ended.
    pub fn start(
        state: State,
        clock: Clock,
        watchers: Arc<Watchers>,
    ) -> std::io::Result<(Self, oneshot::Receiver<anyhow::Result<()>>)> {
        let (sender, requests) = mpsc::channel(QUEUE_LENGTH);
        let (ended, end) = oneshot::channel();
        let work = move || drop(ended.send(serve(state, requests, clock, &watchers)));
        std::thread::Builder::new().name("engine".into()).spawn(work)?;
        Ok((Self(sender), end))
    }

    /// Returns once whatever `work` changed or saw is durable.
    pub async fn call<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> Result<R, Status> + Send + 'static,
    ) -> Result<R, Status> {
        self.call_then(work, |_, result| Ok(result)).await
    }

    /// Like `call`, with a look at the state once the change is placed and committed.
    pub async fn call_then<T: Send + 'static, R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> Result<T, Status> + Send + 'static,
        look: impl FnOnce(&State, T) -> Result<R, Status> + Send + 'static,
    ) -> Result<R, Status> {
        let (reply, answer) = oneshot::channel();
        let request = move |state: &mut State| {
            let result = work(state);
            Some(Box::new(move |state: &State| {
                drop(reply.send(result.and_then(|done| look(state, done))))
            }) as Answer)
        };
        let _ = self.0.send(Box::new(request)).await;
        answer.await.unwrap_or_else(|_| Err(Status::unavailable("the scheduler is stopping")))
    }

    /// Waits only for room in the queue.
    pub async fn tell(&self, work: impl FnOnce(&mut State) + Send + 'static) {
        let request = move |state: &mut State| {
            work(state);
            None
        };
        let _ = self.0.send(Box::new(request)).await;
    }
}

fn serve(
    mut state: State,
    mut requests: mpsc::Receiver<Request>,
    clock: Clock,
    watchers: &Watchers,
) -> anyhow::Result<()> {
    let mut batch = Vec::new();
    while !state.stopped && requests.blocking_recv_many(&mut batch, BATCH_LENGTH) > 0 {
        state.core.set_time(clock.now());
        let mut answers = Vec::new();
        for request in batch.drain(..) {
            if !state.stopped {
                answers.extend(request(&mut state));
            }
        }
        // Each task that starts adds rows, so an array could otherwise fill the database's disk.
        if !state.stopped && !state.store.is_short_of_room() {
            state.core.place();
        }
        let rows: Vec<_> = state.core.changed_rows().collect();
        // Even a lease, which is not stored, must come from the leader.
        if rows.is_empty() { state.store.confirm_lead() } else { state.store.commit(&rows) }
            .context(NotSaved)?;
        for effect in state.core.committed() {
            match effect {
                Effect::Send(session, body) => state.links.send(session, body),
                Effect::Close(session) => state.links.close(session),
                Effect::JobChanged(id) => watchers.job_changed(id),
                Effect::Power(command) => drop(state.power.send(command)),
                Effect::Note(text) => tracing::info!("{text}"),
            }
        }
        watchers.set_last_event(state.core.last_event());
        answers.into_iter().for_each(|answer| answer(&state));
    }
    Ok(())
}
