//! The supervisor's decisions. Events change its state; `advance` then does whatever that state calls for.

use super::{
    LOGS,
    control::{Control, Heard},
    diagnose,
    environment::Variables,
    gang_tls::GangTls,
    job::Job,
    launch::{Launcher, Route, Unstarted},
    launch_socket,
    logs::Logs,
    mpi,
    pause::JobClock,
    ports::{self, ReservedPort},
    protocol::Order,
    remote::{self, Session},
    stop::{Stopping, whole_job},
};
use crate::{
    clock::{boot_ms, unix_ms},
    process::Process,
    shell::exit_of,
};
use anyhow::{Context, Result, ensure};
use nix::{sys::signal::Signal, unistd::Pid};
use ranq_proto::v1::{
    Exit, Failure, FailureKind, Goal, Launch, LogSource, Peer, Phase, RankExit, Report,
};
use rustix::process::{WaitOptions, wait};
use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    io,
    os::unix::process::ExitStatusExt,
    time::Duration,
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot},
    task::spawn_local,
};

/// After a clean end, for the likes of `> >(tee log)` to finish writing.
const LINGER_MS: u64 = 500;
/// For killed processes to die, before they are left to the agent.
const KILL_PATIENCE_MS: u64 = 10_000;
const POLL_MS: u64 = 10;
/// Timers stand still in suspend, and the lease does not.
const LONGEST_SLEEP_MS: u64 = 1_000;

/// Served only while the job may start processes.
pub enum Request {
    Route {
        host: String,
        command: Vec<u8>,
        variables: Variables,
        reply: oneshot::Sender<Option<Route>>,
    },
    Exec {
        command: OsString,
        variables: Variables,
        reply: oneshot::Sender<io::Result<Session>>,
    },
    Rank {
        rank: u32,
        wrapper: Process,
        reply: oneshot::Sender<io::Result<(u8, Vec<u8>)>>,
    },
}

impl Request {
    pub async fn ask<T>(
        requests: &mpsc::Sender<Self>,
        request: impl FnOnce(oneshot::Sender<T>) -> Self,
    ) -> io::Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = requests.send(request(reply)).await;
        answer.await.map_err(|_| io::Error::other("the job is ending"))
    }
}

pub struct RankEnded {
    pub rank: u32,
    pub exit: Option<Exit>,
    pub by_launcher: bool,
    /// Lets the wrapper exit, which mpirun then sees.
    pub release: oneshot::Sender<()>,
}

enum Child {
    Prep,
    Rank(u32),
    Mpirun { _stdin: Option<io::PipeWriter> },
    Session(oneshot::Sender<Exit>),
}

struct Life {
    launcher: Launcher,
    report: Report,
    goal: Goal,
    peers: Vec<Peer>,
    lease_until_ms: u64,
    clock: JobClock,
    began: bool,
    launched: bool,
    children: HashMap<Pid, Child>,
    has_children: bool,
    /// Of the MPI ranks that are running here.
    wrappers: BTreeMap<u32, Process>,
    /// MPI ranks that mpirun ended, and when.
    cut_down: Vec<(u32, i64)>,
    stopping: Option<Stopping>,
    /// The boot time from which whatever is left is killed.
    kill_at_ms: Option<u64>,
    _master_port: Option<ReservedPort>,
}

