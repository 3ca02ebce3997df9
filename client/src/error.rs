//! How a failure is told, and which exit code it gets.

use crate::terminal::say;
use ranq_files::TransferError;
use ranq_spec::{FileError, Invalid};
use std::io;
use tonic::{Code, Status};

const EXIT_USAGE: u8 = 2;
const EXIT_RANQ_FAILED: u8 = 125;
/// What a shell shows for a program that SIGPIPE has ended.
const EXIT_READER_GONE: u8 = 141;

/// A mistake in what the user gave.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Whoever was reading our output has closed it.
#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
pub(crate) struct ReaderGone;

pub(crate) fn output_failed(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => ReaderGone.into(),
        _ => anyhow::Error::from(error).context("cannot write the output"),
    }
}

pub(crate) fn status_in(error: &anyhow::Error) -> Option<&Status> {
    match error.downcast_ref() {
        Some(TransferError::Scheduler(status)) => Some(status),
        _ => error.downcast_ref(),
    }
}

pub(crate) fn is_mistake(error: &anyhow::Error) -> bool {
    error.is::<Usage>() || error.is::<FileError>() || error.is::<Invalid>()
}

pub(crate) fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        if let Some(status) = cause.downcast_ref() {
            parts.push(ranq_proto::describe(status));
            break;
        }
        parts.push(cause.to_string());
    }
    parts.join(": ")
}

/// Prints the error, and returns the process's exit code.
pub fn report(error: &anyhow::Error) -> u8 {
    if error.is::<ReaderGone>() {
        return EXIT_READER_GONE;
    }
    let lines: Vec<_> = describe(error).lines().map(ranq_proto::printable).collect();
    say(&lines.join("\n"));
    let refused = status_in(error)
        .is_some_and(|status| matches!(status.code(), Code::InvalidArgument | Code::NotFound));
    if refused || is_mistake(error) { EXIT_USAGE } else { EXIT_RANQ_FAILED }
}
