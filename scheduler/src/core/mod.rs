//! Every decision, and nothing else: no I/O, clock, randomness or hash order.
//!
//! Calls go one way, down this list:
//!
//! - [`reactor`] has a function for each thing that happens. Only it changes the tables.
//! - [`view`] turns the tables into the API's messages, and [`policy`] into decisions.
//! - [`tables`] own the rows. An edit marks its row as changed, and keeps the indexes right.
//! - [`model`] is the data.
//!
//! For each turn the caller sets the time, calls the reactor for what has happened, and ends with
//! [`reactor::on_turn_end`]. It commits [`Core::changed_rows`], and only then carries out the effects.

mod invariants;
pub mod model;
mod outbox;
pub mod policy;
pub mod reactor;
pub mod tables;
#[cfg(test)]
mod tests;
pub mod view;

pub use invariants::check_invariants;
pub use outbox::Effect;

use model::Time;
use outbox::Outbox;
use ranq_proto::v1::AttemptId;
use std::collections::BTreeSet;
use tables::{Row, Tables};

/// [`reactor::on_start`] makes one.
pub struct Core {
    tables: Tables,
    outbox: Outbox,
    last_tick: Time,
    last_slow_tick: Time,
    /// The gangs whose reports of this turn have yet to be acted on.
    reported_gangs: BTreeSet<AttemptId>,
}

impl Core {
    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    pub fn set_time(&mut self, now: Time) {
        self.tables.set_time(now);
    }

    pub fn last_event(&self) -> u64 {
        self.outbox.last_event()
    }

    /// Whether it has work left for another turn, even if nothing more happens.
    pub fn is_busy(&self) -> bool {
        let jobs = &self.tables.jobs;
        jobs.closing().next().is_some()
            || jobs.wanting_tasks().next().is_some()
            || (jobs.queue().is_pass_due() && !self.tables.cluster.awaits_nodes())
    }

    pub fn changed_rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.tables.changed_rows().chain(self.outbox.events())
    }

    /// To be called once `changed_rows` are durable. Ended jobs, and the ended tasks of
    /// large ones, then live in the store alone.
    pub fn committed(&mut self) -> Vec<Effect> {
        let changed_jobs = self.tables.committed();
        let mut effects = self.outbox.committed();
        effects.extend(changed_jobs.into_iter().map(Effect::JobChanged));
        effects
    }
}
