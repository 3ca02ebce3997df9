//! Wakes the streams that follow a job, or the events. A job that no one follows costs nothing here.

use crate::core::model::JobId;
use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
};
use tokio::sync::watch;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Interest {
    State,
    StateAndLogs,
}

type Senders = HashMap<(JobId, Interest), watch::Sender<()>>;

#[derive(Default)]
pub struct Watchers {
    jobs: Mutex<Senders>,
    last_event: watch::Sender<u64>,
}

impl Watchers {
    fn senders(&self) -> MutexGuard<'_, Senders> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn watch(&self, job: JobId, interest: Interest) -> watch::Receiver<()> {
        self.senders().entry((job, interest)).or_default().subscribe()
    }

    pub fn job_changed(&self, job: JobId) {
        self.wake(job, Interest::State);
        self.logs_grew(job);
    }

    pub fn logs_grew(&self, job: JobId) {
        self.wake(job, Interest::StateAndLogs);
    }

    fn wake(&self, job: JobId, interest: Interest) {
        if let Some(sender) = self.senders().get(&(job, interest)) {
            sender.send_replace(());
        }
    }

    /// Its id, once it is committed.
    pub fn last_event(&self) -> watch::Receiver<u64> {
        self.last_event.subscribe()
    }

    pub fn set_last_event(&self, id: u64) {
        self.last_event.send_if_modified(|last| std::mem::replace(last, id) != id);
    }

    pub fn forget_unwatched(&self) {
        self.senders().retain(|_, sender| !sender.is_closed());
    }
}
