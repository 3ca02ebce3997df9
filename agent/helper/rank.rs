//! What mpirun starts for each rank. It gives the real command its node's variables and its
//! own logs, and tells the supervisor how it ended.

use crate::{connect, receive, send, signal, wire};
use std::{
    env,
    ffi::{OsStr, c_int},
    fs::File,
    io::{self, Write},
    os::unix::{ffi::OsStrExt, net::UnixStream, process::ExitStatusExt},
    path::PathBuf,
    process::{Command, ExitStatus, Stdio},
    sync::atomic::{AtomicBool, Ordering},
};

/// Open MPI 4 and 5; then MPICH and Intel MPI.
const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID"];
/// HUP, INT, QUIT and TERM, with which a launcher ends a job.
const STOP_SIGNALS: [c_int; 4] = [1, 2, 3, 15];
/// USR1 and USR2, which it only passes on.
const USER_SIGNALS: [c_int; 2] = [10, 12];

static TOLD_TO_STOP: AtomicBool = AtomicBool::new(false);

extern "C" fn note_signal(number: c_int) {
    TOLD_TO_STOP.fetch_or(STOP_SIGNALS.contains(&number), Ordering::Relaxed);
}

pub fn run(job_dir: PathBuf) -> io::Result<u8> {
    let rank = RANK_VARIABLES.iter().find_map(|name| env::var(name).ok());
    let rank = rank.ok_or_else(|| {
        io::Error::other("the launcher gave no rank; is it Open MPI, MPICH or Intel MPI?")
    })?;
    let (stream, start) = check_in(job_dir, &rank)?;
    // Launchers signal the whole process group. The rank gets its own copy, and we stay to report.
    for number in STOP_SIGNALS.into_iter().chain(USER_SIGNALS) {
        // SAFETY: the handler only updates an atomic.
        unsafe { signal(number, note_signal) };
    }
    let status = run_rank(&start)?;
    let killed_by = status.signal().unwrap_or(0) as u8;
    let code = status.code().map_or(128 + killed_by, |code| code as u8);
    send(&stream, wire::EXITED, &[code, killed_by, TOLD_TO_STOP.load(Ordering::Relaxed).into()])?;
    // After a failure no answer comes, so that mpirun does not cut the other ranks' grace short.
    let _ = receive(&stream);
    Ok(code)
}

fn check_in(job_dir: PathBuf, rank: &str) -> io::Result<(UnixStream, Vec<u8>)> {
    let stream = connect(&job_dir)?;
    send(&stream, wire::RANK, rank.as_bytes())?;
    match receive(&stream)? {
        (wire::START, start) => Ok((stream, start)),
        (wire::REDIRECT, dir) if job_dir.as_os_str().as_bytes() != dir => {
            check_in(OsStr::from_bytes(&dir).into(), rank)
        }
        _ => Err(io::Error::other("the supervisor gave no command")),
    }
}

fn run_rank(start: &[u8]) -> io::Result<ExitStatus> {
    let mut items = wire::split(start).map(OsStr::from_bytes);
    let mut next = || items.next().unwrap_or_default();
    let (work, stdout, stderr) = (next(), next(), next());
    let arguments: usize = next().to_string_lossy().parse().map_err(io::Error::other)?;
    let program = next();
    let mut command = Command::new(program);
    command.args((1..arguments).map(|_| next()));
    for (name, value) in items.filter_map(|item| wire::variable(item.as_bytes())) {
        command.env(OsStr::from_bytes(name), OsStr::from_bytes(value));
    }
    let open = |log| File::options().write(true).open(log);
    let mut errors = open(stderr)?;
    command
        .current_dir(work)
        .stdin(Stdio::null())
        .stdout(open(stdout)?)
        .stderr(errors.try_clone()?)
        .status()
        .or_else(|error| {
            // A closed folder on PATH turns "not found" into "permission denied".
            let is_missing =
                error.kind() == io::ErrorKind::NotFound || !program.as_bytes().contains(&b'/');
            writeln!(errors, "ranq: cannot run {}: {error}", program.display())?;
            Ok(ExitStatus::from_raw(if is_missing { 127 << 8 } else { 126 << 8 }))
        })
}
