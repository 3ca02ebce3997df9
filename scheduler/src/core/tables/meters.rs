//! The meters of the attempts that run. One that ends before its first sample never has one.

use super::{Row, Table};
use crate::core::model::{Attempt, Meter, Time};
use ranq_proto::v1::{AttemptId, ResourceSummary, Sample};
use std::collections::BTreeMap;

pub struct Meters(Table<AttemptId, Meter>);

impl Meters {
    pub(super) fn new(rows: BTreeMap<AttemptId, Meter>) -> Self {
        Self(rows.into())
    }

    pub fn find(&self, id: AttemptId) -> Option<&Meter> {
        self.0.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Meter> {
        self.0.values()
    }

    /// Samples are many, so a meter is stored only from time to time.
    pub fn add_sample(
        &mut self,
        (attempt, node_rank): (&Attempt, usize),
        is_one_of_many: bool,
        sample: Sample,
        now: Time,
    ) {
        let new = || Meter::new(attempt.id, is_one_of_many, now);
        let meter = self.0.unmarked().entry(attempt.id).or_insert_with(new);
        let is_first = !meter.is_active();
        meter.take(attempt, node_rank, sample, now);
        if is_first {
            meter.plot(attempt, now);
        }
    }

    /// Adds a point to each series, and marks those that are due to be stored.
    pub fn plot<'a>(
        &mut self,
        attempt_of: impl Fn(AttemptId) -> Option<&'a Attempt>,
        now: Time,
        is_last_chance: bool,
    ) {
        let mut due = Vec::new();
        for (&id, meter) in self.0.unmarked() {
            attempt_of(id).into_iter().for_each(|attempt| meter.plot(attempt, now));
            due.extend((meter.is_due_for_saving(now) || is_last_chance).then_some(id));
        }
        due.iter().for_each(|id| _ = self.0.edit(id));
    }

    /// Its series goes to the store, and its summary is for the attempt to keep.
    pub fn close(&mut self, attempt: &Attempt) -> Option<Box<ResourceSummary>> {
        let meter = self.0.edit(&attempt.id)?;
        let summary = meter.summary(attempt);
        meter.close();
        Some(summary.into())
    }

    pub(super) fn changed_rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.0.changed().filter_map(|(_, meter)| meter.map(Row::Meter))
    }

    pub(super) fn committed(&mut self) {
        for id in self.0.committed() {
            if self.find(id).is_some_and(|meter| !meter.is_active()) {
                self.0.unmarked().remove(&id);
            }
        }
    }
}
