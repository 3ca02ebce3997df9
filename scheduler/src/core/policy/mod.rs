//! The rules. Each is a function from the tables to a decision, and changes nothing.

pub mod access;
pub mod addresses;
pub mod admission;
pub mod blame;
pub mod capacity;
pub mod demand;
pub mod dependencies;
pub mod fair_share;
pub mod leases;
pub mod limits;
pub mod maintenance;
pub mod placement;
pub mod power;
pub mod provisions;
pub mod ranges;
pub mod reservation;
pub mod resume;
pub mod retry;
pub mod rollout;
pub mod spares;
pub mod storage;
pub mod topology;
pub mod update;
pub mod verdict;
pub mod verification;
