//! Brings faults about, several at a time, and ends each when its time is up.

use super::{
    fault::{Card, Fault, Kind, Length},
    ledger::{Ledger, TaskId, Uptime, now},
    load::Load,
    site::{Daemon, NODES, Site},
};
use crate::support::Started;
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};
use std::fs;

/// So that a gang has somewhere to go.
const MOST_NODES_HELD: usize = NODES - 2;
/// In which an attempt that was not paused would write beside its retry.
const BESIDE_RETRY_SECONDS: f64 = 1.0;

struct Lasting {
    /// Its place among the faults.
    index: usize,
    ends_at: Uptime,
    until_retried: Option<TaskId>,
    /// The fault lasts for as long as this runs.
    flood: Option<Started>,
}

pub struct Injector {
    pub faults: Vec<Fault>,
    /// Drawn, and waiting for something to strike.
    pub waiting: Vec<Card>,
    lasting: Vec<Lasting>,
    random: fastrand::Rng,
}

impl Kind {
    /// Whether the two cannot strike one place together.
    fn excludes(self, other: Self) -> bool {
        let part = |kind| match kind {
            Self::SchedulerFrozen => Self::SchedulerKilled,
            Self::UserFillsDisk => Self::SchedulerDiskFull,
            Self::AgentFrozen => Self::AgentKilled,
            Self::ClientFrozen => Self::ClientKilled,
            other => other,
        };
        part(self) == part(other) || [self, other].contains(&Self::NodeWiped)
    }
}

impl Injector {
    pub fn new(random: fastrand::Rng) -> Self {
        Self { faults: Vec::new(), waiting: Vec::new(), lasting: Vec::new(), random }
    }

    pub fn is_calm(&self) -> bool {
        self.waiting.is_empty() && self.lasting.is_empty()
    }

    pub fn advance(&mut self, site: &mut Site, load: &Load, ledger: &Ledger) {
        let now = now();
        for mut lasting in std::mem::take(&mut self.lasting) {
            let retry =
                lasting.until_retried.and_then(|task| ledger.tasks[&task].range(2..).next());
            let retried_at = retry.map_or(f64::INFINITY, |(_, retry)| retry.first_at);
            let is_flooding = lasting.flood.as_mut().is_some_and(Started::is_running);
            if is_flooding || now < lasting.ends_at.min(retried_at + BESIDE_RETRY_SECONDS) {
                self.lasting.push(lasting);
            } else {
                if let Some(flood) = lasting.flood {
                    flood.finish().ok();
                }
                end(&mut self.faults[lasting.index], site, load);
            }
        }
        for card in std::mem::take(&mut self.waiting) {
            if self.try_to_strike(card, site, load, ledger).is_none() {
                self.waiting.push(card);
            }
        }
    }

    fn try_to_strike(
        &mut self,
        (kind, length): Card,
        site: &mut Site,
        load: &Load,
        ledger: &Ledger,
    ) -> Option<()> {
        let mut places = self.places(kind, length, load, ledger);
        places.retain(|&(place, _)| {
            let mut others = self.lasting.iter().map(|lasting| &self.faults[lasting.index]);
            !others.any(|other| other.place == place && other.kind.excludes(kind))
        });
        let (place, until_retried) = self.random.choice(places)?;
        let mut fault =
            Fault { kind, length, place, pid: 0, attempt: None, from: now(), until: f64::INFINITY };
        self.strike(&mut fault, site, load)?;
        let seconds = length.seconds(&mut self.random);
        let (ends_at, flood) =
            (now() + seconds, (kind == Kind::UserFillsDisk).then(|| site.start_flood(seconds)));
        self.lasting.push(Lasting { index: self.faults.len(), ends_at, until_retried, flood });
        self.faults.push(fault);
        Some(())
    }

    /// Each with the task whose retry would end the fault.
    fn places(
        &self,
        kind: Kind,
        length: Length,
        load: &Load,
        ledger: &Ledger,
    ) -> Vec<(Daemon, Option<TaskId>)> {
        use Kind::*;
        if let SchedulerKilled | SchedulerFrozen | SchedulerDiskFull | UserFillsDisk
        | ClientKilled | ClientFrozen = kind
        {
            return vec![(Daemon::Scheduler, None)];
        } else if length != Length::UntilRetried {
            return (0..NODES).map(|node| (Daemon::Agent(node), None)).collect();
        }
        let held: Vec<_> = self.lasting.iter().filter_map(|it| it.until_retried).collect();
        let writing = |task| {
            let (&number, attempt) = ledger.tasks.get(&task)?.last_key_value()?;
            let is_free = held.len() < MOST_NODES_HELD && !held.contains(&task);
            (is_free && number == 1 && now() - attempt.last_at < 1.0)
                .then(|| attempt.nodes.iter().map(move |&node| (Daemon::Agent(node), Some(task))))
        };
        load.long_tasks().filter_map(writing).flatten().collect()
    }

