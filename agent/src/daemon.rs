//! Starts an agent, and carries out what the reconciler decides.

use crate::{
    account,
    attempt::{self, Node, Runners},
    cgroup, clock,
    hardware::{self, InspectOptions},
    identity::Identity,
    network, node_prep,
    reconcile::{Action, Reconciler},
    session::{self, Event},
    state_dir::StateDir,
};
use anyhow::{Result, bail, ensure};
use ranq_proto::{
    random_hex,
    v1::{
        self, Answer, FromAgent, Heartbeat, Hello, NodePrep, PrepStatus, answer, from_agent::Body,
        question::Topic,
    },
};
use std::{net::IpAddr, path::PathBuf, sync::Arc, time::Duration};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};

const HOUSEKEEPING: Duration = Duration::from_secs(30);

#[derive(clap::Parser, Debug)]
pub struct Options {
    /// Folder for this node's identity and its jobs
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// File with a token from `ranq token create`; needed until the node has joined
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The node's name [default: the host name]
    #[arg(long)]
    name: Option<String>,
    /// Where other nodes reach this one [default: the address that leads to the scheduler]
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// Offer this many CPUs [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    cpus: Option<u32>,
    /// Run every job under this account [default: each user's own]
    #[arg(long, value_name = "ACCOUNT")]
    run_as: Option<String>,
    #[command(flatten)]
    inspect: InspectOptions,
    /// For local clusters: of the machine's GPUs dealt out to COUNT nodes, offer those of node INDEX
    #[arg(long, hide = true, num_args = 2, value_names = ["INDEX", "COUNT"])]
    gpu_share: Vec<usize>,
    /// For `ranq run --local`: jobs do not outlive this process
    #[arg(long, hide = true)]
    end_jobs_on_exit: bool,
}

/// Runs until dropped, or until the scheduler disowns the node. Jobs outlive a drop.
pub async fn run(options: Options) -> Result<()> {
    let (state, _lock) = StateDir::open(&options.state)?;
    let run_as = account::fixed(options.run_as.as_deref())?;
    if let Some(address) = options.address {
        ensure!(
            network::interfaces(address).0.is_some(),
            "--address {address} is on none of this machine's interfaces"
        );
    }
    let identity =
        Identity::load_or_join(&state, options.token_file.as_deref(), options.name.as_deref())
            .await?;
    let node = Arc::new(Node {
        helper: state.install_helper()?,
        boot_id: clock::boot_id()?,
        data: identity.connect()?,
        cgroup: cgroup::own(),
        end_jobs_on_exit: options.end_jobs_on_exit,
        run_as,
        state,
    });
    let hello = hello(&options, &node).await?;
    hello.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

    let (events, heard) = mpsc::channel(64);
    let disk_free =
        watch::Sender::new(hello.hardware.as_ref().and_then(|hardware| hardware.disk_free_bytes));
    let (wanted_prep, attempts) = (watch::Sender::new(None), watch::Sender::new(0));
    let prep_status = watch::Sender::new(None);
    let preparing = node_prep::keep_prepared(
        &node,
        &identity.name,
        wanted_prep.subscribe(),
        attempts.subscribe(),
        &prep_status,
    );
    let (outbox, messages) = mpsc::channel(256);
    let agent = Agent {
        reconciler: Reconciler::new(attempt::unretired(&node.state)),
        runners: Runners::new(node.clone(), outbox.clone()),
        node: node.clone(),
        link: None,
        beat_every: Duration::from_secs(2),
        next_beat: Instant::now(),
        disk_free: disk_free.subscribe(),
        prep_status: prep_status.subscribe(),
        wanted_prep,
        attempts,
        outbox,
    };
    let refusal = tokio::select! {
        refusal = session::keep_open(&identity, hello, options.address, events) => refusal?,
        () = agent.serve(heard, messages) => bail!("the agent has stopped"),
        () = preparing => bail!("the agent has stopped"),
        () = keep_house(&node, &disk_free) => bail!("the agent has stopped"),
    };
    attempt::end_all(&node.state).await;
    bail!("{}; to join afresh, delete {}", refusal.message(), node.state.identity().display())
}

async fn hello(options: &Options, node: &Node) -> Result<Hello> {
    let mut hardware = hardware::inspect(&options.inspect, node.state.path()).await;
    hardware.cpus = options.cpus.unwrap_or(hardware.cpus);
    if let [index, count @ 1..=usize::MAX] = options.gpu_share[..] {
        hardware.gpus = hardware.gpus.into_iter().skip(index).step_by(count).collect();
    }
    let mut warnings = Vec::new();
    if node.cgroup.is_none() {
        warnings.push(
            "no cgroup v2 is writable, so processes are tracked by their supervisor alone"
                .to_owned(),
        );
    }
    let changes_account =
        node.run_as.as_ref().is_none_or(|run_as| run_as.uid != nix::unistd::geteuid().as_raw());
    if let Some(closed) = node.state.closed_ancestor().filter(|_| changes_account) {
        warnings.push(format!(
            "jobs' accounts cannot pass through {}; `chmod o+x` it, or move --state",
            closed.display()
        ));
    }
    Ok(Hello {
        version: env!("CARGO_PKG_VERSION").into(),
        instance: random_hex(8)?,
        boot_id: node.boot_id.clone(),
        address: String::new(),
        hardware: Some(hardware),
        warnings,
    })
}

