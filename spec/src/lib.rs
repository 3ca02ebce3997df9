//! The one model of jobs, pools and storage, and the reader of their files.

mod command;
mod container;
mod job;
mod key;
mod names;
mod place;
mod pool;
mod reader;
mod scalar;
mod storage;
mod units;

pub use command::Command;
pub use container::{Containers, Image, Pull, Runtime};
pub use job::{Fabric, Job, Launch, NodeCount, OnLost, RanksPerNode, StopSignal, is_set_by_ranq};
pub use key::key_settings;
pub use names::{check_name, check_secret_name, check_user_name, did_you_mean};
pub use place::{Mount, StoragePath, mount_variable};
pub use pool::{Before, Check, DEFAULT_POOL, Expect, Pool};
pub use reader::{Document, FileError, Invalid, to_yaml};
pub use storage::{Mounter, Source, Storage};
pub use units::{Duration, Size};
