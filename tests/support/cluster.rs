mod disk;
mod outages;

pub use disk::own_disk;

use super::{
    Devices, RANQ, Ran, Sandbox, Started, is_warm_supervisor,
    network::{Host, SCHEDULER_ADDRESS},
    wait_for, wait_until,
};
use nix::sys::signal::Signal;
use ranq_proto::Token;
use serde_json::Value;
use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    ops::Deref,
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
    time::{Duration, Instant},
};

/// The profile of the user `admin`.
pub const ADMIN: &str = "scheduler/admin.yaml";

#[derive(Default)]
pub struct Builder {
    /// Shell text for each host, before its agent starts.
    pub host_setup: &'static str,
    pub scheduler: Vec<String>,
    pub agents: Vec<String>,
    pub on_hosts: bool,
    /// Even when the suite runs against PostgreSQL.
    pub on_sqlite: bool,
    /// The nodes' pool, if not `default`.
    pub pool: Option<&'static str>,
    pub each_agent: BTreeMap<usize, Vec<String>>,
    /// Another build of ranq, for the agents on hosts.
    pub agent_program: Option<String>,
    /// The agents get a harmless `--reboot-command`.
    pub may_reboot: bool,
}

/// Its nodes are `n0`, `n1` and so on, each with 8 CPUs.
pub struct Cluster {
    scheduler: Option<Started>,
    agents: BTreeMap<usize, Started>,
    listen: String,
    flags: Builder,
    hub: Option<Host>,
    /// Where the scheduler runs, if it has a disk of its own and there are no hosts.
    scheduler_host: Option<Host>,
    hosts: Vec<Host>,
    sandbox: Sandbox,
}

impl Deref for Cluster {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Builder {
    pub fn on_hosts() -> Self {
        Self { on_hosts: true, ..Self::default() }
    }

    pub fn on_sqlite() -> Self {
        Self { on_sqlite: true, ..Self::default() }
    }

    pub fn scheduler(self, flags: &[&str]) -> Self {
        Self { scheduler: flags.iter().map(|flag| flag.to_string()).collect(), ..self }
    }

    pub fn agents(self, flags: &[&str]) -> Self {
        Self { agents: flags.iter().map(|flag| flag.to_string()).collect(), ..self }
    }

    /// One set for each node.
    pub fn devices(self, devices: &[Devices]) -> Self {
        let flags =
            |devices: &Devices| [devices.flags(), vec!["--check-interval=200ms".into()]].concat();
        Self { each_agent: devices.iter().map(flags).enumerate().collect(), ..self }
    }

    pub fn start(mut self, nodes: usize) -> Cluster {
        if super::postgres::is_there()
            && !self.on_sqlite
            && !self.scheduler.iter().any(|flag| flag == "--database")
        {
            self.scheduler.extend(["--database".into(), super::postgres::new_database()]);
        }
        // An address of its own, so that no other test takes the port during a restart.
        static CLUSTERS: AtomicU32 = AtomicU32::new(0);
        let unique = (std::process::id() % 251 + 1) << 16
            | (CLUSTERS.fetch_add(1, Ordering::Relaxed) % 256) << 8;
        let loopback = Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() | unique).to_string();
        let listen = format!("{}:0", if self.on_hosts { SCHEDULER_ADDRESS } else { &loopback });
        let (sandbox, hub) = (Sandbox::new(), self.on_hosts.then(Host::hub));
        let hosts = hub
            .iter()
            .flat_map(|hub| {
                (0..nodes).map(|index| hub.attach(&sandbox, &format!("n{index}"), index))
            })
            .collect();
        let mut cluster = Cluster {
            scheduler: None,
            agents: BTreeMap::new(),
            listen,
            flags: self,
            hub,
            scheduler_host: None,
            hosts,
            sandbox,
        };
        for host in &cluster.hosts {
            host.shell(&cluster, cluster.flags.host_setup);
        }
        cluster.start_scheduler();
        cluster.listen = cluster.admin_token().addresses.remove(0);
        let pool = cluster.flags.pool.inspect(|pool| {
            cluster
                .ranq(&["pool", "apply", &cluster.write("pool.yaml", format!("name: {pool}"))])
                .ok();
        });
        cluster.write(
            "join-token",
            cluster.ranq(&["token", "create", "--pool", pool.unwrap_or("default")]).ok(),
        );
        (0..nodes).for_each(|index| cluster.start_agent(index));
        (0..nodes).for_each(|index| drop(cluster.wait_node(index, "ready")));
        cluster
    }
}

