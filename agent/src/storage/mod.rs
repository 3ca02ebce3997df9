//! Storage on this node.
//!
//! A *volume* is one mount, in a folder that only the agent can enter. Jobs share it, and each
//! gets a bind of just its own path. The agent itself never touches a mount, since a dead
//! server would hold that thread for ever: a `worker` process does.

mod cache;
mod definition;
mod fence;
mod file_access;
mod flush;
mod folders;
mod mounters;
mod mounting;
mod rclone;
mod shared;
mod volume;
mod volume_dir;
pub mod worker;

pub use cache::Unsent;
pub use definition::{Definition, Private};
pub use fence::{has_expired, run_fenced, write_lease};
pub use flush::Waiting;
pub use mounters::helper_for;
pub use rclone::check_version as check_rclone;
pub use shared::{Volumes, close_all};
pub use volume::{Settings, Use, Volume};
pub use volume_dir::VolumeDir;
pub use worker::run_worker;

const POLL: std::time::Duration = std::time::Duration::from_millis(20);
