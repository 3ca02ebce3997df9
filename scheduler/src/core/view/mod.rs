//! The tables as users and agents see them. Each function builds a message of the API.

pub mod assignment;
pub mod attempt;
pub mod ca;
pub mod cluster;
pub mod explain;
pub mod job;
pub mod maintenance;
pub mod node;
pub mod resources;
pub mod rollout;
pub mod wait;
mod warnings;
