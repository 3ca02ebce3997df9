//! A file of several jobs, which wait for each other by name.

use crate::{Invalid, Job};
use std::collections::{BTreeMap, BTreeSet};

/// Orders them so that each comes after those that it `needs`, and otherwise as given.
pub fn in_order(jobs: Vec<Job>) -> Result<Vec<Job>, Invalid> {
    let mut named = BTreeMap::<_, u32>::new();
    jobs.iter().flat_map(|job| &job.name).for_each(|name| *named.entry(name).or_default() += 1);
    if let Some(name) =
        jobs.iter().flat_map(|job| &job.needs).find(|name| named.get(name) != Some(&1))
    {
        return Err(Invalid::new(
            "needs",
            format!("has {name}, which must be the `name` of just one job of the same file"),
        ));
    }
    let (mut left, mut ordered, mut placed) = (jobs, Vec::new(), BTreeSet::new());
    while let Some(first) = left.first().map(Job::display_name) {
        let before = ordered.len();
        let is_ready = |job: &mut Job| {
            job.needs.iter().all(|name| placed.contains(name)) && {
                placed.extend(job.name.clone());
                true
            }
        };
        ordered.extend(left.extract_if(.., is_ready));
        if ordered.len() == before {
            return Err(Invalid::new(
                "needs",
                format!("goes round in a circle, so {first} could never start"),
            ));
        }
    }
    Ok(ordered)
}
