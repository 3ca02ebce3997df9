//! The node's side: the agent, which talks to the scheduler, and the supervisors, which own
//! the jobs' processes and outlive it.
//!
//! `daemon::run` starts the agent's long-lived tasks, all on one thread. They share a `node::Node`.
//! Requests travel on bounded queues, and latest values on watch channels.
//!
//! | Task | Hears | Tells |
//! |---|---|---|
//! | `session` | the scheduler's stream; the *link* queue | `main_loop`, on the *events* queue |
//! | `main_loop` | *events*; the *outbox* queue; `Health::view`; `Shared::prep_status` | *link*; each runner's *orders*; `Health::rules` and `is_empty`; the rest of `Shared` |
//! | `attempt::runner`, one for each attempt | *orders*; `Health::view`; its supervisor's socket | *outbox*; that socket |
//! | `questions`, one for each question | | *outbox*; a runner's `Saver`, on its queue |
//! | `node_prep` | `Shared::wanted_prep` and `attempts` | `Shared::prep_status`; `Health::prep` |
//! | `Health::keep_watch` | `Health::rules`, `prep` and `is_empty` | `Health::view` |
//! | `Volumes::keep_watch` | `Health::rules` and `prep` | `Health::view`; `Settings::fault_changed` |
//! | `Images::pull_ahead` | `Health::rules` and `prep` | |
//! | `http` | `Health::view`; `Shared::connected`, `is_drained` and `attempts` | |
//! | `attempt::keep_room` | `Health::view` | |
//! | `WarmSupervisor::keep_one` | each start of a supervisor | |
//! | `daemon::keep_house` | a timer | |
//!
//! Whatever can hang runs in a child process: the GPU probe, a storage worker, and the taking of
//! stacks. The decisions are pure, so that the simulation can drive them: `reconcile` for the node,
//! `progress` for a runner, and `lifecycle` for a supervisor.
//!
//! Internal to ranq: any item may change.

mod account;
mod admin_command;
mod attempt;
pub mod cause;
mod cgroup;
mod clock;
mod container;
mod daemon;
mod device_filter;
mod doctor;
mod generalize;
mod hardware;
mod health;
mod http;
mod identity;
mod isolation;
mod main_loop;
mod member;
pub mod mount_table;
mod nccl_conf;
mod network;
mod node;
mod node_prep;
mod oom;
mod own_log;
mod process;
mod python_hook;
mod questions;
mod ranks;
mod reboot;
pub mod reconcile;
mod session;
mod shell;
mod stacks;
mod state_dir;
mod storage;
mod supervisor;
mod tool;
mod transfers;

/// The launch helper's readers. `build.rs` compiles the helper as a program of its own.
#[path = "../helper"]
pub mod helper {
    pub mod ssh_args;
    pub mod wire;
}

pub use attempt::{end_all_jobs, progress};
pub use daemon::{Options, run};
pub use doctor::{NodeFiles, Verdict, doctor};
pub use generalize::generalize;
pub use hardware::{InspectOptions, ProbeOptions, bundle, infiniband, inspect, probe_gpus};
pub use health::notices;
pub use own_log::OwnLog;
pub use process::Process;
pub use stacks::print_stacks;
pub use storage::{run_fenced, run_worker};
pub use supervisor::{host_pmix, lifecycle, supervise};
