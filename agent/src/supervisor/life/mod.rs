//! The supervisor's state and its event loop. Events change the state; `actions` then does
//! whatever the lifecycle calls for.

mod actions;
mod exits;
mod notices;
mod requests;
mod stall;
mod tunnels;

pub use requests::{RankEnded, Request};

use super::{
    LOGS, OUTPUT, TMP, WORK,
    confinement::Confinement,
    connections,
    control::{Control, Heard},
    environment::Prepared,
    gang_tls::GangTls,
    job::{Job, is_empty},
    launch::Launcher,
    launch_socket,
    lifecycle::{Clocks, Lifecycle},
    logs::Logs,
    mpi,
    ports::{self, ReservedPort},
    protocol::{Order, Plan},
    remote::{self, Dialer},
    short_path,
    signals::Shutdown,
    step::Steps,
    stop::Stopping,
    tunnel::refuse,
};
use crate::{
    cause::Cause,
    clock::{awake_ms, boot_ms, unix_ms},
    process::Process,
    reconcile::Orders,
};
use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;
use ranq_proto::{
    Token,
    v1::{AttemptId, Collected, Exit, Launch, Peer, Phase, Report},
};
use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    io,
    rc::Rc,
    sync::Arc,
    time::Duration,
};
use tokio::{
    net::TcpListener,
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, oneshot, watch},
    task::spawn_local,
};

/// An attempt on one node says nothing this long, so that a short one reports only its end.
const HUSH_MS: u64 = 25;

enum Child {
    Login,
    Prep,
    Rank(u32),
    Mpirun {
        _stdin: Option<io::PipeWriter>,
    },
    Session(oneshot::Sender<Exit>),
    /// Of a step. It may be one of the job's own ranks too.
    Task(oneshot::Sender<Exit>, Option<u32>),
    /// A user's `exec`.
    UserCommand(watch::Sender<Option<Exit>>),
}

struct Life {
    launcher: Launcher,
    report: Report,
    lifecycle: Lifecycle,
    peers: Vec<Peer>,
    children: HashMap<Pid, Child>,
    has_children: bool,
    /// Of the MPI ranks that are running here.
    wrappers: BTreeMap<u32, Process>,
    /// MPI ranks that mpirun ended, and when.
    killed_by_launcher: Vec<(u32, i64)>,
    /// Absent with `launch: ranks`.
    steps: Option<Rc<Steps>>,
    token: Rc<RefCell<Option<Token>>>,
    /// The job's ranks run as a step, which this node coordinates.
    leads_ranks: bool,
    /// What such ranks said as they called MPI_Abort.
    aborts: BTreeMap<u32, String>,
    notices: notices::Notices,
    signs: stall::Signs,
    connections: Option<Arc<connections::Watch>>,
    tunnels: tunnels::Tunnels,
    stopping: Option<Stopping>,
    master_port: Option<ReservedPort>,
}

/// What an attempt leaves to the next in its folders.
struct Handover {
    own: Peer,
    prepared: Prepared,
    master_port: Option<ReservedPort>,
}

/// What outlasts an attempt.
struct Supervisor {
    control: Control,
    child_exits: Signal,
    shutdown: Shutdown,
    end_with_agent: bool,
    is_aborted: bool,
    /// Set once an attempt has left its folders ready for another.
    handover: Option<Handover>,
}

pub async fn live(
    plan: Plan,
    first: Order,
    confinement: Confinement,
    control: Control,
) -> Result<()> {
    let mut supervisor = Supervisor {
        control,
        child_exits: signal(SignalKind::child())?,
        shutdown: Shutdown::listen()?,
        end_with_agent: plan.end_with_agent,
        is_aborted: false,
        handover: None,
    };
    let mut next = Some((plan, first));
    while let Some((plan, first)) = next {
        let job = Job::new(plan, confinement.clone());
        let id = job.assignment.id;
        supervisor.run_attempt(job, first).await;
        next = supervisor.wait_for_release(id).await;
    }
    // So that the last report goes out.
    tokio::time::sleep(Duration::from_millis(1)).await;
    Ok(())
}

impl Supervisor {
    fn is_abort(&self, heard: &Heard) -> bool {
        match heard {
            Heard::Order(order) => order.abort,
            Heard::TunnelRequest(..) => false,
            Heard::AgentGone => self.end_with_agent,
        }
    }

