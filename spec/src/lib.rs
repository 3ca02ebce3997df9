//! The one model of jobs and pools, and the reader of their files.

mod command;
mod job;
mod names;
mod pool;
mod reader;
mod scalar;
mod units;

pub use command::Command;
pub use job::{Fabric, Job, Launch, NodeCount, OnLost, RanksPerNode, StopSignal, is_set_by_ranq};
pub use names::{check_name, check_user_name, did_you_mean};
pub use pool::{Before, Check, DEFAULT_POOL, Expect, Pool};
pub use reader::{Document, FileError, Invalid, to_yaml};
pub use units::{Duration, Size};