pub async fn live(job: Job, first: Order, mut control: Control) -> Result<()> {
    let (id, end_with_agent) = (job.assignment.id, job.end_with_agent);
    let (mut child_exits, mut terminations) =
        (signal(SignalKind::child())?, signal(SignalKind::terminate())?);
    // Catching these also undoes an "ignore" that the agent may have inherited, and ranks would.
    let caught = [
        SignalKind::hangup(),
        SignalKind::interrupt(),
        SignalKind::quit(),
        SignalKind::user_defined1(),
        SignalKind::user_defined2(),
    ];
    caught.into_iter().try_for_each(|kind| signal(kind).map(drop))?;
    let ((request_sender, mut requests), (ending_sender, mut endings)) =
        (mpsc::channel(64), mpsc::channel(64));
    let is_abort = |heard: &Heard| match heard {
        Heard::Order(order) => order.abort,
        Heard::AgentGone => end_with_agent,
    };

    let mut aborted = false;
    match Life::set_up(job, &control, request_sender, ending_sender).await {
        Err(error) => {
            let failure = Some(failure(FailureKind::Setup, None, None, format!("{error:#}")));
            control.publish(&Report {
                id,
                phase: Phase::Collecting.into(),
                failure,
                ..Report::default()
            });
        }
        Ok(mut life) => {
            life.obey(first);
            while life.report.phase() < Phase::Collecting {
                let sleep_ms = life.advance();
                control.publish(&life.report);
                tokio::select! {
                    () = tokio::time::sleep(Duration::from_millis(sleep_ms)) => {}
                    _ = child_exits.recv() => {}
                    _ = terminations.recv() => life.fail(failure(FailureKind::Node, None, None, "is shutting down".into())),
                    Some(ending) = endings.recv() => life.wrapper_ended(ending),
                    Some(request) = requests.recv(), if life.takes_requests() => life.serve(request),
                    Some(heard) = control.heard.recv() => match heard {
                        _ if is_abort(&heard) => (aborted, life.kill_at_ms) = (true, Some(boot_ms())),
                        Heard::Order(order) => life.obey(*order),
                        Heard::AgentGone => {}
                    },
                }
            }
        }
    }
    // The exits are known nowhere else until the scheduler has them.
    while !aborted {
        aborted = tokio::select! {
            heard = control.heard.recv() => heard.is_none_or(|heard| is_abort(&heard)),
            _ = terminations.recv() => true,
        };
    }
    // So that the last report goes out.
    tokio::time::sleep(Duration::from_millis(1)).await;
    Ok(())
}

fn failure(kind: FailureKind, rank: Option<u32>, exit: Option<Exit>, detail: String) -> Failure {
    Failure { kind: kind.into(), at_unix_ms: unix_ms(), rank, exit, detail }
}

impl Life {
    async fn set_up(
        job: Job,
        control: &Control,
        requests: mpsc::Sender<Request>,
        endings: mpsc::Sender<RankEnded>,
    ) -> Result<Self> {
        let dir = job.make_folders()?;
        mpi::write_host_files(&job)?;
        let mut own = job.describe_self();
        let master_port = (job.node_rank() == 0)
            .then(|| ports::reserve(job.assignment.id.unwrap_or_default().job))
            .transpose()?;
        own.master_port = master_port.as_ref().map_or(0, |port| port.number.into());
        if job.launch() != Launch::Ranks {
            let splits_mpirun = |c: char| c.is_whitespace() || c == ':';
            ensure!(
                !own.job_dir.contains(splits_mpirun),
                "mpirun cannot work in {}; the agent needs a --state with no space or colon",
                own.job_dir
            );
            let tls =
                (!job.is_alone()).then(|| GangTls::new(&job.assignment.gang_secret)).transpose()?;
            if let Some(tls) = &tls {
                let listener = TcpListener::bind((job.address(), 0)).await;
                let listener =
                    listener.with_context(|| format!("cannot listen on {}", job.address()))?;
                own.relay_port = listener.local_addr()?.port().into();
                spawn_local(remote::serve_peers(listener, tls.clone(), requests.clone()));
            }
            launch_socket::Server { tls, requests, endings }.start(&dir)?;
        }
        let logs = Logs::new(
            dir.open_dir(LOGS)?,
            job.assignment.log_limit_bytes,
            control.logs_grew.clone(),
        );
        Ok(Self {
            report: Report { id: job.assignment.id, peer: Some(own.clone()), ..Report::default() },
            launcher: Launcher::new(job, dir, logs, own),
            goal: Goal::Prepare,
            peers: Vec::new(),
            lease_until_ms: 0,
            clock: JobClock::new(),
            began: false,
            launched: false,
            children: HashMap::new(),
            has_children: false,
            wrappers: BTreeMap::new(),
            cut_down: Vec::new(),
            stopping: None,
            kill_at_ms: None,
            _master_port: master_port,
        })
    }

