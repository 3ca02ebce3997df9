//! Reads Slurm's scripts and command lines, with Slurm's own units and defaults.

mod container;
mod dependency;
pub mod getopt;
mod header;
pub mod hostlist;
mod job;
pub mod layout;
pub mod options;
pub mod pattern;
mod pbs;
mod request;
pub mod units;

pub use crate::slurm::Request;
pub use container::{Bind, find_container, image_of};
pub use dependency::JobId;
pub use job::{Script, is_script, read_script};
pub use request::NodeSize;

/// A process's environment.
pub type Variables = std::collections::BTreeMap<String, String>;
