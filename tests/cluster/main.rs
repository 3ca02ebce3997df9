//! Whole clusters on loopback. These need no root, and nothing but a C compiler.
#![cfg(feature = "daemons")]
#![allow(clippy::unwrap_used)]

mod access;
mod api;
mod backup;
mod batchai;
mod blame;
mod browser;
mod containers;
mod corpus;
mod dashboard;
mod docs;
mod endings;
mod events;
mod every_rpc;
mod failover;
mod grpc;
mod hangs;
mod hardware;
mod health;
mod hostile_text;
mod images;
mod launch;
mod limits;
mod lists;
mod local;
mod logs;
mod monitoring;
mod nodes;
mod outputs;
mod power;
mod queue;
mod reach;
mod released;
mod removal;
mod restarts;
mod resuming;
mod retention;
mod revocation;
mod rust_client;
mod save_points;
mod schemas;
mod secrets;
mod send;
mod shell;
mod shipyard;
mod slips;
mod spot;
mod storage;
mod supervisor_reuse;
#[path = "../support/mod.rs"]
mod support;
mod tasks;
mod usage;
mod watching;
mod webhook;
