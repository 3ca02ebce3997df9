//! Daemons that end by themselves, and hosts that are lost and replaced.

use super::Cluster;
use crate::support::{Ran, Started, wait_until};
use nix::{sys::signal::Signal, unistd::Pid};

impl Cluster {
    pub fn agent(&self, index: usize) -> &Started {
        &self.agents[&index]
    }

    /// Gives it only once.
    pub fn ended_scheduler(&mut self) -> Option<Ran> {
        self.scheduler.take_if(|scheduler| !scheduler.is_running()).map(Started::finish)
    }

    /// Gives it only once.
    pub fn ended_agent(&mut self, index: usize) -> Option<Ran> {
        (!self.agents.get_mut(&index)?.is_running()).then(|| self.take_agent(index).finish())
    }

    pub fn processes_on(&self, index: usize) -> Vec<u32> {
        self.hosts[index].processes()
    }

    /// Does nothing if the process is no longer on that host.
    pub fn signal_on(&self, index: usize, pid: u32, signal: Signal) {
        if self.processes_on(index).contains(&pid) {
            let _ = nix::sys::signal::kill(Pid::from_raw(pid as i32), signal);
        }
    }

    /// As when a VM is deleted: no goodbye reaches the network, and nothing runs on.
    pub fn destroy_host(&self, index: usize) {
        self.on_hub(&format!("ip link delete n{index}"));
        wait_until("the host's processes to end", || {
            let left = self.processes_on(index);
            left.iter().for_each(|&pid| self.signal_on(index, pid, Signal::SIGKILL));
            left.is_empty()
        });
    }

    /// An empty host with the name and address of one that was destroyed. It has no agent yet.
    pub fn replace_host(&mut self, index: usize) {
        let hub = self.hub.as_ref().unwrap();
        self.hosts[index] = hub.attach(&self.sandbox, &format!("n{index}"), index);
        self.on_host(index, self.flags.host_setup);
    }
}
