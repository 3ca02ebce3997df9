//! A container's first program. It starts the supervisor with the loader and the libraries that
//! lie beside it, and keeps the image's own preloads for the job alone.

use std::{env, ffi::OsString, io, os::unix::process::CommandExt, path::Path, process::Command};

pub fn run(called_as: &Path, args: &[OsString]) -> io::Result<u8> {
    let dir = called_as.parent().unwrap_or(called_as);
    let mut command = Command::new(dir.join("loader"));
    command.arg("--library-path").arg(dir).arg(dir.join("ranq")).args(args);
    if let Some(preload) = env::var_os("LD_PRELOAD") {
        command.env_remove("LD_PRELOAD").env(crate::wire::KEPT_PRELOAD, preload);
    }
    Err(command.exec())
}
