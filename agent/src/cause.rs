//! Why an attempt failed on this node. Every `Failure` that the agent or a supervisor reports is
//! made here.

use nix::libc::SIGKILL;
use ranq_proto::v1::{Exit, Failure, FailureKind, Onset};
use std::io;

/// The first group outranks the second, and the second the third, whatever their times: see `Onset`.
/// Text that speaks of the node completes "node NAME ...".
pub enum Cause {
    Rebooted,
    SupervisorKilled,
    /// A device or a mount that the job needs has broken.
    NodeBroke(String),
    /// The VM is going away.
    Evicted(String),

    /// Freeing its memory takes time, in which ranks elsewhere may already have failed.
    OutOfMemory {
        rank: Option<u32>,
    },

    /// The node could not do its own part.
    Node(String),
    /// The job cannot be started as it is written.
    Setup(String),
    /// A storage that has never worked here cannot be mounted.
    Storage(String),
    Prep {
        exit: Exit,
        detail: String,
    },
    Launcher {
        exit: Option<Exit>,
        detail: String,
    },
    Rank {
        rank: u32,
        exit: Option<Exit>,
        detail: String,
    },
    TimeLimit,
    /// Its cached writes have not reached their storage.
    Unflushed(String),
    /// Its outputs have not reached the scheduler.
    Upload(String),
}

impl Cause {
    fn onset(&self) -> Onset {
        match self {
            Self::Rebooted | Self::SupervisorKilled | Self::NodeBroke(_) | Self::Evicted(_) => {
                Onset::Unknown
            }
            Self::OutOfMemory { .. } => Onset::ShortlyBefore,
            _ => Onset::AsTimed,
        }
    }

    pub fn noticed_at(self, at_unix_ms: i64) -> Failure {
        use FailureKind as Kind;
        let onset = self.onset().into();
        let (kind, rank, exit, detail) = match self {
            Self::Rebooted => (Kind::Node, None, None, "was rebooted".into()),
            Self::SupervisorKilled => {
                (Kind::Node, None, None, "lost the job's supervisor, which was killed".into())
            }
            Self::NodeBroke(detail) | Self::Node(detail) => (Kind::Node, None, None, detail),
            Self::Evicted(detail) => (Kind::Evicted, None, None, detail),
            Self::OutOfMemory { rank } => {
                (Kind::Memory, rank, Some(Exit::by_signal(SIGKILL)), String::new())
            }
            Self::Setup(detail) => (Kind::Setup, None, None, detail),
            Self::Storage(detail) => (Kind::Storage, None, None, detail),
            Self::Prep { exit, detail } => (Kind::Prep, None, Some(exit), detail),
            Self::Launcher { exit, detail } => (Kind::Launcher, None, exit, detail),
            Self::Rank { rank, exit, detail } => (Kind::Rank, Some(rank), exit, detail),
            Self::TimeLimit => (Kind::TimeLimit, None, None, String::new()),
            Self::Unflushed(detail) => (Kind::Unflushed, None, None, detail),
            Self::Upload(detail) => (Kind::Upload, None, None, detail),
        };
        Failure { kind: kind.into(), at_unix_ms, rank, exit, detail, onset }
    }

    pub fn cannot_set_up(why: impl std::fmt::Display) -> Self {
        Self::Node(format!("could not set the job up: {why}"))
    }
}

/// While an attempt is set up, the node's own disk and system calls fail with this type.
impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        Self::cannot_set_up(error)
    }
}

impl From<anyhow::Error> for Cause {
    fn from(error: anyhow::Error) -> Self {
        Self::Setup(format!("{error:#}"))
    }
}

/// Whether one of the job's own processes has failed.
pub fn is_of_a_process(failure: &Failure) -> bool {
    matches!(failure.kind(), FailureKind::Rank | FailureKind::Launcher | FailureKind::Prep)
}

/// A job that could not be started for lack of room is not at fault. This goes by the words, since
/// a container runtime or a mount helper gives nothing else.
pub fn excuse_full_disk(failure: &mut Failure) {
    let is_of_set_up = matches!(failure.kind(), FailureKind::Setup | FailureKind::Storage);
    if (is_of_set_up || is_of_a_process(failure))
        && failure.detail.to_lowercase().contains("no space left on device")
    {
        *failure = Cause::cannot_set_up(&failure.detail).noticed_at(failure.at_unix_ms);
    }
}
