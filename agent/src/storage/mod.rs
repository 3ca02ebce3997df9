//! Storage on this node.
//!
//! A *volume* is one mount, in a folder that only the agent can enter. Jobs share it, and each
//! gets a bind of just its own path. The agent itself never touches a mount, since a dead
//! server would hold that thread for ever: a `clerk` process does.

mod cache;
pub mod clerk;
mod definition;
mod errands;
mod flush;
mod keeper;
mod mounters;
mod mounting;
mod rclone;
mod shared;
mod volume;
mod volume_dir;

pub use cache::Unsent;
pub use clerk::clerk;
pub use definition::{Definition, Private};
pub use errands::serve_errands;
pub use flush::Waiting;
pub use keeper::{keep_to_lease, write_lease};
pub use mounters::helper_for;
pub use rclone::check_version as check_rclone;
pub use shared::{Volumes, close_all};
pub use volume::{Settings, Use, Volume};
pub use volume_dir::VolumeDir;

const POLL: std::time::Duration = std::time::Duration::from_millis(20);
