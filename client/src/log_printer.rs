//! Writes log chunks out: exactly for one rank, and with a label on each line for several.

use prost_types::Timestamp;
use ranq_proto::v1::{LogChunk, LogSource, LogStream};
use std::{
    collections::BTreeMap,
    io::{self, Write},
};

/// A line that grows past this is broken, so that memory stays bounded.
const LONGEST_LINE: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    /// All ranks. What prep and mpirun say goes to stderr, so that stdout has results alone.
    Job,
    OneRank,
    Prep,
}

pub struct LogPrinter<W> {
    subject: Subject,
    /// Stdout, then stderr.
    outputs: [W; 2],
    /// Starts each label, where several tasks are printed.
    task: Option<u32>,
    attempt: u32,
    shows_times: bool,
    unfinished: BTreeMap<LogStream, Line>,
}

struct Line {
    label: String,
    output: usize,
    text: Vec<u8>,
    /// When its first byte was written, if times are shown.
    time: String,
}

impl<W: Write> LogPrinter<W> {
    pub fn new(subject: Subject, stdout: W, stderr: W) -> Self {
        Self {
            subject,
            outputs: [stdout, stderr],
            task: None,
            attempt: 0,
            shows_times: false,
            unfinished: BTreeMap::new(),
        }
    }

    /// Each line then starts with its time.
    pub fn with_times(self, shows_times: bool) -> Self {
        Self { shows_times, ..self }
    }

    pub fn begin_task(&mut self, task: Option<u32>) -> io::Result<()> {
        if self.task != task {
            self.finish()?;
            self.unfinished.clear();
            (self.task, self.attempt) = (task, 0);
        }
        Ok(())
    }

    pub fn print(&mut self, chunk: LogChunk) -> io::Result<()> {
        if ![0, chunk.attempt].contains(&std::mem::replace(&mut self.attempt, chunk.attempt)) {
            self.finish()?;
            let task = self.task.map(|task| format!(" of task {task}")).unwrap_or_default();
            writeln!(self.outputs[1], "ranq: attempt {}{task}", chunk.attempt)?;
        }
        let stream = chunk.stream.unwrap_or_default();
        let cut = chunk.cut_mark();
        let is_aside = self.subject == Subject::Job && stream.source() != LogSource::Rank;
        let output = usize::from(stream.stderr || is_aside);
        let label = match stream.source() {
            LogSource::Rank if self.subject == Subject::OneRank || chunk.rank_count == 1 => {
                match self.task {
                    None if !self.shows_times => {
                        return self.write(output, &[cut.as_bytes(), &chunk.data].concat());
                    }
                    _ => String::new(),
                }
            }
            LogSource::Rank => format!("[{}] ", stream.index),
            LogSource::Prep => format!("[prep {}] ", chunk.node),
            LogSource::Launcher | LogSource::Unspecified => "[mpirun] ".to_owned(),
        };
        let label = self.task.map(|task| format!("[task {task}] ")).unwrap_or_default() + &label;
        let line = self.unfinished.entry(stream).or_insert(Line {
            label,
            output,
            text: Vec::new(),
            time: String::new(),
        });
        let time = if self.shows_times { stamp(chunk.written_at) } else { String::new() };
        let mut ready = Vec::new();
        for piece in cut
            .as_bytes()
            .split_inclusive(|&byte| byte == b'\n')
            .chain(chunk.data.split_inclusive(|&byte| byte == b'\n'))
        {
            if line.text.is_empty() {
                line.time.clone_from(&time);
            }
            line.text.extend(piece);
            if piece.ends_with(b"\n") || line.text.len() > LONGEST_LINE {
                line.end(&mut ready);
            }
        }
        self.write(output, &ready)
    }

    /// Shows the latest state of each progress bar, whose line may not end for an hour.
    pub fn show_progress_bars(&mut self) -> io::Result<()> {
        self.end_lines(|text| match text.trim_ascii_end().iter().rposition(|&byte| byte == b'\r') {
            Some(redraw) => text.drain(..=redraw).count() > 0,
            None => false,
        })
    }

    pub fn finish(&mut self) -> io::Result<()> {
        self.end_lines(|text| !text.is_empty())
    }

    fn end_lines(&mut self, pick: impl Fn(&mut Vec<u8>) -> bool) -> io::Result<()> {
        let mut ready = [Vec::new(), Vec::new()];
        for line in self.unfinished.values_mut() {
            if pick(&mut line.text) {
                line.end(&mut ready[line.output]);
            }
        }
        self.write(0, &ready[0]).and_then(|()| self.write(1, &ready[1]))
    }

    fn write(&mut self, output: usize, bytes: &[u8]) -> io::Result<()> {
        self.outputs[output].write_all(bytes).and_then(|()| self.outputs[output].flush())
    }
}

/// In the local time zone, with a space after it. An older agent keeps no times.
fn stamp(time: Option<Timestamp>) -> String {
    let time = time.and_then(|time| jiff::Timestamp::new(time.seconds, time.nanos).ok());
    let local = time.map(|time| time.to_zoned_datetime(jiff::tz::TimeZone::system()));
    local.map_or("(no time) ".into(), |time| time.strftime("%F %T%.3f ").to_string())
}

impl Line {
    fn end(&mut self, ready: &mut Vec<u8>) {
        ready.extend(self.time.as_bytes());
        ready.extend(self.label.as_bytes());
        ready.append(&mut self.text);
        if !ready.ends_with(b"\n") {
            ready.push(b'\n');
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunk(source: LogSource, index: u32, data: &[u8]) -> LogChunk {
        let stream = Some(LogStream::new(source, index, false));
        LogChunk {
            attempt: 1,
            stream,
            node: "n".into(),
            data: data.into(),
            rank_count: 2,
            ..LogChunk::default()
        }
    }

    fn printed(subject: Subject, chunks: Vec<LogChunk>) -> [String; 2] {
        let mut printer = LogPrinter::new(subject, Vec::new(), Vec::new());
        chunks.into_iter().for_each(|chunk| printer.print(chunk).unwrap());
        printer.show_progress_bars().unwrap();
        printer.finish().unwrap();
        printer.outputs.map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn lines_of_different_ranks_never_mix() {
        let rank = |index, data| chunk(LogSource::Rank, index, data);
        let chunks = vec![
            chunk(LogSource::Prep, 0, b"p\n"),
            rank(0, b"a\nb"),
            rank(1, b"x\n\r1%\r2%"),
            rank(0, b"c\nd"),
        ];
        assert_eq!(
            printed(Subject::Job, chunks),
            ["[0] a\n[1] x\n[0] bc\n[1] 2%\n[0] d\n", "[prep n] p\n"]
        );
    }

    #[test]
    fn one_rank_is_exact_but_for_the_mark_of_a_cut() {
        let chunks = vec![
            chunk(LogSource::Rank, 1, b"a\r\n\0"),
            LogChunk { cut_bytes: 9, ..chunk(LogSource::Rank, 1, b"z") },
        ];
        assert_eq!(
            printed(Subject::OneRank, chunks),
            ["a\r\n\0\n[ranq: 9 bytes of log were cut here]\nz", ""]
        );
    }
}
