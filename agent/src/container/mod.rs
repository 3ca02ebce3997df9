//! Containers, through the runtimes' own commands.
//!
//! The attempt's supervisor is the container's main process. So prep, ranks, signals, pauses and
//! the `ssh` stand-in all work as on the host, secrets never pass through the runtime, and the
//! container ends with its job.

mod access;
mod flags;
pub mod gpus;
pub mod handover;
mod images;
mod portable;
mod runtime;

pub use flags::{Bind, Launch};
pub use images::Images;
pub use portable::Portable;
pub use runtime::{Kind, Runtime};
