//! The kinds of fault, and the record of those that were injected.

use super::{
    ledger::{TaskId, Uptime},
    site::{Daemon, LEASE},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    SchedulerKilled,
    SchedulerFrozen,
    SchedulerDiskFull,
    UserFillsDisk,
    AgentKilled,
    AgentFrozen,
    SupervisorKilled,
    SupervisorFrozen,
    Partition,
    NodeDiskFull,
    NodeWiped,
    ClientKilled,
    ClientFrozen,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Length {
    WithinLease,
    PastLease,
    /// Until a job that was writing on the node is running elsewhere.
    UntilRetried,
}

impl Length {
    /// For `UntilRetried` it is the most, since the other faults can leave a retry no room.
    pub fn seconds(self, random: &mut fastrand::Rng) -> f64 {
        LEASE.as_secs_f64()
            * match self {
                Self::WithinLease => 0.1 + 0.4 * random.f64(),
                Self::PastLease => 1.1 + 0.4 * random.f64(),
                Self::UntilRetried => 10.0,
            }
    }
}

pub type Card = (Kind, Length);

pub const DECK: &[Card] = {
    use {Kind::*, Length::*};
    &[
        (SchedulerKilled, WithinLease),
        (SchedulerKilled, PastLease),
        (SchedulerFrozen, WithinLease),
        (SchedulerFrozen, PastLease),
        (SchedulerDiskFull, WithinLease),
        (UserFillsDisk, PastLease),
        (AgentKilled, WithinLease),
        (AgentKilled, UntilRetried),
        (AgentFrozen, WithinLease),
        (AgentFrozen, UntilRetried),
        (SupervisorKilled, WithinLease),
        (SupervisorKilled, WithinLease),
        (SupervisorFrozen, PastLease),
        (Partition, WithinLease),
        (Partition, PastLease),
        (Partition, UntilRetried),
        (NodeDiskFull, WithinLease),
        (NodeDiskFull, PastLease),
        (NodeWiped, WithinLease),
        (ClientKilled, WithinLease),
        (ClientFrozen, PastLease),
    ]
};

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: Kind,
    pub length: Length,
    /// The daemon that it strikes, or whose host it strikes. A client is on the scheduler's.
    pub place: Daemon,
    /// The supervisor or client that it strikes.
    pub pid: u32,
    /// That supervisor's.
    pub attempt: Option<(TaskId, u32)>,
    pub from: Uptime,
    /// Infinite while it lasts.
    pub until: Uptime,
}

impl Fault {
    pub fn was_on(&self, node: usize, from: Uptime, until: Uptime) -> bool {
        self.place == Daemon::Agent(node) && self.from <= until && from <= self.felt_until()
    }

    /// TCP doubles its pauses, so a connection can stay silent for as long again.
    fn felt_until(&self) -> Uptime {
        self.until + if self.kind == Kind::Partition { self.until - self.from } else { 0.0 }
    }
}
