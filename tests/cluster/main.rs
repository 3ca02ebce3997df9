//! Whole clusters on loopback. These need no root, and nothing but a C compiler.
#![cfg(feature = "daemons")]
#![allow(clippy::unwrap_used)]

mod access;
mod backup;
mod batchai;
mod containers;
mod corpus;
mod endings;
mod failover;
mod hardware;
mod health;
mod images;
mod launch;
mod local;
mod logs;
mod monitoring;
mod nodes;
mod outputs;
mod power;
mod queue;
mod restarts;
mod retention;
mod secrets;
mod shipyard;
mod spot;
mod storage;
#[path = "../support/mod.rs"]
mod support;
mod tasks;
mod usage;