    async fn run_attempt(&mut self, job: Job, first: Order) {
        let ((request_sender, mut requests), (ending_sender, mut endings)) =
            (mpsc::channel(64), mpsc::channel(64));
        let (id, handover) = (job.assignment.id, self.handover.take());
        let hushed_until_ms = boot_ms() + if job.is_alone() { HUSH_MS } else { 0 };
        let set_up = match &job.confinement.failure {
            Some(why) => Err(Cause::cannot_set_up(why)),
            None => Life::set_up(job, handover, &self.control, request_sender, ending_sender)
                .await
                .map_err(Cause::from),
        };
        let mut life = match set_up {
            Ok(life) => life,
            Err(cause) => {
                let failure = Some(cause.noticed_at(unix_ms()));
                let phase = Phase::Collecting.into();
                return self
                    .control
                    .publish(&Report { id, phase, failure, ..Report::default() }, false);
            }
        };
        life.obey(first);
        loop {
            let mut sleep_ms = life.advance();
            if life.report.phase() == Phase::Collecting {
                break;
            }
            match hushed_until_ms.saturating_sub(boot_ms()) {
                0 => self.control.publish(&life.report, false),
                left_ms => sleep_ms = sleep_ms.min(left_ms),
            }
            tokio::select! {
                () = tokio::time::sleep(Duration::from_millis(sleep_ms)) => {}
                _ = self.child_exits.recv() => {}
                () = self.shutdown.begins() => {
                    // Staying on for the agent would only hold the shutdown up.
                    self.is_aborted = true;
                    life.fail(Cause::Evicted("was shutting down".into()));
                }
                Some(ending) = endings.recv() => life.wrapper_ended(ending),
                Some(request) = requests.recv(), if life.takes_requests() => life.serve(request),
                Some(heard) = self.control.heard.recv() => match heard {
                    _ if self.is_abort(&heard) => {
                        self.is_aborted = true;
                        life.lifecycle.abort(now());
                    }
                    Heard::Order(order) => life.obey(*order),
                    Heard::TunnelRequest(request, agent) => life.receive(*request, agent),
                    Heard::AgentGone => {}
                },
            }
        }
        let takes_another = life.sum_up(self.is_aborted);
        let own = life.report.peer.clone().filter(|_| takes_another);
        let (prepared, master_port) = (life.launcher.prepared, life.master_port);
        self.handover = own.map(|own| Handover { own, prepared, master_port });
        self.control.publish(&life.report, takes_another);
    }

    /// The exits are known nowhere else until the scheduler has them. Returns the next attempt.
    async fn wait_for_release(&mut self, id: Option<AttemptId>) -> Option<(Plan, Order)> {
        while !self.is_aborted {
            let heard = tokio::select! {
                heard = self.control.heard.recv() => heard?,
                () = self.shutdown.begins() => return None,
            };
            self.is_aborted = self.is_abort(&heard);
            if let Heard::TunnelRequest(_, agent) = heard {
                refuse(agent, "the job has ended there");
            } else if let (Heard::Order(mut order), Some(_)) = (heard, &self.handover)
                && let Some(plan) = order.plan.take()
                && plan.assignment.as_ref().is_some_and(|next| next.id != id)
            {
                return Some((plan, *order));
            }
        }
        None
    }
}

fn now() -> Clocks {
    Clocks { boot_ms: boot_ms(), awake_ms: awake_ms(), unix_ms: unix_ms() }
}

