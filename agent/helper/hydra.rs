//! Steps between Intel's `mpirun` script and its `mpiexec.hydra`, to add `-genvnone`.
//!
//! Intel MPI would copy the first node's variables over every other's, GPUs included, and has
//! no variable to stop that. `ranq-ssh` takes along what the script has changed instead.

use crate::real_program;
use std::{env, ffi::OsString, io, os::unix::process::CommandExt, process::Command};

const OWN_CHOICES: [&str; 4] = ["genvall", "genvnone", "genvlist", "genvexcl"];

pub fn run(args: &[OsString]) -> io::Result<u8> {
    let real =
        real_program("mpiexec.hydra").ok_or_else(|| io::Error::other("not found on PATH"))?;
    let has_chosen =
        args.iter().any(|arg| OWN_CHOICES.contains(&arg.to_string_lossy().trim_start_matches('-')));
    let from_intel = env::var_os("I_MPI_MPIRUN").is_some();
    Err(Command::new(real)
        .args((from_intel && !has_chosen).then_some("-genvnone"))
        .args(args)
        .exec())
}
