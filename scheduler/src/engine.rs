//! The one thread that owns the core, and writes to the store.
//!
//! In each turn it takes the requests that are waiting, makes one placement pass and one commit for
//! them all, and only then sends effects and answers. A failed commit ends it, and so the process.
//! It also renews the leases, so a request must be short: a large one goes in steps.

use crate::{
    clock::Clock,
    core::{
        Effect,
        model::{PowerCommand, TaskId},
        reactor,
        tables::Jobs,
    },
    history::History,
    metrics::Timings,
    state::State,
    store::TaskKind,
    watchers::Watchers,
};
use anyhow::Context;
use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

const QUEUE_LENGTH: usize = 4096;
const REQUESTS_PER_TURN: usize = 1024;
/// A turn takes no more requests after this long.
const TURN: Duration = Duration::from_millis(10);
/// How long one step of `Engine::map` works.
const STEP: Duration = Duration::from_millis(3);

#[derive(Debug, thiserror::Error)]
#[error("cannot save the scheduler's state")]
pub struct NotSaved;

/// Runs after the commit, and sees the state as committed.
type Answer = Box<dyn FnOnce(&State) + Send>;
type Request = Box<dyn FnOnce(&mut State) -> Option<Answer> + Send>;

#[derive(Clone)]
pub struct Engine {
    requests: mpsc::Sender<Request>,
    history: History,
    pub timings: Timings,
}

/// Where the effects go that are not for agents.
pub struct Outlets {
    pub watchers: Arc<Watchers>,
    pub power: mpsc::Sender<PowerCommand>,
    pub changed_files: mpsc::Sender<TaskId>,
    pub wanted_stacks: mpsc::Sender<ranq_proto::v1::AttemptId>,
    pub timings: Timings,
}

impl Engine {
    /// The receiver hears why the engine ended.
    pub fn start(
        mut state: State,
        clock: Clock,
        outlets: Outlets,
    ) -> std::io::Result<(Self, oneshot::Receiver<anyhow::Result<()>>)> {
        let ((requests, queue), (ended, end)) = (mpsc::channel(QUEUE_LENGTH), oneshot::channel());
        let (history, timings) = (state.history.clone(), outlets.timings.clone());
        let work = move || {
            let result = serve(&mut state, queue, clock, &outlets);
            // The last connection to close folds SQLite's log into the database.
            state.history.close();
            drop(state);
            drop(ended.send(result));
        };
        std::thread::Builder::new().name("engine".into()).spawn(work)?;
        Ok((Self { requests, history, timings }, end))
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
        let _ = self.requests.send(Box::new(request)).await;
        answer.await.unwrap_or_else(|_| Err(Status::unavailable("the scheduler is stopping")))
    }

    /// Like `call`, for work that may need rows which have left memory. Each time that it misses
    /// some, they are read off the engine and it runs again. So it must look before it changes anything.
    pub async fn ask<R: Send + 'static>(
        &self,
        mut work: impl FnMut(&mut State) -> Result<R, Status> + Send + 'static,
    ) -> Result<R, Status> {
        self.ask_then(move |state| work(state).map(Some), |_, result| result).await
    }

    /// The same with a look after the commit. `work` also runs again for as long as it gives `None`.
    pub async fn ask_then<T: Send + 'static, R: Send + 'static>(
        &self,
        mut work: impl FnMut(&mut State) -> Result<Option<T>, Status> + Send + 'static,
        look: fn(&State, T) -> R,
    ) -> Result<R, Status> {
        loop {
            let step = move |state: &mut State| {
                state.missed.take();
                let (result, missed) = (work(state), state.missed.take());
                Ok((if missed.is_empty() { result? } else { None }, missed, work))
            };
            let finish = move |state: &State, (done, missed, work): (Option<T>, _, _)| {
                Ok((done.map(|done| look(state, done)), missed, work))
            };
            match self.call_then(step, finish).await? {
                (Some(result), ..) => return Ok(result),
                (None, missed, again) => {
                    self.history.load(missed).await?;
                    work = again;
                }
            }
        }
    }

    /// Looks at each item, in steps between which other requests have their turn.
    pub async fn map<T: Send + 'static, R: Send + 'static>(
        &self,
        items: impl IntoIterator<Item = T>,
        look: impl Fn(&State, &T) -> Result<R, Status> + Send + 'static,
    ) -> Result<Vec<R>, Status> {
        let (mut items, mut done) = (VecDeque::from_iter(items), Vec::new());
        let step = move |state: &mut State| {
            let began = Instant::now();
            while let Some(item) = items.front().filter(|_| began.elapsed() < STEP) {
                let result = look(state, item)?;
                state.check_nothing_missed()?;
                done.push(result);
                items.pop_front();
            }
            Ok(items.is_empty().then(|| std::mem::take(&mut done)))
        };
        self.ask_then(step, |_, done| done).await
    }

    /// Waits only for room in the queue.
    pub async fn tell(&self, work: impl FnOnce(&mut State) + Send + 'static) {
        let request = move |state: &mut State| {
            work(state);
            None
        };
        let _ = self.requests.send(Box::new(request)).await;
    }
}

