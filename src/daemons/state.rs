//! The commands that copy a scheduler's state.

use anyhow::Result;
use ranq_client::{Usage, say};
use ranq_scheduler::Location;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Whose {
    #[command(flatten)]
    location: Location,
    /// The scheduler's config file, in place of these flags
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Copy the cluster's state into a new folder, while it runs
    Backup {
        /// It holds the cluster's keys, so keep it private
        #[arg(value_name = "BACKUP")]
        folder: PathBuf,
        /// Leave out logs, outputs and sent files
        #[arg(long)]
        without_files: bool,
        #[command(flatten)]
        whose: Whose,
    },
    /// Restore a backup into a state folder that holds no cluster yet
    Restore {
        /// From `ranq scheduler backup`
        #[arg(value_name = "BACKUP")]
        folder: PathBuf,
        #[command(flatten)]
        whose: Whose,
    },
    /// Move a stopped scheduler's cluster from SQLite to --database and --files
    Migrate(Whose),
}

fn check(location: &Location) -> Result<&Location> {
    location.check().map_err(|error| Usage(format!("{error:#}")))?;
    Ok(location)
}

impl Command {
    pub fn execute(self) -> Result<()> {
        say(&match self {
            Self::Backup { folder, without_files, whose } => {
                ranq_scheduler::backup(check(&whose.location)?, &folder, !without_files)?;
                format!("the backup is in {}", folder.display())
            }
            Self::Restore { folder, whose } => {
                let first_job = ranq_scheduler::restore(&folder, check(&whose.location)?)?;
                format!(
                    "restored, and job ids go on from {first_job}; start the scheduler, \
                     and revoke again what was revoked after the backup"
                )
            }
            Self::Migrate(whose) => {
                ranq_scheduler::migrate(check(&whose.location)?)?;
                "moved; start the scheduler with the same --database and --files".into()
            }
        });
        Ok(())
    }
}
