//! A copy of the agent's log in its state folder, for `ranq node logs --agent`. It outlives the
//! process, and needs no journal.

use crate::state_dir::StateDir;
use anyhow::Result;
use ranq_files::create_private_dir;
use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::OnceLock,
};

const NEWER: &str = "newer";
const OLDER: &str = "older";
/// For each of the two files.
const MOST_BYTES: u64 = 512 << 10;
const LONGEST_LINE: usize = 4 << 10;

/// Set once this process has locked the state folder.
static FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// Takes one line with each write.
#[derive(Clone, Copy)]
pub struct OwnLog;

impl Write for OwnLog {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        FOLDER.get().map_or(Ok(()), |folder| append(folder, line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Nothing is buffered, so a crash loses no line.
fn append(folder: &Path, line: &[u8]) -> io::Result<()> {
    let line = line.trim_ascii_end();
    let (line, newer) =
        ([&line[..line.len().min(LONGEST_LINE)], b"\n"].concat(), folder.join(NEWER));
    if newer.metadata().is_ok_and(|file| file.len() + line.len() as u64 > MOST_BYTES) {
        fs::rename(&newer, folder.join(OLDER))?;
    }
    File::options().create(true).append(true).open(newer)?.write_all(&line)
}

/// For what reaches stderr in another way than through `tracing`.
fn note(level: &str, text: &str) {
    let (now, text) = (jiff::Timestamp::now(), ranq_proto::printable(text));
    let _ = OwnLog.write(format!("{now:.6} {level:>5} {text}").as_bytes());
}

/// An agent whose disk is full must still start, so this cannot fail.
pub fn begin(state: &StateDir) {
    let _ = create_private_dir(&state.own_log());
    if FOLDER.set(state.own_log()).is_ok() {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            note("ERROR", &panic.to_string());
            usual(panic);
        }));
    }
    tracing::info!("the agent of ranq {} has started", env!("CARGO_PKG_VERSION"));
}

pub fn end(result: &Result<()>) {
    match result {
        Ok(()) => note("INFO", "the agent stops, as it was asked to"),
        Err(error) => note("ERROR", &format!("the agent stops: {error:#}")),
    }
}

pub async fn read(state: &StateDir) -> Result<Vec<u8>> {
    let folder = state.own_log();
    Ok(tokio::task::spawn_blocking(move || read_both(&folder)).await??)
}

fn read_both(folder: &Path) -> io::Result<Vec<u8>> {
    let read = |name| match fs::read(folder.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        result => result,
    };
    Ok([read(OLDER)?, read(NEWER)?].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_lines_are_kept_whole_and_in_order_within_the_limit() {
        let folder = tempfile::tempdir().unwrap();
        for number in 0..1000 {
            append(folder.path(), format!("{number} {}\n", "x".repeat(9000)).as_bytes()).unwrap();
        }
        let log = String::from_utf8(read_both(folder.path()).unwrap()).unwrap();
        assert!((MOST_BYTES..=2 * MOST_BYTES).contains(&(log.len() as u64)));
        let numbers = log.lines().rev().map(|line| line.split(' ').next().unwrap().to_owned());
        assert!(numbers.zip((0..1000).rev()).all(|(kept, wanted)| kept == wanted.to_string()));
    }
}
