//! The CPUs that this process may use, by socket and core, and their division among pinned ranks.

use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};
use std::{collections::BTreeMap, fs};

/// The logical CPUs of one core.
pub type Core = Vec<usize>;
pub type Socket = Vec<Core>;

pub fn sockets() -> Vec<Socket> {
    let allowed: Vec<_> = match sched_getaffinity(Pid::from_raw(0)) {
        Ok(set) => (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu).unwrap_or(false)).collect(),
        Err(_) => (0..std::thread::available_parallelism().map_or(1, usize::from)).collect(),
    };
    let mut sockets = BTreeMap::<i64, BTreeMap<i64, Core>>::new();
    for cpu in allowed {
        let read = |file| {
            fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}"))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        let (socket, core) =
            (read("physical_package_id").unwrap_or(0), read("core_id").unwrap_or(cpu as i64));
        sockets.entry(socket).or_default().entry(core).or_default().push(cpu);
    }
    sockets.into_values().map(|cores| cores.into_values().collect()).collect()
}

/// Whole cores, all on one socket. Ranks share a core only where they outnumber the cores.
pub fn cores_of_rank(sockets: &[Socket], ranks_per_socket: usize, local_rank: usize) -> &[Core] {
    let Some(cores) = sockets.get(local_rank / ranks_per_socket % sockets.len().max(1)) else {
        return &[];
    };
    let place = local_rank % ranks_per_socket;
    let start = place * cores.len() / ranks_per_socket;
    &cores[start..((place + 1) * cores.len() / ranks_per_socket).max(start + 1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_whole_cores_of_one_socket() {
        let socket = |first: usize| (first..first + 3).map(|cpu| vec![cpu, cpu + 6]).collect();
        let sockets: [Socket; 2] = [socket(0), socket(3)];
        let cpus = |per_socket, ranks| {
            (0..ranks)
                .map(|rank| cores_of_rank(&sockets, per_socket, rank).concat())
                .collect::<Vec<_>>()
        };
        assert_eq!(cpus(1, 2), [[0, 6, 1, 7, 2, 8], [3, 9, 4, 10, 5, 11]]);
        assert_eq!(cpus(2, 4), [vec![0, 6], vec![1, 7, 2, 8], vec![3, 9], vec![4, 10, 5, 11]]);
        assert_eq!(cpus(4, 4), [[0, 6], [0, 6], [1, 7], [2, 8]]);
    }
}
