//! A file of several jobs, which wait for each other by name.

use crate::{Invalid, Job};
use std::collections::{BTreeMap, BTreeSet};

/// Orders them so that each comes after those that it `needs`, and otherwise as given.
pub fn in_order(jobs: Vec<Job>) -> Result<Vec<Job>, Invalid> {
    let mut places = BTreeMap::<&str, Vec<usize>>::new();
    for (at, job) in jobs.iter().enumerate() {
        job.name.iter().for_each(|name| places.entry(name).or_default().push(at));
    }
    let mut dependents = vec![Vec::new(); jobs.len()];
    for (at, job) in jobs.iter().enumerate() {
        for (field, name) in job.needed_names() {
            let Some(&[needed]) = places.get(name.as_str()).map(Vec::as_slice) else {
                return Err(Invalid::new(
                    field,
                    format!(
                        "has {name}, which must be the `name` of just one job of the same file"
                    ),
                ));
            };
            dependents[needed].push(at);
        }
    }
    let mut unmet = Vec::from_iter(jobs.iter().map(|job| job.needed_names().count()));
    let mut ready = BTreeSet::from_iter((0..jobs.len()).filter(|&at| unmet[at] == 0));
    let (mut left, mut ordered) = (Vec::from_iter(jobs.into_iter().map(Some)), Vec::new());
    while let Some(at) = ready.pop_first() {
        ordered.extend(left[at].take());
        for &dependent in &dependents[at] {
            unmet[dependent] -= 1;
            ready.extend((unmet[dependent] == 0).then_some(dependent));
        }
    }
    match left.iter().flatten().next() {
        None => Ok(ordered),
        Some(stuck) => Err(Invalid::new(
            stuck.needed_names().next().map_or("needs", |(field, _)| field),
            format!("goes round in a circle, so {} could never start", stuck.display_name()),
        )),
    }
}
