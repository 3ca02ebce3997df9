//! Lets an array's next task take over the supervisor, cgroup and folders of the last, which cost
//! far more to make than a short task does to run.
//!
//! A supervisor changes hands only once its attempt's last report is in the `journal`, and by being
//! renamed. So an agent that starts at any point finds each attempt in one or the other.

use super::record::Record;
use crate::account::RunAs;
use ranq_proto::v1::{Assignment, AttemptId, Launch};
use std::{
    collections::BTreeMap,
    fs, io,
    sync::{Mutex, MutexGuard, PoisonError},
};
use tokio::net::UnixStream;

/// A supervisor whose task has passed, and left no process and no file.
pub struct IdleSupervisor {
    pub record: Record,
    pub connection: UnixStream,
    pub run_as: RunAs,
}

/// By their last attempts.
#[derive(Default)]
pub struct IdleSupervisors(Mutex<BTreeMap<AttemptId, IdleSupervisor>>);

/// Whether all of its job's tasks start from the same empty folders and the same limits.
pub fn can_share(assignment: &Assignment) -> bool {
    assignment.task_count > 1
        && is_bare(assignment)
        && assignment.node_count() == 1
        && assignment.launch() == Launch::Ranks
        && assignment.gpus.is_empty()
        && assignment.prep.is_none()
        && assignment.inputs.is_none()
        && assignment.job_inputs.is_empty()
        && assignment.fetch.is_empty()
        && !assignment.restore_outputs
}

/// Whether it holds nothing of the node once its processes have ended.
pub fn is_bare(assignment: &Assignment) -> bool {
    assignment.container.is_none() && assignment.mounts.is_empty() && assignment.output.is_none()
}

impl IdleSupervisors {
    fn all(&self) -> MutexGuard<'_, BTreeMap<AttemptId, IdleSupervisor>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn offer(&self, idle: IdleSupervisor) {
        self.all().insert(idle.record.id, idle);
    }

    pub(super) fn has(&self, id: AttemptId) -> bool {
        self.all().contains_key(&id)
    }

    /// False if it has been taken.
    pub(super) fn withdraw(&self, id: AttemptId) -> bool {
        self.all().remove(&id).is_some()
    }

    /// One that cannot be moved stays, to be withdrawn.
    pub(super) fn take(&self, heir: &Record) -> Option<IdleSupervisor> {
        let (mut all, job) = (self.all(), heir.id.job);
        let first = all.range(AttemptId { job, task: 0, number: 0 }..).next();
        let (&id, idle) = first.filter(|(id, _)| id.job == job)?;
        hand_over(&idle.record, heir).ok()?;
        all.remove(&id)
    }
}

/// The record goes last, since it is what says that the heir has started.
fn hand_over(from: &Record, to: &Record) -> io::Result<()> {
    fs::rename(&from.task_dir, &to.task_dir)?;
    fs::rename(&from.dir, &to.dir)
}