impl Cluster {
    pub fn new(nodes: usize) -> Self {
        Builder::default().start(nodes)
    }

    pub fn admin_token(&self) -> Token {
        self.read(ADMIN).split_whitespace().last().unwrap().parse().unwrap()
    }

    fn command_on(&self, host: Option<&Host>) -> Command {
        host.map_or_else(|| self.command(RANQ), |host| host.command(self, RANQ))
    }

    /// The client, with the profile in this file.
    pub fn client(&self, profile: &str, args: &[&str]) -> Command {
        let mut command = self.command_on(self.hub.as_ref());
        command.env("RANQ_CONFIG", self.path(profile)).args(args);
        command
    }

    pub fn start(&self, args: &[&str]) -> Started {
        Started::new(&mut self.client(ADMIN, args))
    }

    #[track_caller]
    pub fn ranq(&self, args: &[&str]) -> Ran {
        self.start(args).finish()
    }

    /// For a user made by `add_user`.
    #[track_caller]
    pub fn ranq_as(&self, user: &str, args: &[&str]) -> Ran {
        Started::new(&mut self.client(user, args)).finish()
    }

    pub fn add_user(&self, name: &str) -> String {
        let token = self.ranq(&["user", "add", name]).ok().trim().to_owned();
        self.ranq_as(name, &["login", &token]).ok();
        token
    }

    /// `name` may have flags after it.
    pub fn set_secret(&self, user: &str, name: &str, value: &str) -> Ran {
        let (mut command, input) =
            (self.client(user, &["secret", "set"]), tempfile::tempfile().unwrap());
        std::os::unix::fs::FileExt::write_all_at(&input, value.as_bytes(), 0).unwrap();
        Started::with_stdin(command.args(name.split(' ')), input.into()).finish()
    }

    #[track_caller]
    pub fn files(&self, job: &str) -> Vec<String> {
        super::paths_in(self.ranq(&["files", job, "--json"]).json())
    }

