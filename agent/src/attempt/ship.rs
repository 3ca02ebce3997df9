//! Copies an attempt's logs to the scheduler, which says how far it has them. So nothing is
//! repeated or left out, whichever side restarts.

use super::record::Record;
use crate::node::Node;
use crate::supervisor::LOGS;
use cap_std::fs::Dir;
use ranq_files::{TransferError, log};
use ranq_proto::{
    Backoff,
    v1::{AppendLogsRequest, Assignment, LogAppend, LogStream},
};
use std::{collections::BTreeMap, convert::Infallible, io, ops::Range, sync::Arc};
use tokio::sync::Notify;

const BATCH_BYTES: usize = 2 << 20;

pub struct Shipper {
    node: Arc<Node>,
    record: Record,
    node_rank: u32,
    ranks: Range<u32>,
    /// Where the scheduler last said that each stream ends. A wrong guess is only refused.
    ends: BTreeMap<LogStream, u64>,
}

impl Shipper {
    pub fn new(node: Arc<Node>, record: Record, assignment: &Assignment) -> Self {
        let node_rank = assignment.node_rank;
        Self {
            node,
            record,
            node_rank,
            ranks: assignment.ranks_of(node_rank as usize),
            ends: BTreeMap::new(),
        }
    }

    pub async fn follow(&mut self, logs_grew: &Notify) -> Infallible {
        let mut backoff = Backoff::default();
        logs_grew.notified().await;
        loop {
            match self.ship_batch().await {
                Ok(true) => backoff = Backoff::default(),
                Ok(false) => logs_grew.notified().await,
                Err(error) => {
                    tracing::debug!("cannot send the logs of attempt {}: {error}", self.record.id);
                    backoff.wait().await;
                }
            }
        }
    }

    /// Returns once every byte is on the scheduler's disk.
    pub async fn finish(&mut self) -> Result<(), TransferError> {
        loop {
            while self.ship_batch().await? {}
            let believed = self.ends.clone();
            if !believed.is_empty() {
                self.append(Vec::new(), true).await?;
            }
            // A scheduler that lost power may have less than it had acknowledged.
            if self.ends == believed {
                return Ok(());
            }
        }
    }

    /// False if there was nothing new.
    async fn ship_batch(&mut self) -> Result<bool, TransferError> {
        let (ends, node_rank, ranks) = (self.ends.clone(), self.node_rank, self.ranks.clone());
        // The job can write to its own log folder, and the scheduler would refuse a stray stream.
        let is_ours = move |stream: &LogStream| stream.belongs_to(node_rank, &ranks);
        let appends = self.record.folder()?.run(move |dir| read_batch(dir, &ends, is_ours)).await?;
        if appends.is_empty() {
            return Ok(false);
        }
        self.append(appends, false).await.map(|()| true)
    }

    async fn append(&mut self, appends: Vec<LogAppend>, sync: bool) -> Result<(), TransferError> {
        let request = AppendLogsRequest { id: Some(self.record.id), appends, sync };
        let ends = self.node.data.agents().append_logs(request).await?.into_inner().ends;
        self.ends =
            ends.into_iter().map(|end| (end.stream.unwrap_or_default(), end.offset)).collect();
        Ok(())
    }
}

/// Every stream with news gets an equal part of the batch.
fn read_batch(
    job_dir: &Dir,
    ends: &BTreeMap<LogStream, u64>,
    is_ours: impl Fn(&LogStream) -> bool,
) -> io::Result<Vec<LogAppend>> {
    let Ok(dir) = job_dir.open_dir(LOGS) else { return Ok(Vec::new()) };
    let sent = |stream: &LogStream| ends.get(stream).copied().unwrap_or(0);
    let mut logs = log::list(&dir)?;
    logs.retain(|stream, log| is_ours(stream) && log.end() > sent(stream));
    let mut appends = Vec::new();
    for (stream, log) in &logs {
        if let Some((offset, data)) =
            log.read(&dir, sent(stream), (BATCH_BYTES / logs.len()).max(256))?
        {
            appends.push(LogAppend {
                stream: Some(*stream),
                expected_end: sent(stream),
                offset,
                data,
            });
        }
    }
    Ok(appends)
}