    fn job(&self) -> &Job {
        &self.launcher.job
    }

    fn obey(&mut self, order: Order) {
        self.goal = self.goal.max(order.goal());
        if order.lease_until_ms > 0 {
            self.lease_until_ms = order.lease_until_ms;
        }
        if !order.peers.is_empty() {
            self.peers = order.peers;
        }
    }

    /// Returns how long it may be left alone.
    fn advance(&mut self) -> u64 {
        self.reap();
        if self.goal == Goal::Finish {
            self.finish();
        }
        if self.kill_at_ms.is_none() {
            self.keep_to_lease();
        }
        if self.kill_at_ms.is_none() && !self.clock.is_paused() {
            self.work();
        }
        if let Some(kill_at_ms) = self.kill_at_ms {
            self.kill_the_rest(kill_at_ms);
        }
        let until =
            |deadline: u64, now: u64| deadline.checked_sub(now).unwrap_or(LONGEST_SLEEP_MS).max(1);
        match () {
            () if self.report.phase() == Phase::Collecting => 0,
            () if self.kill_at_ms.is_some() => POLL_MS,
            () if self.clock.is_paused() => LONGEST_SLEEP_MS,
            () if self.stopping.is_some() => POLL_MS,
            () => until(self.lease_until_ms, boot_ms())
                .min(until(self.time_limit_ms(), self.clock.now_ms()))
                .min(LONGEST_SLEEP_MS),
        }
    }

    fn keep_to_lease(&mut self) {
        let may_run =
            boot_ms() < self.lease_until_ms || (self.began && self.job().assignment.keep_when_lost);
        if may_run && self.clock.is_paused() {
            self.clock.resume(self.began);
            self.report.resumed_unix_ms = self.began.then(unix_ms);
        } else if !may_run && !self.clock.is_paused() {
            self.clock.pause();
            (self.report.paused_unix_ms, self.report.resumed_unix_ms) = (Some(unix_ms()), None);
        }
    }

    /// A node with nothing of its own left to run has no limit to break. It may only be
    /// waiting to hear that the others have finished.
    fn time_limit_ms(&self) -> u64 {
        let idle =
            self.report.phase() >= Phase::Exited || (self.launched && self.job().is_worker());
        self.job().assignment.time_limit_ms.filter(|_| !idle).unwrap_or(u64::MAX)
    }

    fn work(&mut self) {
        if self.clock.now_ms() >= self.time_limit_ms() && self.goal < Goal::Stop {
            self.fail(failure(FailureKind::TimeLimit, None, None, String::new()));
        }
        let goes_on = |life: &Self| life.goal < Goal::Stop && life.report.failure.is_none();
        if goes_on(self) && !std::mem::replace(&mut self.began, true) {
            self.prepare();
        }
        if goes_on(self) && self.goal == Goal::Run && self.report.phase() == Phase::Prepared {
            self.launch();
        }
        let is_over = if goes_on(self) {
            self.launched && !self.job().is_worker() && self.mains().next().is_none()
        } else {
            self.stop()
        };
        if is_over {
            self.report.set_phase(Phase::Exited);
            self.report.activity.clear();
        }
        let grace_is_over = self
            .stopping
            .as_ref()
            .is_some_and(|stopping| self.clock.now_ms() >= stopping.deadline_ms);
        if grace_is_over || (is_over && self.job().is_alone()) {
            self.finish();
        }
    }

    fn prepare(&mut self) {
        let Some(prep) = self.job().assignment.prep.clone() else { return self.prepared() };
        self.report.activity = "running prep".into();
        let started = self.launcher.start_prep(&prep);
        self.started(started, Child::Prep);
    }

    fn prepared(&mut self) {
        self.report.activity.clear();
        match self.launcher.after_prep() {
            Ok(()) => self.report.set_phase(Phase::Prepared),
            Err(error) => self.fail(failure(
                FailureKind::Node,
                None,
                None,
                format!("cannot write to its disk: {error}"),
            )),
        }
    }

