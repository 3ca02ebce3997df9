//! The node's side: the agent, which talks to the scheduler, and the supervisors, which own
//! the jobs' processes and outlive it.
//!
//! Internal to ranq: any item may change.

mod account;
mod attempt;
mod cgroup;
mod clock;
mod container;
mod daemon;
mod device_filter;
mod doctor;
mod hardware;
mod health;
mod http;
mod identity;
mod main_loop;
pub mod mount_table;
mod network;
mod node_prep;
mod process;
mod python_hook;
pub mod reconcile;
mod session;
mod shell;
mod state_dir;
mod storage;
mod supervisor;
mod tool;

/// The launch helper's readers. `build.rs` compiles the helper as a program of its own.
#[path = "../helper"]
pub mod helper {
    pub mod ssh_args;
    pub mod wire;
}

pub use attempt::end_all_jobs;
pub use daemon::{Options, run};
pub use doctor::{NodeFiles, Verdict, doctor};
pub use hardware::{InspectOptions, ProbeOptions, infiniband, inspect, probe_gpus};
pub use health::notices;
pub use identity::generalize;
pub use process::Process;
pub use storage::{clerk, keep_to_lease};
pub use supervisor::supervise;
