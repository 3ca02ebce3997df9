//! The variables that a job's processes get. Later layers win: the agent's few, a login's,
//! ranq's tuning, the job's `env` and secrets, what prep exported, and last the ones that say where
//! a rank is.

use super::{OUTPUT, TMP, fabric, job::Job, mpi, python, step::Share, wire};
use crate::{hardware::topology::Core, shell::shell};
use ranq_proto::{
    Member,
    v1::{Launch, Peer},
};
use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::Path,
};

const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Default)]
pub struct Variables(pub BTreeMap<OsString, OsString>);

impl Variables {
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.0.insert(name.into(), value.to_string().into());
    }

    pub fn set_path(&mut self, name: &str, path: impl AsRef<Path>) {
        self.0.insert(name.into(), path.as_ref().into());
    }

    /// To a list of folders, such as PATH.
    pub fn prepend(&mut self, name: &str, folder: impl Into<OsString>) {
        let mut list: OsString = folder.into();
        if let Some(rest) = self.get(name).filter(|rest| !rest.is_empty()) {
            list.extend([OsStr::new(":"), rest]);
        }
        self.0.insert(name.into(), list);
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    pub fn parse<'a>(items: impl Iterator<Item = &'a [u8]>) -> Self {
        let owned = |bytes| OsStr::from_bytes(bytes).to_owned();
        Self(
            items
                .filter_map(wire::variable)
                .map(|(name, value)| (owned(name), owned(value)))
                .collect(),
        )
    }

    pub fn items(&self) -> impl Iterator<Item = Vec<u8>> {
        self.0.iter().map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'='))
    }

    /// Each is `NAME=VALUE` to set, or `NAME` to unset.
    pub fn apply(&mut self, changes: &[Vec<u8>]) {
        changes.iter().for_each(|name| drop(self.0.remove(OsStr::from_bytes(name))));
        self.0.extend(Self::parse(changes.iter().map(Vec::as_slice)).0);
    }

    /// What a script has set or changed since it was given `before`, less a shell's own noise.
    pub fn changes_since(mut self, before: &Self) -> Self {
        let is_noise = |name: &str| {
            ["_", "SHLVL", "PWD", "OLDPWD"].contains(&name) || name.starts_with("__ranq")
        };
        self.0.retain(|name, value| {
            before.0.get(name) != Some(value) && !name.to_str().is_some_and(is_noise)
        });
        self
    }
}

