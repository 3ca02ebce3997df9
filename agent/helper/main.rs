//! The small static program that runs inside a job. The name it is called by picks its part:
//!
//! - `ssh` runs a command on another of the job's nodes;
//! - `ranq-ssh` does that for mpirun, and takes its environment along;
//! - `ranq-step` starts a step, which is a set of tasks on the job's nodes;
//! - `ranq-slurm`, `srun` and Slurm's other names run `ranq slurm`;
//! - `ranq-probe` runs the built-in tests of `ranq pool verify`;
//! - `ranq-rank` wraps one MPI rank;
//! - `mpiexec.hydra` adds one flag for Intel MPI;
//! - `ranq-enter` starts a supervisor in a container;
//! - `ranq-env` prints its environment, so that ranks get what prep exported.

mod enter;
mod hydra;
mod probe;
mod rank;
mod relay;
mod slurm;
mod ssh;
mod ssh_args;
mod step;
#[allow(dead_code, reason = "the supervisor shares this file, and uses the rest")]
mod wire;

use std::{
    env,
    ffi::{CStr, OsString, c_char, c_int, c_ulong},
    fs::File,
    io::{self, Write},
    os::{fd::AsRawFd, unix::ffi::OsStringExt, unix::net::UnixStream},
    path::{Path, PathBuf},
    process::ExitCode,
};

/// What ssh exits with for a failure of its own.
const FAILED: u8 = 255;

fn main() -> ExitCode {
    let mut args = env::args_os();
    let called_as = PathBuf::from(args.next().unwrap_or_default());
    let name = called_as.file_name().unwrap_or_default().to_string_lossy().into_owned();
    // The link that led here is in the job's `bin` or `run` folder.
    let from_link = || started_as().ancestors().nth(2).map(Path::to_owned);
    let job_dir =
        env::var_os("RANQ_JOB_DIR").map(PathBuf::from).or_else(from_link).unwrap_or_default();
    let args: Vec<OsString> = args.collect();
    let result = match name.as_str() {
        "ssh" => ssh::run(&job_dir, &args, false),
        "ranq-ssh" => ssh::run(&job_dir, &args, true),
        "ranq-step" => step::run(&job_dir, args),
        "ranq-probe" => probe::run(&args),
        "ranq-slurm" => slurm::run(&job_dir, None, &args),
        name if wire::SLURM_COMMANDS.contains(&name) => slurm::run(&job_dir, Some(name), &args),
        "ranq-rank" => rank::run(job_dir),
        "mpiexec.hydra" => hydra::run(&args),
        "ranq-enter" => enter::run(&called_as, &args),
        "ranq-env" => {
            io::stdout().write_all(&wire::join(without_secrets(environment()))).map(|()| 0)
        }
        _ => Err(io::Error::other("this program is started by ranq, inside a job")),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "{name}: {error}");
        FAILED
    }))
}

unsafe extern "C" {
    fn getauxval(kind: c_ulong) -> *const c_char;
    fn signal(number: c_int, handler: extern "C" fn(c_int)) -> usize;
}

/// The path that was run, which the first argument lacks after a search of PATH.
fn started_as() -> PathBuf {
    const AT_EXECFN: c_ulong = 31;
    // SAFETY: Linux gives every process this text, and it lasts as long as the process.
    OsString::from_vec(unsafe { CStr::from_ptr(getauxval(AT_EXECFN)) }.to_bytes().into()).into()
}

fn environment() -> Vec<Vec<u8>> {
    env::vars_os().map(|(name, value)| [name.into_vec(), value.into_vec()].join(&b'=')).collect()
}

/// They must not reach the disk.
fn without_secrets(mut variables: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let secrets = env::var(wire::SECRET_NAMES).unwrap_or_default();
    variables.retain(|item| {
        !wire::variable(item)
            .is_some_and(|(name, _)| secrets.split(' ').any(|secret| secret.as_bytes() == name))
    });
    variables
}

/// The program on PATH that we stand in for.
fn real_program(name: &str) -> Option<PathBuf> {
    let is_us = |file: &Path| {
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ranq-helper"))
    };
    let path = env::var_os("PATH")?;
    env::split_paths(&path)
        .map(|dir| dir.join(name))
        .find(|link| link.canonicalize().is_ok_and(|file| !is_us(&file)))
}

/// Goes through a descriptor, since a socket's path may have only 107 bytes.
fn connect(job_dir: &Path) -> io::Result<UnixStream> {
    let socket = job_dir.join(wire::SOCKET);
    if socket.try_exists().is_ok_and(|exists| !exists) {
        return Err(io::Error::other(
            "only a job with `launch: leader` can start commands on its other nodes",
        ));
    }
    File::open(job_dir)
        .and_then(|dir| {
            UnixStream::connect(format!("/proc/self/fd/{}/{}", dir.as_raw_fd(), wire::SOCKET))
        })
        .map_err(|error| {
            io::Error::other(format!(
                "cannot reach the job's supervisor at {}: {error}",
                socket.display()
            ))
        })
}

fn send(mut stream: &UnixStream, tag: u8, payload: &[u8]) -> io::Result<()> {
    stream.write_all(&wire::frame(tag, payload))
}

fn receive(mut stream: &UnixStream) -> io::Result<(u8, Vec<u8>)> {
    use io::Read;
    let lost = |_| io::Error::other("the connection to the job's node was lost");
    let mut header = [0; wire::HEADER_BYTES];
    stream.read_exact(&mut header).map_err(lost)?;
    let (tag, mut payload) = wire::open(header)?;
    stream.read_exact(&mut payload).map_err(lost)?;
    match tag {
        wire::REFUSED => Err(io::Error::other(String::from_utf8_lossy(&payload))),
        _ => Ok((tag, payload)),
    }
}