    /// `flags` are split at spaces.
    fn with_script<'a>(verb: &'a str, flags: &'a str, script: &'a str) -> Vec<&'a str> {
        [verb].into_iter().chain(flags.split_whitespace()).chain(["--command", script]).collect()
    }

    #[track_caller]
    pub fn run(&self, flags: &str, script: &str) -> Ran {
        self.ranq(&Self::with_script("run", flags, script))
    }

    /// Returns the job's id.
    #[track_caller]
    pub fn submit(&self, flags: &str, script: &str) -> String {
        self.ranq(&Self::with_script("submit", flags, script)).ok().trim().to_owned()
    }

    #[track_caller]
    pub fn show(&self, job: &str) -> Value {
        self.ranq(&["show", job, "--json"]).json()
    }

    /// Returns the job's stdout once it has this many lines.
    #[track_caller]
    pub fn wait_lines(&self, job: &str, lines: usize) -> String {
        wait_for("the job's log", || {
            Some(self.ranq(&["logs", job]).ok()).filter(|log| log.lines().count() >= lines)
        })
    }

    #[track_caller]
    pub fn wait_node(&self, index: usize, state: &str) -> Value {
        let name = format!("n{index}");
        wait_for(&format!("{name} to be {state}"), || {
            let nodes = self.ranq(&["nodes", "--json"]).json();
            nodes
                .as_array()?
                .iter()
                .find(|node| node["name"] == name && node["state"] == state)
                .cloned()
        })
    }

    pub fn start_scheduler(&mut self) {
        self.spawn_scheduler();
        wait_until("the scheduler", || self.ranq(&["pools"]).code == 0);
    }

    /// It may not be listening yet.
    pub fn spawn_scheduler(&mut self) {
        let mut command = self.command_on(self.scheduler_host.as_ref().or(self.hub.as_ref()));
        command.args([
            "scheduler",
            "run",
            "--state",
            &self.at("scheduler"),
            "--listen",
            &self.listen,
        ]);
        self.scheduler = Some(Started::new(command.args(&self.flags.scheduler)));
    }

    /// For its next start.
    pub fn listen_on(&mut self, address: &str) {
        self.listen = address.into();
    }

    /// For its next start.
    pub fn scheduler_flags(&mut self) -> &mut Vec<String> {
        &mut self.flags.scheduler
    }

    pub fn scheduler(&self) -> &Started {
        self.scheduler.as_ref().unwrap()
    }

    pub fn stop_scheduler(&mut self, signal: Signal) -> Ran {
        self.scheduler().signal(signal);
        let ran = self.scheduler.take().unwrap().finish();
        assert_nothing_impossible(&ran.stderr);
        ran
    }

    /// An agent with no flag but its state folder, on host `index` if there are hosts.
    pub fn agent_command(&self, index: usize, state: &str) -> Command {
        let mut command = match &self.flags.agent_program {
            Some(program) => self.host_command(index, program),
            None => self.command_on(self.hosts.get(index)),
        };
        // The folders of an agent's PATH stay in its jobs' sight, even beneath their own /tmp.
        if let Some(parts) = std::env::var("RANQ_TEST_PARTS").ok().filter(|_| self.flags.on_hosts) {
            let path = std::env::var("PATH").unwrap();
            command.env(
                "PATH",
                format!("{}:{path}:{parts}:{}", self.at("programs"), super::in_project("")),
            );
        }
        command.args(["agent", "run", "--state", state]);
        command
    }

    pub fn start_agent(&mut self, index: usize) {
        self.start_agent_with(index, &[]);
    }

    pub fn start_agent_with(&mut self, index: usize, variables: &[(&str, String)]) {
        let name = format!("n{index}");
        let mut command = self.agent_command(
            index,
            &if self.flags.on_hosts { "/srv/ranq".into() } else { self.at(&name) },
        );
        command
            .args(["--token-file", &self.at("join-token"), "--cpus", "8"])
            .args(&self.flags.agents);
        command.args(self.flags.each_agent.get(&index).into_iter().flatten());
        command
            .args(self.flags.may_reboot.then(|| self.harmless_reboot(&name)).into_iter().flatten());
        if !self.flags.on_hosts {
            let address = format!("{}.{}", self.listen.rsplit_once('.').unwrap().0, index + 2);
            command.args([
                "--name",
                &name,
                "--address",
                &address,
                "--run-as",
                &nix::unistd::geteuid().to_string(),
            ]);
        }
        self.agents.insert(index, Started::new(command.envs(variables.iter().cloned())));
    }

    pub fn take_agent(&mut self, index: usize) -> Started {
        self.agents.remove(&index).unwrap()
    }

    pub fn kill_agent(&mut self, index: usize) {
        let agent = self.take_agent(index);
        agent.signal(Signal::SIGKILL);
        agent.finish();
    }

    pub fn host_command(&self, index: usize, program: &str) -> Command {
        self.hosts[index].command(self, program)
    }

    pub fn hub_command(&self, program: &str) -> Command {
        self.hub.as_ref().unwrap().command(self, program)
    }

    /// As root.
    #[track_caller]
    pub fn on_host(&self, index: usize, script: &str) -> String {
        self.hosts[index].shell(self, script)
    }

    #[track_caller]
    pub fn on_hub(&self, script: &str) -> String {
        self.hub.as_ref().unwrap().shell(self, script)
    }

    /// Whether the daemons, their GPU probes and their warm supervisors are all that runs.
    pub fn is_quiet(&self) -> bool {
        let is_probe = |pid: &i32| {
            std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| line.contains("probe-gpus"))
        };
        self.processes().iter().filter(|pid| !is_probe(pid) && !is_warm_supervisor(pid)).count()
            <= self.agents.len() + usize::from(self.scheduler.is_some())
    }
}

/// The scheduler logs such a bug and goes on, so no test would notice it otherwise.
fn assert_nothing_impossible(log: &str) {
    assert_eq!(log.lines().find(|line| line.contains("refused an impossible change")), None);
}

impl Drop for Cluster {
    /// Lets the agents remove their jobs' cgroups, which the sandbox could not.
    fn drop(&mut self) {
        if self.scheduler.is_some() && !self.is_quiet() {
            let active: Value =
                serde_json::from_str(&self.ranq(&["jobs", "--active", "--json"]).stdout)
                    .unwrap_or_default();
            for job in active.as_array().into_iter().flatten() {
                self.ranq(&["cancel", &job["id"].to_string()]);
            }
            let started = Instant::now();
            let are_gone = || {
                let records = |index: &usize| {
                    self.flags.on_hosts && self.on_host(*index, "cd /srv/ranq/records || exit 0; for it in *.*; do [ ! -d $it -o -e $it/kept-until ] || echo $it; done").is_empty()
                };
                self.agents.keys().all(records)
            };
            wait_until("the jobs to end", || {
                self.is_quiet() || are_gone() || started.elapsed() > Duration::from_secs(20)
            });
        }
        if let Some(scheduler) = self.scheduler.as_ref().filter(|_| !std::thread::panicking()) {
            assert_nothing_impossible(&scheduler.stderr());
        }
    }
}
