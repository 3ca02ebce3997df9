//! Real daemons and real MPIs on hosts made of namespaces. These need root and packages,
//! so `cargo test` leaves them out and `tests/run` runs them.
#![cfg(feature = "daemons")]
#![allow(clippy::unwrap_used)]

mod accounts;
mod addresses;
mod batchai;
mod cache;
mod containers;
mod fault_run;
mod faults;
mod flood;
mod frameworks;
mod hangs;
mod hc_cpu;
mod horovod;
mod isolation;
mod login;
mod mpi;
mod node_faults;
mod passing;
mod pipeline;
mod pytorch;
mod rollouts;
mod room;
mod servers;
mod shares;
mod shipyard;
mod slurm;
mod slurm_libraries;
mod spark;
mod steps;
mod supervisors;
#[path = "../support/mod.rs"]
mod support;
mod verify;
