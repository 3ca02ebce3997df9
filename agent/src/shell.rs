//! From a job's or a pool's command to a program and its arguments.

use nix::{
    sys::{
        signal::{Signal, killpg},
        stat::{SFlag, stat},
    },
    unistd::Pid,
};
use ranq_proto::v1::{self, Exit};
use std::{os::unix::process::ExitStatusExt, path::Path, process::ExitStatus};

/// For paths in an image. std would use statx, which hangs on Apptainer's fuse-overlayfs 1.16.
pub fn is_a(kind: SFlag, path: &Path) -> bool {
    stat(path).is_ok_and(|found| found.st_mode & SFlag::S_IFMT.bits() == kind.bits())
}

/// Bash where there is one, since scripts say `source` and `module load`.
pub fn shell() -> &'static str {
    ["/bin/bash", "/usr/bin/bash"]
        .into_iter()
        .find(|path| is_a(SFlag::S_IFREG, Path::new(path)))
        .unwrap_or("/bin/sh")
}

pub fn argv(command: &v1::Command) -> Vec<String> {
    if command.argv.is_empty() {
        vec![shell().into(), "-c".into(), command.script.clone()]
    } else {
        command.argv.clone()
    }
}

pub fn exit_of(status: ExitStatus) -> Exit {
    status.signal().map_or(Exit::with_code(status.code().unwrap_or(0)), Exit::by_signal)
}

/// Ends an admin's script, with all that it started, when dropped.
pub struct KillGroup(pub Option<i32>);

impl Drop for KillGroup {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = killpg(Pid::from_raw(leader), Signal::SIGKILL);
        }
    }
}
