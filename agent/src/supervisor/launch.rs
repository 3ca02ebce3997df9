//! Starts the job's processes: prep, ranks, mpirun, and commands for the other nodes.

mod tasks;

use super::{
    baseline::Baseline,
    diagnose,
    environment::{self, Place, Prepared, Variables},
    job::Job,
    login,
    logs::Logs,
    mpi,
    programs::{Unstarted, find_binary},
    python,
    session::Session,
    step::Welcome,
    streams::Streams,
    wire,
};
use crate::{
    hardware::topology::{self, Core, Socket},
    process::Process,
    shell::{argv, shell},
};
use cap_std::fs::Dir;
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use ranq_proto::v1::{self, Exit, Launch, LogSource, LogStream, Peer, Terminal};
use std::{
    ffi::{OsStr, OsString},
    fs,
    io::{self, Write},
    net::SocketAddr,
    os::unix::{ffi::OsStrExt, net::UnixStream, process::CommandExt},
    path::Path,
    process::{Command, Stdio},
};
use tokio::sync::oneshot;

const EXPORTED: &str = "exported";
/// Runs prep's text, then saves its environment however it ends. One line, so that the
/// line numbers in the shell's messages are the script's own.
const PREP_FRAME: &str = r#"__ranq_env=$1 __ranq_file=$2 __ranq_text=$3; set --; trap '{ "$__ranq_env" >"$__ranq_file"; } 2>/dev/null' EXIT; eval "$__ranq_text"; { __ranq_code=$?; set +x; } 2>/dev/null; "$__ranq_env" >"$__ranq_file"; exit $__ranq_code"#;

pub struct Launcher {
    pub job: Job,
    pub logs: Logs,
    pub dir: Dir,
    own: Peer,
    peers: Vec<Peer>,
    pub prepared: Prepared,
    sockets: Vec<Socket>,
    /// An earlier task has run in these folders, and has read the login's variables.
    is_successor: bool,
}

/// Where a command is to run, and the request to send there.
pub struct Route {
    pub node: usize,
    pub exec: Vec<u8>,
}

impl Launcher {
    pub fn new(job: Job, dir: Dir, logs: Logs, own: Peer, earlier: Option<Prepared>) -> Self {
        let sockets =
            if job.assignment.ranks_per_socket > 0 { topology::sockets() } else { Vec::new() };
        Self {
            job,
            logs,
            dir,
            peers: vec![own.clone()],
            own,
            is_successor: earlier.is_some(),
            prepared: earlier.unwrap_or_default(),
            sockets,
        }
    }

    fn variables(&self, place: Place<'_>) -> Variables {
        environment::variables(&self.job, &self.own, &self.peers, &self.prepared, place)
    }

    fn cores_of(&self, rank: u32) -> &[Core] {
        match self.job.assignment.ranks_per_socket {
            0 => &[],
            _ if self.job.launch() == Launch::Leader => &[],
            each => topology::cores_of_rank(
                &self.sockets,
                each as usize,
                (rank - self.job.own_ranks().start) as usize,
            ),
        }
    }

    fn rank_variables(&self, rank: u32) -> Variables {
        self.variables(Place::Rank(rank, self.cores_of(rank)))
    }

    /// What mpirun or the leader's script gets, and whatever they start on this node.
    fn node_variables(&self) -> Variables {
        match self.job.launch() {
            Launch::Leader => self.rank_variables(self.job.own_ranks().start),
            _ => self.variables(Place::Node),
        }
    }

