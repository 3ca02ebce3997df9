//! Gives every attempt of a task the same path, since checkpoints hold their own absolute paths.
//!
//! An attempt runs in `jobs/JOB.TASK`. What is kept of it moves to `jobs/JOB.TASK.ATTEMPT`.

use super::record::{Note, Record};
use crate::{clock, state_dir::StateDir};
use std::{
    fs, io,
    os::unix::fs::DirBuilderExt,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

/// For an earlier attempt's processes to be killed, and its mounts to be taken away.
const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);

/// An attempt that is being aborted may still be making its folder when its successor starts.
static MOVING_IN: Mutex<()> = Mutex::new(());

/// Makes the attempt's folder, unless it has one.
pub async fn move_in(state: &StateDir, record: &Record) -> io::Result<()> {
    let began = Instant::now();
    while !try_to_move_in(state, record)? {
        if began.elapsed() > PATIENCE {
            let folder = record.task_dir.display();
            return Err(io::Error::other(format!("an earlier attempt still has {folder}")));
        }
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

fn try_to_move_in(state: &StateDir, record: &Record) -> io::Result<bool> {
    let _alone = MOVING_IN.lock().unwrap_or_else(PoisonError::into_inner);
    if record.job_dir().exists() {
        return Ok(true);
    }
    let (id, is_taken) = (record.id, record.task_dir.exists());
    if is_taken || id.number > 1 {
        let others = state.recorded_attempts().into_iter().filter(|other| *other != id);
        let mut of_task = others.filter(|other| (other.job, other.task) == (id.job, id.task));
        if of_task.any(|other| Record::new(state, other).has(Note::InTaskDir)) {
            return Ok(false);
        }
    }
    if is_taken && record.task_dir.exists() {
        let aside = record.task_dir.with_added_extension(format!("found-{}", clock::unix_ms()));
        tracing::warn!("a folder that no attempt owns is now {}", aside.display());
        fs::rename(&record.task_dir, aside)?;
    }
    record.write(Note::InTaskDir, "")?;
    fs::DirBuilder::new().mode(0o700).create(&record.task_dir).map(|()| true)
}

/// Call it once the attempt's processes are gone. It is safe to repeat.
pub fn move_out(record: &Record) -> io::Result<()> {
    if !record.has(Note::InTaskDir) {
        return Ok(());
    }
    if !record.own_dir.exists() && record.task_dir.exists() {
        fs::rename(&record.task_dir, &record.own_dir)?;
    }
    fs::remove_file(record.path(Note::InTaskDir))
}
