//! Logs under a size limit, stored alike on nodes and on the scheduler.
//!
//! A stream is a run of files named `STREAM.OFFSET`, where the offset counts every byte
//! that the stream has had. Past the limit the oldest file but the first is removed, so the
//! start and the end are kept, and the names alone tell how much was cut between them.

mod lines;
pub mod times;

pub use lines::start_of_last_lines;

use crate::{folder::sync_dir, open_regular};
use cap_std::fs::{Dir, OpenOptions};
use ranq_proto::v1::LogStream;
use std::{collections::BTreeMap, fs::File, io, os::unix::fs::FileExt};

/// The start that is kept is one of these parts of the limit.
const SEGMENTS: u64 = 8;
/// Each cut starts a segment, however little follows it.
const MOST_SEGMENTS: usize = 1024;

#[derive(Clone, Copy, Debug)]
struct Segment {
    start: u64,
    end: u64,
}

/// One stream, as it was when listed or last written.
#[derive(Debug)]
pub struct Log {
    stream: LogStream,
    segments: Vec<Segment>,
    /// The last segment, if we are its writer.
    open: Option<File>,
}

/// The streams in a folder.
pub fn list(dir: &Dir) -> io::Result<BTreeMap<LogStream, Log>> {
    let mut logs = BTreeMap::new();
    for entry in dir.entries()? {
        let entry = entry?;
        let name = entry.file_name();
        let Some((stream, start)) = name.to_str().and_then(|name| name.rsplit_once('.')) else {
            continue;
        };
        // A segment can be removed between the listing and this look at it.
        if let (Ok(stream), Ok(start), Ok(metadata)) =
            (stream.parse::<LogStream>(), start.parse::<u64>(), entry.metadata())
            && metadata.is_file()
            && name == *format!("{stream}.{start}")
        {
            let log: &mut Log = logs.entry(stream).or_insert_with(|| Log::new(stream));
            log.segments.push(Segment { start, end: start.saturating_add(metadata.len()) });
        }
    }
    for log in logs.values_mut() {
        log.segments.sort_by_key(|segment| segment.start);
        // A job can write here too, and make one segment run into the next.
        let mut next_start = u64::MAX;
        for segment in log.segments.iter_mut().rev() {
            segment.end = segment.end.min(std::mem::replace(&mut next_start, segment.start));
        }
    }
    Ok(logs)
}

/// Flushes every stream in a folder to disk. Their times are not worth the wait.
pub fn sync(dir: &Dir) -> io::Result<()> {
    for log in list(dir)?.values().filter(|log| !log.stream.is_times) {
        for &segment in &log.segments {
            dir.open(log.file_name(segment))?.sync_data()?;
        }
    }
    sync_dir(dir, ".")
}

impl Log {
    pub fn new(stream: LogStream) -> Self {
        Self { stream, segments: Vec::new(), open: None }
    }

    pub fn end(&self) -> u64 {
        self.segments.last().map_or(0, |segment| segment.end)
    }

    /// Of the file that was last written to.
    pub fn last_file(&self, dir: &Dir) -> Option<cap_std::fs::Metadata> {
        dir.metadata(self.file_name(*self.segments.last()?)).ok()
    }

    fn file_name(&self, segment: Segment) -> String {
        format!("{}.{}", self.stream, segment.start)
    }

