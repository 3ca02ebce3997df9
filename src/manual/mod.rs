//! What teaches the command line: examples in `--help`, tips, shell completions and man pages.

mod completions;
mod examples;
mod man_pages;
mod tips;

pub use examples::with_examples;
pub use tips::with_tip;

use anyhow::Result;
use clap_complete::Shell;
use std::path::PathBuf;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a script that makes a shell complete ranq's commands and flags
    Completions { shell: Shell },
    /// Write a man page for each command into a folder
    ManPages {
        /// It is made if need be
        #[arg(value_name = "DIR")]
        to: PathBuf,
    },
}

impl Command {
    pub fn execute(self, cli: clap::Command) -> Result<()> {
        let mut cli = cli.disable_help_subcommand(true);
        cli.build();
        match self {
            Self::Completions { shell } => {
                ranq_client::print_bytes(&completions::script(shell, &cli))
            }
            Self::ManPages { to } => man_pages::write(&cli, &to),
        }
    }
}

fn visible_subcommands(command: &clap::Command) -> impl Iterator<Item = &clap::Command> {
    command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set())
}
