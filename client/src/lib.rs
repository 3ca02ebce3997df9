//! The commands that users and admins type. Results go to stdout, and all else to stderr.

mod client;
mod commands;
mod console;
mod error;
mod foreign;
mod job_args;
mod job_flags;
mod log_printer;
mod profile;
mod send;
mod terminal;
mod transfer;
mod tunnel;

pub use client::Client;
pub use commands::{Command, LocalRun, Run};
pub use error::{Usage, report};
pub use profile::{local_cluster_dir, profile_in_use};
pub use terminal::{print_facts, print_json, say};
