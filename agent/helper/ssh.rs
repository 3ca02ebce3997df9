//! Stands in for ssh between the nodes of one job.

use crate::{connect, environment, real_program, receive, send, ssh_args, wire};
use std::{
    ffi::OsString,
    io::{self, Read, Write},
    os::unix::{net::UnixStream, process::CommandExt},
    path::Path,
    process::Command,
    thread,
};

pub fn run(job_dir: &Path, args: &[OsString], for_mpirun: bool) -> io::Result<u8> {
    let call = ssh_args::parse(args);
    let stream = connect(job_dir)?;
    // For an option that we lack, a harmless command only finds out whose host it is.
    let command = if call.unsupported.is_some() { b":".to_vec() } else { call.command };
    let variables = if for_mpirun { environment() } else { Vec::new() };
    send(
        &stream,
        wire::EXEC,
        &wire::join([call.host.clone(), command].into_iter().chain(variables)),
    )?;
    match (receive(&stream)?.0, call.unsupported) {
        (wire::ACCEPTED, None) => relay(&stream, call.no_stdin),
        (wire::UNKNOWN_HOST, _) => {
            let not_ours =
                format!("{} is not one of this job's nodes", String::from_utf8_lossy(&call.host));
            let real =
                if for_mpirun { String::new() } else { format!(", and {}", exec_real_ssh(args)) };
            Err(io::Error::other(format!("{not_ours}{real}; $RANQ_HOSTS lists them")))
        }
        (_, option) => {
            let option = option.unwrap_or('?');
            Err(io::Error::other(format!(
                "-{option} is not supported between a job's nodes, which can only run commands"
            )))
        }
    }
}

/// Returns only if there is none, with the reason.
fn exec_real_ssh(args: &[OsString]) -> String {
    match real_program("ssh") {
        Some(ssh) => {
            format!("{} cannot be run: {}", ssh.display(), Command::new(&ssh).args(args).exec())
        }
        None => "no ssh client is installed for other hosts".into(),
    }
}

fn relay(stream: &UnixStream, no_stdin: bool) -> io::Result<u8> {
    let input = stream.try_clone()?;
    thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = if no_stdin { 0 } else { io::stdin().read(&mut buffer).unwrap_or(0) };
            if send(&input, wire::STDIN, &buffer[..length]).is_err() || length == 0 {
                return;
            }
        }
    })?;
    loop {
        match receive(stream)? {
            (wire::STDOUT, data) => {
                io::stdout().write_all(&data).and_then(|()| io::stdout().flush())?
            }
            (wire::STDERR, data) => io::stderr().write_all(&data)?,
            (wire::EXITED, exit) => return Ok(exit.first().copied().unwrap_or(crate::FAILED)),
            _ => {}
        }
    }
}
