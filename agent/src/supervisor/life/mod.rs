//! The supervisor's state and its event loop. Events change the state; `progress` then does
//! whatever that state calls for.

mod exits;
mod progress;
mod requests;
mod stall;

pub use requests::{RankEnded, Request};

use super::{
    LOGS,
    control::{Control, Heard},
    gang_tls::GangTls,
    job::Job,
    launch::Launcher,
    launch_socket,
    logs::Logs,
    mpi,
    pause::JobClock,
    ports::{self, ReservedPort},
    protocol::Order,
    remote,
    signals::Shutdown,
    stop::Stopping,
};
use crate::{
    clock::{boot_ms, unix_ms},
    process::Process,
};
use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;
use ranq_proto::v1::{Exit, Failure, FailureKind, Goal, Launch, Peer, Phase, Report};
use std::{
    collections::{BTreeMap, HashMap},
    io,
    time::Duration,
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot},
    task::spawn_local,
};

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
    signs: stall::Signs,
    stopping: Option<Stopping>,
    /// The boot time from which whatever is left is killed.
    kill_at_ms: Option<u64>,
    _master_port: Option<ReservedPort>,
}

pub async fn live(job: Job, first: Order, mut control: Control) -> Result<()> {
    let (id, end_with_agent) = (job.assignment.id, job.end_with_agent);
    let (mut child_exits, mut shutdown) = (signal(SignalKind::child())?, Shutdown::listen()?);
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
                    () = shutdown.begins() => {
                        // Staying on for the agent would only hold the shutdown up.
                        aborted = true;
                        life.fail(failure(FailureKind::Evicted, None, None, "was shutting down".into()));
                    }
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
            () = shutdown.begins() => true,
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
            report: Report {
                id: job.assignment.id,
                peer: Some(own.clone()),
                warnings: job.confinement.warning.iter().chain(&job.warnings).cloned().collect(),
                ..Report::default()
            },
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
            signs: stall::Signs::default(),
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
        // It broke before it was noticed, and before what that did to the other nodes.
        if let Some(detail) = order.fault.filter(|_| self.report.phase() < Phase::Exited) {
            let kind = if order.is_evicted { FailureKind::Evicted } else { FailureKind::Node };
            self.fail(Failure { at_unix_ms: 0, ..failure(kind, None, None, detail) });
        }
        if !order.notes.is_empty() {
            self.report.notes = order.notes;
        }
        if !order.peers.is_empty() {
            self.peers = order.peers;
        }
    }
}
