//! The ways in which a job waits for others.

use crate::{Invalid, Job, scalar::words};
use std::collections::BTreeSet;

const MOST_DEPENDENCIES: usize = 10_000;
/// The scheduler remembers how each task has ended only for a job of up to this many.
pub const MOST_PAIRED_TASKS: u32 = 10_000;

words! {
    /// How many of a job's `after` conditions must be met.
    AfterMode { #[default] All = "all", Any = "any" }
}

impl Job {
    pub(crate) fn check_dependencies(&self) -> Result<(), Invalid> {
        let lists = [
            &self.after,
            &self.after_any,
            &self.after_start,
            &self.after_failure,
            &self.after_each,
        ];
        let must_pass = BTreeSet::from_iter(self.after.iter().chain(&self.after_each));
        let is_paired = !self.after_each.is_empty();
        let rules = [
            (
                lists.iter().map(|ids| ids.len()).sum::<usize>() > MOST_DEPENDENCIES,
                "after",
                "may name at most 10000 jobs",
            ),
            (
                self.after_failure.iter().any(|id| must_pass.contains(id)),
                "after_failure",
                "names a job that must also succeed; to wait for its end, use `after_any`",
            ),
            (self.after_each.len() > 16, "after_each", "may name at most 16 jobs"),
            (
                is_paired && self.task_count().is_none_or(|tasks| tasks > MOST_PAIRED_TASKS),
                "after_each",
                "is for an `array` or a `sweep` of up to 10000 tasks; use `after`, or split the job",
            ),
            (
                is_paired && self.after_mode == Some(AfterMode::Any),
                "after_each",
                "cannot be used with `after_mode: any`; keep one of them",
            ),
        ];
        let broken = rules.into_iter().find(|(broken, ..)| *broken);
        broken.map_or(Ok(()), |(_, field, why)| Err(Invalid::new(field, why)))
    }
}
