//! Runs jobs on a ranq cluster from Rust. Start with [`Cluster`].
//!
//! ```no_run
//! let cluster = ranq_client::Cluster::from_profile()?;
//! let id = cluster.submit("{nodes: 2, command: hostname}", ".")?;
//! println!("{}", cluster.wait(id)?.reason);
//! # Ok::<(), ranq_client::Error>(())
//! ```
//!
//! What is documented here is stable. The crate also holds the commands of the `ranq` program:
//! those items are hidden and internal, and change without notice.

mod client;
mod commands;
mod console;
mod error;
mod foreign;
mod job_args;
mod job_flags;
mod library;
mod log_printer;
mod profile;
mod send;
mod slurm;
mod stops;
mod terminal;
mod transfer;
mod tunnel;
mod when;

pub use library::{Cluster, Error, ErrorKind, Job, JobState, Log};

#[doc(hidden)]
pub use {
    client::Client,
    commands::{Command, LocalRun, Run},
    error::{Usage, report},
    profile::{local_cluster_dir, profile_in_use},
    slurm::{SLURM_COMMANDS, SlurmArgs, run_slurm},
    stops::EXIT_CANCELLED,
    terminal::{print_bytes, print_facts, print_json, say},
};
