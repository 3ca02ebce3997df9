//! What is on a node that should not be, once all jobs have ended.

use super::site::{AGENT_STATE, Daemon, NODES, Site};
use crate::support::is_warm_supervisor;
use std::fs;

/// The node's own mount of a storage stays for the next job, and so does its rclone.
const SHARED_MOUNT: &str = "/volumes/store-";

pub fn find(site: &Site) -> Vec<String> {
    let mut left = Vec::new();
    for node in 0..NODES {
        let daemon = Daemon::Agent(node);
        let agent = site.is_up(daemon).then(|| site.process(daemon).pid());
        let pids = site.cluster.processes_on(node).into_iter().filter(|&pid| Some(pid) != agent);
        let processes = pids
            .filter(|pid| !is_warm_supervisor(pid))
            .filter_map(|pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).ok())
            .map(|line| format!("process {}", line.replace('\0', " ")));
        let listed = site.cluster.on_host(
            node,
            &format!(
                "grep -o ' {AGENT_STATE}/[^ ]*' /proc/self/mounts | sed s/^/mount/
                 podman ps --all --external --format 'container {{{{.Names}}}} {{{{.Status}}}}'
                 cd {AGENT_STATE}
                 for it in $(ls jobs | grep -v prefetched); do [ -e records/$it/kept-until ] || echo folder $it; done"
            ),
        );
        let all = processes.chain(listed.lines().map(String::from));
        let unwanted = all.filter(|what| !what.contains(SHARED_MOUNT));
        left.extend(unwanted.map(|what| format!("n{node} has the {what}")));
    }
    left
}
