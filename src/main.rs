#[cfg(feature = "daemons")]
mod daemons;
mod manual;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use std::{ffi::OsString, path::Path, process::ExitCode};

/// Runs multi-node GPU and MPI jobs on your own VMs.
#[derive(Parser)]
#[command(name = "ranq", version, max_term_width = 110)]
#[allow(clippy::large_enum_variant, reason = "there is one, for a moment")]
enum Cli {
    #[command(flatten)]
    Client(ranq_client::Command),
    /// Slurm's commands: sbatch, srun, squeue, scancel, sacct, sinfo and scontrol
    Slurm(ranq_client::SlurmArgs),
    #[cfg(feature = "daemons")]
    #[command(flatten)]
    Daemons(daemons::Command),
    #[command(flatten)]
    Manual(manual::Command),
}

fn main() -> ExitCode {
    ExitCode::from(dispatch().unwrap_or_else(|error| ranq_client::report(&error)))
}

fn dispatch() -> Result<u8> {
    let args: Vec<_> = std::env::args_os().collect();
    // Jobs can wait for this one, and building the whole command line takes a millisecond.
    #[cfg(feature = "daemons")]
    if matches!(&args[..], [_, agent, verb] if agent == "agent" && verb == "supervise") {
        return ranq_agent::supervise(None).map(|()| 0);
    }
    if let Some((name, words)) = slurm_command(&args) {
        return Ok(ranq_client::run_slurm(name, words));
    }
    #[cfg(feature = "daemons")]
    let args = daemons::with_config_file(args, &Cli::command)?;
    // Only help shows the examples, so no other start pays for them.
    let cli = Cli::try_parse_from(&args).unwrap_or_else(|error| {
        let with_examples = manual::with_examples(Cli::command()).try_get_matches_from(&args);
        let verb = args.get(1).and_then(|verb| verb.to_str()).unwrap_or_default();
        manual::with_tip(with_examples.err().unwrap_or(error), verb).exit()
    });
    match cli {
        #[cfg(feature = "daemons")]
        Cli::Client(ranq_client::Command::Run(
            run @ ranq_client::Run { local: Some(nodes), .. },
        )) => daemons::run_local(run, nodes),
        Cli::Client(command) => {
            block_on(tokio::runtime::Builder::new_current_thread(), command.execute())
        }
        Cli::Slurm(slurm) => Ok(ranq_client::run_slurm(&slurm.command, &slurm.words)),
        #[cfg(feature = "daemons")]
        Cli::Daemons(command) => command.execute(),
        Cli::Manual(command) => command.execute(Cli::command()).map(|()| 0),
    }
}

/// Slurm's commands read their own flags. A link from `ranq slurm link` names one by its own name.
fn slurm_command(args: &[OsString]) -> Option<(&str, &[OsString])> {
    let (program, words) = args.split_first()?;
    match (Path::new(program).file_name()?.to_str()?, words) {
        (name, _) if ranq_client::SLURM_COMMANDS.contains(&name) => Some((name, words)),
        (_, [slurm, name, words @ ..]) if slurm == "slurm" => {
            Some((name.to_str().filter(|name| !name.starts_with('-'))?, words))
        }
        _ => None,
    }
}

/// Does not wait for threads that are stuck on a disk or a pipe.
fn block_on<T>(
    mut runtime: tokio::runtime::Builder,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let runtime = runtime.enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
