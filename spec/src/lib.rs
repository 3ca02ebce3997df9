//! The one model of jobs, pools and storage, and the reader of their files.
//!
//! Internal to ranq: any item may change.

mod array;
mod command;
mod container;
mod counts;
mod dependencies;
mod env;
pub mod foreign;
pub mod input;
mod job;
mod job_checks;
mod job_inputs;
mod key;
mod names;
mod pattern;
mod place;
mod pool;
mod power;
mod reader;
mod roles;
mod scalar;
mod schema;
mod several;
mod signal;
mod slurm;
mod storage;
mod sweep;
mod tasks;
mod units;

pub use array::Array;
pub use command::Command;
pub use container::{Containers, Image, Pull, Runtime};
pub use counts::{Count, Priority, RanksPerNode};
pub use dependencies::{AfterMode, MOST_PAIRED_TASKS};
pub use env::check as check_env;
pub use job::{Fabric, Job, Launch, OnLost, Restore, StopSignal, is_set_by_ranq};
pub use job_inputs::{JobInput, JobRef, input_mount_variable, input_variable};
pub use key::key_settings;
pub use names::{
    check_labels, check_name, check_secret_name, check_user_name, did_you_mean, our_word_for,
};
pub use pattern::Pattern;
pub use place::{Mount, StoragePath, mount_variable};
pub use pool::{Before, Check, DEFAULT_POOL, Expect, Limits, Pool, TEMPORARY_FOLDERS};
pub use power::{Cloud, Eviction, Power};
pub use reader::{Document, FileError, Invalid, to_yaml};
pub use roles::{Role, spread};
pub use schema::{job_schema, pool_schema};
pub use several::in_order;
pub use signal::{SignalName, SignalTarget};
pub use slurm::Slurm;
pub use storage::{Mounter, Source, Storage};
pub use sweep::{Sweep, SweepMode};
pub use tasks::FILES_MOUNT;
pub use units::{Duration, Size, kept_for};
