//! The attempt as one supervisor sees it: its place in the gang, and its folder.

use super::{
    LOGS, TMP, WORK, confinement::Confinement, gpus, login, protocol::Plan, short_path,
    step::Share, wire,
};
use crate::{account::RunAs, clock, nccl_conf, network, shell};
use anyhow::{Context, Result};
use cap_std::fs::Dir;
use ranq_proto::{
    Member,
    v1::{Assignment, Gang, Launch, Peer, Role},
};
use rustix::fs::{Mode, OFlags, RawDir, openat};
use std::{
    collections::BTreeMap,
    fs,
    mem::MaybeUninit,
    net::{IpAddr, Ipv4Addr},
    ops::Range,
    path::PathBuf,
};

#[derive(Clone)]
pub struct Job {
    pub assignment: Assignment,
    members: Vec<Member>,
    pub run_as: RunAs,
    pub dir: PathBuf,
    /// The same folder, by a path that leaves room for sockets.
    pub short_dir: PathBuf,
    pub cache_dir: PathBuf,
    /// The names of the variables that the site has set for NCCL.
    pub nccl_settings: Vec<String>,
    pub helper: PathBuf,
    /// A copy of ranq that the job's account can run, if the job has `slurm`.
    program: PathBuf,
    pub python_hook: PathBuf,
    pub visible_gpus: String,
    pub places: BTreeMap<String, String>,
    pub inherited: BTreeMap<String, String>,
    pub in_container: bool,
    pub warnings: Vec<String>,
    pub confinement: Confinement,
}

impl Job {
    pub fn new(plan: Plan, confinement: Confinement) -> Self {
        let assignment = plan.assignment.unwrap_or_default();
        let has_filter = plan.limits.is_some_and(|limits| limits.gpu_filter.is_some());
        let is_confined = plan.hides_other_gpus || (has_filter && confinement.warning.is_none());
        Self {
            members: assignment.members().collect(),
            visible_gpus: gpus::visible_devices(&assignment.gpus, &plan.node_gpus, is_confined),
            short_dir: short_path::make(plan.job_dir.as_ref()),
            cache_dir: plan.cache_dir.into(),
            nccl_settings: nccl_conf::read().into_keys().collect(),
            python_hook: plan.python_hook.into(),
            assignment,
            run_as: plan.run_as.unwrap_or_default(),
            dir: plan.job_dir.into(),
            helper: plan.helper.into(),
            program: plan.program.into(),
            places: plan.places,
            inherited: plan.inherited,
            in_container: plan.in_container,
            warnings: plan.warnings,
            confinement,
        }
    }

    /// The `launch: ranks` job that a step would be by itself.
    pub fn narrowed_to(&self, share: &Share) -> Self {
        let (mut step, mut gang) = (self.clone(), Gang::default());
        for (&node, &tasks) in share.layout.nodes.iter().zip(&share.layout.counts) {
            self.members.get(node as usize).inspect(|it| gang.add(&it.name, &it.address, tasks));
        }
        step.assignment.gang = Some(gang);
        step.assignment.node_rank = share.place;
        step.assignment.set_launch(Launch::Ranks);
        // To a launcher, a task with GPUs of its own is like a node's only rank.
        step.assignment.gpus.truncate(share.gpus.len());
        step.members = step.assignment.members().collect();
        step
    }

    pub fn is_for_slurm(&self) -> bool {
        !self.assignment.slurm.is_empty()
    }

    /// The job's CPUs and GPUs on one of its nodes.
    pub fn grant_on(&self, node: usize) -> (u32, u32) {
        let gang = self.assignment.gang.as_ref();
        let cpus = gang.and_then(|gang| gang.cpus.get(node).or(gang.ranks.get(node)));
        let uneven = gang.and_then(|gang| gang.gpus.get(node).copied());
        (cpus.copied().unwrap_or(1), uneven.unwrap_or(self.assignment.gpus.len() as u32))
    }

    /// Programs that take the arguments of `ranq`, best first. A library of an image needs the newer
    /// of two C libraries: the image's, if ranq can run on that, and otherwise our own.
    pub fn ways_to_run_ranq(&self) -> Vec<PathBuf> {
        match std::env::args_os().next().map(PathBuf::from).filter(|_| self.in_container) {
            Some(own) => vec![own.clone(), own.with_file_name("ranq-enter")],
            None => vec!["/proc/self/exe".into()],
        }
    }

