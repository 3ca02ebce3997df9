//! Reads and follows a job's logs from the scheduler's disk. A slow reader costs no memory.

use super::{
    Replies, Reply, Services, Sink, credential::Credential, disk_failed, produce, rest_after,
};
use crate::{
    core::model::{JobId, Outcome},
    data::log_dir,
    history,
    watchers::Interest,
};
use ranq_files::log::{self, Log};
use ranq_proto::v1::{AttemptId, LogChunk, LogSource, LogStream, ReadLogsRequest, ShortLog};
use std::{
    collections::BTreeMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};
use tonic::Status;

const CHUNK_BYTES: usize = 256 << 10;
/// A reader who skims gets this much of the logs' ends at a time, shared among the streams.
const SKIM_BYTES: u64 = 256 << 10;
const LEAST_SKIM_BYTES: u64 = 1 << 10;
const SKIM_GAP: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
enum Pace {
    EveryByte,
    Skim,
}

/// An attempt, as far as its logs are concerned.
struct Target {
    id: AttemptId,
    nodes: Vec<String>,
    rank_count: u32,
    /// Those that came with a report, each with its node's place.
    short_logs: Vec<(usize, ShortLog)>,
    /// Its logs are complete.
    ended: bool,
}

enum Kept {
    InFiles(Arc<Log>),
    Short(Vec<u8>),
}

impl Kept {
    fn end(&self) -> u64 {
        match self {
            Self::InFiles(log) => log.end(),
            Self::Short(data) => data.len() as u64,
        }
    }
}

struct Cursor {
    /// 0 until there is a first attempt to settle on.
    attempt: u32,
    offsets: BTreeMap<LogStream, u64>,
}

impl Services {
    pub(super) async fn send_logs(
        self,
        credential: Credential,
        request: ReadLogsRequest,
        sink: Sink<LogChunk>,
    ) -> Result<(), Status> {
        self.send_logs_at(Pace::EveryByte, credential, request, sink).await
    }

    /// Starts near each stream's end, and skips ahead of a flood. The chunks' offsets show the gaps.
    pub fn skim_logs(
        &self,
        credential: Credential,
        request: ReadLogsRequest,
    ) -> Reply<Replies<LogChunk>> {
        produce(|sink| self.clone().send_logs_at(Pace::Skim, credential, request, sink))
    }

    async fn send_logs_at(
        self,
        pace: Pace,
        credential: Credential,
        request: ReadLogsRequest,
        sink: Sink<LogChunk>,
    ) -> Result<(), Status> {
        // From here on it does without the engine. The gate ends the call if its credential ends.
        let id = JobId(request.job);
        self.engine.ask(move |state| credential.job(state, id).map(drop)).await?;
        let mut changes = self.watchers.watch(id, Interest::StateAndLogs);
        let offsets =
            request.resume.iter().map(|at| (at.stream.unwrap_or_default(), at.offset)).collect();
        let mut cursor = Cursor { attempt: request.attempt, offsets };
        let mut has_read = false;
        loop {
            changes.mark_unchanged();
            let started = Instant::now();
            let (target, job_ended) = self.target(&request, cursor.attempt, has_read).await?;
            let Some(target) = target else {
                if job_ended || !request.follow {
                    return Ok(());
                }
                let _ = changes.changed().await;
                continue;
            };
            (cursor.attempt, has_read) = (target.id.number, true);
            let logs = self.list_logs(&target, &request).await.map_err(disk_failed)?;
            let cost = started.elapsed();
            let mut is_behind = false;
            let share = (SKIM_BYTES / logs.len().max(1) as u64).max(LEAST_SKIM_BYTES);
            for (stream, (node_rank, log)) in logs {
                let offset = cursor.offsets.entry(stream).or_default();
                if pace == Pace::Skim {
                    *offset = log.end().saturating_sub(share).max(*offset);
                }
                // While the job runs each stream gets a turn, so that a flood hides no other.
                let mut turns = if request.follow && !target.ended { 4 } else { usize::MAX };
                while *offset < log.end() && turns > 0 {
                    let Some(chunk) =
                        self.read_chunk(&target, node_rank, stream, &log, *offset).await?
                    else {
                        break;
                    };
                    *offset = chunk.offset + chunk.data.len() as u64;
                    sink.send(chunk).await?;
                    turns -= 1;
                }
                is_behind |= turns == 0;
            }
            if !request.follow || (target.ended && !request.later_attempts) {
                return Ok(());
            } else if target.ended {
                cursor = Cursor { attempt: cursor.attempt + 1, offsets: BTreeMap::new() };
            } else if !is_behind {
                rest_after(cost).await;
                if pace == Pace::Skim {
                    tokio::time::sleep(SKIM_GAP).await;
                }
                let _ = changes.changed().await;
            }
        }
    }

