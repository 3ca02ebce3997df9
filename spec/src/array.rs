//! The indices of an array's tasks, as ranges.

use crate::scalar::serde_as_text;
use std::{fmt, str::FromStr};

pub const MOST_TASKS: u32 = 10_000_000;
const MOST_RANGES: usize = 10_000;

/// Such as `0-999`, `1,3,10-20:2` or `0-99%8`.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    /// In order, with no overlap.
    ranges: Vec<Range>,
    pub parallel: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Range {
    first: u32,
    step: u32,
    count: u32,
    /// How many indices the earlier ranges have.
    before: u32,
}

impl Range {
    fn last(self) -> u32 {
        self.first + (self.count - 1) * self.step
    }
}

impl Array {
    pub fn count(&self) -> u32 {
        self.ranges.last().map_or(0, |last| last.before + last.count)
    }

    pub fn index_at(&self, position: u32) -> Option<u32> {
        let range =
            self.ranges[..self.ranges.partition_point(|range| range.before <= position)].last()?;
        (position - range.before < range.count)
            .then(|| range.first + (position - range.before) * range.step)
    }

    pub fn position_of(&self, index: u32) -> Option<u32> {
        let range =
            self.ranges[..self.ranges.partition_point(|range| range.first <= index)].last()?;
        (index <= range.last() && (index - range.first).is_multiple_of(range.step))
            .then(|| range.before + (index - range.first) / range.step)
    }

    pub fn contains(&self, index: u32) -> bool {
        self.position_of(index).is_some()
    }

    /// The array of the indices at these positions, which must be in order and not overlap.
    pub fn select(&self, positions: impl IntoIterator<Item = std::ops::Range<u32>>) -> Self {
        let mut part = Self { ranges: Vec::new(), parallel: self.parallel };
        for wanted in positions {
            let from = self.ranges.partition_point(|it| it.before + it.count <= wanted.start);
            for range in self.ranges[from..].iter().take_while(|it| it.before < wanted.end) {
                let start = wanted.start.max(range.before);
                let count = wanted.end.min(range.before + range.count).saturating_sub(start);
                let first = range.first + (start - range.before) * range.step;
                let (step, before) = (if count == 1 { 1 } else { range.step }, part.count());
                part.ranges.extend((count > 0).then_some(Range { first, step, count, before }));
            }
        }
        part
    }
}

impl FromStr for Array {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unreadable = || {
            format!("`{text:.60}` is not an array; write it like 0-99, 1,5,9, 0-99:10 or 0-99%8")
        };
        let number = |text: &str| text.trim().parse::<u32>().map_err(|_| unreadable());
        let (list, parallel) =
            text.split_once('%').map_or((text, None), |(list, most)| (list, Some(most)));
        let mut spans = Vec::new();
        for part in list.split(',').take(MOST_RANGES + 1) {
            let (span, step) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = span.split_once('-').unwrap_or((span, span));
            match (number(first)?, number(last)?, number(step)?) {
                (first, last, step @ 1..)
                    if first <= last && (span.contains('-') || span == part) =>
                {
                    spans.push((first, last, step))
                }
                _ => return Err(unreadable()),
            }
        }
        spans.sort_unstable();
        let mut array = Self { ranges: Vec::new(), parallel: parallel.map(number).transpose()? };
        for (first, last, step) in spans {
            let count = ((last - first) / step).saturating_add(1);
            if array.ranges.last().is_some_and(|earlier| earlier.last() >= first) {
                return Err(format!("the array's ranges overlap at {first}; name each index once"));
            } else if count > MOST_TASKS - array.count() || array.ranges.len() == MOST_RANGES {
                return Err(format!(
                    "an array has at most {MOST_TASKS} tasks in {MOST_RANGES} ranges; split the job"
                ));
            }
            array.ranges.push(Range { first, step, count, before: array.count() });
        }
        if array.parallel == Some(0) { Err(unreadable()) } else { Ok(array) }
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |range: &Range| match (range.count, range.step) {
            (1, 1) => range.first.to_string(),
            (_, 1) => format!("{}-{}", range.first, range.last()),
            (_, step) => format!("{}-{}:{step}", range.first, range.last()),
        };
        f.write_str(&self.ranges.iter().map(part).collect::<Vec<_>>().join(","))?;
        self.parallel.map_or(Ok(()), |most| write!(f, "%{most}"))
    }
}

serde_as_text!(Array);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indices_are_found_both_ways() {
        let array: Array = "10-20:4, 1,3-4%2".parse().unwrap();
        let indices: Vec<_> = (0..).map_while(|position| array.index_at(position)).collect();
        assert_eq!(indices, [1, 3, 4, 10, 14, 18]);
        assert_eq!(Vec::from_iter((0..30).filter(|&index| array.contains(index))), indices);
        assert_eq!(array.to_string(), "1,3-4,10-18:4%2");
        assert_eq!([4, 5, 14].map(|index| array.position_of(index)), [Some(2), None, Some(4)]);
        assert_eq!(array.select([0..1, 2..2, 2..5]).to_string(), "1,4,10-14:4%2");
    }

    #[test]
    fn slips_are_refused() {
        for text in ["", "5-1", "0-9:0", "0-9%0", "0-5,5", "0:9", "-1", "0..9", "0-4294967295"] {
            assert!(text.parse::<Array>().is_err(), "{text}");
        }
    }
}
