//! How far a new node has come, in a pool that has `verify_new_nodes`.

use super::{Drain, Node, Time};
use ranq_proto::v1::NodeState;
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unverified {
    New {
        joined_at: Time,
    },
    Inconclusive {
        why: String,
        tries: u32,
        retry_at: Time,
    },
    /// Only an admin tests it again.
    Failed {
        why: String,
    },
}

impl Unverified {
    /// One try can come to nothing by chance. After this many, someone should look.
    pub const TRIES_BEFORE_ALARM: u32 = 3;
}

/// The node's reason, as users see it.
impl fmt::Display for Unverified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::New { .. } => write!(f, "it is new, and takes jobs once it has passed its tests"),
            Self::Inconclusive { why, .. } => {
                write!(f, "`pool verify` came to no result, and will be run again: {why}")
            }
            Self::Failed { why } => write!(f, "it failed `pool verify`: {why}"),
        }
    }
}

impl Node {
    /// Whether it has been tested and has not passed, so that nobody should count on it.
    pub fn has_not_passed(&self) -> bool {
        !matches!(self.unverified, None | Some(Unverified::New { .. }))
    }

    pub fn has_failed_verify(&self) -> bool {
        matches!(self.unverified, Some(Unverified::Failed { .. }))
    }

    /// Whether it is unlikely to pass unless someone sees to it.
    pub fn is_stuck_unverified(&self) -> bool {
        match self.unverified {
            Some(Unverified::Inconclusive { tries, .. }) => tries >= Unverified::TRIES_BEFORE_ALARM,
            _ => self.has_failed_verify(),
        }
    }

    /// Whether it is well, and only an admin's drain, a window or its being new keeps jobs off it.
    pub fn is_open_to_admins(&self) -> bool {
        matches!(self.state(), NodeState::Drained | NodeState::Unverified)
            && matches!(self.drain(), None | Some(Drain::ByAdmin(_) | Drain::Maintenance(_)))
            // An admin's drain hides these.
            && self.power_state().is_none()
            && self.eviction().is_none()
            && self.rollout.turn.is_none()
    }
}
