//! The scheduler.
//!
//! | Part | Its job | It runs on |
//! |---|---|---|
//! | `core` | Decides. | The engine's thread. |
//! | `engine` | Feeds the core from one queue, and commits to the `store` before anyone hears. | A thread of its own. |
//! | `history` | Reads what has left the core's memory, and what the logs need. | Blocking threads, with connections of their own. |
//! | `data` | Keeps logs and blobs on disk. | Blocking threads. |
//! | `services`, `web` | Speak gRPC. | A task for each call. |
//!
//! The engine speaks through `links` to agents, through `watchers` to those who follow a job or
//! the events, and through a queue to `power`. `daemon` starts the loops that live as long as a
//! leader does: the tick, the webhook, power commands, the `verifier` of new nodes, removals, and
//! the sweep of old files.
//!
//! Internal to ranq: any item may change. What is public is so for tests and benchmarks.

mod authority;
mod backup;
mod child;
mod clock;
pub mod core;
mod daemon;
mod data;
mod engine;
mod failover;
mod history;
mod http;
mod links;
mod location;
mod metrics;
mod power;
mod services;
mod signpost;
mod state;
mod state_dir;
pub mod store;
pub mod vault;
mod verifier;
mod watchers;
mod web;
mod webhook;

pub use backup::{backup, migrate, restore};
pub use daemon::{Options, Scheduler, run};
pub use data::outputs;
pub use location::Location;
