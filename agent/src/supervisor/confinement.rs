//! Sets an attempt's cgroup up, while the supervisor still has the agent's rights.

use super::protocol::{Limits, Plan};
use crate::{
    cgroup::{Cgroup, JOB_LEAF, SUPERVISOR_LEAF},
    device_filter,
};
use std::{
    fs::{self, File},
    io,
    sync::Arc,
};

#[derive(Default)]
pub struct Confinement {
    /// The job's leaf, and its `cgroup.procs`, to which each new process writes itself.
    leaf: Option<(Cgroup, Arc<File>)>,
    pub warning: Option<String>,
}

impl Confinement {
    pub fn set_up(plan: &Plan) -> Self {
        let Some(cgroup) = plan.cgroup.as_ref().map(|path| Cgroup(path.into())) else {
            return Self::default();
        };
        let owner = plan.run_as.as_ref().map(|account| account.uid);
        match enter(&cgroup, &plan.limits.clone().unwrap_or_default(), owner) {
            Ok(leaf) => Self { leaf, warning: None },
            Err(error) => Self {
                leaf: None,
                warning: Some(format!("the job's limits could not be set: {error}")),
            },
        }
    }

    pub fn door(&self) -> Option<Arc<File>> {
        self.leaf.as_ref().map(|(_, door)| door.clone())
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let events = self
            .leaf
            .as_ref()
            .and_then(|(leaf, _)| fs::read_to_string(leaf.0.join("memory.events")).ok());
        events.is_some_and(|events| {
            events
                .lines()
                .any(|line| line.strip_prefix("oom_kill ").is_some_and(|kills| kills != "0"))
        })
    }
}

fn enter(
    cgroup: &Cgroup,
    limits: &Limits,
    owner: Option<u32>,
) -> io::Result<Option<(Cgroup, Arc<File>)>> {
    fs::create_dir_all(&cgroup.0)?;
    let leaf = match limits.controllers[..] {
        [] => cgroup.admit(0).map(|()| None)?,
        _ => Some(make_leaves(cgroup, limits, owner)?),
    };
    limits
        .gpu_filter
        .as_ref()
        .map_or(Ok(()), |filter| device_filter::allow_only(&cgroup.0, &filter.minors))?;
    Ok(leaf)
}

fn make_leaves(
    cgroup: &Cgroup,
    limits: &Limits,
    owner: Option<u32>,
) -> io::Result<(Cgroup, Arc<File>)> {
    let (ours, job) = (cgroup.leaf(SUPERVISOR_LEAF), cgroup.leaf(JOB_LEAF));
    fs::create_dir_all(&ours.0).and_then(|()| ours.admit(0))?;
    let enable: Vec<_> = limits.controllers.iter().map(|name| format!("+{name}")).collect();
    fs::write(cgroup.0.join("cgroup.subtree_control"), enable.join(" "))?;
    fs::create_dir_all(&job.0)?;
    let set = |file: &str, value: Option<String>| {
        value.map_or(Ok(()), |value| fs::write(job.0.join(file), value))
    };
    set("memory.max", limits.memory_bytes.map(|bytes| bytes.to_string()))?;
    // With one of its processes killed a job would only limp or hang.
    set("memory.oom.group", limits.memory_bytes.map(|_| "1".into()))?;
    // This file is there only if the kernel accounts for swap.
    let _ = set("memory.swap.max", limits.memory_bytes.map(|_| "0".into()));
    set("cpuset.cpus", limits.cpus.clone())?;
    set("pids.max", limits.processes.map(|most| most.to_string()))?;
    // Kernels before 5.16 ask the writer, not the opener, for these rights. They let the job in but not out.
    for folder in [&cgroup.0, &job.0] {
        std::os::unix::fs::chown(folder.join("cgroup.procs"), owner, None)?;
    }
    let door = File::options().write(true).open(job.0.join("cgroup.procs"))?;
    Ok((job, door.into()))
}
