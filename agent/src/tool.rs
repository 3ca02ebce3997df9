//! Runs the node's own programs: mount helpers, container runtimes and the like. Any of them
//! may hang beyond the reach of SIGKILL, so each has a deadline and none is waited for past it.

use crate::shell::{KillGroup, exit_of};
use nix::sys::memfd::{MFdFlags, memfd_create};
use ranq_proto::v1::Exit;
use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};
use tokio::process::{Child, Command};

const TAIL_BYTES: u64 = 16 << 10;
const MOST_CHARACTERS: usize = 600;

/// On PATH, or where only root would look.
pub fn find(name: &str) -> Option<PathBuf> {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    std::env::split_paths(&path).map(|dir| dir.join(name)).find(|file| file.is_file())
}

/// A hidden command of this very version, even after an upgrade has replaced the file.
pub fn ranq_agent(verb: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("ranq").args(["agent", verb]);
    command
}

pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    // Podman would speak to systemd in our name.
    command.env_remove("NOTIFY_SOCKET").current_dir("/").stdin(Stdio::null());
    crate::oom::do_not_spare(&mut command);
    command
}

/// A file with no name.
pub fn scratch() -> io::Result<File> {
    Ok(memfd_create("ranq", MFdFlags::MFD_CLOEXEC)?.into())
}

pub fn read_all(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}

pub fn tail(file: &File) -> String {
    let length = file.metadata().map_or(0, |file| file.len());
    let mut bytes = vec![0; length.min(TAIL_BYTES) as usize];
    let _ = file.read_exact_at(&mut bytes, length.saturating_sub(TAIL_BYTES));
    String::from_utf8_lossy(&bytes).into()
}

/// What a program said, on one line. If that is long, its start and its end.
pub fn words(output: &str) -> String {
    let lines = output
        .split(['\n', '\r'])
        .map(without_time)
        .filter(|line| line.contains(char::is_alphanumeric));
    let all: Vec<char> = lines.collect::<Vec<_>>().join("; ").chars().collect();
    match all.len().checked_sub(MOST_CHARACTERS) {
        Some(extra @ 1..) => {
            let (start, rest) = all.split_at(MOST_CHARACTERS / 2);
            format!("{} ... {}", String::from_iter(start), String::from_iter(&rest[extra..]))
        }
        _ => String::from_iter(all),
    }
}

/// rclone starts each line with the time, which would make one fault read as many.
fn without_time(line: &str) -> &str {
    let is_time = |start: &str| start.chars().all(|c| c.is_ascii_digit() || "/: ".contains(c));
    line.split_at_checked(20)
        .filter(|(start, _)| is_time(start))
        .map_or(line, |(_, rest)| rest)
        .trim()
}

#[derive(Debug)]
pub struct Failed {
    pub exit: Option<Exit>,
    /// Completes "PROGRAM ...".
    pub how: String,
    pub output: String,
    /// Set if it timed out. It has been sent SIGKILL.
    pub abandoned: Option<Box<Child>>,
}

impl From<io::Error> for Failed {
    fn from(error: io::Error) -> Self {
        Self {
            exit: None,
            how: format!("could not be run: {error}"),
            output: String::new(),
            abandoned: None,
        }
    }
}

impl Failed {
    pub fn describe(&self, program: &Path) -> String {
        let (name, words) =
            (program.file_name().unwrap_or_default().display(), words(&self.output));
        format!("{name} {}{}{words}", self.how, if words.is_empty() { "" } else { ": " })
    }
}

/// Returns the end of what it printed.
pub async fn run(command: Command, limit: Duration) -> Result<String, Failed> {
    run_logged(command, &scratch()?, limit).await
}

/// What it leaves running after a clean end, such as a FUSE daemon, is left alone.
pub async fn run_logged(
    mut command: Command,
    log: &File,
    limit: Duration,
) -> Result<String, Failed> {
    let mut child =
        command.stdout(log.try_clone()?).stderr(log.try_clone()?).process_group(0).spawn()?;
    let mut group = KillGroup(child.id().map(|pid| pid as i32));
    let Ok(status) = tokio::time::timeout(limit, child.wait()).await else {
        let how = format!(
            "gave no answer in {}",
            ranq_spec::Duration::from_millis(limit.as_millis() as u64)
        );
        return Err(Failed { exit: None, how, output: tail(log), abandoned: Some(child.into()) });
    };
    group.0 = None;
    match exit_of(status?) {
        exit if exit.code == 0 => Ok(tail(log)),
        exit => Err(Failed {
            exit: Some(exit),
            how: exit.to_string(),
            output: tail(log),
            abandoned: None,
        }),
    }
}
