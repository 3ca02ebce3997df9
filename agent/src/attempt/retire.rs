//! The end of an attempt on a node: no process is left, and no uncollected file is removed early.

use super::{
    contain,
    deletion::empty_out,
    job_inputs::INPUTS,
    listing::Listing,
    mounts,
    record::{Note, Record},
    task_dir,
};
use crate::{
    cgroup::Cgroup,
    clock,
    health::Health,
    isolation::OWN_FOLDERS,
    process::Process,
    state_dir::StateDir,
    storage,
    supervisor::{
        LOGS, OUTPUT, TMP, WORK,
        baseline::Baseline,
        protocol::{self, Order, Status},
        short_path,
    },
};
use cap_std::fs::Dir;
use nix::sys::signal::Signal;
use ranq_proto::v1::{AttemptId, Phase};
use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep, timeout},
};

const PATIENCE: Duration = Duration::from_secs(15);
const SEARCH_TIME: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(5);

/// The attempts that may still have processes.
pub fn unretired(state: &StateDir) -> Vec<AttemptId> {
    let mut attempts = state.recorded_attempts();
    attempts.retain(|&id| Record::new(state, id).read(Note::KeptUntil).is_none());
    attempts
}

/// Kills every job of an agent that has stopped. Returns the folders with files that were not collected.
pub async fn end_all_jobs(state: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let (state, _lock) = StateDir::open(state)?;
    end_all(&state).await;
    let has_files = |record: &Record| {
        let list = |dir: &Dir| Listing::take(dir, record, Baseline::load(dir).as_ref());
        let listing = record.folder().map(|folder| folder.enter(list)).unwrap_or_default();
        !is_collected(record) && (listing.entries.len() + listing.unreadable.len() > 0)
    };
    let records = state.recorded_attempts().into_iter().map(|id| Record::new(&state, id));
    Ok(records.filter(has_files).map(|record| record.job_dir().to_owned()).collect())
}

pub fn is_collected(record: &Record) -> bool {
    record.has(Note::OutputCollected) && record.has(Note::WorkCollected)
}

/// The scheduler gave the node up before it had heard of the attempt's upload, and so lacks its files.
pub fn keep_files(state: &StateDir, id: AttemptId) {
    for note in [Note::OutputCollected, Note::WorkCollected] {
        let _ = fs::remove_file(Record::new(state, id).path(note));
    }
}

pub async fn end_all(state: &StateDir) {
    crate::node_prep::end_script(state);
    let records: Vec<_> = unretired(state).into_iter().map(|id| Record::new(state, id)).collect();
    futures_util::future::join_all(records.iter().map(release)).await;
    storage::close_all(state).await;
}

/// Ends every job, and removes its files whether or not they were collected.
pub async fn discard_all(state: &StateDir) -> anyhow::Result<()> {
    end_all(state).await;
    state.recorded_attempts().into_iter().try_for_each(|id| remove(&Record::new(state, id)))?;
    anyhow::ensure!(
        state.recorded_attempts().is_empty(),
        "cannot empty {}; is something mounted there?",
        state.jobs().display()
    );
    Ok(())
}

/// Takes all from an attempt but its files. Returns the processes that would not die.
pub async fn release(record: &Record) -> Vec<Process> {
    // First: a retry may be writing already, and a process that waits on a paused mount cannot die.
    let set_aside = mounts::set_output_aside(record).await;
    let fenced =
        mounts::set_cached_writes_aside(record, record.was_started() && !is_collected(record))
            .await;
    let survivors = kill(record).await;
    short_path::remove(record.job_dir());
    if let Err(error) = set_aside.and(fenced).and(mounts::detach(record).await) {
        tracing::warn!("attempt {}: {error:#}", record.id);
    }
    survivors
}

/// Returns the processes that would not die.
pub async fn kill(record: &Record) -> Vec<Process> {
    let tidy =
        !record.was_started() || timeout(PATIENCE, abort_supervisor(record)).await.unwrap_or(false);
    if let Err(error) = contain::remove(record).await {
        tracing::warn!("cannot remove the container of attempt {} yet: {error:#}", record.id);
    }
    let deadline = Instant::now() + PATIENCE;
    let (cgroup, mut stuck) = (record.cgroup(), Vec::new());
    loop {
        let mut leftovers = Vec::new();
        if !tidy {
            // These need no search, and so die even if that hangs.
            cgroup.iter().for_each(Cgroup::kill);
            leftovers = search(record, &mut stuck).await;
            leftovers.extend(record.supervisor());
        }
        leftovers.iter().for_each(|process| process.signal(Signal::SIGKILL));
        let held =
            cgroup.as_ref().filter(|cgroup| !cgroup.remove()).inspect(|cgroup| cgroup.kill());
        if leftovers.is_empty() && held.is_none() {
            return leftovers;
        } else if Instant::now() > deadline {
            return held.into_iter().flat_map(|cgroup| cgroup.members()).chain(leftovers).collect();
        }
        sleep(POLL).await;
    }
}