    fn launch(&mut self) {
        self.launched = true;
        self.report.set_phase(Phase::Running);
        self.launcher.meet(std::mem::take(&mut self.peers));
        let ranks = match self.job().launch() {
            _ if self.job().is_worker() => return,
            Launch::Ranks => self.job().own_ranks(),
            Launch::Leader => 0..1,
            Launch::Mpi => {
                return match self.launcher.start_mpirun() {
                    Ok((pid, _stdin)) => self.started(Ok(pid), Child::Mpirun { _stdin }),
                    Err(unstarted) => self.started(Err(unstarted), Child::Mpirun { _stdin: None }),
                };
            }
        };
        for rank in ranks {
            if self.report.failure.is_none() {
                let started = self.launcher.start_rank(rank);
                self.started(started, Child::Rank(rank));
            }
        }
        self.report.warnings.extend(self.launcher.warning());
    }

    fn started(&mut self, started: Result<Pid, Unstarted>, child: Child) {
        match started {
            Ok(pid) => {
                self.children.insert(pid, child);
                self.has_children = true;
            }
            Err(Unstarted { exit, detail }) => self.ended(child, exit, detail),
        }
    }

    fn reap(&mut self) {
        self.has_children = loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    if let Some(child) = self.children.remove(&Pid::from_raw(pid.as_raw_pid())) {
                        self.ended(
                            child,
                            exit_of(ExitStatusExt::from_raw(status.as_raw())),
                            String::new(),
                        );
                    }
                }
                Ok(None) => break true,
                Err(rustix::io::Errno::INTR) => {}
                Err(_) => break false,
            }
        };
    }

    /// Whether an exit is now our own doing.
    fn is_ending(&self) -> bool {
        self.stopping.is_some() || self.kill_at_ms.is_some()
    }

    fn ended(&mut self, child: Child, exit: Exit, detail: String) {
        let (kind, rank) = match child {
            Child::Session(waiter) => return waiter.send(exit).unwrap_or(()),
            Child::Prep if exit.code == 0 && !self.is_ending() => return self.prepared(),
            Child::Prep => (FailureKind::Prep, None),
            Child::Mpirun { .. } => (FailureKind::Launcher, None),
            Child::Rank(rank) => {
                self.report.exits.push(RankExit {
                    rank,
                    exit: Some(exit),
                    stopped: self.is_ending(),
                });
                (FailureKind::Rank, Some(rank))
            }
        };
        if exit.code != 0 {
            self.fail(failure(kind, rank, Some(exit), detail));
        }
    }

    fn wrapper_ended(&mut self, RankEnded { rank, exit, by_launcher, release }: RankEnded) {
        self.wrappers.remove(&rank);
        if by_launcher {
            self.cut_down.push((rank, unix_ms()));
        }
        match exit {
            Some(exit) if !by_launcher => self.ended(Child::Rank(rank), exit, String::new()),
            _ => self.report.exits.push(RankExit { rank, exit, stopped: true }),
        }
        if by_launcher || (self.report.failure.is_none() && !self.is_ending()) {
            let _ = release.send(());
        }
    }

    /// Only the first failure counts, and none that follows from our own signals.
    fn fail(&mut self, failure: Failure) {
        if self.report.failure.is_none() && !self.is_ending() {
            self.report.failure = Some(failure);
        }
    }

    /// The children whose end is this node's end.
    fn mains(&self) -> impl Iterator<Item = (&Pid, &Child)> {
        self.children.iter().filter(|(_, child)| !matches!(child, Child::Session(_)))
    }

    /// True once everything that was asked to stop has.
    fn stop(&mut self) -> bool {
        if self.stopping.is_none() {
            // mpirun is spared: it would pass the signal on in its own way, and cut the grace short.
            let mains = self.mains().filter(|(_, child)| !matches!(child, Child::Mpirun { .. }));
            let mains = mains.filter_map(|(pid, _)| Process::find(pid.as_raw())).collect();
            let assignment = &self.job().assignment;
            let signal = assignment.stop_signal.parse().unwrap_or(Signal::SIGTERM);
            let deadline_ms = self.clock.now_ms().saturating_add(assignment.grace_ms);
            self.stopping = Some(Stopping::begin(
                mains,
                self.wrappers.values().copied().collect(),
                signal,
                deadline_ms,
            ));
        }
        self.stopping.as_mut().is_some_and(Stopping::is_over) && self.wrappers.is_empty()
    }

    fn finish(&mut self) {
        let is_clean = self.stopping.is_none() && !self.clock.is_paused();
        self.kill_at_ms.get_or_insert(boot_ms() + if is_clean { LINGER_MS } else { 0 });
    }

    fn kill_the_rest(&mut self, kill_at_ms: u64) {
        let now = boot_ms();
        let any_left = self.has_children || !self.wrappers.is_empty();
        if any_left && now < kill_at_ms + KILL_PATIENCE_MS {
            if now >= kill_at_ms {
                whole_job().into_iter().for_each(|process| process.signal(Signal::SIGKILL));
                // On one machine, another node's mpirun may be their parent.
                self.wrappers.values().for_each(|wrapper| wrapper.signal(Signal::SIGKILL));
            }
            return;
        }
        let node = self.job().me().name;
        if any_left {
            self.report.warnings.push(format!("some processes on {node} did not die when killed"));
        }
        self.launcher.logs.drain();
        self.find_mpi_abort();
        let lost = self.launcher.logs.write_error();
        self.report
            .warnings
            .extend(lost.map(|error| format!("some log data was lost on {node}: {error}")));
        self.report.activity.clear();
        self.report.set_phase(Phase::Collecting);
    }

    /// Open MPI names the rank on its own stderr, and the others on the rank's.
    fn find_mpi_abort(&mut self) {
        let launcher_failed =
            self.report.failure.as_ref().filter(|failure| failure.kind() == FailureKind::Launcher);
        if self.report.failure.is_some() && launcher_failed.is_none() {
            return;
        }
        let ranks = self.cut_down.iter().map(|&(rank, at)| (LogSource::Rank, rank, at));
        let mut suspects = ranks
            .chain(launcher_failed.map(|failure| (LogSource::Launcher, 0, failure.at_unix_ms)));
        let found = suspects.find_map(|(source, index, at)| {
            Some((diagnose::mpi_abort(&self.launcher.logs.stderr_tail(source, index))?, at))
        });
        if let Some(((rank, code), at_unix_ms)) =
            found.filter(|((rank, _), _)| *rank < self.job().world_size())
        {
            let detail = format!(
                "called MPI_Abort{}",
                code.map(|code| format!(" with code {code}")).unwrap_or_default()
            );
            self.report.failure = Some(Failure {
                at_unix_ms,
                ..failure(FailureKind::Rank, Some(rank), code.map(Exit::with_code), detail)
            });
        }
    }

    fn takes_requests(&self) -> bool {
        self.launched && !self.clock.is_paused() && self.kill_at_ms.is_none()
    }

    fn serve(&mut self, request: Request) {
        match request {
            Request::Route { host, command, variables, reply } => {
                drop(reply.send(self.launcher.route(&host, &command, variables)))
            }
            Request::Exec { command, variables, reply } => {
                let started = self.launcher.start_session(command, variables).map(
                    |(pid, exited, session)| {
                        self.started(Ok(pid), Child::Session(exited));
                        session
                    },
                );
                let _ = reply.send(started);
            }
            // A rank that comes this late is not started.
            Request::Rank { .. } if self.stopping.is_some() => {}
            Request::Rank { rank, wrapper, reply } => {
                let answer = self.launcher.admit_rank(rank, wrapper);
                if matches!(answer, Ok((super::wire::START, _))) {
                    self.wrappers.insert(rank, wrapper);
                }
                let _ = reply.send(answer);
            }
        }
    }
}
