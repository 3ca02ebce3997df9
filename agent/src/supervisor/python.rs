//! The variables for Python's launchers and frameworks: torchrun's own, and those that the hook in
//! `agent/python` reads.

use super::{
    environment::{Place, Variables},
    job::Job,
    programs::find_program,
};
use crate::shell::is_a;
use nix::sys::stat::SFlag;
use ranq_proto::v1::{Launch, Peer};
use serde_json::json;
use std::os::unix::fs::symlink;

/// Holds the hook's folder. A user empties it to switch the hook off.
const HOOK: &str = "RANQ_PYTHON_HOOK";
/// These read nothing from variables, so they would run as separate copies without the hook.
const STAND_INS: [&str; 2] = ["accelerate", "deepspeed"];
/// What torchrun allows its workers if it is told nothing.
const LEAST_SHUTDOWN_SECONDS: u64 = 30;

/// Each rank that runs a launcher is a node to it.
pub fn set_variables(all: &mut Variables, job: &Job, peers: &[Peer], place: Place<'_>) {
    let is_leader = job.launch() == Launch::Leader;
    let (copies, index, local_copies, local_index) = match place {
        Place::Rank(rank, _) if !is_leader => {
            (job.world_size(), rank, job.me().ranks.max(1), rank - job.own_ranks().start)
        }
        _ => (job.members().len() as u32, job.assignment.node_rank, 1, 0),
    };
    let (gpus, cpu_workers) =
        (job.assignment.gpus.len() as u32, if is_leader { job.me().ranks } else { 1 });
    let address = job.members().first().map_or("", |first| &first.address);
    let port = peers.first().map_or(0, |first| first.master_port);
    all.set("PET_NNODES", copies);
    all.set("PET_NODE_RANK", index);
    all.set(
        "PET_NPROC_PER_NODE",
        if gpus < local_copies { cpu_workers } else { gpus / local_copies },
    );
    all.set("PET_MASTER_ADDR", address);
    all.set("PET_MASTER_PORT", port);
    // It would give the others its host's name, which need not resolve.
    all.set("PET_LOCAL_ADDR", job.address());
    // A launcher in one role does not span the others' ranks, and mpirun's daemons are no ranks.
    let has_roles = job.assignment.roles.iter().any(|role| !role.name.is_empty());
    if !has_roles && matches!(place, Place::Rank(..)) {
        let grant = json!({
            "nodes": job.members().len(), "copies": copies, "copy": index,
            "local_copies": local_copies, "local_copy": local_index,
            "node_gpus": gpus, "cpu_workers": cpu_workers, "uneven_workers": uneven_workers(job),
            "is_leader": is_leader, "address": address, "port": port,
        });
        all.set("RANQ_GRANT", grant);
    }
}

pub fn set_hook_variables(all: &mut Variables, job: &Job) {
    let grace_seconds = job.assignment.grace_ms.div_ceil(1000);
    all.set("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", grace_seconds.max(LEAST_SHUTDOWN_SECONDS));
    all.set_path(HOOK, &job.python_hook);
    all.set("RANQ_STOP_SIGNAL", &job.assignment.stop_signal);
    all.set("RANQ_GRACE_SECONDS", grace_seconds);
}

/// Each launcher's count of workers, if those differ.
fn uneven_workers(job: &Job) -> Vec<u32> {
    let counts = job.assignment.gang.as_ref().map_or(&[][..], |gang| &gang.gpus);
    let of_node = |(node, member): (usize, &ranq_proto::Member)| {
        let gpus = counts.get(node).copied().unwrap_or(job.assignment.gpus.len() as u32);
        match job.launch() {
            Launch::Leader => (if gpus > 0 { gpus } else { member.ranks }, 1),
            _ => ((gpus / member.ranks.max(1)).max(1), member.ranks as usize),
        }
    };
    let nodes = job.members().iter().enumerate().map(of_node);
    if nodes.clone().map(|(workers, _)| workers).min() == nodes.clone().map(|it| it.0).max() {
        return Vec::new();
    }
    nodes.flat_map(|(workers, copies)| std::iter::repeat_n(workers, copies)).collect()
}

/// After the job's own variables, which may have replaced PYTHONPATH or switched the hook off.
pub fn add_hook(all: &mut Variables) {
    if let Some(hook) = all.get(HOOK).filter(|hook| !hook.is_empty()) {
        all.prepend("PYTHONPATH", hook.to_owned());
    }
}

/// A script may replace PYTHONPATH, so a launcher on the job's PATH gets a stand-in that mends it.
/// Returns whether any did.
pub fn link_stand_ins(job: &Job, all: &Variables) -> bool {
    let path = all.get("PATH").unwrap_or_default();
    let link = |name: &&str| {
        let Some(real) = find_program(name, &job.work(), path) else { return false };
        symlink(real, job.run_file(name))
            .and_then(|()| symlink(job.python_hook.join("stand-in"), job.bin().join(name)))
            .is_ok()
    };
    let has_choices = job.world_size() > 1 || !job.assignment.gpus.is_empty();
    has_choices
        && all.get(HOOK).is_none_or(|hook| !hook.is_empty())
        && is_a(SFlag::S_IFREG, "/bin/sh".as_ref())
        && STAND_INS.into_iter().filter(link).count() > 0
}