    pub fn launch(&self) -> Launch {
        self.assignment.launch()
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub fn node_rank(&self) -> usize {
        self.assignment.node_rank as usize
    }

    pub fn me(&self) -> Member {
        self.members().get(self.node_rank()).cloned().unwrap_or_default()
    }

    pub fn address(&self) -> IpAddr {
        self.me().address.parse().unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    pub fn is_alone(&self) -> bool {
        self.members().len() == 1
    }

    /// Whether it only runs what the first node's mpirun or script asks of it.
    pub fn is_worker(&self) -> bool {
        self.launch() != Launch::Ranks && self.node_rank() > 0
    }

    pub fn own_ranks(&self) -> Range<u32> {
        self.assignment.ranks_of(self.node_rank())
    }

    pub fn world_size(&self) -> u32 {
        self.assignment.ranks_of(self.members().len()).start
    }

    pub fn role_of(&self, rank: u32) -> Option<&Role> {
        self.assignment.roles.iter().rfind(|role| role.first_rank <= rank)
    }

    pub fn argv_of(&self, rank: u32) -> Vec<String> {
        shell::argv(&self.role_of(rank).and_then(|role| role.command.clone()).unwrap_or_default())
    }

    pub fn work(&self) -> PathBuf {
        self.dir.join(WORK)
    }

    /// For host files, FIFOs, the launch socket and links to the helper.
    pub fn run_file(&self, name: &str) -> PathBuf {
        self.dir.join("run").join(name)
    }

    /// Holds the stand-ins, and goes first on the PATH of whatever needs one.
    pub fn bin(&self) -> PathBuf {
        self.dir.join("bin")
    }

    pub fn open_folder(&self) -> Result<Dir> {
        Dir::open_ambient_dir(&self.dir, cap_std::ambient_authority()).with_context(|| {
            let (account, dir) = (&self.run_as.name, self.dir.display());
            format!("account {account} cannot reach {dir}; an admin must `chmod o+x` the folders above it")
        })
    }

    pub fn make_folders(&self, dir: &Dir) -> Result<()> {
        for folder in [LOGS, TMP, "run", "run/mounts", "bin"] {
            dir.create_dir_all(folder)
                .with_context(|| format!("cannot make {folder} in {}", self.dir.display()))?;
        }
        let mut links = vec![self.run_file("ranq-ssh")];
        links.extend(login::has_text(self).then(|| self.run_file("ranq-env")));
        if self.launch() != Launch::Ranks {
            links.extend([
                self.run_file("ranq-rank"),
                self.bin().join("ssh"),
                self.bin().join("mpiexec.hydra"),
                self.bin().join("ranq-step"),
            ]);
        }
        links.extend((self.launch() == Launch::Leader).then(|| self.bin().join("ranq-probe")));
        if self.is_for_slurm() {
            let names = wire::SLURM_COMMANDS.into_iter().chain(["ranq-slurm"]);
            links.extend(names.map(|name| self.bin().join(name)));
            self.write_for_slurm()?;
        }
        // One is there already if the agent died while it handed this supervisor to another task.
        for link in links.iter().filter(|link| !link.is_symlink()) {
            std::os::unix::fs::symlink(&self.helper, link)?;
        }
        for (variable, mount) in
            self.assignment.mounts.iter().filter(|(_, mount)| !mount.name.is_empty())
        {
            let link = self.run_file("mounts").join(&mount.name);
            self.places
                .get(variable)
                .map(|place| std::os::unix::fs::symlink(place, link))
                .transpose()?;
        }
        Ok(())
    }

    /// What `ranq slurm` reads of the job.
    fn write_for_slurm(&self) -> std::io::Result<()> {
        let line = |(node, member): (usize, &Member)| {
            let (cpus, gpus) = self.grant_on(node);
            format!("{} {} {cpus} {gpus}\n", member.name, member.ranks)
        };
        fs::write(
            self.run_file("grant"),
            String::from_iter(self.members.iter().enumerate().map(line)),
        )?;
        fs::write(self.run_file("slurm.json"), &self.assignment.slurm)?;
        std::os::unix::fs::symlink(&self.program, self.dir.join(wire::PROGRAM))
    }

    /// Without its ports.
    pub fn describe_self(&self) -> Peer {
        let (interface, other_interfaces) = network::interfaces(self.address());
        // One view of a host cannot start ranks in another, as one mpirun can for local nodes.
        let network = fs::read_link(if self.in_container {
            "/proc/self/ns/pid"
        } else if self.confinement.temporary.is_private() {
            "/proc/self/ns/mnt"
        } else {
            "/proc/self/ns/net"
        })
        .unwrap_or_default();
        Peer {
            job_dir: self.dir.to_string_lossy().into(),
            host_name: network::host_name(),
            machine: format!("{} {}", clock::boot_id().unwrap_or_default(), network.display()),
            interface: interface.unwrap_or_default(),
            other_interfaces,
            takes_steps: true,
            ..Peer::default()
        }
    }
}

/// Each task asks this four times, and `read_dir` makes twice the system calls.
pub fn is_empty(job_dir: &Dir, folder: &str) -> bool {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let Ok(folder) = openat(job_dir, folder, flags, Mode::empty()) else { return false };
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut entries = RawDir::new(folder, &mut buffer);
    while let Some(entry) = entries.next() {
        if !entry.is_ok_and(|entry| [c".", c".."].contains(&entry.file_name())) {
            return false;
        }
    }
    true
}
