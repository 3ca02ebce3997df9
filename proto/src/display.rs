//! Text forms that the scheduler, the agent and the client share.

use crate::v1::{AttemptId, Exit, Hidden, JobState, LogChunk, LogSource, LogStream, Rollout};
use std::{fmt, str::FromStr};

/// "1 node", "2 nodes".
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Text from a job or a node, with nothing in it that a terminal would obey.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        // These break the line, or turn the text after them round.
        let moves_text = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || moves_text { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// Text as it read on a terminal, without the sequences that set colours or move the cursor.
pub fn without_escapes(text: &str) -> String {
    let (mut plain, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('\x1b') {
        plain += before;
        let length = match after.as_bytes() {
            [b'[', body @ ..] => body
                .iter()
                .position(|byte| !(0x20..0x40).contains(byte))
                .filter(|&at| body[at].is_ascii_graphic())
                .map(|at| at + 2),
            // A title or a link ends with a bell, or with another escape.
            [b']', ..] => after
                .find(['\x07', '\x1b'])
                .map(|at| at + usize::from(after[at..].starts_with('\x07'))),
            [b'(', next, ..] if next.is_ascii() => Some(2),
            [first, ..] if first.is_ascii_graphic() => Some(1),
            _ => None,
        };
        rest = &after[length.unwrap_or(0)..];
    }
    plain + rest
}

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}

/// Such as "3 running, 7 succeeded".
impl fmt::Display for crate::v1::TaskCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [
            (self.running, "running"),
            (self.queued, "queued"),
            (self.succeeded, "succeeded"),
            (self.failed, "failed"),
            (self.cancelled, "cancelled"),
        ];
        let parts: Vec<_> = counts
            .iter()
            .filter(|(tasks, _)| *tasks > 0)
            .map(|(tasks, state)| format!("{tasks} {state}"))
            .collect();
        f.write_str(&parts.join(", "))
    }
}

impl JobState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

/// `JOB.TASK.ATTEMPT`, which also names the attempt's folders.
impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.job, self.task, self.number)
    }
}

impl FromStr for AttemptId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [job, task, number] = text.split('.').collect::<Vec<_>>()[..] else { return Err(()) };
        match (job.parse(), task.parse(), number.parse()) {
            (Ok(job), Ok(task), Ok(number)) => Ok(Self { job, task, number }),
            _ => Err(()),
        }
    }
}

impl LogChunk {
    /// What stands before `data`, in place of the bytes that were not kept. Empty if all were.
    pub fn cut_mark(&self) -> String {
        match self.cut_bytes {
            0 => String::new(),
            bytes => format!("\n[ranq: {bytes} bytes of log were cut here]\n"),
        }
    }
}

impl LogStream {
    pub fn new(source: LogSource, index: u32, stderr: bool) -> Self {
        Self { source: source.into(), index, stderr, is_times: false }
    }

    /// The stream that holds the times of this one's writes.
    pub fn times(self) -> Self {
        Self { is_times: true, ..self }
    }
}

/// `rank-3.stderr`, which also names the stream's files.
impl fmt::Display for LogStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let channel = if self.stderr { "stderr" } else { "stdout" };
        let times = if self.is_times { "-times" } else { "" };
        write!(f, "{}-{}.{channel}{times}", crate::word(self.source()), self.index)
    }
}

impl FromStr for LogStream {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (text, is_times) = text.strip_suffix("-times").map_or((text, false), |it| (it, true));
        let (source, rest) = text.split_once('-').ok_or(())?;
        let source = match source {
            "prep" => LogSource::Prep,
            "rank" => LogSource::Rank,
            "launcher" => LogSource::Launcher,
            _ => return Err(()),
        };
        match rest.split_once('.') {
            Some((index, channel @ ("stdout" | "stderr"))) => Ok(Self {
                is_times,
                ..Self::new(source, index.parse().map_err(drop)?, channel == "stderr")
            }),
            _ => Err(()),
        }
    }
}

impl Rollout {
    /// Completes "the rollout ...".
    pub fn progress(&self) -> String {
        let verb = if self.stopped { "has stopped with" } else { "has" };
        let total = count(self.nodes_total, "node");
        format!("{verb} {} of {total} done: {}", self.nodes_done, self.detail)
    }
}

impl Exit {
    pub fn with_code(code: i32) -> Self {
        Self { code, signal: None }
    }

    pub fn by_signal(signal: i32) -> Self {
        Self { code: signal.saturating_add(128), signal: Some(signal) }
    }
}

/// Completes a sentence such as "rank 2 ...".
impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(signal) = self.signal {
            write!(f, "was killed by signal {signal}")?;
            return signal_meaning(signal).map_or(Ok(()), |meaning| write!(f, " ({meaning})"));
        }
        write!(f, "exited with code {}", self.code)?;
        match (self.code, signal_meaning(self.code.saturating_sub(128))) {
            (126, _) => write!(f, " (a program could not be run)"),
            (127, _) => write!(f, " (a program was not found)"),
            (_, Some(meaning)) => write!(f, " (a shell's code for {meaning})"),
            _ => Ok(()),
        }
    }
}

/// By Linux's numbers, whatever system prints them: nodes are Linux.
fn signal_meaning(signal: i32) -> Option<&'static str> {
    Some(match signal {
        1 => "SIGHUP",
        2 => "SIGINT",
        3 => "SIGQUIT",
        4 => "SIGILL: illegal instruction",
        6 => "SIGABRT: the program aborted",
        7 => "SIGBUS: bus error, often a full /dev/shm",
        8 => "SIGFPE: arithmetic error",
        9 => "SIGKILL, often from the kernel when memory runs out",
        10 => "SIGUSR1",
        11 => "SIGSEGV: segmentation fault",
        12 => "SIGUSR2",
        13 => "SIGPIPE: broken pipe",
        15 => "SIGTERM",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_back() {
        let id = AttemptId { job: 12, task: 0, number: 3 };
        assert_eq!("12.0.3".parse(), Ok(id));
        assert_eq!(id.to_string(), "12.0.3");
        for source in [LogSource::Prep, LogSource::Rank, LogSource::Launcher] {
            let stream = LogStream::new(source, 7, true);
            assert_eq!(stream.to_string().parse(), Ok(stream));
            assert_eq!(stream.times().to_string().parse(), Ok(stream.times()));
        }
        assert_eq!("rank-1.stdin".parse::<LogStream>(), Err(()));
    }

    #[test]
    fn colours_and_links_are_taken_out() {
        let coloured = "\x1b[1;31merror\x1b(B\x1b[m: \x1b]8;;http://a\x1b\\é\x1b]8;;\x07\x1b[K\x1b";
        assert_eq!(without_escapes(coloured), "error: é");
        assert_eq!(without_escapes("\x1b[é\x1bé"), "[éé");
    }

    #[test]
    fn escapes_do_not_reach_the_terminal() {
        assert_eq!(printable("a\x1b[2J\né"), "a\\u{1b}[2J\\né");
        assert_eq!(printable("\u{9b}\u{202e}"), "\\u{9b}\\u{202e}");
    }
}
