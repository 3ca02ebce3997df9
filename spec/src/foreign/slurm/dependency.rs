//! Job ids as Slurm writes them, and `--dependency`.

use super::units::{MAX_ARRAY_INDEX, whole};
use crate::{AfterMode, Job};
use std::{fmt, str::FromStr};

/// Real jobs' ids stay below this, so the numbers from here on are free for the tasks of arrays.
const FIRST_TASK_NUMBER: u64 = 1_000_000_000_000;
/// It is not round, since Lightning and JAX take a port from the number's last digits.
const NUMBERS_PER_ARRAY: u64 = MAX_ARRAY_INDEX as u64 + 617;

/// A job, or one task of an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId {
    pub job: u64,
    pub task: Option<u32>,
}

impl JobId {
    /// Its `SLURM_JOB_ID`.
    pub fn number(self) -> u64 {
        let first = self.job.saturating_mul(NUMBERS_PER_ARRAY).saturating_add(FIRST_TASK_NUMBER);
        self.task.map_or(self.job, |task| first.saturating_add(task.into()))
    }
}

impl FromStr for JobId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unreadable = |_| format!("`{text:.60}` is not a job's id; write it like 17 or 17_3");
        if let Some((job, task)) = text.split_once('_') {
            let (job, task) = (whole(job).map_err(unreadable)?, whole(task).map_err(unreadable)?);
            return Ok(Self { job, task: Some(task) });
        }
        let number: u64 = whole(text).map_err(unreadable)?;
        Ok(match number.checked_sub(FIRST_TASK_NUMBER) {
            Some(past) => Self {
                job: past / NUMBERS_PER_ARRAY,
                task: Some((past % NUMBERS_PER_ARRAY) as u32),
            },
            None => Self { job: number, task: None },
        })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.job.fmt(f)?;
        self.task.map_or(Ok(()), |task| write!(f, "_{task}"))
    }
}

pub fn apply(text: &str, job: &mut Job) -> Result<(), String> {
    if text.contains('?') && (text.contains(',') || text.contains("singleton")) {
        return Err("`?` cannot be mixed with `,` or `singleton`".into());
    }
    job.after_mode = text.contains('?').then_some(AfterMode::Any);
    for item in text.split([',', '?']).filter(|item| !["", "0"].contains(item)) {
        if item == "singleton" {
            job.singleton = true;
            continue;
        }
        let (kind, ids) = item.split_once(':').unwrap_or(("afterany", item));
        let list = match kind {
            "after" => &mut job.after_start,
            "afterany" => &mut job.after_any,
            "afterok" => &mut job.after,
            "afternotok" => &mut job.after_failure,
            "aftercorr" => &mut job.after_each,
            _ => return Err(
                "write after, afterany, afterok, afternotok or aftercorr with :ID, or singleton"
                    .into(),
            ),
        };
        for id in ids.split(':') {
            if id.contains('+') {
                return Err("a delay is not supported; sleep in the script".into());
            }
            match id.parse()? {
                JobId { job, task: None } => list.push(job),
                JobId { job, .. } => {
                    return Err(format!(
                        "waiting for one task is not supported; name its whole array, {job}"
                    ));
                }
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn both_spellings_of_an_id_read_back(job in 1..FIRST_TASK_NUMBER, task in prop::option::of(0..=MAX_ARRAY_INDEX)) {
            let id = JobId { job, task };
            prop_assert_eq!(id.to_string().parse(), Ok(id));
            prop_assert_eq!(id.number().to_string().parse(), Ok(id));
        }
    }
}