fn serve(
    state: &mut State,
    mut queue: mpsc::Receiver<Request>,
    clock: Clock,
    outlets: &Outlets,
) -> anyhow::Result<()> {
    while !state.stopped {
        let first = match state.core.is_busy() {
            true => queue.try_recv().ok(),
            false if let Some(request) = queue.blocking_recv() => Some(request),
            false => break,
        };
        let (began, mut answers) = (Instant::now(), Vec::new());
        state.core.set_time(clock.now());
        reactor::on_room(&mut state.core, state.store.room());
        let more =
            std::iter::from_fn(|| (began.elapsed() < TURN).then(|| queue.try_recv().ok())?);
        for request in first.into_iter().chain(more).take(REQUESTS_PER_TURN) {
            answers.extend(request(state));
            if state.stopped {
                break;
            }
        }
        if !state.stopped {
            reopen_tasks(state);
            reactor::on_turn_end(&mut state.core);
        }
        commit(state, outlets)?;
        answers.into_iter().for_each(|answer| answer(state));
    }
    Ok(())
}

/// The writer reads these itself, since they must be exactly as its last commit left them.
fn reopen_tasks(state: &mut State) {
    let Some(next) = state.tables().jobs.wanting_tasks().next() else { return };
    match state.store.tasks(next.job, TaskKind::Unsuccessful, next.index, Jobs::REOPENED_AT_ONCE) {
        Ok(tasks) => reactor::on_tasks_loaded(&mut state.core, next.job, tasks),
        // A damaged row must not stop the scheduler. After an outage this turn's commit fails too.
        Err(error) => {
            tracing::error!("cannot retry the rest of job {}: {error:#}", next.job);
            reactor::on_tasks_loaded(&mut state.core, next.job, Vec::new());
        }
    }
}

fn commit(state: &mut State, outlets: &Outlets) -> anyhow::Result<()> {
    let rows = Vec::from_iter(state.core.changed_rows());
    if rows.is_empty() {
        // Even a lease, which is not stored, must come from the leader.
        state.store.confirm_lead().context(NotSaved)?;
    } else {
        let began = Instant::now();
        state.store.commit(&rows).context(NotSaved)?;
        outlets.timings.commits.observe(&[], began.elapsed());
    }
    state.history.forget(&rows);
    for effect in state.core.committed() {
        match effect {
            Effect::Send(session, body) => state.links.send(session, body),
            Effect::Close(session) => state.links.close(session),
            Effect::JobChanged(id) => outlets.watchers.job_changed(id),
            // It waits only until the commands before it have been given tasks of their own.
            Effect::Power(command) => drop(outlets.power.blocking_send(command)),
            // If this is lost, a node asks again, or the blobs go when their job does.
            Effect::FilesChanged(task) => drop(outlets.changed_files.try_send(task)),
            Effect::TakeStacks(id) => drop(outlets.wanted_stacks.blocking_send(id)),
            Effect::Waited { pool, time } => {
                outlets.timings.queue_waits.observe(&[&pool], Duration::from_millis(time.to_wire()))
            }
            Effect::Log(text) => tracing::info!("{text}"),
            Effect::Refused(impossible) => tracing::error!("{impossible}"),
        }
    }
    outlets.watchers.set_last_event(state.core.last_event());
    Ok(())
}
