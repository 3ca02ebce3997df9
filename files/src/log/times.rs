//! When a stream's bytes were written. These marks are a stream of their own beside it, so they
//! are limited, sent and resumed as any log is. Past its limit that stream loses its middle too,
//! and those bytes then count as written at the last mark before them.

use super::{Log, SEGMENTS};
use cap_std::fs::Dir;
use std::io;

const MARK_BYTES: u64 = 16;

/// The bytes from `offset` up to the next mark's were written at this time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark {
    pub offset: u64,
    pub unix_ms: i64,
}

impl Mark {
    pub fn to_bytes(self) -> Vec<u8> {
        [self.offset.to_le_bytes(), self.unix_ms.to_le_bytes()].concat()
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (offset, time) = (*bytes.first_chunk()?, *bytes.last_chunk()?);
        Some(Self { offset: u64::from_le_bytes(offset), unix_ms: i64::from_le_bytes(time) })
    }
}

/// A quarter of the log's limit, in which each file holds whole marks.
pub(super) fn limit_within(log_limit: u64) -> u64 {
    let unit = MARK_BYTES * SEGMENTS;
    (log_limit / 4 / unit).max(1) * unit
}

/// A job can write to its own log folder, so nothing here relies on the marks being in order.
pub struct Times<'a> {
    pub log: &'a Log,
    pub dir: &'a Dir,
}

impl Times<'_> {
    /// Up to `most` of the marks that are kept, from this one on, and the number of the first.
    fn read(&self, number: u64, most: usize) -> io::Result<(u64, Vec<Mark>)> {
        let read = self.log.read(self.dir, number * MARK_BYTES, most * MARK_BYTES as usize)?;
        let (offset, bytes) = read.unwrap_or_default();
        let marks = bytes.chunks_exact(MARK_BYTES as usize).filter_map(Mark::from_bytes);
        Ok((offset / MARK_BYTES, marks.collect()))
    }

    /// The number of the first mark that is not `is_before`, by bisection.
    fn find(&self, is_before: impl Fn(Mark) -> bool) -> io::Result<u64> {
        let (mut low, mut high) = (0, self.log.end() / MARK_BYTES);
        while low < high {
            let middle = low + (high - low) / 2;
            match self.read(middle, 1)?.1.first() {
                Some(&mark) if is_before(mark) => low = middle + 1,
                _ => high = middle,
            }
        }
        Ok(low)
    }

    /// Where the bytes begin that were written at this time or later. `None` if there are none.
    pub fn offset_at(&self, unix_ms: i64) -> io::Result<Option<u64>> {
        let number = self.find(|mark| mark.unix_ms < unix_ms)?;
        let (found, marks) = self.read(number, 1)?;
        // The time may lie among the marks that were cut, and it is better to give too much.
        let earlier =
            (found > number).then(|| self.read(number.saturating_sub(1), 1)).transpose()?;
        Ok(earlier.map_or(marks, |(_, marks)| marks).first().map(|mark| mark.offset))
    }

    /// The mark that covers `offset`, and up to `most` that follow it.
    pub fn marks_from(&self, offset: u64, most: usize) -> io::Result<Vec<Mark>> {
        let next = self.find(|mark| mark.offset <= offset)?;
        let mut marks = if next > 0 { self.read(next - 1, 1)?.1 } else { Vec::new() };
        marks.extend(self.read(next, most)?.1);
        Ok(marks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ranq_proto::v1::{LogSource, LogStream};

    #[test]
    fn marks_are_found_on_both_sides_of_a_cut() {
        let temporary = tempfile::tempdir().unwrap();
        let dir = Dir::open_ambient_dir(temporary.path(), cap_std::ambient_authority()).unwrap();
        let mut log = Log::new(LogStream::new(LogSource::Rank, 0, false).times());
        let mark = |number: u64| Mark { offset: 10 * number, unix_ms: 1000 + number as i64 };
        // The limit leaves room for marks 0 to 3, and 72 to 99.
        for number in 0..100 {
            log.write(&dir, log.end(), &mark(number).to_bytes(), 2100).unwrap();
        }
        let times = Times { log: &log, dir: &dir };
        let offsets = [0, 1002, 1050, 1080, 1100].map(|time| times.offset_at(time).unwrap());
        assert_eq!(offsets, [Some(0), Some(20), Some(30), Some(800), None]);
        assert_eq!(times.marks_from(805, 2).unwrap(), [80, 81, 82].map(mark));
        assert_eq!(times.marks_from(500, 1).unwrap(), [3, 72].map(mark));
        assert_eq!(times.marks_from(5000, 9).unwrap(), [mark(99)]);
    }
}