    fn command(
        &self,
        argv: &[impl AsRef<OsStr>],
        variables: &Variables,
        cores: &[Core],
    ) -> Command {
        let name = argv.first().map_or(OsStr::new(""), AsRef::as_ref);
        // Given a path, the standard library can spawn it, where it would otherwise fork.
        let path = variables.get("PATH").and_then(|path| find_binary(name, path));
        let mut command = Command::new(path.as_deref().map_or(name, Path::as_os_str));
        command
            .arg0(name)
            .args(argv.iter().skip(1))
            .env_clear()
            .envs(&variables.0)
            .current_dir(self.job.work());
        let (door, cpus) = (self.job.confinement.door(), cpu_set(cores));
        if door.is_some() || cpus.is_some() {
            // In this order, since entering a cgroup can reset a process's CPUs.
            let settle = move || {
                door.as_deref().map_or(Ok(()), |mut door| door.write_all(b"0"))?;
                cpus.map(|cpus| sched_setaffinity(Pid::from_raw(0), &cpus));
                Ok(())
            };
            // SAFETY: it makes two system calls and allocates nothing.
            unsafe { command.pre_exec(settle) };
        }
        command
    }

    fn spawn_logged(
        &mut self,
        argv: &[String],
        variables: &Variables,
        stdin: Stdio,
        log: (LogSource, u32),
        pmi: Option<UnixStream>,
    ) -> Result<Pid, Unstarted> {
        let cores = if log.0 == LogSource::Rank { self.cores_of(log.1) } else { &[] };
        let mut command = self.command(argv, variables, cores);
        tasks::pass_pmi(&mut command, pmi);
        let started = self.logs.pipes(log.0, log.1).and_then(|(stdout, stderr)| {
            // In a group of its own, so that a script's `kill 0` reaches no other rank, nor us.
            command.process_group(0).stdin(stdin).stdout(stdout).stderr(stderr).spawn()
        });
        started
            .map(pid_of)
            .map_err(|error| Unstarted::new(&self.job.work(), argv, variables, log.0, &error))
    }

    /// A command that a user talks to. It has a rank's variables, but not its pinning.
    pub fn start_user_command(
        &self,
        rank: u32,
        argv: &[String],
        terminal: Option<&Terminal>,
    ) -> Result<(Pid, Streams), Unstarted> {
        let variables = self.rank_variables(rank);
        let mut command = self.command(argv, &variables, &[]);
        let streams = match terminal {
            Some(terminal) => Streams::terminal_for(&mut command, terminal),
            None => Streams::pipes_to(&mut command),
        };
        let streams = streams.map_err(|error| Unstarted {
            exit: Exit::with_code(126),
            detail: format!("could not be given its input and output: {error}"),
        })?;
        let started = command.spawn().map(|child| (pid_of(child), streams));
        started.map_err(|error| {
            Unstarted::new(&self.job.work(), argv, &variables, LogSource::Rank, &error)
        })
    }

    /// `None` if the job needs no login, or its shell cannot be started, as its command will show.
    pub fn start_login(&self) -> Option<Pid> {
        if self.is_successor || !login::is_needed(&self.job) {
            return None;
        }
        let argv = login::argv(&self.job, &self.job.run_file(EXPORTED));
        let mut command = self.command(&argv, &self.variables(Place::Login), &[]);
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command.spawn().ok().map(pid_of)
    }

    /// False if the shell saved nothing.
    pub fn after_login(&mut self) -> bool {
        let Some(saved) = self.take_saved() else { return false };
        self.prepared.login = login::changes(saved, &self.variables(Place::Login));
        true
    }

    fn take_saved(&self) -> Option<Variables> {
        let saved = fs::read(self.job.run_file(EXPORTED)).ok().filter(|it| !it.is_empty())?;
        let _ = fs::remove_file(self.job.run_file(EXPORTED));
        Some(Variables::parse(wire::split(&saved)))
    }

    pub fn start_prep(&mut self, prep: &v1::Command) -> Result<Pid, Unstarted> {
        let file = |name| self.job.run_file(name).to_string_lossy().into_owned();
        let argv = match prep.argv.is_empty() {
            true => vec![
                shell().into(),
                "-c".into(),
                PREP_FRAME.into(),
                "prep".into(),
                file("ranq-env"),
                file(EXPORTED),
                prep.script.clone(),
            ],
            false => argv(prep),
        };
        let log = (LogSource::Prep, self.job.assignment.node_rank);
        self.spawn_logged(&argv, &self.variables(Place::Prep), Stdio::null(), log, None)
    }

