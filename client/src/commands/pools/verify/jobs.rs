//! Runs one round's jobs side by side, and leaves none of them behind.

use crate::{
    Client,
    commands::submit::{enqueue, prepare},
    job_args::LoadedJobs,
    stops::Stops,
    terminal::say,
};
use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use ranq_proto::{
    printable,
    v1::{EndCause, Job, JobState, LogSource, Node, ReadLogsRequest},
};
use std::{collections::BTreeSet, time::Duration};
use tokio::time::{Instant, timeout_at};

const SUBMITTED_AT_ONCE: usize = 500;
const WATCHED_AT_ONCE: usize = 32;
/// A shorter wait is not worth a word.
const QUIET: Duration = Duration::from_secs(3);
const MOST_OUTPUT_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("stopped before all tests had run")]
pub struct Interrupted;

pub struct Ended {
    pub id: u64,
    pub stdout: String,
    pub exit_code: Option<i32>,
    /// Set unless the job succeeded.
    pub error: Option<String>,
}

/// It never got its nodes, or was cancelled. With the reason that the scheduler gave.
pub struct NotRun(pub String);

pub struct Runner<'a> {
    client: &'a Client,
    stops: Stops,
    /// How long a job may wait for its nodes.
    wait: ranq_spec::Duration,
    pub submitted: BTreeSet<u64>,
}

impl<'a> Runner<'a> {
    pub fn new(client: &'a Client, wait: ranq_spec::Duration) -> Result<Self> {
        Ok(Self { client, stops: Stops::catch(true)?, wait, submitted: BTreeSet::new() })
    }

    pub async fn nodes(&mut self) -> Result<Vec<Node>> {
        tokio::select! {
            biased;
            () = self.stops.next() => Err(Interrupted.into()),
            nodes = self.client.nodes("") => nodes,
        }
    }

    /// The results are in the order of `specs`.
    pub async fn run(&mut self, specs: &[ranq_spec::Job]) -> Result<Vec<Result<Ended, NotRun>>> {
        let mut ids = Vec::new();
        let results = self.submit_and_follow(specs, &mut ids).await;
        if results.is_err() && !ids.is_empty() {
            say("cancelling the tests' jobs; Ctrl-C stops waiting for that");
            tokio::select! {
                cancelled = self.client.cancel_each(&ids) => drop(cancelled?),
                _ = self.stops.interrupt.recv() => {}
            }
        }
        self.submitted.extend(ids);
        results
    }

    async fn submit_and_follow(
        &mut self,
        specs: &[ranq_spec::Job],
        ids: &mut Vec<u64>,
    ) -> Result<Vec<Result<Ended, NotRun>>> {
        let (client, wait) = (self.client, self.wait);
        for part in specs.chunks(SUBMITTED_AT_ONCE) {
            let mut jobs =
                LoadedJobs { specs: part.into(), base: ".".into(), names_nodes: true, notes: None };
            let prepared = prepare(client, &mut jobs).await?;
            // One signal must not cut this short, or the ids to cancel would be lost.
            let queued = tokio::select! {
                queued = enqueue(client, &jobs, prepared) => queued?,
                () = self.stops.twice() => return Err(Interrupted.into()),
            };
            ids.extend(queued.iter().map(|job| job.id));
        }
        let since = Instant::now();
        let each = ids.iter().zip(specs).map(|(&id, spec)| follow(client, id, spec, since, wait));
        tokio::select! {
            results = stream::iter(each).buffered(WATCHED_AT_ONCE).try_collect() => results,
            () = self.stops.next() => Err(Interrupted.into()),
        }
    }
}

async fn follow(
    client: &Client,
    id: u64,
    spec: &ranq_spec::Job,
    since: Instant,
    wait: ranq_spec::Duration,
) -> Result<Result<Ended, NotRun>> {
    let watch = async |deadline, is_enough: fn(&Job) -> bool| match timeout_at(
        deadline,
        client.watch(id, None, is_enough),
    )
    .await
    {
        Ok(job) => job,
        Err(_) => client.job(id).await,
    };
    let has_started: fn(&Job) -> bool = |job| job.state() != JobState::Queued;
    let patience = Duration::from_millis(wait.millis());
    let mut job = watch(since + QUIET.min(patience), has_started).await?;
    if !has_started(&job) {
        let (nodes, reason) = (spec.on_nodes.join(" and "), printable(&job.reason));
        say(&format!("waiting up to {wait} for {nodes}; job {id}: {reason}"));
        job = watch(since + patience, has_started).await?;
    }
    if !has_started(&job) {
        client.cancel(id).await?;
        return Ok(Err(NotRun(job.reason)));
    }
    // The time limit counts neither the pull of an image nor a dead mount's flush.
    let limit = Duration::from_millis(spec.time_limit.map_or(0, ranq_spec::Duration::millis));
    let job = watch(Instant::now() + limit + patience, |_| false).await?;
    if !job.state().has_ended() {
        client.cancel(id).await?;
    }
    let stdout = stdout_of(client, id).await?;
    // A tool's own last words say more than how its step ended.
    let mut lines = job.cause.iter().flat_map(|cause| &cause.last_lines).map(|line| line.trim());
    let last_line = lines.rfind(|line| !line.is_empty() && !line.starts_with("ranq: "));
    let error = match job.state() {
        JobState::Succeeded => None,
        // Somebody has stopped this job, which says nothing of its nodes.
        JobState::Cancelled => return Ok(Err(NotRun(job.reason))),
        JobState::Failed => Some(match last_line {
            Some(line) if job.end_cause() == EndCause::Exited => format!("{line:.200}"),
            _ => job.reason,
        }),
        state => Some(format!("it hung while {}", ranq_proto::word(state))),
    };
    Ok(Ok(Ended { id, stdout, exit_code: job.exit_code, error }))
}

async fn stdout_of(client: &Client, job: u64) -> Result<String> {
    let request =
        ReadLogsRequest { job, sources: vec![LogSource::Rank.into()], ..Default::default() };
    let read = async || {
        let mut chunks = client.connection.jobs().read_logs(request.clone()).await?.into_inner();
        let mut bytes = Vec::new();
        while let Some(chunk) = chunks.message().await? {
            if chunk.stream.is_some_and(|stream| !stream.stderr) {
                bytes.extend(chunk.data);
                // Results come last, after whatever a tool logs.
                bytes.drain(..bytes.len().saturating_sub(MOST_OUTPUT_BYTES));
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    client.retry(read).await
}
