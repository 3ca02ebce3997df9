use ranq_proto::v1;

/// How a job stood when it was asked for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// As `ranq jobs` lists it.
    pub id: u64,
    /// Its `name`, or else its command's first word.
    pub name: String,
    /// How far it has got.
    pub state: JobState,
    /// Why it waits, or how it ended, in words.
    pub reason: String,
    /// What `ranq wait` exits with. `None` until the end.
    pub exit_code: Option<i32>,
}

/// The steps of a job's life. It ends in one of `Succeeded`, `Failed` and `Cancelled`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum JobState {
    /// It waits for nodes, or for other jobs.
    Queued,
    /// Its nodes are getting its files, mounts and image, or running its `prep`.
    Preparing,
    /// Its ranks have started.
    Running,
    /// Its logs and outputs are being collected.
    Finishing,
    /// Every rank exited with 0, and its logs and outputs are safe.
    Succeeded,
    /// It has no retry left.
    Failed,
    /// A user or an admin stopped it.
    Cancelled,
    /// A newer scheduler gave a state that this version does not know.
    Unknown,
}

/// What one rank printed. Where the middle of a long stream was cut, a line says so.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Log {
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
}

impl Job {
    pub(super) fn new(job: v1::Job) -> Self {
        let state = match job.state() {
            v1::JobState::Queued => JobState::Queued,
            v1::JobState::Preparing => JobState::Preparing,
            v1::JobState::Running => JobState::Running,
            v1::JobState::Finishing => JobState::Finishing,
            v1::JobState::Succeeded => JobState::Succeeded,
            v1::JobState::Failed => JobState::Failed,
            v1::JobState::Cancelled => JobState::Cancelled,
            v1::JobState::Unspecified => JobState::Unknown,
        };
        Self { id: job.id, name: job.name, state, reason: job.reason, exit_code: job.exit_code }
    }
}