    pub fn after_prep(&mut self) -> io::Result<()> {
        if self.is_successor {
            return Ok(());
        }
        if let Some(saved) = self.take_saved() {
            let before = self.variables(Place::Prep);
            // `module purge` unsets what the login had loaded.
            self.prepared.login.0.retain(|name, _| saved.0.contains_key(name));
            self.prepared.exported = saved.changes_since(&before);
        }
        self.prepared.has_stand_ins =
            python::link_stand_ins(&self.job, &self.variables(Place::Prep));
        Baseline::take(&self.dir)
    }

    /// A job on one node is sent no peers, and one that needs no relay only the first.
    pub fn meet(&mut self, peers: Vec<Peer>) {
        if peers.len() == self.job.members().len()
            || (self.job.launch() == Launch::Ranks && !peers.is_empty())
        {
            self.peers = peers;
        }
    }

    pub fn master_port(&self) -> u16 {
        self.peers.first().map_or(0, |first| first.master_port as u16)
    }

    pub fn warning(&self) -> Option<String> {
        let (ranks, first) = (self.job.world_size(), self.job.own_ranks().start);
        if self.job.launch() != Launch::Ranks || ranks < 2 || self.job.node_rank() > 0 {
            return None;
        }
        let variables = self.rank_variables(first);
        let program = diagnose::mpi_program(
            &self.job.argv_of(first),
            &self.job.work(),
            variables.get("PATH")?,
        )?;
        Some(format!(
            "{program} uses MPI, but runs here as {ranks} separate programs; to join them, set `launch: mpi`"
        ))
    }

    pub fn start_rank(&mut self, rank: u32, welcome: Welcome) -> Result<Pid, Unstarted> {
        let mut variables = self.rank_variables(rank);
        if welcome.pmi.is_some() {
            mpi::set_rank_variables(&mut variables, &self.job, rank);
        }
        variables.0.extend(welcome.variables.0);
        let (argv, log) = (self.job.argv_of(rank), (LogSource::Rank, rank));
        self.spawn_logged(&argv, &variables, Stdio::null(), log, welcome.pmi)
    }

    /// Returns its stdin too, to be held open: MPICH can die of SIGPIPE while passing on the end of it.
    pub fn start_mpirun(&mut self) -> Result<(Pid, Option<io::PipeWriter>), Unstarted> {
        let (stdin, held) = io::pipe()
            .map_or((Stdio::null(), None), |(reader, writer)| (reader.into(), Some(writer)));
        let argv = mpi::launcher_argv(&self.job);
        Ok((
            self.spawn_logged(
                &argv,
                &self.node_variables(),
                stdin,
                (LogSource::Launcher, 0),
                None,
            )?,
            held,
        ))
    }

    /// The answer to the wrapper of a rank that mpirun has started here.
    pub fn admit_rank(&mut self, rank: u32, wrapper: Process) -> io::Result<(u8, Vec<u8>)> {
        if !self.job.own_ranks().contains(&rank) {
            let home = (0..self.peers.len())
                .find(|&node| self.job.assignment.ranks_of(node).contains(&rank))
                .map(|node| &self.peers[node]);
            return match home.filter(|home| home.machine == self.own.machine) {
                Some(home) => Ok((wire::REDIRECT, home.job_dir.clone().into())),
                None => Err(io::Error::other(format!(
                    "mpirun put rank {rank} on {}, where it does not belong; leave the mapping of ranks to ranq",
                    self.job.me().name
                ))),
            };
        }
        let mut paths = vec![self.job.work()];
        for stderr in [false, true] {
            let stream = LogStream::new(LogSource::Rank, rank, stderr);
            paths.push(self.job.run_file(&stream.to_string()));
            self.logs.fifo(stream, &paths[paths.len() - 1])?;
        }
        cpu_set(self.cores_of(rank))
            .map(|cpus| sched_setaffinity(Pid::from_raw(wrapper.pid), &cpus));
        let argv = self.job.argv_of(rank);
        let paths = paths.into_iter().map(|path| path.into_os_string().into_encoded_bytes());
        let words = [argv.len().to_string()].into_iter().chain(argv).map(String::into_bytes);
        Ok((wire::START, wire::join(paths.chain(words).chain(self.rank_variables(rank).items()))))
    }

