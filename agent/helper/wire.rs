//! Frames between the helper and a supervisor, and between supervisors: a tag, a length
//! and a payload. A list is a payload of items that each end in NUL.
//!
//! The nodes of one job may run different versions, so a tag never changes its meaning.

use std::io;

/// Within a job's folder.
pub const SOCKET: &str = "run/launch.sock";
/// Within the folder of a job with `slurm`: a link to the program that takes the arguments of `ranq`.
pub const PROGRAM: &str = "run/ranq";
pub const SLURM_COMMANDS: [&str; 7] =
    ["srun", "sbatch", "squeue", "scancel", "sacct", "sinfo", "scontrol"];

/// The variable that lists the job's secrets for `ranq-env`.
pub const SECRET_NAMES: &str = "__ranq_secrets";
/// The variable in which `ranq-enter` keeps the image's LD_PRELOAD.
pub const KEPT_PRELOAD: &str = "__ranq_preload";

/// List: host, command, then `NAME=VALUE` for each variable to take along.
pub const EXEC: u8 = 1;
pub const ACCEPTED: u8 = 2;
/// The host is not one of the job's.
pub const UNKNOWN_HOST: u8 = 3;
/// Text.
pub const REFUSED: u8 = 4;
/// Bytes; none means the end of input.
pub const STDIN: u8 = 5;
pub const STDOUT: u8 = 6;
pub const STDERR: u8 = 7;
/// Bytes: the exit code, the signal or 0, and 1 if the sender was itself told to stop.
pub const EXITED: u8 = 8;
/// The rank's number, as text.
pub const RANK: u8 = 9;
/// List: working folder, stdout, stderr, the count of arguments, the arguments, the variables.
pub const START: u8 = 10;
/// The folder of the node, on this same machine, that the rank belongs to.
pub const REDIRECT: u8 = 11;
/// List: working folder, the count of arguments, the arguments of `ranq-step`, the variables.
pub const STEP: u8 = 12;
/// A `Call`, for the first node to coordinate.
pub const CALL: u8 = 13;
/// A `Share` of a step. Its tasks start on `GO`, once every node has accepted.
pub const SHARE: u8 = 14;
pub const GO: u8 = 15;
/// Bytes: the number of a signal for the step's tasks.
pub const SIGNAL: u8 = 16;
/// The last `STDIN` has been written. A step's caller waits for it, so input never holds a signal up.
pub const TAKEN: u8 = 17;
/// Bytes that MPI's ranks exchange at the next `FENCE`.
pub const FENCE_DATA: u8 = 18;
/// All tasks of the sender have come to a fence; or, in answer, all of the step's have.
pub const FENCE: u8 = 19;
/// The rank, in four bytes, of a task that has joined an MPI program.
pub const JOINED: u8 = 20;
/// A `TaskEnd`.
pub const TASK_ENDED: u8 = 21;
/// A `TaskEnd`, with the code that the task gave to MPI_Abort.
pub const ABORTED: u8 = 22;
/// The rank, in four bytes, of a task that has left its MPI program.
pub const FINALIZED: u8 = 23;
/// Asks for the job's login token, and answers with it.
pub const TOKEN: u8 = 24;
/// A task has come to a fence, which others on its node may not have yet.
pub const WAITING: u8 = 25;

pub const HEADER_BYTES: usize = 5;
const MOST_PAYLOAD_BYTES: u32 = 8 << 20;

pub fn frame(tag: u8, payload: &[u8]) -> Vec<u8> {
    [&[tag], &(payload.len() as u32).to_be_bytes()[..], payload].concat()
}

/// The tag, and a buffer for the payload.
pub fn open([tag, length @ ..]: [u8; HEADER_BYTES]) -> io::Result<(u8, Vec<u8>)> {
    match u32::from_be_bytes(length) {
        length @ ..=MOST_PAYLOAD_BYTES => Ok((tag, vec![0; length as usize])),
        _ => Err(io::Error::other("a launch message is too long")),
    }
}

pub fn join(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    items.into_iter().flat_map(|item| item.into_iter().chain([0])).collect()
}

pub fn split(payload: &[u8]) -> impl Iterator<Item = &[u8]> {
    payload.split_inclusive(|&byte| byte == 0).map(|item| item.strip_suffix(&[0]).unwrap_or(item))
}

pub fn variable(item: &[u8]) -> Option<(&[u8], &[u8])> {
    let equals = item.iter().position(|&byte| byte == b'=')?;
    Some((&item[..equals], &item[equals + 1..]))
}
