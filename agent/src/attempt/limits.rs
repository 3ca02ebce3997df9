//! Works out what an attempt's cgroup is to enforce.

use super::{
    record::{Note, Record},
    retire::unretired,
};
use crate::{
    hardware::topology,
    node::Node,
    supervisor::protocol::{GpuFilter, Limits, NodeGpu},
};
use ranq_proto::v1::Assignment;
use std::{
    collections::HashMap,
    fs,
    sync::{Mutex, PoisonError},
};

pub fn of(node: &Node, record: &Record, assignment: &Assignment) -> Option<Limits> {
    let parent = node.cgroup.as_ref()?;

    Some(Limits {
        controllers: parent.controllers.clone(),
        memory_bytes: assignment.memory_limit_bytes.filter(|_| parent.controls("memory")),
        cpus: parent.controls("cpuset").then(|| chosen_cpus(node, record, assignment)).flatten(),
        processes: parent.controls("pids").then(most_processes).flatten(),
        gpu_filter: gpu_filter(node, assignment).filter(|_| parent.filters_devices),
    })
}

/// The CPUs that the fewest other jobs have, kept together by core and socket.
pub fn chosen_cpus(node: &Node, record: &Record, assignment: &Assignment) -> Option<String> {
    let count = assignment.cpus.filter(|_| assignment.ranks_per_socket == 0)?;
    static CHOOSING: Mutex<()> = Mutex::new(());
    let _one_at_a_time = CHOOSING.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(chosen) = record.read(Note::Cpus) {
        return Some(chosen);
    }
    let mut users = HashMap::<usize, u32>::new();
    for list in unretired(&node.state)
        .into_iter()
        .filter_map(|id| Record::new(&node.state, id).read(Note::Cpus))
    {
        list.split(',')
            .filter_map(|cpu| cpu.parse().ok())
            .for_each(|cpu| *users.entry(cpu).or_default() += 1);
    }
    let mut cpus: Vec<_> = topology::sockets().into_iter().flatten().flatten().collect();
    cpus.sort_by_key(|cpu| users.get(cpu));
    let chosen =
        cpus.iter().take(count as usize).map(usize::to_string).collect::<Vec<_>>().join(",");
    let _ = record.write(Note::Cpus, &chosen);
    Some(chosen)
}

/// Half of the machine's, so that a fork bomb leaves room for the agent.
pub fn most_processes() -> Option<u64> {
    let read = |name| {
        fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse::<u64>().ok()
    };
    Some(read("pid_max")?.min(read("threads-max")?) / 2)
}

/// What limits.conf gives every login. A unit does not read that, and HPC images lift it there.
pub fn login_stack_bytes() -> Option<u64> {
    let more = fs::read_dir("/etc/security/limits.d").into_iter().flatten().flatten();
    let mut more = Vec::from_iter(more.map(|entry| entry.path()));
    more.retain(|file| file.extension().is_some_and(|it| it == "conf"));
    more.sort();
    let files = ["/etc/security/limits.conf".into()].into_iter().chain(more);
    let stack = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        ["*", "soft" | "-", "stack", "unlimited" | "infinity" | "-1", ..] => Some(u64::MAX),
        ["*", "soft" | "-", "stack", kib, ..] => {
            Some(kib.parse::<u64>().ok()?.saturating_mul(1024))
        }
        _ => None,
    };
    files.rev().find_map(|file| fs::read_to_string(file).ok()?.lines().rev().find_map(stack))
}

/// None if the node has no GPUs, or the device file of one of the job's is unknown.
pub fn gpu_filter(node: &Node, assignment: &Assignment) -> Option<GpuFilter> {
    let view = node.health.latest();
    let hardware = view.hardware.as_ref().filter(|hardware| !hardware.gpus.is_empty())?;
    let minor = |uuid: &String| hardware.offered_gpus().find(|gpu| gpu.uuid == uuid)?.parent.minor;
    Some(GpuFilter { minors: assignment.gpus.iter().map(minor).collect::<Option<_>>()? })
}

/// In the order of their PCI addresses. None if any has MIG on, since CUDA then has no fixed order.
pub fn node_gpus(node: &Node) -> Vec<NodeGpu> {
    let view = node.health.latest();
    let mut gpus: Vec<_> = view.hardware.iter().flat_map(|hardware| &hardware.gpus).collect();
    if gpus.iter().any(|gpu| gpu.mig_enabled) {
        return Vec::new();
    }
    gpus.sort_by_key(|gpu| &gpu.pci_address);
    gpus.into_iter().map(|gpu| NodeGpu { uuid: gpu.uuid.clone(), minor: gpu.minor }).collect()
}