/// Where in the job a process stands.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    /// The shell that reads /etc/profile. It gets nothing that the job chose.
    Login,
    Prep,
    /// mpirun and its daemons.
    Node,
    /// With the cores that it is pinned to, if any.
    Rank(u32, &'a [Core]),
    /// Of a step: the job that the step would be by itself, and the task's place on this node.
    Task(&'a Job, u32),
}

/// What the node's shell scripts have set up for the job.
#[derive(Clone, Default)]
pub struct Prepared {
    pub login: Variables,
    pub exported: Variables,
    pub has_stand_ins: bool,
}

/// `peers` holds only this node until every node is prepared.
pub fn variables(
    job: &Job,
    own: &Peer,
    peers: &[Peer],
    prepared: &Prepared,
    place: Place<'_>,
) -> Variables {
    let mut all = Variables(std::env::vars_os().collect());
    if let Some(preload) = all.0.remove(OsStr::new(wire::KEPT_PRELOAD)) {
        all.set_path("LD_PRELOAD", preload);
    }
    job.inherited.iter().for_each(|(name, value)| all.set(name, value));
    all.0.extend(prepared.login.0.clone());
    set_account(&mut all, job, &prepared.exported);
    let is_launched = !matches!(place, Place::Login | Place::Prep);
    // Whose ranks are counted, and as which of them the process stands.
    let (ranked, as_rank) = match place {
        Place::Task(step, local) => (step, Place::Rank(step.own_ranks().start + local, &[])),
        _ => (job, place),
    };
    set_tuning(&mut all, ranked, own, as_rank);
    let chosen = match place {
        Place::Login => Variables::default(),
        _ => chosen_by_job(job, &prepared.exported),
    };
    if is_launched {
        python::set_hook_variables(&mut all, job);
        if !job.is_for_slurm() {
            python::set_variables(&mut all, ranked, peers, as_rank);
            all.set("NODE_RANK", ranked.node_rank());
            all.set("GROUP_RANK", ranked.node_rank());
        }
        mpi::set_variables(&mut all, job, own, peers, &chosen);
    }
    all.0.extend(chosen.0);
    if is_launched {
        python::add_hook(&mut all);
    }
    if matches!(
        (place, job.launch()),
        (Place::Node, _) | (Place::Rank(..) | Place::Task(..), Launch::Leader)
    ) || prepared.has_stand_ins
    {
        all.prepend("PATH", job.bin());
    }
    if matches!(place, Place::Prep) && !job.assignment.secrets.is_empty() {
        all.set(
            wire::SECRET_NAMES,
            Vec::from_iter(job.assignment.secrets.keys().cloned()).join(" "),
        );
    }
    set_position(&mut all, job);
    // Programs look for these before Slurm's own, and a script may set them for itself.
    if !job.is_for_slurm() {
        set_rank(&mut all, ranked, peers, as_rank);
    }
    all
}

/// Whether it says where a process stands, so that a step's tasks must not have their caller's.
pub fn is_of_one_task(job: &Job, name: &str) -> bool {
    const OF_RANKS: [&str; 4] = ["NODE_RANK", "GROUP_RANK", "PET_NODE_RANK", "RANQ_GRANT"];
    const STARTS: [&str; 6] =
        ["RANQ_STEP", "PMI_", "PMIX_", "OMPI_COMM_WORLD_", "OMPI_MCA_ess", "OMPI_MCA_schizo"];
    (is_ours(job, name) && name != "MASTER_PORT")
        || (OF_RANKS.contains(&name) && !job.is_for_slurm())
        || (STARTS.iter().any(|start| name.starts_with(start)) && !name.starts_with("PMIX_MCA_"))
}

fn is_ours(job: &Job, name: &str) -> bool {
    ranq_spec::is_set_by_ranq(name)
        && (!job.is_for_slurm() || name.starts_with("RANQ_") || name == "CUDA_VISIBLE_DEVICES")
}

pub fn set_task_position(all: &mut Variables, job: &Job, share: &Share, rank: u32, local: u32) {
    all.set("RANQ_STEP", share.step);
    all.set("RANQ_STEP_RANK", rank);
    all.set("RANQ_STEP_SIZE", share.layout.size());
    all.set("RANQ_STEP_LOCAL_RANK", local);
    all.set("RANQ_STEP_NODE_RANK", share.place);
    if !job.is_for_slurm() {
        all.set("RANK", rank);
    }
    let each = share.gpus_per_task.map(|each| each as usize);
    let places =
        share.gpus.iter().skip(each.unwrap_or(0) * local as usize).take(each.unwrap_or(usize::MAX));
    let of = |list: &str| {
        let list = Vec::from_iter(list.split(','));
        Vec::from_iter(places.clone().filter_map(|&place| list.get(place as usize).copied()))
            .join(",")
    };
    all.set("CUDA_VISIBLE_DEVICES", of(&job.visible_gpus));
    all.set("RANQ_GPUS", of(&job.assignment.gpus.join(",")));
}

fn chosen_by_job(job: &Job, exported: &Variables) -> Variables {
    let from_job = job.assignment.env.iter().map(|(name, value)| (name.into(), value.into()));
    let secrets =
        job.assignment.secrets.iter().map(|(name, secret)| (name.into(), (&secret.value).into()));
    let is_free = |(name, _): &(OsString, _)| !name.to_str().is_some_and(|name| is_ours(job, name));
    Variables(from_job.chain(secrets).chain(exported.0.clone()).filter(is_free).collect())
}

fn set_account(all: &mut Variables, job: &Job, exported: &Variables) {
    let tmp = job.short_dir.join(TMP);
    let home = Path::new(&job.run_as.home);
    let is_usable = crate::shell::is_a(nix::sys::stat::SFlag::S_IFDIR, home)
        && (!job.in_container || nix::unistd::access(home, nix::unistd::AccessFlags::W_OK).is_ok());
    all.set_path("HOME", if is_usable { home } else { &tmp });
    all.set_path("RANQ_CACHE", &job.cache_dir);
    let is_set = |name| job.assignment.env.contains_key(name) || exported.get(name).is_some();
    if (job.in_container || !is_usable) && !is_set("HOME") && !is_set("XDG_CACHE_HOME") {
        move_caches(all, job);
    }
    all.set_path("TMPDIR", &tmp);
    all.set_path("PWD", job.work());
    all.set("USER", &job.run_as.name);
    all.set("LOGNAME", &job.run_as.name);
    all.set("SHELL", shell());
    if all.get("PATH").is_none() {
        all.set("PATH", USUAL_PATH);
    }
}

/// For a home folder that goes with the job. An image's own choice or its own files come first.
fn move_caches(all: &mut Variables, job: &Job) {
    if all.get("XDG_CACHE_HOME").is_some() {
        return;
    }
    for (name, folder) in
        [("PIP_CACHE_DIR", "pip"), ("UV_CACHE_DIR", "uv"), ("HF_HOME", "huggingface")]
    {
        let baked = Path::new(&job.run_as.home).join(".cache").join(folder);
        if all.get(name).is_none() && !crate::shell::is_a(nix::sys::stat::SFlag::S_IFDIR, &baked) {
            all.set_path(name, job.cache_dir.join(folder));
        }
    }
}

fn set_tuning(all: &mut Variables, job: &Job, own: &Peer, place: Place<'_>) {
    // Python holds its output back when that is a pipe, and logs would not be live.
    all.set("PYTHONUNBUFFERED", 1);
    let fabric = job.assignment.fabric.clone().unwrap_or_default();
    fabric::set_variables(all, &fabric, &own.interface, &job.nccl_settings);
    match (place, job.assignment.cpus) {
        _ if job.is_for_slurm() => {}
        (Place::Rank(_, cores @ [_, ..]), _) => all.set("OMP_NUM_THREADS", cores.len()),
        (Place::Rank(..), Some(cpus)) => {
            all.set("OMP_NUM_THREADS", (cpus / job.me().ranks.max(1)).max(1))
        }
        _ => {}
    }
}

fn set_position(all: &mut Variables, job: &Job) {
    let id = job.assignment.id.unwrap_or_default();
    let list =
        |field: fn(&Member) -> &str| job.members().iter().map(field).collect::<Vec<_>>().join(",");
    all.set("RANQ_JOB_ID", id.job);
    all.set("RANQ_TASK_INDEX", id.task);
    all.set("RANQ_TASK_COUNT", job.assignment.task_count);
    all.set_path("RANQ_PROGRESS", job.run_file(super::PROGRESS));
    if let Some((folder, file)) = job
        .places
        .get(&ranq_spec::mount_variable(ranq_spec::FILES_MOUNT))
        .zip(job.assignment.file.as_ref())
    {
        all.set("RANQ_FILE", format!("{folder}/{file}"));
        all.set("RANQ_FILE_NAME", file);
    }
    all.set("RANQ_ATTEMPT", id.number);
    all.set("RANQ_NODE", job.me().name);
    all.set("RANQ_NODE_RANK", job.node_rank());
    all.set("RANQ_HOSTS", list(|member| &member.name));
    all.set("RANQ_ADDRESSES", list(|member| &member.address));
    all.set_path("RANQ_HOSTFILE", job.run_file(mpi::HOSTFILE));
    all.set_path("RANQ_OUTPUT", job.dir.join(OUTPUT));
    job.places.iter().for_each(|(name, path)| all.set(name, path));
    all.set_path("RANQ_MOUNTS", job.run_file("mounts"));
    all.set_path("RANQ_JOB_DIR", &job.dir);
    all.set("RANQ_GPUS", job.assignment.gpus.join(","));
    all.set("CUDA_VISIBLE_DEVICES", &job.visible_gpus);
    if !job.assignment.gpus.is_empty() {
        all.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    }
}

fn set_rank(all: &mut Variables, job: &Job, peers: &[Peer], place: Place<'_>) {
    all.set("WORLD_SIZE", job.world_size());
    all.set("LOCAL_WORLD_SIZE", job.me().ranks);
    all.set("MASTER_ADDR", job.members().first().map_or("", |first| &first.address));
    if !matches!(place, Place::Login | Place::Prep) {
        all.set("MASTER_PORT", peers.first().map_or(0, |first| first.master_port));
    }
    if let Place::Rank(rank, _) = place {
        all.set("RANK", rank);
        // Frameworks take it to mean that each GPU has a process already, and use only the first.
        if job.world_size() > 1 || job.assignment.gpus.len() < 2 {
            all.set("LOCAL_RANK", rank - job.own_ranks().start);
        }
        if let Some(role) = job.role_of(rank).filter(|role| !role.name.is_empty()) {
            all.set("RANQ_ROLE", &role.name);
            all.set("RANQ_ROLE_RANK", role.first_role_rank + rank - role.first_rank);
        }
    }
}
