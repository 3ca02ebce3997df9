//! Stands in for ssh between the nodes of one job.

use crate::{
    connect, environment, real_program, receive,
    relay::{Input, Relay},
    send, ssh_args, wire,
};
use std::{ffi::OsString, io, os::unix::process::CommandExt, path::Path, process::Command};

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
        (wire::ACCEPTED, None) => {
            Relay::new(stream).run(if call.no_stdin { Input::None } else { Input::Streamed })
        }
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
