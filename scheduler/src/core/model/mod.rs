//! The data, with the methods that need nothing but that data.
//!
//! A type that derives `Serialize` is a stored format: a new field needs a default.

mod act;
mod attempt;
mod cluster;
mod dependency;
mod drain;
mod error;
mod features;
mod habit;
mod ids;
mod indices;
mod job;
mod machine;
mod meter;
mod node;
mod pool;
mod progress;
mod rights;
mod saved;
mod series;
mod shape;
mod spec;
mod storage;
mod task;
mod time;
mod timeline;
mod unverified;
mod usage;
mod user;

pub use act::Act;
pub use attempt::{Attempt, AttemptState, Ending, Grant, LastStacks, Share, StoppedBy};
pub use cluster::{Cluster, Orphan, Restoration, Settings, StoreRoom};
pub use dependency::{Condition, Ended, InputSource};
pub use drain::{Drain, DrainTold};
pub use error::{Checked, Impossible, Refusal};
pub use features::Features;
pub use habit::{Habit, Quiet};
pub use ids::{JobId, SessionId, TaskId};
pub use indices::Indices;
pub use job::{BrokenNode, Job, LiveJob, Removal, Suspicion, claim_key};
pub use machine::{Machine, PowerCommand, PowerStep, PowerVerb};
pub use meter::Meter;
pub use node::{Extension, LiveNode, Node, Session};
pub use pool::Pool;
pub use progress::{Progress, Reopening};
pub use saved::{SavePoint, Saved};
pub use shape::{Class, Position, Shape};
pub use storage::{Secret, Storage};
pub use task::{Outcome, Task};
pub use time::{Millis, Time};
pub use timeline::Timeline;
pub use unverified::Unverified;
pub use usage::{Held, Usage};
pub use user::{Caller, StoredToken, TokenGrant, User, Via};
