use crate::error::{describe, is_mistake, status_in};
use std::fmt;
use tonic::Code;

/// Why a call failed. Its text names the cause and the way out.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    text: String,
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The job file, the token or the profile has a mistake.
    Invalid,
    /// There is no such job, task, rank or pool.
    NotFound,
    /// The token no longer works, or the job is another user's.
    Denied,
    /// The scheduler is out of reach. The call may have taken effect.
    Unavailable,
    /// Anything else. A later version may give some of these a kind of their own.
    Other,
}

impl Error {
    pub(super) fn new(error: anyhow::Error) -> Self {
        let kind = match status_in(&error) {
            Some(status) if ranq_proto::is_transient(status) => ErrorKind::Unavailable,
            Some(status) => match status.code() {
                Code::InvalidArgument => ErrorKind::Invalid,
                Code::NotFound => ErrorKind::NotFound,
                Code::Unauthenticated | Code::PermissionDenied => ErrorKind::Denied,
                _ => ErrorKind::Other,
            },
            None if is_mistake(&error) => ErrorKind::Invalid,
            None => ErrorKind::Other,
        };
        Self { kind, text: describe(&error) }
    }

    /// For programs to act on. The text is for people, and may change.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Error {}
