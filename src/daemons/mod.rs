//! The commands that run a scheduler, an agent, or both on this machine.

mod config_file;
mod local;
mod run_local;
mod service;
mod state;
mod up;

pub use config_file::with_config_file;
pub use run_local::run_local;

use crate::block_on;
use anyhow::Result;
use ranq_agent::{InspectOptions, NodeFiles, OwnLog, ProbeOptions, Verdict};
use ranq_client::{print_facts, print_json, say};
use service::LogFormat;
use std::path::{Path, PathBuf};
use tokio::runtime::Builder;

#[derive(clap::Subcommand)]
#[command(defer = true)]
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
    /// How to log to stderr; RANQ_LOG=debug logs more
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum SchedulerCommand {
    /// Run the scheduler until SIGTERM; jobs go on while it restarts
    Run(WithConfig<ranq_scheduler::Options>),
    #[command(flatten)]
    State(state::Command),
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum AgentCommand {
    /// Run the agent until SIGTERM; jobs go on while it restarts
    Run(Box<WithConfig<ranq_agent::Options>>),
    /// Show this machine's hardware; needs no cluster
    Inspect {
        #[command(flatten)]
        options: InspectOptions,
        /// Also save all that was read to this file, for a bug report; it holds no secret
        #[arg(long, value_name = "FILE")]
        bundle: Option<PathBuf>,
        /// Show the machine in such a file, and not this one
        #[arg(long, value_name = "FILE", conflicts_with = "bundle")]
        replay: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check this machine or image, and say how to mend what is wrong; exits 1 if it cannot work
    Doctor {
        #[command(flatten)]
        files: NodeFiles,
        #[command(flatten)]
        options: InspectOptions,
        /// Fail unless it has the helper for this source, such as smb://files/share; may be repeated
        #[arg(long, value_name = "SOURCE")]
        storage: Vec<ranq_spec::Source>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove this node's identity, token and job state, before its disk becomes an image
    Generalize {
        #[command(flatten)]
        files: NodeFiles,
        /// Also end the jobs that are still here, and delete their files
        #[arg(long)]
        discard_jobs: bool,
    },
    #[command(hide = true)]
    ProbeGpus(ProbeOptions),
    /// The attempt is named only for `ps` to show.
    #[command(hide = true)]
    Supervise {
        attempt: Option<String>,
        #[arg(long)]
        in_container: Option<PathBuf>,
    },
    #[command(hide = true)]
    Pmix,
    #[command(hide = true)]
    StorageWorker { task: String },
    #[command(hide = true)]
    Stacks { request: String },
    #[command(hide = true)]
    Fence {
        leases: PathBuf,
        #[arg(last = true)]
        daemon: Vec<std::ffi::OsString>,
    },
}

impl Command {
    /// Returns the process's exit code.
    pub fn execute(self) -> Result<u8> {
        let one_thread = Builder::new_current_thread();
        match self {
            Self::Up(up) => block_on(one_thread, up::up(up)),
            Self::Down(place) => block_on(one_thread, up::down(place)),
            Self::Scheduler(SchedulerCommand::Run(run)) => {
                block_on(Builder::new_multi_thread(), async {
                    let stopped = service::begin(run.log_format, None)?;
                    run.options
                        .check()
                        .map_err(|error| ranq_client::Usage(format!("{error:#}")))?;
                    ranq_scheduler::run(run.options, service::announce_ready, stopped).await
                })
            }
            Self::Scheduler(SchedulerCommand::State(command)) => command.execute(),
            // It is ready at once: joining may take for ever, and must not hold up the boot.
            Self::Agent(AgentCommand::Run(run)) => block_on(one_thread, async {
                let stopped = service::begin(run.log_format, Some(OwnLog))?;
                service::announce_ready();
                ranq_agent::run(run.options, stopped).await
            }),
            Self::Agent(AgentCommand::Inspect { options, bundle, replay, json }) => {
                block_on(one_thread, async {
                    let here = Path::new(".");
                    let hardware = match (bundle, replay) {
                        (_, Some(file)) => ranq_agent::bundle::replay(&file)?,
                        (Some(file), _) => {
                            ranq_agent::bundle::capture(&options, here, &file).await?
                        }
                        _ => ranq_agent::inspect(&options, here).await,
                    };
                    if json { print_json(&hardware) } else { print_facts(hardware.facts()) }
                })
            }
            Self::Agent(AgentCommand::Doctor { files, options, storage, json }) => {
                return block_on(one_thread, doctor(files, options, &storage, json));
            }
            Self::Agent(AgentCommand::Generalize { files, discard_jobs }) => {
                block_on(one_thread, async {
                    ranq_agent::generalize(&files, discard_jobs)
                        .await?
                        .iter()
                        .for_each(|path| say(&format!("removed {}", path.display())));
                    Ok(())
                })
            }
            Self::Agent(AgentCommand::ProbeGpus(options)) => Ok(ranq_agent::probe_gpus(&options)?),
            Self::Agent(AgentCommand::Supervise { in_container, .. }) => {
                ranq_agent::supervise(in_container.as_deref())
            }
            Self::Agent(AgentCommand::Pmix) => ranq_agent::host_pmix(),
            Self::Agent(AgentCommand::StorageWorker { task }) => {
                return Ok(ranq_agent::run_worker(&task));
            }
            Self::Agent(AgentCommand::Stacks { request }) => ranq_agent::print_stacks(&request),
            Self::Agent(AgentCommand::Fence { leases, daemon }) => {
                return ranq_agent::run_fenced(&leases, &daemon);
            }
        }
        .map(|()| 0)
    }
}

async fn doctor(
    files: NodeFiles,
    options: InspectOptions,
    storage: &[ranq_spec::Source],
    json: bool,
) -> Result<u8> {
    let diagnoses = ranq_agent::doctor(&files, &options, storage).await;
    let mut lines = Vec::new();
    for diagnosis in &diagnoses {
        let verdict = serde_json::json!(diagnosis.verdict);
        lines.push((
            diagnosis.check,
            format!("{}: {}", verdict.as_str().unwrap_or_default(), diagnosis.found),
        ));
        lines.extend(diagnosis.remedy.iter().map(|remedy| ("", format!("to mend: {remedy}"))));
    }
    if json { print_json(&diagnoses) } else { print_facts(lines) }?;
    Ok(diagnoses.iter().any(|diagnosis| diagnosis.verdict == Verdict::Error).into())
}
