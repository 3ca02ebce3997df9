//! Why a node takes no new jobs, however well it is. A drain stands beside the node's state.

use super::{Machine, Node, Work};
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drain<'a> {
    /// With who gave the order, and why.
    ByAdmin(&'a str),
    /// With the window that is open.
    Maintenance(&'a str),
    /// With the pool that it goes to once it is empty.
    Moving(&'a str),
    /// It is its turn in `ranq node reboot`, until it is back and checked.
    Reboot,
    /// It has not rebooted in time, and may still do so.
    RebootOverdue,
    /// With the cloud's notice.
    Evicted(&'a str),
    /// Its pool's power commands are letting it go.
    SwitchingOff(&'static str),
}

/// Its reason, as users see it.
impl fmt::Display for Drain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reboot => f.write_str("drained for a reboot"),
            Self::RebootOverdue => f.write_str(
                "drained for a reboot that is overdue; if none will come, `ranq node resume` it",
            ),
            Self::ByAdmin(why)
            | Self::Maintenance(why)
            | Self::Evicted(why)
            | Self::SwitchingOff(why) => f.write_str(why),
            Self::Moving(pool) => write!(f, "it moves to pool {pool} when its jobs have ended"),
        }
    }
}

/// What events have said of a node's drain, so that a restart repeats none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DrainTold {
    pub is_drained: bool,
    pub is_empty: bool,
}

impl Node {
    /// Every decision and every view learns of a drain here. Of several, the first counts, and
    /// those that keep the node out come before those of a node that is leaving.
    pub fn drain(&self) -> Option<Drain<'_>> {
        if let Some(why) = &self.drained {
            return Some(Drain::ByAdmin(why));
        } else if self.turn_at(Work::Reboot).is_some() {
            return Some(Drain::Reboot);
        } else if self.rollout.is_reboot_overdue && self.is_connected() {
            // While it is away it is simply lost, so that an alert fires.
            return Some(Drain::RebootOverdue);
        }
        if let Some(why) = &self.window_drain {
            return Some(Drain::Maintenance(why));
        }
        if let Some(pool) = &self.moving_to {
            return Some(Drain::Moving(pool));
        }
        // Once it has gone it is simply lost, which someone may have to see to.
        if let Some(notice) = self.eviction().filter(|_| self.is_connected()) {
            return Some(Drain::Evicted(&notice.detail));
        }
        let why_leaving = |machine: &Machine| machine.why_leaving(self.live.is_retiring);
        self.power.as_ref().and_then(why_leaving).map(Drain::SwitchingOff)
    }

    /// Whether it is drained for planned work, and not because it is leaving. Power commands leave
    /// such a node as it is, and an event tells when it is empty.
    pub fn is_kept_out(&self) -> bool {
        !matches!(self.drain(), None | Some(Drain::Evicted(_) | Drain::SwitchingOff(_)))
    }
}
