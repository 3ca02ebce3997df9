//! The scheduler. `core` decides, `engine` commits each decision to the `store` before
//! anyone hears of it, and `services` speak gRPC. Logs and files bypass all but the last.
//!
//! Internal to ranq: any item may change.

mod authority;
mod backup;
mod core;
mod daemon;
mod data;
mod engine;
mod events;
mod failover;
mod http;
mod links;
mod location;
pub mod outputs;
mod power;
mod services;
mod state_dir;
mod store;
mod vault;
mod watchers;
mod web;
mod webhook;

pub use backup::{backup, migrate, restore};
pub use daemon::{Options, Scheduler, run};
pub use location::Location;
