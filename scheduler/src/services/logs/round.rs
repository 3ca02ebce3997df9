//! Sends what one look at an attempt's streams has found: one stream after another, or by time.

use super::{
    super::{Sink, disk_failed},
    Target,
    kept::{Kept, Piece},
};
use crate::core::model::Time;
use ranq_files::Folder;
use ranq_proto::v1::{LogChunk, LogStream};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, VecDeque},
    sync::Arc,
};
use tonic::Status;

const CHUNK_BYTES: usize = 256 << 10;
/// A merge holds this much of all streams together, or the least of each.
const MERGE_BYTES: usize = 4 << 20;
const LEAST_MERGE_BYTES: usize = 1 << 10;
/// Of a job that runs, a follower gets this much of each stream before the streams are listed again.
const CHUNKS_PER_TURN: usize = 4;

/// Each with its node's place.
pub type Streams = BTreeMap<LogStream, (usize, Arc<Kept>)>;

pub struct Round<'a> {
    pub root: &'a Folder,
    pub target: &'a Target,
    pub streams: &'a Streams,
    /// How far each has been sent.
    pub offsets: &'a mut BTreeMap<LogStream, u64>,
    pub sink: &'a Sink<LogChunk>,
    /// Each stream then gets only a turn, so that a flood hides no other.
    pub is_live: bool,
}

impl Round<'_> {
    fn offset(&self, stream: LogStream) -> u64 {
        self.offsets.get(&stream).copied().unwrap_or(0)
    }

    async fn read(
        &self,
        stream: LogStream,
        from: u64,
        most: usize,
        with_times: bool,
    ) -> Result<VecDeque<Piece>, Status> {
        let kept = self.streams[&stream].1.clone();
        if from >= kept.end() {
            return Ok(VecDeque::new());
        }
        let read = self.root.run(move |root| kept.read(root, from, most, with_times));
        read.await.map(Into::into).map_err(disk_failed)
    }

    async fn send(&mut self, stream: LogStream, piece: Piece) -> Result<(), Status> {
        let from = self.offsets.insert(stream, piece.end()).unwrap_or(0);
        let chunk = LogChunk {
            attempt: self.target.id.number,
            stream: Some(stream),
            node: self.target.nodes[self.streams[&stream].0].clone(),
            offset: piece.offset,
            data: piece.data,
            cut_bytes: piece.offset - from,
            rank_count: self.target.rank_count,
            written_at: piece.unix_ms.map(|unix_ms| Time(unix_ms).timestamp()),
        };
        self.sink.send(chunk).await
    }

    /// Returns whether some stream has more.
    pub async fn send_each(mut self) -> Result<bool, Status> {
        let mut is_behind = false;
        for &stream in self.streams.keys() {
            let mut turns = if self.is_live { CHUNKS_PER_TURN } else { usize::MAX };
            while turns > 0
                && let Some(piece) =
                    self.read(stream, self.offset(stream), CHUNK_BYTES, false).await?.pop_front()
            {
                self.send(stream, piece).await?;
                turns -= 1;
            }
            is_behind |= turns == 0;
        }
        Ok(is_behind)
    }

    /// The same. Unless `keeps_apart`, writes that no other stream comes between go as one chunk.
    pub async fn send_by_time(mut self, keeps_apart: bool) -> Result<bool, Status> {
        let share = (MERGE_BYTES / self.streams.len().max(1)).clamp(LEAST_MERGE_BYTES, CHUNK_BYTES);
        let turn = if self.is_live { CHUNKS_PER_TURN * CHUNK_BYTES } else { usize::MAX };
        let (mut ahead, mut order, mut is_behind) = (BTreeMap::new(), BinaryHeap::new(), false);
        for &stream in self.streams.keys() {
            let pieces = self.read(stream, self.offset(stream), share, true).await?;
            order.extend(pieces.front().map(|first| Reverse((first.unix_ms, stream))));
            ahead.insert(stream, (pieces, turn));
        }
        while let Some(Reverse((_, stream))) = order.pop() {
            let Some((pieces, left)) = ahead.get_mut(&stream) else { continue };
            let Some(mut piece) = pieces.pop_front() else { continue };
            let is_next = |it: &mut Piece| {
                !keeps_apart && order.peek().is_none_or(|other| (it.unix_ms, stream) < other.0)
            };
            while let Some(more) = pieces.pop_front_if(is_next) {
                piece.data.extend(more.data);
            }
            *left = left.saturating_sub(piece.data.len());
            self.send(stream, piece).await?;
            if pieces.is_empty() && *left > 0 {
                *pieces = self.read(stream, self.offset(stream), share, true).await?;
            } else if pieces.is_empty() {
                is_behind = true;
            }
            order.extend(pieces.front().map(|next| Reverse((next.unix_ms, stream))));
        }
        Ok(is_behind)
    }
}
