//! The agent's part in an attempt: set it up, monitor its supervisor, ship its logs, collect
//! its files, and retire it. A new agent can take over at any point.

mod blame;
mod cache;
mod collect;
mod contain;
mod deletion;
mod fetch;
mod fetched;
mod guard;
mod hashing;
mod job_inputs;
mod journal;
mod limits;
mod listing;
mod metrics;
mod mounts;
mod prefetch;
pub mod progress;
mod record;
mod restored;
mod retire;
mod reuse;
mod runner;
mod sampler;
mod save_points;
mod setup;
mod ship;
mod supply;
mod task_dir;
mod tunnel;
mod view;
mod warm;

pub use cache::keep_room;
pub use collect::retrieve;
pub use fetched::Fetched;
pub use metrics::Metrics;
pub use retire::{
    discard, discard_all, end_all, end_all_jobs, keep_files, tidy_retired, unretired,
};
pub use tunnel::serve_tunnel;
pub use warm::WarmSupervisor;

use crate::{
    node::Node,
    reconcile::{Changes, Orders},
    stacks,
    state_dir::StateDir,
};
use anyhow::Context;
use ranq_proto::v1::{Assignment, AttemptId, Stacks, from_agent::Body};
use record::{Note, Record};
use std::{collections::HashMap, sync::Arc, time::Duration};
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
};

/// What passes between a node's attempts, or leads a question to one.
pub struct Registry {
    pub journal: journal::Journal,
    idle: reuse::IdleSupervisors,
    pub savers: save_points::Savers,
    pub prefetches: prefetch::Prefetches,
}

impl Registry {
    pub fn new(state: &StateDir) -> anyhow::Result<Self> {
        prefetch::Prefetches::remove_all(state);
        let journal = journal::Journal::open(state)
            .with_context(|| format!("cannot use {}", state.journal().display()))?;
        Ok(Self {
            journal,
            idle: Default::default(),
            savers: Default::default(),
            prefetches: Default::default(),
        })
    }
}

pub async fn take_stacks(node: &Node, id: AttemptId) -> anyhow::Result<Stacks> {
    let record = Record::new(&node.state, id);
    let running = record.supervisor().zip(record.read_json(Note::RunAs));
    let (supervisor, run_as) = running.context("the job has no processes there now")?;
    stacks::take(supervisor, &run_as).await
}

/// For the next task of its array. That comes with the release, if at all.
const IDLE_LIFE: Duration = Duration::from_millis(200);

pub struct Runners {
    node: Arc<Node>,
    registry: Arc<Registry>,
    outbox: mpsc::Sender<Body>,
    running: HashMap<AttemptId, Running>,
    /// The guards of an earlier agent's attempts.
    unclaimed: HashMap<AttemptId, JoinHandle<()>>,
    /// Each attempt that is being killed holds a receiver.
    killing: watch::Sender<()>,
}

struct Running {
    orders: watch::Sender<Orders>,
    changes: watch::Sender<Changes>,
    task: JoinHandle<()>,
    is_bare: bool,
}

impl Runners {
    pub fn new(node: Arc<Node>, registry: Arc<Registry>, outbox: mpsc::Sender<Body>) -> Self {
        let guard = |id| (id, tokio::spawn(guard::while_unclaimed(Record::new(&node.state, id))));
        let unclaimed = unretired(&node.state).into_iter().map(guard).collect();
        Self {
            node,
            registry,
            outbox,
            running: HashMap::new(),
            unclaimed,
            killing: watch::Sender::new(()),
        }
    }

    pub fn run(&mut self, assignment: Assignment, orders: Orders) {
        let id = assignment.id.unwrap_or_default();
        self.unclaimed.remove(&id).inspect(JoinHandle::abort);
        let ((orders, receiver), is_bare) = (watch::channel(orders), reuse::is_bare(&assignment));
        let changes = watch::Sender::default();
        let runner = runner::Runner::new(
            self.node.clone(),
            self.registry.clone(),
            assignment,
            (receiver, changes.subscribe()),
            self.outbox.clone(),
        );
        self.running.insert(
            id,
            Running {
                orders,
                changes,
                is_bare,
                task: tokio::spawn(runner.run(self.killing.clone())),
            },
        );
    }

    pub fn update(&mut self, id: AttemptId, orders: Orders) {
        if let Some(running) = self.running.get(&id) {
            running.orders.send_replace(orders);
        }
    }

    pub fn change(&mut self, id: AttemptId, changes: Changes) {
        if let Some(running) = self.running.get(&id) {
            running.changes.send_replace(changes);
        }
    }

    pub fn retire(&mut self, id: AttemptId) {
        self.unclaimed.remove(&id).inspect(JoinHandle::abort);
        let (node, running) = (self.node.clone(), self.running.remove(&id));
        // New attempts wait for whatever may still hold their GPUs.
        let is_over = running.as_ref().is_some_and(|it| it.is_bare && it.task.is_finished());
        running.iter().for_each(|running| running.task.abort());
        // A report goes into the journal just before its supervisor is offered to the next task.
        let was_offered = self.registry.journal.forget(id) && running.is_some();
        if was_offered && !self.registry.idle.has(id) {
            // Another task has all that was this one's.
            return;
        }
        let killing = (!is_over && !was_offered).then(|| self.killing.subscribe());
        let registry = self.registry.clone();
        tokio::spawn(async move {
            if let Some(running) = running {
                let _ = running.task.await;
            }
            if was_offered {
                tokio::time::sleep(IDLE_LIFE).await;
            }
            if registry.idle.withdraw(id) || !was_offered {
                let record = Record::new(&node.state, id);
                node.health.note_survivors(id.job, Box::pin(retire::release(&record)).await);
                drop(killing);
                retire::put_away(record, &node.health).await;
            }
        });
    }
}

impl Drop for Runners {
    fn drop(&mut self) {
        self.running.values().for_each(|running| running.task.abort());
        self.unclaimed.values().for_each(JoinHandle::abort);
    }
}