impl Life {
    async fn set_up(
        job: Job,
        handover: Option<Handover>,
        control: &Control,
        requests: mpsc::Sender<Request>,
        endings: mpsc::Sender<RankEnded>,
    ) -> Result<Self> {
        let dir = job.open_folder()?;
        let (mut own, prepared, last_port) = match handover {
            Some(Handover { own, prepared, master_port }) => (
                Peer { job_dir: job.dir.to_string_lossy().into(), ..own },
                Some(prepared),
                master_port,
            ),
            None => {
                job.make_folders(&dir)?;
                mpi::write_host_files(&job)?;
                (job.describe_self(), None, None)
            }
        };
        let reserve = || ports::reserve(job.assignment.id.unwrap_or_default().job);
        let master_port = (job.node_rank() == 0)
            .then(|| last_port.filter(ReservedPort::is_free).map_or_else(reserve, Ok))
            .transpose()?;
        own.master_port = master_port.as_ref().map_or(0, |port| port.number.into());
        let token = job.assignment.job_token.as_ref().and_then(|it| it.value.parse().ok());
        let (token, mut steps) = (Rc::new(RefCell::new(token)), None);
        if job.launch() != Launch::Ranks {
            let splits_mpirun = |c: char| c.is_whitespace() || c == ':';
            ensure!(
                !own.job_dir.contains(splits_mpirun),
                "mpirun cannot work in {}; the agent needs a --state with no space or colon",
                own.job_dir
            );
            let tls =
                (!job.is_alone()).then(|| GangTls::new(&job.assignment.gang_secret)).transpose()?;
            let steps = steps.insert(Steps::new(
                &job,
                Dialer { tls: tls.clone(), requests, is_stopping: Rc::default() },
            ));
            if let Some(tls) = tls {
                let listener = TcpListener::bind((job.address(), 0)).await;
                let listener =
                    listener.with_context(|| format!("cannot listen on {}", job.address()))?;
                own.relay_port = listener.local_addr()?.port().into();
                spawn_local(remote::serve_peers(listener, tls, steps.clone()));
            }
            let (is_first_node, token) = (job.node_rank() == 0, token.clone());
            launch_socket::Server { steps: steps.clone(), is_first_node, token, endings }
                .start(&dir)?;
        }
        let logs = Logs::new(dir.open_dir(LOGS)?, &job.assignment, control.logs_grew.clone());
        Ok(Self {
            report: Report {
                id: job.assignment.id,
                peer: Some(own.clone()),
                warnings: job.confinement.warning.iter().chain(&job.warnings).cloned().collect(),
                ..Report::default()
            },
            lifecycle: Lifecycle::new(&job.assignment, now()),
            launcher: Launcher::new(job, dir, logs, own, prepared),
            peers: Vec::new(),
            token,
            children: HashMap::new(),
            has_children: false,
            wrappers: BTreeMap::new(),
            killed_by_launcher: Vec::new(),
            steps,
            leads_ranks: false,
            aborts: BTreeMap::new(),
            notices: notices::Notices::default(),
            signs: stall::Signs::default(),
            connections: None,
            tunnels: tunnels::Tunnels::default(),
            stopping: None,
            master_port,
        })
    }

    /// Completes the last report. Returns whether another attempt could follow here.
    fn sum_up(&mut self, is_aborted: bool) -> bool {
        let (logs, has_passed) =
            (&self.launcher.logs, self.report.failure.is_none() && !is_aborted);
        if has_passed {
            self.report.short_logs = logs.take_short();
        }
        logs.write_out();
        let node = self.job().me().name;
        let lost =
            logs.write_error().map(|error| format!("some log data was lost on {node}: {error}"));
        self.report.warnings.extend(lost);
        let is_empty = |folder| is_empty(&self.launcher.dir, folder);
        let left_nothing = self.lifecycle.has_launched()
            && !self.has_children
            && [LOGS, WORK, OUTPUT].into_iter().all(is_empty);
        self.report.collected = left_nothing.then(Collected::default);
        let may_follow = has_passed && left_nothing && self.job().assignment.task_count > 1;
        if may_follow {
            short_path::remove(&self.job().dir);
        }
        may_follow && is_empty(TMP) && self.job().confinement.temporary.is_as_new()
    }

    fn job(&self) -> &Job {
        &self.launcher.job
    }

    fn job_ms(&self) -> u64 {
        self.lifecycle.job_ms(now())
    }

    fn obey(&mut self, order: Order) {
        let (goal, lease_until_ms) = (order.goal(), order.lease_until_ms);
        self.lifecycle.obey(&Orders { goal, lease_until_ms, peers: Vec::new() });
        if let Some(detail) = order.fault.filter(|_| self.report.phase() < Phase::Exited) {
            self.fail(if order.is_evicted {
                Cause::Evicted(detail)
            } else {
                Cause::NodeBroke(detail)
            });
        }
        if let Some(limit_ms) = order.time_limit_ms {
            self.lifecycle.set_time_limit(&mut self.report, limit_ms);
        }
        if let Some(directions) = order.directions {
            self.token.replace_with(|token| Some(token.take()?.redirected(directions)));
        }
        self.send_signals(&order.signals);
        if !order.notes.is_empty() {
            self.report.notes = order.notes;
        }
        if !order.peers.is_empty() {
            self.peers = order.peers;
        }
    }
}
