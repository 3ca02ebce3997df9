//! The cluster under test, whose daemons are started again as systemd would.

use crate::{containers::Rig, servers::Server, support::*};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::Write,
    time::{Duration, Instant},
};

pub const NODES: usize = 4;
pub const LEASE: Duration = Duration::from_secs(4);
pub const AGENT_STATE: &str = "/srv/ranq";
const DISK: &str = "size=1G";
const FLOODER: &str = "flooder";
const RESTART_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Daemon {
    Scheduler,
    Agent(usize),
}

pub struct Site {
    pub cluster: Cluster,
    _server: Server,
    /// Not to be started again yet.
    pub kept_down: BTreeSet<Daemon>,
    ended_at: BTreeMap<Daemon, Instant>,
}

impl Daemon {
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Scheduler].into_iter().chain((0..NODES).map(Self::Agent))
    }
}

impl Site {
    pub fn new(agent_program: Option<String>) -> Self {
        let mut cluster = Builder { agent_program, ..Rig::hosts() }
            .scheduler(&[&format!("--lease={}s", LEASE.as_secs())])
            .agents(&["--check-interval=1s"])
            .start(NODES);
        cluster.link_program(&part("rclone/bin/rclone"));
        cluster.stop_scheduler(nix::sys::signal::SIGTERM);
        (0..NODES).for_each(|node| cluster.kill_agent(node));
        cluster.on_hub(&own_disk(&cluster.at("scheduler"), DISK));
        cluster.start_scheduler();
        cluster.add_user(FLOODER);
        let _server = Server::s3(&cluster);
        let mut site =
            Self { cluster, _server, kept_down: BTreeSet::new(), ended_at: BTreeMap::new() };
        for node in 0..NODES {
            site.equip(node);
            site.cluster.start_agent(node);
        }
        site
    }

    pub fn equip(&self, node: usize) {
        let image = format!("podman import {} localhost/tiny", part("images/tiny.tar"));
        self.cluster.on_host(node, &format!("{}; {image}", own_disk(AGENT_STATE, DISK)));
    }

    pub fn is_up(&self, daemon: Daemon) -> bool {
        !self.ended_at.contains_key(&daemon)
    }

    pub fn process(&self, daemon: Daemon) -> &Started {
        match daemon {
            Daemon::Scheduler => self.cluster.scheduler(),
            Daemon::Agent(node) => self.cluster.agent(node),
        }
    }

    /// Returns those that have ended by themselves since the last call.
    pub fn restart_daemons(&mut self) -> Vec<(Daemon, Ran)> {
        let mut ended = Vec::new();
        for daemon in Daemon::all() {
            let ran = match daemon {
                Daemon::Scheduler => self.cluster.ended_scheduler(),
                Daemon::Agent(node) => self.cluster.ended_agent(node),
            };
            if let Some(ran) = ran {
                self.keep_log(daemon, &ran.stderr);
                self.ended_at.insert(daemon, Instant::now());
                ended.extend((!self.kept_down.contains(&daemon)).then_some((daemon, ran)));
            }
            let is_due = self.ended_at.get(&daemon).is_some_and(|at| at.elapsed() > RESTART_AFTER);
            if is_due && !self.kept_down.contains(&daemon) {
                self.ended_at.remove(&daemon);
                match daemon {
                    Daemon::Scheduler => self.cluster.spawn_scheduler(),
                    Daemon::Agent(node) => self.cluster.start_agent(node),
                }
            }
        }
        ended
    }

    /// As root, on the daemon's host.
    fn shell(&self, daemon: Daemon, script: impl Fn(&str) -> String) {
        match daemon {
            Daemon::Scheduler => self.cluster.on_hub(&script(&self.cluster.at("scheduler"))),
            Daemon::Agent(node) => self.cluster.on_host(node, &script(AGENT_STATE)),
        };
    }

    /// So that there is little to write before it is full.
    fn shrink_disk(&self, daemon: Daemon) {
        self.shell(daemon, |disk| {
            format!(
                "mount -o remount,size=$(($(df -m --output=used {disk} | tail -1) + 50))M {disk}"
            )
        });
    }

    pub fn fill_disk(&self, daemon: Daemon) {
        self.shrink_disk(daemon);
        self.shell(daemon, |disk| {
            format!("cat /dev/zero 2>&1 >{disk}/filler | grep -q 'No space'")
        });
    }

    /// A user prints more than the scheduler's disk holds. The process ends once that job has
    /// waited for these seconds, and has been cancelled and removed.
    pub fn start_flood(&self, seconds: f64) -> Started {
        self.shrink_disk(Daemon::Scheduler);
        let mut script = self.cluster.hub_command("sh");
        script.arg(in_project("tests/parts/fill-scheduler.sh")).args([RANQ, &seconds.to_string()]);
        Started::new(script.env("RANQ_CONFIG", self.cluster.path(FLOODER)))
    }

    pub fn free_disk(&self, daemon: Daemon) {
        self.shell(daemon, |disk| format!("mount -o remount,{DISK} {disk}; rm -f {disk}/filler"));
    }

    fn keep_log(&self, daemon: Daemon, log: &str) {
        let path = self.cluster.path(&format!("ledger/{daemon:?}.log"));
        let mut file = fs::File::options().append(true).create(true).open(path).unwrap();
        file.write_all(log.as_bytes()).unwrap();
    }

    /// Copies the ledger and the daemons' logs to a folder that outlasts the test.
    pub fn keep_evidence(&self) -> String {
        for daemon in Daemon::all().filter(|&daemon| self.is_up(daemon)) {
            self.keep_log(daemon, &self.process(daemon).stderr());
        }
        let keep = "to=$(mktemp -dt ranq-faults-XXXXXX); cp ledger/* $to; chmod a+rx $to; echo $to";
        self.cluster.on_hub(keep).trim().to_owned()
    }
}
