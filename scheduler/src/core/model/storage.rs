//! Named storage, and secrets.

use super::{Caller, Time};
use crate::vault::Sealed;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Storage {
    pub spec: ranq_spec::Storage,
    pub key: Option<Sealed>,
    /// Nodes mount it anew when this changes.
    pub revision: String,
}

impl Storage {
    pub fn admits(&self, caller: &Caller) -> bool {
        caller.admin || self.spec.users.as_ref().is_none_or(|users| users.contains(&caller.name))
    }
}

/// Keyed by `USER/NAME`, or by `/NAME` if an admin shares it with all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Secret {
    pub value: Sealed,
    pub set_at: Time,
}
