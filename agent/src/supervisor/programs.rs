//! Finds the job's programs, and says why one did not start.

use super::environment::Variables;
use crate::shell::is_a;
use nix::{
    sys::stat::SFlag,
    unistd::{AccessFlags, access},
};
use ranq_proto::v1::{Exit, LogSource};
use std::{
    ffi::OsStr,
    fs,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// Where a program is, as `execvp` would find it from the working folder.
pub fn find_program(name: &str, work: &Path, path: &OsStr) -> Option<PathBuf> {
    let folders = if name.contains('/') {
        vec![PathBuf::new()]
    } else {
        std::env::split_paths(path).collect()
    };
    folders
        .into_iter()
        .map(|folder| work.join(folder).join(name))
        .find(|file| is_a(SFlag::S_IFREG, file))
}

/// What `execvp` would run, if that is plainly a compiled program.
pub fn find_binary(name: &OsStr, path: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return None;
    }
    let mut files = std::env::split_paths(path).map(|folder| folder.join(name));
    let file = files.find(|file| file.is_relative() || access(file, AccessFlags::X_OK).is_ok())?;
    let mut start = [0; 4];
    (file.is_absolute() && is_a(SFlag::S_IFREG, &file)).then_some(())?;
    fs::File::open(&file).and_then(|mut file| file.read_exact(&mut start)).ok()?;
    (&start == b"\x7fELF").then_some(file)
}

/// A process that could not be started.
#[derive(Clone)]
pub struct Unstarted {
    pub exit: Exit,
    pub detail: String,
}

impl Unstarted {
    pub fn new(
        work: &Path,
        argv: &[String],
        variables: &Variables,
        source: LogSource,
        error: &io::Error,
    ) -> Self {
        let program = argv.first().map_or("", String::as_str);
        let exists =
            find_program(program, work, variables.get("PATH").unwrap_or_default()).is_some();
        // A closed folder on PATH turns "not found" into "permission denied".
        let is_missing =
            !exists && !program.contains('/') && error.kind() == io::ErrorKind::PermissionDenied;
        let (code, why) = match if is_missing { io::ErrorKind::NotFound } else { error.kind() } {
            io::ErrorKind::NotFound if exists => (
                127,
                "its interpreter is missing; check its #! line, and for CRLF line ends".into(),
            ),
            io::ErrorKind::NotFound if source == LogSource::Launcher => (
                127,
                "it is not on the job's PATH; load MPI in `prep`, or name the launcher in `mpirun`"
                    .into(),
            ),
            io::ErrorKind::NotFound => (
                127,
                "there is no such program; is it on the node's PATH, or named in `send`?".into(),
            ),
            _ => (126, error.to_string()),
        };
        Self {
            exit: Exit::with_code(code),
            detail: format!("could not be started: `{program}`: {why}"),
        }
    }
}
