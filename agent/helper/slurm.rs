//! Runs `ranq slurm` for a job, with a login that lasts as long as the job does.

use crate::{connect, receive, send, wire};
use std::{
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    process::Command,
};

pub fn run(job_dir: &Path, name: Option<&str>, args: &[OsString]) -> io::Result<u8> {
    let mut command = Command::new(fs::read_link(job_dir.join(wire::PROGRAM))?);
    command.arg("slurm").args(name).args(args).env("RANQ_JOB_DIR", job_dir);
    // The rest hand their variables on to the job's programs.
    if name.is_some_and(|name| name != "srun") {
        let stream = connect(job_dir)?;
        send(&stream, wire::TOKEN, &[])?;
        command.env("RANQ_JOB_TOKEN", OsStr::from_bytes(&receive(&stream)?.1));
    }
    Err(command.exec())
}
