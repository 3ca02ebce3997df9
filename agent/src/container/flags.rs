//! The runtime's command line for one attempt. Nothing in it is a secret, and no user's text
//! in it can be taken for a flag.

use super::Kind;
use crate::account::RunAs;
use nix::{
    sys::resource::{RLIM_INFINITY, Resource, getrlimit},
    unistd::geteuid,
};
use ranq_proto::v1::{Assignment, Container};
use std::path::PathBuf;

const RDMA_DEVICES: &str = "/dev/infiniband";

pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
}

pub struct Launch<'a> {
    pub kind: Kind,
    pub name: String,
    pub image: String,
    pub container: &'a Container,
    pub assignment: &'a Assignment,
    pub run_as: &'a RunAs,
    pub binds: Vec<Bind>,
    /// Beside those that the runtime finds for a GPU by itself.
    pub devices: Vec<PathBuf>,
    /// For what Apptainer would otherwise keep in a few megabytes of memory.
    pub scratch: PathBuf,
    pub node_memory_bytes: u64,
    pub cpus: Option<String>,
    pub processes: Option<u64>,
}

fn split(flags: &str) -> impl Iterator<Item = String> {
    flags.split_whitespace().map(String::from)
}

impl Launch<'_> {
    /// They end with the image, or with `entry`, the program to run in it.
    pub fn arguments(&self, entry: Option<&str>) -> Vec<String> {
        let mut all = if self.kind == Kind::Apptainer { self.apptainer() } else { self.docker() };
        let flag = if self.kind == Kind::Apptainer { "--bind" } else { "--volume" };
        for Bind { source, target, read_only } in &self.binds {
            all.push(format!(
                "{flag}={}:{}{}",
                source.display(),
                target.display(),
                if *read_only { ":ro" } else { "" }
            ));
        }
        all.extend(self.container.options.iter().cloned());
        match self.kind {
            Kind::Apptainer => {
                all.extend([self.image.as_str()].into_iter().chain(entry).map(String::from))
            }
            _ => all.extend(
                entry
                    .map(|entry| format!("--entrypoint={entry}"))
                    .into_iter()
                    .chain([self.image.clone()]),
            ),
        }
        all
    }

    fn has_fabric(&self) -> bool {
        self.assignment.fabric.as_ref().is_some_and(|fabric| !fabric.ports.is_empty())
    }

    /// It runs as the job's account and in the job's cgroup, so those hold its limits and GPUs.
    fn apptainer(&self) -> Vec<String> {
        let mut all = vec!["--quiet".to_owned(), "exec".into()];
        // Ranks of the host's mpirun share its memory and its variables.
        if !self.container.host_mpirun {
            all.extend(split("--containall --writable-tmpfs --pwd=/"));
            all.push(format!("--workdir={}", self.scratch.display()));
            all.extend(self.has_fabric().then(|| format!("--bind={RDMA_DEVICES}")));
            all.extend(self.devices.iter().map(|file| format!("--bind={}", file.display())));
        }
        all.extend((!self.assignment.gpus.is_empty()).then(|| "--nv".into()));
        all.extend((self.container.as_root && self.run_as.uid != 0).then(|| "--fakeroot".into()));
        all
    }

    fn docker(&self) -> Vec<String> {
        let mut all = Vec::from_iter(split(
            "run --rm --init --pull=never --sig-proxy=false --log-driver=none --no-healthcheck --network=host \
             --workdir=/ --security-opt=label=disable",
        ));
        all.push(format!("--name={}", self.name));
        let memory = self.assignment.memory_limit_bytes;
        all.push(format!("--shm-size={}", memory.unwrap_or(self.node_memory_bytes)));
        all.extend(
            memory
                .iter()
                .flat_map(|bytes| [format!("--memory={bytes}"), format!("--memory-swap={bytes}")]),
        );
        all.extend(self.cpus.iter().map(|cpus| format!("--cpuset-cpus={cpus}")));
        all.extend(self.processes.map(|most| format!("--pids-limit={most}")));
        let hard = |resource| getrlimit(resource).ok().map(|(_, hard)| hard);
        // Podman lowers its own limit on processes to the machine's, and may not be able to raise it again.
        let processes = hard(Resource::RLIMIT_NPROC).min(self.processes);
        for (name, most) in [
            ("memlock", hard(Resource::RLIMIT_MEMLOCK)),
            ("nofile", hard(Resource::RLIMIT_NOFILE)),
            ("nproc", processes),
        ] {
            let most =
                most.map(|most| if most == RLIM_INFINITY { "-1".into() } else { most.to_string() });
            all.extend(most.map(|most| format!("--ulimit={name}={most}:{most}")));
        }
        self.add_account(&mut all);
        self.add_devices(&mut all);
        all
    }

    fn add_account(&self, all: &mut Vec<String>) {
        let RunAs { uid, gid, .. } = *self.run_as;
        if self.container.as_root || uid == 0 {
            return all.push("--user=0:0".into());
        }
        // A setuid program in the user's own image would otherwise make them root.
        all.extend(split("--cap-drop=ALL --security-opt=no-new-privileges"));
        all.push(format!("--user={uid}:{gid}"));
        if self.kind == Kind::Podman && !geteuid().is_root() {
            all.push("--userns=keep-id".into());
        } else {
            all.extend(self.run_as.groups().iter().map(|group| format!("--group-add={group}")));
        }
    }

    fn add_devices(&self, all: &mut Vec<String>) {
        let gpus = &self.assignment.gpus;
        // CUDA images ask for every GPU through this variable.
        let visible = if self.kind == Kind::Docker && !gpus.is_empty() {
            gpus.join(",")
        } else {
            "void".into()
        };
        all.push(format!("--env=NVIDIA_VISIBLE_DEVICES={visible}"));
        match self.kind {
            Kind::Docker if !gpus.is_empty() => all.push(format!("--gpus=\"device={visible}\"")),
            _ => all.extend(gpus.iter().map(|uuid| format!("--device=nvidia.com/gpu={uuid}"))),
        }
        all.extend(self.devices.iter().map(|file| format!("--device={}", file.display())));
        // NCCL calls get_mempolicy, which Docker's filter ties to this. No account but root gains it.
        if self.kind == Kind::Docker && !gpus.is_empty() {
            all.push("--cap-add=SYS_NICE".into());
        }
        if self.has_fabric() {
            all.push(format!("--device={RDMA_DEVICES}"));
        }
    }
}
