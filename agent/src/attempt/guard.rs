//! Watches supervisors, which alone hold their jobs to the lease.

use super::{
    record::{Note, Record},
    retire,
};
use crate::{clock, reconcile::Orders};
use ranq_proto::v1::Goal;
use std::time::Duration;
use tokio::{sync::watch, time::sleep};

/// Within the shortest margin between the end of a lease and a retry.
const WATCH_MS: u64 = 1_000;
/// Beyond the grace time, for a supervisor to end its job.
const STUCK_MS: u64 = 60_000;

/// Returns if the supervisor is long overdue with a stop. Until one is ordered it may take its
/// time, since a slow disk is no reason to end a long run.
pub async fn until_stuck(record: Record, orders: watch::Receiver<Orders>, grace_ms: u64) {
    let mut stopping_for_ms = 0;
    while stopping_for_ms < grace_ms.saturating_add(STUCK_MS) {
        sleep(Duration::from_millis(WATCH_MS)).await;
        record.wake_supervisor();
        let orders = orders.borrow();
        if orders.goal >= Goal::Stop && orders.lease_until_ms > clock::boot_ms() {
            stopping_for_ms += WATCH_MS;
        }
    }
}

/// For an attempt of an earlier agent, until the scheduler says what is to become of it. That may
/// be long, and its ranks must not run on unsupervised beside a retry.
pub async fn while_unclaimed(record: Record) {
    let is_known = record.read(Note::Supervisor).is_some_and(|note| !note.is_empty());
    if !is_known || !record.was_started() {
        return;
    }
    while record.supervisor().is_some() {
        record.wake_supervisor();
        sleep(Duration::from_millis(WATCH_MS)).await;
    }
    retire::kill(&record).await;
}
