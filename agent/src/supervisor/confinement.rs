//! Sets an attempt's cgroup and its view of the node up, while the supervisor still has the agent's rights.

use super::protocol::{Limits, Plan};
use crate::{
    cgroup::{Cgroup, JOB_LEAF, SUPERVISOR_LEAF},
    device_filter,
    isolation::Temporary,
    process::keyed_number,
};
use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    sync::Arc,
};

#[derive(Clone, Default)]
pub struct Confinement {
    /// The job's leaf, and its `cgroup.procs`, to which each new process writes itself.
    leaf: Option<(Cgroup, Arc<File>)>,
    /// The file in which the kernel counts the job's processes that it has killed for memory.
    memory_events: Option<PathBuf>,
    pub warning: Option<String>,
    pub temporary: Temporary,
    /// Why it has no view of its own, and so must not start.
    pub failure: Option<String>,
}

impl Confinement {
    pub fn set_up(plan: &Plan) -> Self {
        let limited = Self::in_cgroup(plan);
        let Some((isolation, run_as)) = plan.isolation.as_ref().zip(plan.run_as.as_ref()) else {
            return limited;
        };
        match isolation.enter(plan.job_dir.as_ref(), run_as) {
            Ok(temporary) => Self { temporary, ..limited },
            Err(error) => Self { failure: Some(format!("{error:#}")), ..limited },
        }
    }

    fn in_cgroup(plan: &Plan) -> Self {
        let Some(cgroup) = plan.cgroup.as_ref().map(|path| Cgroup(path.into())) else {
            return Self {
                memory_events: plan.in_container.then(own_memory_events).flatten(),
                ..Self::default()
            };
        };
        let owner = plan.run_as.as_ref().map(|account| account.uid);
        match enter(&cgroup, &plan.limits.clone().unwrap_or_default(), owner) {
            Ok(leaf) => Self {
                memory_events: leaf.as_ref().map(|(leaf, _)| leaf.0.join("memory.events")),
                leaf,
                ..Self::default()
            },
            Err(error) => Self {
                warning: Some(format!("the job's limits could not be set: {error}")),
                ..Self::default()
            },
        }
    }

    pub fn door(&self) -> Option<Arc<File>> {
        self.leaf.as_ref().map(|(_, door)| door.clone())
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let events = self.memory_events.as_deref();
        events.is_some_and(|file| memory_kills(file) > Some(0))
    }
}

fn memory_kills(events: &std::path::Path) -> Option<u64> {
    keyed_number(&fs::read_to_string(events).ok()?, "oom_kill")
}

/// Under cgroup v2 or v1. One that has had kills before is not the container's own.
fn own_memory_events() -> Option<PathBuf> {
    let listing = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = listing.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let files = [
        format!("/sys/fs/cgroup/{own}/memory.events"),
        "/sys/fs/cgroup/memory/memory.oom_control".into(),
    ];
    files.map(PathBuf::from).into_iter().find(|file| memory_kills(file) == Some(0))
}

/// Makes the cgroup for a container's runtime to start in. The supervisor will be inside its
/// limits too, so the kernel must not kill all of it at once.
pub fn for_container(cgroup: &Cgroup, limits: &Limits) -> io::Result<Cgroup> {
    fs::create_dir_all(&cgroup.0)?;
    filter_gpus(cgroup, limits)?;
    if limits.controllers.is_empty() { Ok(cgroup.clone()) } else { make_job_leaf(cgroup, limits) }
}

fn filter_gpus(cgroup: &Cgroup, limits: &Limits) -> io::Result<()> {
    limits
        .gpu_filter
        .as_ref()
        .map_or(Ok(()), |filter| device_filter::allow_only(&cgroup.0, &filter.minors))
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
    filter_gpus(cgroup, limits)?;
    Ok(leaf)
}

fn make_leaves(
    cgroup: &Cgroup,
    limits: &Limits,
    owner: Option<u32>,
) -> io::Result<(Cgroup, Arc<File>)> {
    let ours = cgroup.leaf(SUPERVISOR_LEAF);
    fs::create_dir_all(&ours.0).and_then(|()| ours.admit(0))?;
    let job = make_job_leaf(cgroup, limits)?;
    // With one of its processes killed a job would only limp or hang.
    if limits.memory_bytes.is_some() {
        fs::write(job.0.join("memory.oom.group"), "1")?;
    }
    // Kernels before 5.16 ask the writer, not the opener, for these rights. They let the job in but not out.
    for folder in [&cgroup.0, &job.0] {
        std::os::unix::fs::chown(folder.join("cgroup.procs"), owner, None)?;
    }
    let door = File::options().write(true).open(job.0.join("cgroup.procs"))?;
    Ok((job, door.into()))
}

fn make_job_leaf(cgroup: &Cgroup, limits: &Limits) -> io::Result<Cgroup> {
    let job = cgroup.leaf(JOB_LEAF);
    let enable: Vec<_> = limits.controllers.iter().map(|name| format!("+{name}")).collect();
    fs::write(cgroup.0.join("cgroup.subtree_control"), enable.join(" "))?;
    fs::create_dir_all(&job.0)?;
    let set = |file: &str, value: Option<String>| {
        value.map_or(Ok(()), |value| fs::write(job.0.join(file), value))
    };
    set("memory.max", limits.memory_bytes.map(|bytes| bytes.to_string()))?;
    // This file is there only if the kernel accounts for swap.
    let _ = set("memory.swap.max", limits.memory_bytes.map(|_| "0".into()));
    set("cpuset.cpus", limits.cpus.clone())?;
    set("pids.max", limits.processes.map(|most| most.to_string()))?;
    Ok(job)
}