/// Work that waits on the disk, and so must be kept apart from heartbeats.
async fn keep_house(node: &Node, disk_free: &watch::Sender<Option<u64>>) {
    loop {
        let state = node.state.clone();
        let look = tokio::task::spawn_blocking(move || {
            attempt::remove_expired(&state);
            hardware::disk_space(state.path()).map(|(_, free)| free)
        });
        disk_free.send_replace(look.await.ok().flatten());
        tokio::time::sleep(HOUSEKEEPING).await;
    }
}

struct Agent {
    node: Arc<Node>,
    reconciler: Reconciler,
    runners: Runners,
    link: Option<mpsc::Sender<FromAgent>>,
    beat_every: Duration,
    next_beat: Instant,
    disk_free: watch::Receiver<Option<u64>>,
    prep_status: watch::Receiver<Option<PrepStatus>>,
    wanted_prep: watch::Sender<Option<NodePrep>>,
    attempts: watch::Sender<usize>,
    /// Where tasks leave their reports and answers.
    outbox: mpsc::Sender<Body>,
}

impl Agent {
    async fn serve(mut self, mut heard: mpsc::Receiver<Event>, mut messages: mpsc::Receiver<Body>) {
        loop {
            tokio::select! {
                Some(event) = heard.recv() => self.on_session(event),
                Some(message) = messages.recv() => match message {
                    Body::Report(report) => self.reconciler.reported(*report).into_iter().for_each(|action| self.act(action)),
                    other => self.send(other),
                },
                Ok(()) = self.prep_status.changed() => self.send_prep_status(),
                () = sleep_until(self.next_beat), if self.link.is_some() => self.beat(),
                else => return,
            }
        }
    }

    fn on_session(&mut self, event: Event) {
        match event {
            Event::Connected(link) => {
                self.link = Some(link);
                self.reconciler.connected();
                self.beat();
                self.send_prep_status();
            }
            Event::Heard(message) if self.link.is_some() => match self.reconciler.hear(message) {
                Ok(actions) => actions.into_iter().for_each(|action| self.act(action)),
                Err(why) => {
                    tracing::warn!("{why}");
                    self.link = None;
                }
            },
            Event::Heard(_) => {}
            Event::Disconnected => self.link = None,
        }
        let attempts = self.reconciler.attempts();
        self.attempts.send_if_modified(|known| std::mem::replace(known, attempts) != attempts);
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Run(assignment, orders) => self.runners.run(*assignment, orders),
            Action::Update(id, orders) => self.runners.update(id, orders),
            Action::Retire(id) => self.runners.retire(id),
            Action::Report(report) => self.send(Body::Report(report)),
            Action::BeatEvery(millis) => {
                self.beat_every = Duration::from_millis(millis.clamp(50, 5_000));
                self.next_beat = self.next_beat.min(Instant::now() + self.beat_every);
            }
            Action::Prepare(prep) => drop(self.wanted_prep.send_replace(Some(prep))),
            Action::Answer(question) => {
                drop(tokio::spawn(answer(self.node.clone(), question, self.outbox.clone())))
            }
        }
    }

    fn beat(&mut self) {
        self.next_beat = Instant::now() + self.beat_every;
        let sent_at_ms = clock::boot_ms();
        let (lease_left_ms, disk_free_bytes) =
            (self.reconciler.lease_left_ms(sent_at_ms), *self.disk_free.borrow());
        self.send(Body::Heartbeat(Heartbeat { sent_at_ms, lease_left_ms, disk_free_bytes }));
    }

    fn send_prep_status(&mut self) {
        let status = self.prep_status.borrow_and_update().clone();
        status.into_iter().for_each(|status| self.send(Body::Prep(status)));
    }

    /// A full queue ends the session. Whatever matters is said again in the next.
    fn send(&mut self, body: Body) {
        self.link.take_if(|link| link.try_send(FromAgent { body: Some(body) }).is_err());
    }
}

async fn answer(node: Arc<Node>, question: v1::Question, outbox: mpsc::Sender<Body>) {
    let result = match question.topic {
        Some(Topic::PrepLog(_)) => {
            node_prep::read_log(&node.state).await.map(answer::Result::PrepLog)
        }
        Some(Topic::Retrieve(wanted)) => {
            attempt::retrieve(&node, wanted).await.map(answer::Result::Retrieved)
        }
        None => Err(anyhow::anyhow!("its agent is too old for this")),
    };
    let result = result.unwrap_or_else(|error| answer::Result::Error(format!("{error:#}")));
    let _ = outbox.send(Body::Answer(Answer { id: question.id, result: Some(result) })).await;
}
