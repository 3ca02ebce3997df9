//! Reads and follows a job's logs from the scheduler's disk. A slow reader costs no memory.

mod kept;
mod round;

use super::{
    Replies, Reply, Services, Sink, credential::Credential, disk_failed, produce, rest_after,
};
use crate::{
    core::model::{JobId, Outcome, Time},
    data::log_dir,
    history,
    watchers::Interest,
};
use cap_std::fs::Dir;
use kept::Kept;
use ranq_files::log;
use ranq_proto::v1::{AttemptId, LogChunk, LogSource, LogStream, ReadLogsRequest, ShortLog};
use round::{Round, Streams};
use std::{
    collections::BTreeMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};
use tonic::Status;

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
        let (mut has_read, mut is_first_look) = (false, true);
        loop {
            changes.mark_unchanged();
            let started = Instant::now();
            let (target, job_ended) = self.target(&request, cursor.attempt, has_read).await?;
            let Some(target) = target else {
                if job_ended || !request.follow {
                    return Ok(());
                }
                is_first_look = false;
                let _ = changes.changed().await;
                continue;
            };
            (cursor.attempt, has_read) = (target.id.number, true);
            let streams = self.list_logs(&target, &request).await.map_err(disk_failed)?;
            let cost = started.elapsed();
            // What appears after the first look is new, and so belongs to the tail.
            let tail = request.tail.filter(|_| std::mem::take(&mut is_first_look));
            let since_ms = request.since.map(|since| Time::from(since).0);
            self.skip_to_starts(&streams, &mut cursor.offsets, tail, since_ms).await?;
            let share = (SKIM_BYTES / streams.len().max(1) as u64).max(LEAST_SKIM_BYTES);
            for (stream, (_, kept)) in streams.iter().filter(|_| pace == Pace::Skim) {
                let offset = cursor.offsets.entry(*stream).or_default();
                *offset = kept.end().saturating_sub(share).max(*offset);
            }
            let round = Round {
                root: &self.data.logs.folder,
                target: &target,
                streams: &streams,
                offsets: &mut cursor.offsets,
                sink: &sink,
                is_live: request.follow && !target.ended,
            };
            let is_behind = match request.by_time || request.timestamps {
                true => round.send_by_time(request.timestamps).await?,
                false => round.send_each().await?,
            };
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

    /// The streams asked for.
    async fn list_logs(&self, target: &Target, request: &ReadLogsRequest) -> io::Result<Streams> {
        let (id, nodes, sources, rank) =
            (target.id, target.nodes.len(), request.sources.clone(), request.rank);
        let wanted = move |stream: &LogStream| {
            !stream.is_times
                && (sources.is_empty() || sources.contains(&stream.source))
                && rank
                    .is_none_or(|rank| stream.source() == LogSource::Rank && stream.index == rank)
        };
        let short = target.short_logs.iter().filter_map(|(node_rank, log)| {
            Some((log.stream.filter(&wanted)?, (*node_rank, Kept::Short(log.clone()).into())))
        });
        let mut found: Streams = short.collect();
        let list = move |root: &Dir| {
            for node_rank in 0..nodes {
                let folder = log_dir(id, node_rank);
                let mut logs = match root.open_dir(&folder) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                    dir => log::list(&dir?)?,
                };
                for (stream, log) in Vec::from_iter(logs.extract_if(.., |it, _| wanted(it))) {
                    let (folder, times) = (folder.clone(), logs.remove(&stream.times()));
                    found.insert(stream, (node_rank, Kept::InFiles { folder, log, times }.into()));
                }
            }
            Ok(found)
        };
        self.data.logs.folder.run(list).await
    }

    /// Gives each stream that has no offset yet the one at which `tail` and `since_ms` have it start.
    async fn skip_to_starts(
        &self,
        streams: &Streams,
        offsets: &mut BTreeMap<LogStream, u64>,
        tail: Option<u32>,
        since_ms: Option<i64>,
    ) -> Result<(), Status> {
        let is_new =
            |stream| (tail.is_some() || since_ms.is_some()) && !offsets.contains_key(stream);
        let new = streams.iter().filter(|(stream, _)| is_new(*stream));
        let new = Vec::from_iter(new.map(|(stream, (_, kept))| (*stream, kept.clone())));
        if !new.is_empty() {
            let find = move |root: &Dir| {
                let start = |(stream, kept): (_, Arc<Kept>)| {
                    Ok((stream, kept.start(root, tail, since_ms)?))
                };
                new.into_iter().map(start).collect::<io::Result<Vec<_>>>()
            };
            offsets.extend(self.data.logs.folder.run(find).await.map_err(disk_failed)?);
        }
        Ok(())
    }
}
