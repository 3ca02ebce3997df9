//! Prepares a machine to be captured as an image.

use crate::{attempt, doctor::NodeFiles, state_dir::StateDir};
use anyhow::{Context, Result, ensure};
use std::{fs, path::PathBuf};

/// Removes all that belongs to this one machine, before its disk is captured as an image.
/// Returns what it removed.
pub async fn generalize(files: &NodeFiles, discard_jobs: bool) -> Result<Vec<PathBuf>> {
    let mut removed = Vec::new();
    if files.state.exists() {
        let (state, _lock) = StateDir::open(&files.state).context("stop the agent first")?;
        let jobs = state.recorded_attempts().len();
        ensure!(
            jobs == 0 || discard_jobs,
            "this node still has processes or uncollected files of {}; give --discard-jobs to lose them",
            ranq_proto::count(jobs, "job")
        );
        attempt::discard_all(&state).await?;
        removed = state.remove_own_files()?;
    }
    if files.token_file.exists() {
        fs::remove_file(&files.token_file)
            .with_context(|| format!("cannot remove {}", files.token_file.display()))?;
        removed.push(files.token_file.clone());
    }
    Ok(removed)
}