    /// `None` if there is nothing to strike just now.
    fn strike(&mut self, fault: &mut Fault, site: &mut Site, load: &Load) -> Option<()> {
        use Kind::*;
        let is_kill =
            matches!(fault.kind, SchedulerKilled | AgentKilled | SupervisorKilled | ClientKilled);
        let signal = if is_kill { SIGKILL } else { SIGSTOP };
        match (fault.kind, fault.place) {
            (SchedulerKilled | SchedulerFrozen | AgentKilled | AgentFrozen, daemon) => {
                site.is_up(daemon).then(|| site.process(daemon))?.signal(signal);
                site.kept_down.insert(daemon);
            }
            (SchedulerDiskFull | NodeDiskFull, daemon) => site.fill_disk(daemon),
            (UserFillsDisk, _) => {}
            (ClientKilled | ClientFrozen, _) => {
                let client = load.transfer_client().filter(|_| load.is_in_mid_transfer())?;
                client.signal(signal);
                fault.pid = client.pid();
            }
            (SupervisorKilled | SupervisorFrozen, Daemon::Agent(node)) => {
                let pids = site.cluster.processes_on(node).into_iter();
                let found: Vec<_> = pids.filter_map(|pid| Some((pid, supervised(pid)?))).collect();
                let (pid, attempt) = self.random.choice(found)?;
                site.cluster.signal_on(node, pid, signal);
                (fault.pid, fault.attempt) = (pid, Some(attempt));
            }
            (Partition, Daemon::Agent(node)) => {
                let chain = |hook, side| {
                    format!(
                        "chain {hook} {{ type filter hook {hook} priority 0; {side} eth0 drop; }}\n"
                    )
                };
                let (deaf, mute) = (chain("input", "iifname"), chain("postrouting", "oifname"));
                let chains = self.random.choice([deaf.clone() + &mute, deaf, mute])?;
                site.cluster.on_host(node, &format!("nft 'table inet cut {{ {chains} }}'"));
            }
            (NodeWiped, daemon @ Daemon::Agent(node)) => {
                site.kept_down.insert(daemon);
                site.cluster.destroy_host(node);
            }
            (_, Daemon::Scheduler) => unreachable!("{fault:?}"),
        }
        Some(())
    }
}

fn end(fault: &mut Fault, site: &mut Site, load: &Load) {
    use Kind::*;
    match (fault.kind, fault.place) {
        (SchedulerKilled | SchedulerFrozen | AgentKilled | AgentFrozen, daemon) => {
            if site.is_up(daemon) {
                site.process(daemon).signal(SIGCONT);
            }
            site.kept_down.remove(&daemon);
        }
        (SchedulerDiskFull | UserFillsDisk | NodeDiskFull, daemon) => site.free_disk(daemon),
        (ClientFrozen, _) => load.transfer_client().iter().for_each(|it| it.signal(SIGCONT)),
        (SupervisorFrozen, Daemon::Agent(node)) => site.cluster.signal_on(node, fault.pid, SIGCONT),
        (Partition, Daemon::Agent(node)) => {
            site.cluster.on_host(node, "nft delete table inet cut");
        }
        (NodeWiped, daemon @ Daemon::Agent(node)) => {
            site.cluster.replace_host(node);
            site.equip(node);
            site.kept_down.remove(&daemon);
        }
        _ => {}
    }
    fault.until = now();
}

/// The attempt, if the process is a supervisor.
fn supervised(pid: u32) -> Option<(TaskId, u32)> {
    let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}")).ok();
    let line = read("cmdline").filter(|_| read("comm").as_deref() == Some("ranq-supervisor\n"))?;
    // One in a container is named by its arguments, and any other by its log.
    let log = fs::read_link(format!("/proc/{pid}/fd/2")).ok()?;
    let named = line.split_once("\0supervise\0").filter(|(_, rest)| !rest.is_empty());
    let (_, id) = named.or(log.to_str()?.split_once("/records/"))?;
    let mut id = id.split(['.', '/', '\0']);
    Some(((id.next()?.parse().ok()?, id.next()?.parse().ok()?), id.next()?.parse().ok()?))
}
