//! A set of task indices or positions, which takes little room while they come in runs.

use serde::{Deserialize, Serialize};
use std::ops::Range;

/// Each run is its first and its last number. They are in order, and no two touch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Indices(Vec<(u32, u32)>);

impl Indices {
    /// The place of the first run that does not end before the number.
    fn place_of(&self, number: u32) -> usize {
        self.0.partition_point(|&(_, last)| last < number)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|(first, last)| last - first + 1).sum()
    }

    pub fn run_count(&self) -> usize {
        self.0.len()
    }

    pub fn contains(&self, number: u32) -> bool {
        self.0.get(self.place_of(number)).is_some_and(|&(first, _)| first <= number)
    }

    pub fn insert(&mut self, number: u32) {
        if self.contains(number) {
            return;
        }
        let at = self.place_of(number);
        let joins_left = at > 0 && self.0[at - 1].1 + 1 == number;
        match (joins_left, self.0.get(at).is_some_and(|&(first, _)| first - 1 == number)) {
            (true, true) => self.0[at - 1].1 = self.0.remove(at).1,
            (true, false) => self.0[at - 1].1 = number,
            (false, true) => self.0[at].0 = number,
            (false, false) => self.0.insert(at, (number, number)),
        }
    }

    pub fn remove(&mut self, number: u32) {
        if self.contains(number) {
            let at = self.place_of(number);
            let (first, last) = self.0[at];
            let left = (first < number).then(|| (first, number - 1));
            let right = (number < last).then(|| (number + 1, last));
            self.0.splice(at..=at, left.into_iter().chain(right));
        }
    }

    /// Removes the first run, if that begins with the number.
    pub fn remove_run_from(&mut self, number: u32) {
        if self.0.first().is_some_and(|&(first, _)| first == number) {
            self.0.remove(0);
        }
    }

    /// The parts of `all` that it lacks. `all` must cover the whole set.
    pub fn gaps(&self, all: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let starts = [all.start].into_iter().chain(self.0.iter().map(|(_, last)| last + 1));
        let ends = self.0.iter().map(|(first, _)| *first).chain([all.end]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty())
    }
}

impl FromIterator<u32> for Indices {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Self {
        let mut set = Self::default();
        numbers.into_iter().for_each(|number| set.insert(number));
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn it_behaves_as_a_set() {
        let (mut runs, mut plain, mut seed) = (Indices::default(), BTreeSet::new(), 1u32);
        for _ in 0..2000 {
            seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let number = (seed >> 16) % 20;
            match seed >> 31 {
                0 => _ = (runs.insert(number), plain.insert(number)),
                _ => _ = (runs.remove(number), plain.remove(&number)),
            }
            assert_eq!(runs, Indices::from_iter(plain.iter().copied()));
            assert_eq!(runs.count() as usize, plain.len());
            assert!(runs.gaps(0..20).flatten().eq((0..20).filter(|it| !plain.contains(it))));
        }
    }
}
