//! Starts a node's next supervisor ahead of its job, so that the job does not wait for that.
//!
//! A warm supervisor has no files, and ends as soon as the agent's end of its standard input
//! closes. So it never outlives the agent unused, and is always of the agent's own version.

use super::{record::Record, setup::inherited};
use crate::{container::handover, tool};
use std::{
    fs::File,
    io,
    os::{
        fd::OwnedFd,
        unix::net::{UnixListener, UnixStream},
    },
    process::Stdio,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};
use tokio::sync::Notify;

/// The next one is started this much later, so that it takes no CPU from a short job.
const REST: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct WarmSupervisor {
    waiting: Mutex<Option<Waiting>>,
    is_wanted: Notify,
}

struct Waiting {
    pid: u32,
    stdin: UnixStream,
}

impl WarmSupervisor {
    fn waiting(&self) -> MutexGuard<'_, Option<Waiting>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the attempt the warm supervisor, or else a new one. Returns its pid.
    pub(super) fn assign(&self, record: &Record) -> io::Result<u32> {
        let (log, listener) = (File::create(record.dir.join("supervisor.log"))?, record.listen()?);
        self.is_wanted.notify_one();
        let warm = self.waiting().take().and_then(|warm| warm.give(&log, &listener).ok());
        warm.map_or_else(|| Waiting::start()?.give(&log, &listener), Ok)
    }

    /// A node has none until its first job, and never has one if that job is its last.
    pub async fn keep_one(&self, is_for_one_job: bool) {
        if is_for_one_job {
            return;
        }
        loop {
            self.is_wanted.notified().await;
            tokio::time::sleep(REST).await;
            // If it cannot be started, the next job tries again and reports why.
            let mut waiting = self.waiting();
            *waiting = waiting.take().or_else(|| Waiting::start().ok());
        }
    }
}

impl Waiting {
    fn start() -> io::Result<Self> {
        let (stdin, theirs) = UnixStream::pair()?;
        let mut child = tool::ranq_agent("supervise")
            .env_clear()
            .envs(inherited())
            .current_dir("/")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map_err(|error| io::Error::other(format!("cannot start a supervisor: {error}")))?;
        let pid = child.id().unwrap_or(0);
        tokio::spawn(async move { child.wait().await });
        Ok(Self { pid, stdin })
    }

    /// It fails if the process has been killed.
    fn give(self, log: &File, listener: &UnixListener) -> io::Result<u32> {
        handover::give(&self.stdin, log)?;
        handover::give(&self.stdin, listener).map(|()| self.pid)
    }
}
