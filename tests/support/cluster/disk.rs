//! A small disk for the scheduler, in a mount namespace of its own. Needs root.

use super::Cluster;
use crate::support::{network::Host, postgres};
use nix::sys::signal::SIGTERM;

/// Shell text that moves a folder onto a file system of its own, with these options of tmpfs.
pub fn own_disk(folder: &str, options: &str) -> String {
    format!(
        "mkdir -p {folder} {folder}.disk; mount -t tmpfs -o {options} tmpfs {folder}.disk
         cp -a {folder}/. {folder}.disk; mount --move {folder}.disk {folder}"
    )
}

impl Cluster {
    /// On PostgreSQL the scheduler gets `--files` too, on the same disk.
    pub fn move_scheduler_to_disk(&mut self, options: &str) {
        self.stop_scheduler(SIGTERM);
        let state = self.at("scheduler");
        // It was sized for the disk that it was made on.
        let setup = format!("rm -rf {state}/ballast; {}", own_disk(&state, options));
        self.scheduler_host = Some(Host::with_own_mounts(&setup));
        if postgres::is_there() && !self.flags.on_sqlite {
            self.on_scheduler_disk("mkdir files; mv data secrets.key files; ln -s files/data data");
            self.flags.scheduler.push(format!("--files={state}/files"));
        }
        self.start_scheduler();
    }

    /// Runs in the state folder.
    #[track_caller]
    pub fn on_scheduler_disk(&self, script: &str) -> String {
        let script = format!("cd {}; {script}", self.at("scheduler"));
        self.scheduler_host.as_ref().unwrap().shell(self, &script)
    }
}
