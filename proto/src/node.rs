//! What a node supports, and its state in the words that tables, events and the web page share.

use crate::{
    v1::{Feature, Node, NodeState},
    word,
};

impl Feature {
    /// The numbers of those that this release has.
    pub fn all() -> impl Iterator<Item = i32> {
        (1..).take_while(|&number| Self::try_from(number).is_ok())
    }
}

impl NodeState {
    /// Such as `ready`, `ready,drained` or `lost,drained`.
    pub fn with_drain(self, is_drained: bool) -> String {
        match self {
            Self::Drained => "ready,drained".into(),
            _ if is_drained => format!("{},drained", word(self)),
            _ => word(self),
        }
    }
}

impl Node {
    pub fn state_and_drain(&self) -> String {
        self.state().with_drain(self.drained)
    }

    /// Why it is in its state, and why it is drained.
    pub fn reasons(&self) -> String {
        match (&*self.reason, &*self.drain_reason) {
            ("", drain) => drain.into(),
            (reason, drain) if reason.starts_with(drain) => reason.into(),
            (reason, drain) => format!("{reason}; {drain}"),
        }
    }

    /// For a list of nodes: its reasons, or else a storage that fails on it.
    pub fn notice(&self) -> String {
        match (self.reasons(), self.storage_faults.first()) {
            (reasons, Some(fault)) if reasons.is_empty() => fault.detail.clone(),
            (reasons, _) => reasons,
        }
    }
}
