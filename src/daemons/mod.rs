//! The commands that run a scheduler, an agent, or both on this machine.

mod config_file;
mod local;
mod run_local;
mod up;

pub use config_file::with_config_file;
pub use run_local::run_local;

use crate::block_on;
use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ranq_agent::{InspectOptions, ProbeOptions};
use ranq_client::{print_facts, print_json};
use ranq_scheduler::Scheduler;
use std::{
    io::{IsTerminal, Write},
    path::{Path, PathBuf},
};
use tokio::{
    runtime::Builder,
    signal::unix::{SignalKind, signal},
};
use tracing_subscriber::EnvFilter;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a cluster on this machine, in the background
    Up(up::Up),
    /// Cancel the jobs of that cluster and stop it; its logs and outputs are kept
    Down(up::Place),
    /// The daemon that holds the queue
    #[command(subcommand)]
    Scheduler(SchedulerCommand),
    /// The daemon on each node
    #[command(subcommand)]
    Agent(AgentCommand),
}

#[derive(clap::Args)]
pub struct WithConfig<T: clap::Args> {
    #[command(flatten)]
    options: T,
    /// A YAML file of these flags, such as `state: /var/lib/ranq`; the command line wins
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
pub enum SchedulerCommand {
    /// Run the scheduler until SIGTERM; jobs go on while it restarts
    Run(WithConfig<ranq_scheduler::Options>),
}

#[derive(clap::Subcommand)]
pub enum AgentCommand {
    /// Run the agent until SIGTERM; jobs go on while it restarts
    Run(WithConfig<ranq_agent::Options>),
    /// Show this machine's hardware; needs no cluster
    Inspect {
        #[command(flatten)]
        options: InspectOptions,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    #[command(hide = true)]
    ProbeGpus(ProbeOptions),
    /// The attempt is named only for `ps` to show.
    #[command(hide = true)]
    Supervise { attempt: String },
}

impl Command {
    pub fn execute(self) -> Result<()> {
        let one_thread = Builder::new_current_thread();
        match self {
            Self::Up(up) => block_on(one_thread, up::up(up)),
            Self::Down(place) => block_on(one_thread, up::down(place)),
            Self::Scheduler(SchedulerCommand::Run(WithConfig { options, .. })) => {
                block_on(Builder::new_multi_thread(), async {
                    let stopped = become_daemon()?;
                    Scheduler::open(options).await?.serve(stopped).await
                })
            }
            Self::Agent(AgentCommand::Run(WithConfig { options, .. })) => {
                block_on(one_thread, async {
                    tokio::select! {
                        () = become_daemon()? => Ok(()),
                        ended = ranq_agent::run(options) => ended,
                    }
                })
            }
            Self::Agent(AgentCommand::Inspect { options, json }) => block_on(one_thread, async {
                let hardware = ranq_agent::inspect(&options, Path::new(".")).await;
                if json { print_json(&hardware) } else { print_facts(hardware.facts()) }
            }),
            Self::Agent(AgentCommand::ProbeGpus(options)) => {
                Ok(writeln!(std::io::stdout(), "\n{}", ranq_agent::probe_gpus(&options))?)
            }
            Self::Agent(AgentCommand::Supervise { .. }) => ranq_agent::supervise(),
        }
    }
}

/// Sets up logging and limits. The future resolves when the daemon is asked to stop.
fn become_daemon() -> Result<impl Future<Output = ()>> {
    let filter = EnvFilter::try_from_env("RANQ_LOG").unwrap_or_else(|_| "info".into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false);
    log.with_ansi(std::io::stderr().is_terminal()).with_writer(std::io::stderr).init();
    allow_many_files();
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// The usual soft limit of 1024 would cap a scheduler at 500 nodes.
fn allow_many_files() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, soft.max(hard.min(1 << 17)), hard);
    }
}