    /// `None` if the host is not one of the job's.
    pub fn route(&self, host: &str, command: &[u8], variables: Variables) -> Option<Route> {
        let (members, is_for_mpirun) = (self.job.members(), !variables.0.is_empty());
        let by_name = members.iter().position(|member| member.name == host);
        let by_address = || members.iter().position(|member| member.address == host);
        let by_host_name = || {
            let mut ours_first = [self.job.node_rank()].into_iter().chain(0..self.peers.len());
            ours_first.find(|&node| self.peers.get(node).is_some_and(|peer| peer.host_name == host))
        };
        // mpirun goes by host files, in which a node's name may be another's address.
        let node = mpi::node_in_host_files(&self.job, host)
            .filter(|_| is_for_mpirun)
            .or(by_name)
            .or((host == "localhost").then(|| self.job.node_rank()))
            .or_else(by_address)
            .or_else(|| mpi::node_in_host_files(&self.job, host))
            .or_else(by_host_name)?;
        let peer = self.peers.get(node)?;
        let moved =
            |text: &[u8]| replace(&self.at_full_path(text), &self.own.job_dir, &peer.job_dir);
        let changes = variables.changes_since(&self.node_variables());
        let exec = wire::join(
            [host.into(), moved(command)]
                .into_iter()
                .chain(changes.items().map(|item| moved(&item))),
        );
        Some(Route { node, exec })
    }

    /// Paths in the job's folder mean the same place in another node's, which has no link to it.
    fn at_full_path(&self, text: &[u8]) -> Vec<u8> {
        replace(text, &self.job.short_dir.to_string_lossy(), &self.own.job_dir)
    }

    /// With the node's name. `None` for this node.
    pub fn address_of(&self, node: usize) -> Option<(String, SocketAddr)> {
        let member = self.job.members().get(node).filter(|_| node != self.job.node_rank())?;
        let port = self.peers.get(node).map_or(0, |peer| peer.relay_port as u16);
        Some((member.name.clone(), SocketAddr::new(member.address.parse().ok()?, port)))
    }

    /// With no command, the shell reads one from stdin.
    pub fn start_session(
        &self,
        script: OsString,
        changes: Variables,
    ) -> io::Result<(Session, oneshot::Sender<Exit>)> {
        let mut variables = self.node_variables();
        variables.0.extend(changes.0);
        // A launcher that was started this way must not start itself on the other nodes.
        variables.set("RANQ_IS_REMOTE", 1);
        let argv = [OsStr::new(shell()), OsStr::new("-c"), &script];
        let mut command = self.command(
            &argv[..if script.as_bytes().is_empty() { 1 } else { 3 }],
            &variables,
            &[],
        );
        let streams = Streams::pipes_to(&mut command)?;
        Ok(Session::of(pid_of(command.spawn()?), Some(streams)))
    }
}

fn pid_of(child: std::process::Child) -> Pid {
    Pid::from_raw(child.id() as i32)
}

/// `None` for no pinning.
fn cpu_set(cores: &[Core]) -> Option<CpuSet> {
    let mut set = CpuSet::new();
    cores.iter().flatten().try_for_each(|&cpu| set.set(cpu)).ok()?;
    (!cores.is_empty()).then_some(set)
}

fn replace(mut text: &[u8], from: &str, to: &str) -> Vec<u8> {
    let (from, to) = (from.as_bytes(), to.as_bytes());
    let mut replaced = Vec::with_capacity(text.len());
    while let Some(at) = text.windows(from.len().max(1)).position(|window| window == from) {
        replaced.extend([&text[..at], to].concat());
        text = &text[at + from.len()..];
    }
    [&replaced, text].concat()
}