    /// Adds data at `offset`, which is the stream's end or, after a cut, beyond it. A stream of times
    /// gets a part of the `limit`.
    pub fn write(
        &mut self,
        dir: &Dir,
        mut offset: u64,
        mut data: &[u8],
        limit: u64,
    ) -> io::Result<()> {
        if offset < self.end() || offset.checked_add(data.len() as u64).is_none() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a log cannot be rewritten"));
        }
        let limit = if self.stream.is_times { times::limit_within(limit) } else { limit };
        let segment_bytes = (limit / SEGMENTS).max(1);
        while !data.is_empty() {
            let continues =
                |last: &Segment| last.end == offset && last.end - last.start < segment_bytes;
            let last = self.segments.last().copied().filter(continues);
            let segment = last.unwrap_or(Segment { start: offset, end: offset });
            let file = match self.open.take().filter(|_| last.is_some()) {
                Some(file) => file,
                None => dir
                    .open_with(
                        self.file_name(segment),
                        OpenOptions::new().write(true).create(true),
                    )?
                    .into_std(),
            };
            let room = segment_bytes - (offset - segment.start);
            let (now, later) = data.split_at(data.len().min(room as usize));
            // By position, so that a repeat of the same bytes changes nothing.
            file.write_all_at(now, offset - segment.start)?;
            (offset, data) = (offset + now.len() as u64, later);
            self.segments.pop_if(|_| last.is_some());
            self.segments.push(Segment { end: offset, ..segment });
            self.open = Some(file);
            self.trim(dir, limit);
        }
        Ok(())
    }

    fn trim(&mut self, dir: &Dir, limit: u64) {
        while self.segments.len() > MOST_SEGMENTS
            || (self.segments.len() > 2
                && self.segments.iter().map(|s| s.end - s.start).sum::<u64>() > limit)
        {
            let oldest = self.segments.remove(1);
            let _ = dir.remove_file(self.file_name(oldest));
        }
    }

    /// The first kept bytes at or after `from`, and their offset.
    pub fn read(&self, dir: &Dir, from: u64, most: usize) -> io::Result<Option<(u64, Vec<u8>)>> {
        for &segment in self.segments.iter().filter(|segment| segment.end > from.max(segment.start))
        {
            let file = match open_regular(dir, self.file_name(segment)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            let offset = from.max(segment.start);
            let mut data = vec![0; (segment.end - offset).min(most as u64) as usize];
            file.read_exact_at(&mut data, offset - segment.start)?;
            return Ok(Some((offset, data)));
        }
        Ok(None)
    }

    /// The bytes just before `end`, as far back as one file has them. Empty if those were cut.
    pub fn read_before(&self, dir: &Dir, end: u64, most: usize) -> io::Result<Vec<u8>> {
        let segment = self.segments.iter().find(|it| it.start < end && end <= it.end);
        let Some(from) = segment.map(|it| it.start.max(end.saturating_sub(most as u64))) else {
            return Ok(Vec::new());
        };
        let read = self.read(dir, from, (end - from) as usize)?;
        Ok(read.filter(|(offset, _)| *offset == from).map(|(_, data)| data).unwrap_or_default())
    }

    /// The last `most` bytes, or what is kept of them.
    pub fn tail(&self, dir: &Dir, most: usize) -> io::Result<Vec<u8>> {
        let mut from = self.end().saturating_sub(most as u64);
        let mut tail = Vec::new();
        while let Some((offset, data)) = self.read(dir, from, most)? {
            from = offset + data.len() as u64;
            tail.extend(data);
        }
        Ok(tail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use ranq_proto::v1::LogSource;

    #[test]
    fn a_log_of_many_cuts_has_only_so_many_files() {
        let temporary = tempfile::tempdir().unwrap();
        let dir = Dir::open_ambient_dir(temporary.path(), cap_std::ambient_authority()).unwrap();
        let mut log = Log::new(LogStream::new(LogSource::Rank, 0, false));
        for cut in 0..MOST_SEGMENTS as u64 + 5 {
            log.write(&dir, cut * 2, b"x", 1 << 20).unwrap();
        }
        assert_eq!(dir.entries().unwrap().count(), MOST_SEGMENTS);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_start_and_the_end_are_kept_within_the_limit(
            writes in prop::collection::vec((prop::collection::vec(any::<u8>(), 1..300), any::<bool>()), 1..30),
        ) {
            const LIMIT: usize = 800;
            let temporary = tempfile::tempdir().unwrap();
            let dir = Dir::open_ambient_dir(temporary.path(), cap_std::ambient_authority()).unwrap();
            let stream = LogStream::new(LogSource::Rank, 3, false);
            let (mut log, mut all) = (Log::new(stream), Vec::new());
            for (data, reopen) in writes {
                log.write(&dir, all.len() as u64, &data, LIMIT as u64).unwrap();
                all.extend(data);
                if reopen {
                    log = list(&dir).unwrap().remove(&stream).unwrap();
                }
            }

            let log = list(&dir).unwrap().remove(&stream).unwrap();
            let (mut from, mut kept, mut cuts) = (0, 0, Vec::new());
            while let Some((offset, data)) = log.read(&dir, from, 64).unwrap() {
                prop_assert_eq!(&data[..], &all[offset as usize..][..data.len()]);
                cuts.extend((offset > from).then_some(from));
                kept += data.len();
                from = offset + data.len() as u64;
            }
            prop_assert_eq!(from as usize, all.len());
            if all.len() <= LIMIT {
                prop_assert_eq!(kept, all.len());
            } else {
                prop_assert_eq!(cuts, [LIMIT as u64 / 8]);
                prop_assert!((LIMIT * 7 / 8..=LIMIT).contains(&kept));
            }
            prop_assert_eq!(&log.tail(&dir, 150).unwrap()[..], &all[all.len().saturating_sub(150)..]);
        }
    }
}