/// For the job's processes, on a thread that can be left behind. One that it hangs on joins `stuck`.
async fn search(record: &Record, stuck: &mut Vec<Process>) -> Vec<Process> {
    loop {
        let (job_dir, skipped) = (record.job_dir().to_owned(), stuck.clone());
        let ((found, answer), (reading, last_read)) = (oneshot::channel(), watch::channel(None));
        let may_read = move |it| !skipped.contains(&it) && reading.send(Some(it)).is_ok();
        let _ = std::thread::Builder::new()
            .spawn(move || found.send(Process::of_job(&job_dir, may_read)));
        match timeout(SEARCH_TIME, answer).await {
            Ok(found) => return found.unwrap_or_default(),
            Err(_) => stuck.extend(*last_read.borrow()),
        }
    }
}

/// True if it ended its job's processes before it went.
async fn abort_supervisor(record: &Record) -> bool {
    record.wake_supervisor();
    let Ok(mut connection) = record.connect().await else { return false };
    let _ = protocol::send(&mut connection, &Order { abort: true, ..Order::default() }).await;
    let mut phase = Phase::Preparing;
    while let Ok(status) = protocol::receive::<Status>(&mut connection).await {
        phase = status.report.map_or(phase, |report| report.phase());
    }
    phase == Phase::Collecting
}

/// Removes the folder, or keeps what the scheduler does not have of it.
pub async fn put_away(record: Record, health: &Arc<Health>) {
    loop {
        let (own, health) = (record.clone(), health.clone());
        let tried = tokio::task::spawn_blocking(move || {
            health.look_for_filler();
            try_to_put_away(&own)
        })
        .await;
        let Ok(Err(error)) = tried else { return };
        tracing::warn!("cannot put attempt {} away, and will try again: {error}", record.id);
        sleep(PATIENCE).await;
    }
}

fn try_to_put_away(record: &Record) -> io::Result<()> {
    // A full disk may refuse the move, and must not keep a folder from being removed.
    let moved = task_dir::move_out(record);
    if !record.was_started() || is_collected(record) || holds_nothing(record) {
        return remove(record);
    }
    let sent = record.has(Note::OutputCollected).then_some([OUTPUT, LOGS]);
    let spent = Vec::from_iter(
        [TMP, INPUTS].into_iter().chain(OWN_FOLDERS).chain(sent.into_iter().flatten()),
    );
    let _ = empty_out(record.job_dir(), |name| spent.iter().any(|it| name == Path::new(it)));
    moved?;
    let keep_ms = record.read(Note::KeepFor).and_then(|text| text.parse().ok()).unwrap_or(i64::MAX);
    record.write(Note::KeptUntil, clock::unix_ms().saturating_add(keep_ms))?;
    let folder = record.own_dir.display();
    tracing::info!("keeping the uncollected files of attempt {} in {folder}", record.id);
    Ok(())
}

fn holds_nothing(record: &Record) -> bool {
    let is_empty = |dir: &Dir, folder| match dir.read_dir(folder) {
        Ok(mut entries) => entries.next().is_none(),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    };
    match record.folder() {
        Ok(folder) => folder.enter(|dir| [WORK, OUTPUT, LOGS].iter().all(|it| is_empty(dir, it))),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    }
}

/// Removes the files whose time is up, and tries again with containers and mounts that would not go.
pub async fn tidy_retired(state: &StateDir) {
    for record in state.recorded_attempts().into_iter().map(|id| Record::new(state, id)) {
        let Some(until) = record.read(Note::KeptUntil) else { continue };
        if let Err(error) = mounts::set_cached_writes_aside(&record, false).await {
            tracing::warn!("attempt {} still holds a mount paused: {error:#}", record.id);
            continue;
        }
        let is_due = until.parse().is_ok_and(|until: i64| until <= clock::unix_ms())
            || record.read(Note::KeepFor).is_some_and(|time| time == "0");
        if contain::remove(&record).await.is_ok() && is_due {
            tracing::info!(
                "removing the uncollected files of attempt {}, whose time is up",
                record.id
            );
            let _ = tokio::task::spawn_blocking(move || remove(&record)).await;
        }
    }
}

/// Gives up the files of the attempts that `wanted` stands for, as in `Question.discard`.
pub async fn discard(state: &StateDir, wanted: AttemptId) -> anyhow::Result<()> {
    let is_meant = |id: &AttemptId| {
        *id == wanted || wanted.job == 0 || (wanted.number == 0 && wanted.job == id.job)
    };
    for id in state.recorded_attempts().into_iter().filter(is_meant) {
        let record = Record::new(state, id);
        if record.has(Note::KeptUntil) {
            tokio::task::spawn_blocking(move || remove(&record)).await??;
        } else if wanted.job != 0 {
            record.write(Note::KeepFor, 0)?;
        }
    }
    Ok(())
}

/// What will not go is left to `tidy_retired`. It fails only if even that cannot be noted.
fn remove(record: &Record) -> io::Result<()> {
    let removed =
        empty_out(record.job_dir(), |_| true).and_then(|()| fs::remove_dir(record.job_dir()));
    match removed {
        Err(error) if record.job_dir().exists() => {
            tracing::warn!(
                "cannot remove {}, and will try again in an hour: {error}",
                record.job_dir().display()
            );
            record.write(Note::KeptUntil, clock::unix_ms() + 3_600_000)
        }
        // The record is all that knows of a container that is still there.
        _ if matches!(
            record.read_json(Note::Container),
            Some(contain::Contained::Whole { .. })
        ) =>
        {
            record.write(Note::KeptUntil, 0)
        }
        _ if record.dir.exists() => fs::remove_dir_all(&record.dir),
        _ => Ok(()),
    }
}
