//! What the agent's tasks share.

use crate::{
    account::{self, RunAs},
    attempt::{Fetched, WarmSupervisor},
    cgroup::{Cgroup, Parent},
    container::{Images, Portable},
    health::Health,
    isolation::Abilities,
    member::Member,
    state_dir::StateDir,
    storage::Volumes,
};
use ranq_proto::{
    Connection,
    v1::{Account, NodePrep, PrepStatus},
};
use std::{path::PathBuf, sync::Arc};
use tokio::sync::watch;

pub struct Node {
    pub state: StateDir,
    pub identity: Member,
    pub boot_id: String,
    pub reboot_command: Option<String>,
    pub volumes: Volumes,
    pub images: Images,
    pub fetched: Arc<Fetched>,
    pub warm: WarmSupervisor,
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
    /// `None` if its jobs are meant to have the agent's own view of the node.
    pub isolation: Option<Abilities>,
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

/// The latest values that pass between the main loop and the other tasks.
#[derive(Default)]
pub struct Shared {
    pub connected: watch::Sender<bool>,
    pub is_drained: watch::Sender<Option<bool>>,
    pub attempts: watch::Sender<usize>,
    pub wanted_prep: watch::Sender<Option<NodePrep>>,
    pub prep_status: watch::Sender<Option<PrepStatus>>,
}
