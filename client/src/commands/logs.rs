use crate::{
    Client,
    error::output_failed,
    log_printer::{LogPrinter, Subject},
    terminal::{time_ago, without_progress},
};
use anyhow::Result;
use ranq_proto::v1::{Job, LogChunk, LogPosition, LogSource, ReadLogsRequest};
use ranq_spec::Array;
use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    iter::{from_fn, once},
    time::{Duration, Instant},
};
use tokio::sync::mpsc;

const PROGRESS_BAR_GAP: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Logs {
    job: u64,
    /// Keep printing until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Only this rank, byte for byte
    #[arg(long, value_name = "N", conflicts_with = "prep")]
    rank: Option<u32>,
    /// Only this task of an array or a sweep [default: each in turn]
    #[arg(long, value_name = "N")]
    task: Option<u32>,
    /// Only this attempt, counted from 1 [default: the latest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
    /// What the job's prep printed
    #[arg(long)]
    prep: bool,
    /// Only the last N lines of each rank's stdout, and of its stderr
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<u32>,
    /// Only what was printed in this last stretch of time, such as 10m
    #[arg(long, value_name = "TIME")]
    since: Option<ranq_spec::Duration>,
    /// Start each line with the time at which it was printed
    #[arg(short, long)]
    timestamps: bool,
}

impl Logs {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let job = client.job_or_task(self.job, self.task).await?;
        let (subject, sources) = match (self.prep, self.rank) {
            (true, _) => (Subject::Prep, vec![LogSource::Prep.into()]),
            (_, Some(_)) => (Subject::OneRank, vec![LogSource::Rank.into()]),
            // If prep is all that has run, its log is what the user is looking for.
            _ if !super::jobs::has_got_past_prep(&job) => (Subject::Job, Vec::new()),
            _ => (Subject::Job, vec![LogSource::Rank.into(), LogSource::Launcher.into()]),
        };
        let request = ReadLogsRequest {
            job: self.job,
            task: self.task.unwrap_or(0),
            attempt: self.attempt.unwrap_or(0),
            sources,
            rank: self.rank,
            follow: self.follow,
            later_attempts: self.follow && self.attempt.is_none(),
            tail: self.tail,
            since: self.since.map(time_ago),
            by_time: true,
            timestamps: self.timestamps,
            ..Default::default()
        };
        print(client, &job, request, subject).await
    }
}

/// The tasks of a job that has many come one after the other.
pub async fn print(
    client: &Client,
    job: &Job,
    request: ReadLogsRequest,
    subject: Subject,
) -> Result<()> {
    // Writing can block for ever, and signals and keepalives must still be served.
    let (sender, mut chunks) = mpsc::channel(4);
    let shows_times = request.timestamps;
    let printing = async move {
        let Some(first) = chunks.recv().await else { return Ok(()) };
        let chunks = once(first).chain(from_fn(move || chunks.blocking_recv()));
        let written = tokio::task::spawn_blocking(move || write_out(chunks, subject, shows_times));
        written.await?.map_err(output_failed)
    };
    let reading = async move {
        let Some(counts) = job.tasks else { return read(client, request, None, &sender).await };
        let spec: ranq_spec::Job = serde_json::from_str(&job.spec)?;
        let unstarted_in = |job: &Job| job.unstarted_tasks.parse::<Array>().ok();
        let (mut unstarted, mut may_start) = (unstarted_in(job), request.follow);
        for task in (0..counts.total).map(|position| spec.task_index_at(position)) {
            let is_in = |tasks: &Option<Array>| tasks.as_ref().is_some_and(|it| it.contains(task));
            if may_start && is_in(&unstarted) {
                let now = client.job(job.id).await?;
                (unstarted, may_start) = (unstarted_in(&now), !now.state().has_ended());
            }
            if !may_start && is_in(&unstarted) {
                continue;
            }
            read(client, ReadLogsRequest { task, ..request.clone() }, Some(task), &sender).await?;
        }
        Ok(())
    };
    tokio::try_join!(reading, printing).map(drop)
}

/// With the task to label it with.
type Chunk = (Option<u32>, LogChunk);

/// After a broken connection it goes on from the very byte where it stopped.
async fn read(
    client: &Client,
    mut request: ReadLogsRequest,
    label: Option<u32>,
    sender: &mpsc::Sender<Chunk>,
) -> Result<()> {
    let follow = request.follow;
    let mut offsets = BTreeMap::new();
    let read = async move || {
        request.resume =
            offsets.iter().map(|(&stream, &offset)| LogPosition { stream, offset }).collect();
        let mut stream = client.connection.jobs().read_logs(request.clone()).await?.into_inner();
        while let Some(chunk) = stream.message().await? {
            let earlier = std::mem::replace(&mut request.attempt, chunk.attempt);
            if earlier != chunk.attempt {
                offsets.clear();
                request.tail.take_if(|_| earlier != 0);
            }
            offsets.insert(chunk.stream, chunk.offset + chunk.data.len() as u64);
            if sender.send((label, chunk)).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    if follow { client.retry_for_ever(read).await } else { client.retry(read).await }
}

fn write_out(
    chunks: impl Iterator<Item = Chunk>,
    subject: Subject,
    shows_times: bool,
) -> io::Result<()> {
    let mut printer =
        LogPrinter::<Box<dyn Write>>::new(subject, Box::new(io::stdout()), Box::new(io::stderr()))
            .with_times(shows_times);
    let is_watched = io::stdout().is_terminal() && io::stderr().is_terminal();
    let mut bars_shown = Instant::now();
    for (task, chunk) in chunks {
        without_progress(|| printer.begin_task(task).and_then(|()| printer.print(chunk)))?;
        if is_watched && bars_shown.elapsed() > PROGRESS_BAR_GAP {
            bars_shown = Instant::now();
            without_progress(|| printer.show_progress_bars())?;
        }
    }
    without_progress(|| printer.finish())
}
