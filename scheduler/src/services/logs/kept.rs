//! One stream of an attempt, as the scheduler has it now. Each read blocks.

use cap_std::fs::Dir;
use ranq_files::log::{
    Log, start_of_last_lines,
    times::{Mark, Times},
};
use ranq_proto::v1::ShortLog;
use std::{io, path::PathBuf};

/// A read with times takes one mark for this many bytes that it may give.
const BYTES_PER_MARK: usize = 32;

pub enum Kept {
    InFiles {
        folder: PathBuf,
        log: Log,
        times: Option<Log>,
    },
    /// It came with a report.
    Short(ShortLog),
}

/// Bytes that follow each other in their stream.
#[derive(Debug, PartialEq)]
pub struct Piece {
    pub offset: u64,
    pub data: Vec<u8>,
    pub unix_ms: Option<i64>,
}

impl Piece {
    pub fn end(&self) -> u64 {
        self.offset + self.data.len() as u64
    }

    /// Splits it at the marks. What lies beyond the last of several is left for the next read,
    /// since there may be more marks within that.
    fn split(self, marks: &[Mark]) -> Vec<Self> {
        let covering = marks.iter().take_while(|mark| mark.offset <= self.offset).last();
        let (mut from, mut unix_ms) = (self.offset, covering.map(|mark| mark.unix_ms));
        let part = |from: u64, to: u64, unix_ms| {
            let data = self.data[(from - self.offset) as usize..(to - self.offset) as usize].into();
            Self { offset: from, data, unix_ms }
        };
        let mut parts = Vec::new();
        for mark in marks {
            if mark.offset > from && from < self.end() {
                let to = mark.offset.min(self.end());
                parts.push(part(from, to, unix_ms));
                (from, unix_ms) = (to, Some(mark.unix_ms));
            }
        }
        if parts.is_empty() { vec![Self { unix_ms, ..self }] } else { parts }
    }
}

impl Kept {
    pub fn end(&self) -> u64 {
        match self {
            Self::InFiles { log, .. } => log.end(),
            Self::Short(short) => short.data.len() as u64,
        }
    }

    /// Where a reader begins who wants only the last lines, or only what came from some time on.
    pub fn start(&self, root: &Dir, tail: Option<u32>, since_ms: Option<i64>) -> io::Result<u64> {
        let (end, lines) = (self.end(), tail.unwrap_or(0));
        let (of_tail, of_time) = match self {
            Self::Short(ShortLog { data, unix_ms, .. }) => (
                start_of_last_lines(end, lines, |end, _| Ok(data[..end as usize].into()))?,
                since_ms.filter(|since| (1..*since).contains(unix_ms)).map(|_| end),
            ),
            Self::InFiles { folder, log, times } => {
                let dir = &root.open_dir(folder)?;
                let at =
                    |(log, since)| Times { log, dir }.offset_at(since).map(|it| it.unwrap_or(end));
                (
                    start_of_last_lines(end, lines, |end, most| log.read_before(dir, end, most))?,
                    times.as_ref().zip(since_ms).map(at).transpose()?,
                )
            }
        };
        Ok(tail.map(|_| of_tail).max(of_time).unwrap_or(0))
    }

    /// The first kept bytes at or after `from`. With times, each piece is from one instant.
    pub fn read(
        &self,
        root: &Dir,
        from: u64,
        most: usize,
        with_times: bool,
    ) -> io::Result<Vec<Piece>> {
        let (folder, log, times) = match self {
            Self::InFiles { folder, log, times } => (folder, log, times),
            Self::Short(short) => {
                let unix_ms = Some(short.unix_ms).filter(|time| with_times && *time > 0);
                let rest = short.data.get(from as usize..).filter(|rest| !rest.is_empty());
                return Ok(Vec::from_iter(rest.map(|it| Piece {
                    offset: from,
                    data: it.into(),
                    unix_ms,
                })));
            }
        };
        let dir = &root.open_dir(folder)?;
        let Some((offset, data)) = log.read(dir, from, most)? else { return Ok(Vec::new()) };
        let whole = Piece { offset, data, unix_ms: None };
        Ok(match times.as_ref().filter(|_| with_times) {
            Some(log) => {
                whole.split(&Times { log, dir }.marks_from(offset, most / BYTES_PER_MARK)?)
            }
            None => vec![whole],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(marks: &[(u64, i64)]) -> Vec<(String, Option<i64>)> {
        let marks = Vec::from_iter(marks.iter().map(|&(offset, unix_ms)| Mark { offset, unix_ms }));
        let parts = Piece { offset: 10, data: "abcdef".into(), unix_ms: None }.split(&marks);
        parts.into_iter().map(|it| (String::from_utf8(it.data).unwrap(), it.unix_ms)).collect()
    }

    #[test]
    fn any_marks_give_a_start_of_the_bytes_and_never_none() {
        let part = |text: &str, time| (text.to_owned(), time);
        assert_eq!(
            split(&[(8, 1), (12, 2), (99, 3)]),
            [part("ab", Some(1)), part("cdef", Some(2))]
        );
        assert_eq!(split(&[(10, 1), (12, 2)]), [part("ab", Some(1))]);
        assert_eq!(split(&[(3, 1)]), [part("abcdef", Some(1))]);
        assert_eq!(split(&[]), [part("abcdef", None)]);
        assert_eq!(
            split(&[(14, 5), (11, 4), (u64::MAX, 0)]),
            [part("abcd", None), part("ef", Some(5))]
        );
    }
}
