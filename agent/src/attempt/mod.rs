//! The agent's part in an attempt: set it up, attend its supervisor, ship its logs, collect
//! its files, and retire it. A new agent can take over at any point.

mod blame;
mod collect;
mod contain;
mod fetch;
mod guard;
mod hashing;
mod limits;
mod listing;
mod mounts;
mod record;
mod restored;
mod retire;
mod runner;
mod sampler;
mod save_points;
mod seats;
mod setup;
mod ship;
mod task_dir;
mod tunnel;

pub use collect::retrieve;
pub use retire::{discard, discard_all, end_all, end_all_jobs, tidy_retired, unretired};
pub use tunnel::serve_tunnel;

use crate::{
    account::{self, RunAs},
    cgroup::{Cgroup, Parent},
    container::{Images, Portable},
    health::Health,
    identity::Identity,
    reconcile::Orders,
    state_dir::StateDir,
    storage::Volumes,
};
use ranq_proto::{
    Connection,
    v1::{Account, Assignment, AttemptId, from_agent::Body},
};
use record::Record;
use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
};

/// What all of a node's attempts share.
pub struct Node {
    pub state: StateDir,
    pub identity: Identity,
    pub boot_id: String,
    pub volumes: Volumes,
    pub images: Images,
    pub seats: seats::Seats,
    pub savers: save_points::Savers,
    /// Each transfer for a user holds a receiver.
    pub transfers: watch::Sender<()>,
    pub portable: tokio::sync::OnceCell<Portable>,
    pub helper: PathBuf,
    pub python_hook: PathBuf,
    /// For logs and files, apart from the control stream.
    pub data: Connection,
    pub cgroup: Option<Parent>,
    pub legacy_unit: Option<Cgroup>,
    pub health: Arc<Health>,
    pub closed_ancestor: Option<PathBuf>,
    pub run_as: Option<RunAs>,
    pub end_jobs_on_exit: bool,
}

impl Node {
    pub async fn account(&self, wanted: Account) -> anyhow::Result<RunAs> {
        match &self.run_as {
            Some(run_as) => Ok(run_as.clone()),
            None => tokio::task::spawn_blocking(move || account::of_user(&wanted)).await?,
        }
    }
}

/// For the next task of its array. That comes with the release, if at all.
const SEAT_KEPT: Duration = Duration::from_millis(200);

pub struct Runners {
    node: Arc<Node>,
    outbox: mpsc::Sender<Body>,
    running: HashMap<AttemptId, Running>,
    /// The guards of an earlier agent's attempts.
    unclaimed: HashMap<AttemptId, JoinHandle<()>>,
    /// Each attempt that is being killed holds a receiver.
    killing: watch::Sender<()>,
}

struct Running {
    orders: watch::Sender<Orders>,
    task: JoinHandle<()>,
    is_bare: bool,
}

impl Runners {
    pub fn new(node: Arc<Node>, outbox: mpsc::Sender<Body>) -> Self {
        let guard = |id| (id, tokio::spawn(guard::while_unclaimed(Record::new(&node.state, id))));
        let unclaimed = unretired(&node.state).into_iter().map(guard).collect();
        Self { node, outbox, running: HashMap::new(), unclaimed, killing: watch::Sender::new(()) }
    }

    pub fn run(&mut self, assignment: Assignment, orders: Orders) {
        let id = assignment.id.unwrap_or_default();
        self.unclaimed.remove(&id).inspect(JoinHandle::abort);
        let ((orders, receiver), is_bare) = (watch::channel(orders), seats::is_bare(&assignment));
        let runner =
            runner::Runner::new(self.node.clone(), assignment, receiver, self.outbox.clone());
        self.running.insert(
            id,
            Running { orders, is_bare, task: tokio::spawn(runner.run(self.killing.clone())) },
        );
    }

    pub fn update(&mut self, id: AttemptId, orders: Orders) {
        if let Some(running) = self.running.get(&id) {
            running.orders.send_replace(orders);
        }
    }

    pub fn retire(&mut self, id: AttemptId) {
        self.unclaimed.remove(&id).inspect(JoinHandle::abort);
        let (node, running) = (self.node.clone(), self.running.remove(&id));
        // New attempts wait for whatever may still hold their GPUs.
        let is_over = running.as_ref().is_some_and(|it| it.is_bare && it.task.is_finished());
        let (killing, has_seat) =
            ((!is_over).then(|| self.killing.subscribe()), node.seats.vacate(id));
        tokio::spawn(async move {
            if let Some(running) = running {
                running.task.abort();
                let _ = running.task.await;
            }
            let killing = killing.filter(|_| !has_seat);
            if has_seat {
                tokio::time::sleep(SEAT_KEPT).await;
            }
            if node.seats.withdraw(id) || !has_seat {
                let record = Record::new(&node.state, id);
                node.health.note_survivors(id.job, Box::pin(retire::release(&record)).await);
                drop(killing);
                retire::put_away(record).await;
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