    /// The attempt to read, if it has started, and whether the job has ended.
    async fn target(
        &self,
        request: &ReadLogsRequest,
        number: u32,
        has_read: bool,
    ) -> Result<(Option<Target>, bool), Status> {
        let (id, task, rank) = (JobId(request.job), request.task, request.rank);
        let may_be_absent = number <= 1 || has_read || request.later_attempts;
        let job = self.history.job(id).await?;
        let task = history::or_unstarted(self.history.find_task(id.task(task)).await?, &job, task)?;
        let attempt = match task.attempt(number) {
            _ if number == 0 => task.attempts.last(),
            found if may_be_absent => found.ok(),
            found => Some(found?),
        };
        let target = attempt.map(|attempt| Target {
            id: attempt.id,
            nodes: attempt.shares.iter().map(|share| share.node.clone()).collect(),
            rank_count: attempt.followed_ranks(&job.spec),
            short_logs: (attempt.shares.iter().enumerate())
                .flat_map(|(at, it)| it.report.short_logs.iter().map(move |log| (at, log.clone())))
                .collect(),
            ended: attempt.has_ended(),
        });
        if let Some((rank, target)) =
            rank.zip(target.as_ref()).filter(|(rank, target)| *rank >= target.rank_count)
        {
            let last = target.rank_count.saturating_sub(1);
            return Err(Status::not_found(format!(
                "job {id} has no rank {rank}; its last is {last}"
            )));
        }
        // The job is as it was at its retry, so only the time shows which tasks have run again.
        let retried_at = job.progress.as_ref().and_then(|it| Some(it.reopening?.asked_at));
        let is_final = |end: &Outcome| !job.will_reopen(&task) || Some(end.at) > retried_at;
        Ok((target, task.outcome.as_ref().is_some_and(is_final)))
    }

    /// The streams asked for, each with its node's place.
    async fn list_logs(
        &self,
        target: &Target,
        request: &ReadLogsRequest,
    ) -> io::Result<BTreeMap<LogStream, (usize, Kept)>> {
        let (id, nodes, sources, rank) =
            (target.id, target.nodes.len(), request.sources.clone(), request.rank);
        let wanted = move |stream: &LogStream| {
            (sources.is_empty() || sources.contains(&stream.source))
                && rank
                    .is_none_or(|rank| stream.source() == LogSource::Rank && stream.index == rank)
        };
        let short = target.short_logs.iter().filter_map(|(node_rank, log)| {
            Some((log.stream.filter(&wanted)?, (*node_rank, Kept::Short(log.data.clone()))))
        });
        let mut found: BTreeMap<_, _> = short.collect();
        self.data
            .logs
            .folder
            .run(move |root| {
                for node_rank in 0..nodes {
                    let logs = match root.open_dir(log_dir(id, node_rank)) {
                        Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                        dir => log::list(&dir?)?,
                    };
                    let logs = logs.into_iter().filter(|(stream, _)| wanted(stream));
                    found.extend(
                        logs.map(|(stream, log)| (stream, (node_rank, Kept::InFiles(log.into())))),
                    );
                }
                Ok(found)
            })
            .await
    }

    async fn read_chunk(
        &self,
        target: &Target,
        node_rank: usize,
        stream: LogStream,
        log: &Kept,
        from: u64,
    ) -> Result<Option<LogChunk>, Status> {
        let read = match log {
            Kept::Short(data) => data.get(from as usize..).map(|rest| (from, rest.to_vec())),
            Kept::InFiles(log) => {
                let (path, log) = (log_dir(target.id, node_rank), log.clone());
                let read = self
                    .data
                    .logs
                    .folder
                    .run(move |root| log.read(&root.open_dir(path)?, from, CHUNK_BYTES));
                read.await.map_err(disk_failed)?
            }
        };
        Ok(read.map(|(offset, data)| LogChunk {
            attempt: target.id.number,
            stream: Some(stream),
            node: target.nodes[node_rank].clone(),
            offset,
            data,
            cut_bytes: offset - from,
            rank_count: target.rank_count,
        }))
    }
}
