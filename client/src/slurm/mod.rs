//! `ranq slurm`: Slurm's commands, and what gives a job Slurm's variables.
//!
//! `script` reads a job and `admit` fits it to the cluster. On the nodes, `inside` starts the
//! script and its steps. `report` prints jobs and nodes, and `scancel` and `scontrol` change them.

mod admit;
mod environment;
mod inside;
mod link;
mod place;
mod report;
mod sbatch;
mod scancel;
mod scontrol;
mod script;
mod srun;

pub(crate) use {admit::admit, place::keep_on_this_machine, script::load_script};

use crate::{
    Client, Usage,
    error::{ReaderGone, describe},
    terminal::print,
};
use anyhow::Result;
use ranq_proto::{Token, TokenKind, printable};
use ranq_spec::foreign::slurm::getopt::{self, Options};
use std::{
    ffi::{OsStr, OsString},
    io::Write,
};

pub const SLURM_COMMANDS: [&str; 7] =
    ["sbatch", "srun", "squeue", "scancel", "sacct", "sinfo", "scontrol"];

/// Programs compare this with the versions in which Slurm's behaviour changed.
const VERSION: &str = "23.11.0";

#[derive(clap::Args)]
pub struct SlurmArgs {
    /// One of Slurm's commands, or `link` to make links under their names in a folder
    pub command: String,
    /// Its flags and arguments, as in Slurm; `ranq slurm sbatch --help` lists them
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, value_name = "ARGS")]
    pub words: Vec<OsString>,
}

/// Returns the exit code, which is 1 for any failure of the command itself, as in Slurm.
pub fn run_slurm(name: &str, words: &[OsString]) -> u8 {
    dispatch(name, words).unwrap_or_else(|error| {
        if error.is::<ReaderGone>() {
            return crate::report(&error);
        }
        let name = if SLURM_COMMANDS.contains(&name) { name } else { "ranq slurm" };
        describe(&error).lines().for_each(|line| tell(name, &format!("error: {line}")));
        1
    })
}

fn dispatch(name: &str, words: &[OsString]) -> Result<u8> {
    let texts = || words.iter().map(|word| text(word)).collect::<Result<Vec<_>>>();
    match name {
        "srun" => srun::run(words),
        "batch" => inside::batch::run(words),
        "task" => inside::task::run(words),
        "link" => link::run(words).map(|()| 0),
        _ if !SLURM_COMMANDS.contains(&name) => Err(usage(match name {
            "salloc" => {
                "there is no salloc; `ranq slurm srun --pty bash` gives a shell in a job".into()
            }
            _ => format!(
                "there is no command {name:?}; there are {} and link",
                SLURM_COMMANDS.join(", ")
            ),
        })),
        _ => {
            inside::hand_over_for_login(name, words)?;
            match name {
                "sbatch" => sbatch::run(&texts()?),
                "scancel" => scancel::run(&texts()?),
                "scontrol" => scontrol::run(&texts()?),
                "squeue" => report::squeue::run(&texts()?).map(|()| 0),
                "sacct" => report::sacct::run(&texts()?).map(|()| 0),
                _ => report::sinfo::run(&texts()?).map(|()| 0),
            }
        }
    }
}

pub(crate) fn text(word: &OsStr) -> Result<String> {
    let why =
        || usage(format!("{} is not UTF-8, as a job's words and paths must be", word.display()));
    word.to_str().map(String::from).ok_or_else(why)
}

fn usage(why: String) -> anyhow::Error {
    Usage(why).into()
}

/// A line on stderr, under a command's name.
fn tell(command: &str, line: &str) {
    // One write keeps it whole beside the lines of other processes.
    let _ = std::io::stderr().write_all(format!("{command}: {}\n", printable(line)).as_bytes());
}

/// Answers `--help` and `--version`, and says whether it did.
fn answer_about(synopsis: &str, tables: &[&'static str], options: &Options) -> Result<bool> {
    if options.has("version") {
        print(&format!("slurm {VERSION}"))?;
    } else if options.has("help") || options.has("usage") {
        let mut names = Vec::from_iter(tables.iter().flat_map(|table| getopt::names(table)));
        names.sort_unstable();
        let rows = Vec::from_iter(names.chunks(5).map(|row| format!("  --{}", row.join(" --"))));
        print(&format!(
            "Usage: {synopsis}\n\nThis is ranq {}. It takes these options of Slurm's; see \"From Slurm\" in its manual.\n\n{}",
            env!("CARGO_PKG_VERSION"),
            rows.join("\n")
        ))?;
    } else {
        return Ok(false);
    }
    Ok(true)
}

/// Reads a command line whose options may stand anywhere. `None` if it asked only for help.
fn parse(
    synopsis: &str,
    table: &'static str,
    words: &[String],
) -> Result<Option<(Options, Vec<String>)>> {
    let tables = [table, "help usage V|version v|verbose"];
    let (options, rest) = Options::parse_mixed(&tables, words).map_err(usage)?;
    Ok((!answer_about(synopsis, &tables, &options)?).then_some((options, rest)))
}

/// In a job, its own login stands in for a profile.
fn with_client<T>(work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let client = match std::env::var(inside::TOKEN) {
            Ok(token) => Client::new(&Token::parse_as(&token, TokenKind::Login)?)?,
            Err(_) => Client::from_profile()?,
        };
        work(&client).await
    });
    runtime.shutdown_background();
    result
}
