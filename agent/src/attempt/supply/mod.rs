//! Brings an attempt's blobs from the nearest place that has them: this node's copies, a node
//! upstream in its gang, or the scheduler. Meanwhile it passes them on downstream.
//!
//! Bytes are passed on before their file's digest can be checked, so each node checks for itself.
//! Whatever goes wrong with another node only leads to the next source, and is never an error.

pub mod roster;
mod serve;
mod stock;
mod take;
#[cfg(test)]
mod tests;
mod wire;

pub use stock::Stock;

use super::fetched::Shelf;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use ranq_files::{BlobStore, Remote, TransferError, blob_of, read_pieces};
use ranq_proto::v1::{Assignment, Blob, BlobRange, File, Piece};
use std::{
    io,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::watch;
use wire::{Link, Route, Service};

/// For the whole gang. The scheduler sends less than this in a moment.
const LEAST_BYTES: u64 = 32 << 20;
/// A source's rate is taken over this much waiting for it.
const WINDOW: Duration = Duration::from_secs(2);
/// If a node that has everything would take longer than this yet, the scheduler gets a try.
const LONG_SECONDS: f64 = 8.0;
/// The scheduler's link is the whole cluster's, so it must be this many times as fast to go on.
const CLEARLY_FASTER: f64 = 2.0;

/// Each once, in the order in which every node takes them.
pub fn blobs_of<'a>(files: impl IntoIterator<Item = &'a File>) -> Vec<Blob> {
    let mut blobs = Vec::from_iter(files.into_iter().filter_map(blob_of));
    blobs.sort_by(|a, b| a.sha256.cmp(&b.sha256));
    blobs.dedup();
    blobs
}

pub fn total_bytes(blobs: &[Blob]) -> u64 {
    blobs.iter().fold(0, |sum, blob| sum.saturating_add(blob.size))
}

fn bytes_left(ranges: &[BlobRange]) -> u64 {
    let left = |range: &BlobRange| range.blob.as_ref().map_or(0, |blob| blob.size - range.offset);
    ranges.iter().map(left).fold(0, u64::saturating_add)
}

/// Dropping it tells the nodes downstream that no more will arrive here.
#[derive(Default)]
pub struct Supply {
    /// A source that fails is struck off for good.
    route: Option<Route>,
    news: watch::Sender<Option<Arc<Stock>>>,
    /// The scheduler has had its try, and was no faster.
    is_patient: bool,
    /// How many wrong starts of files the other nodes can have left here.
    doubtful_starts: u32,
}

impl Supply {
    /// It serves the gang until `end`, even after it is dropped.
    pub fn open(assignment: &Assignment, end: impl Future<Output = ()> + Send + 'static) -> Self {
        let supply = Self { route: Route::of(assignment, Service::Files), ..Self::default() };
        if let Some(route) = supply.route.clone() {
            let news = supply.news.subscribe();
            let serving = serve::listen(route, move |link| serve::pass_files(link, news.clone()));
            tokio::spawn(async move {
                tokio::select! {
                    () = end => {}
                    never = serving => match never {},
                }
            });
        }
        supply
    }

    pub fn is_shared(&self) -> bool {
        self.route.is_some()
    }

    pub fn has_sources(&self) -> bool {
        self.route.as_ref().is_some_and(|route| !route.sources.is_empty())
    }

    pub fn offer(&self, stock: impl FnOnce() -> Stock) {
        if self.route.is_some() {
            self.news.send_replace(Some(Arc::new(stock())));
        }
    }

    /// Brings what `staging` lacks of these, which are as `blobs_of` gives them.
    pub async fn stage(
        &mut self,
        remote: &Remote,
        shelf: &Shelf,
        blobs: Vec<Blob>,
        staging: &BlobStore,
    ) -> Result<(), TransferError> {
        let mut wanted = staging.missing(blobs).await?;
        let copies = shelf.sources(wanted.clone(), bytes_left(&wanted)).await?;
        if !copies.is_empty() {
            let copied = self.receive(read_pieces(copies), staging).await;
            wanted = still_missing(wanted, staging).await?;
            if copied.is_err_and(|error| error.kind() == io::ErrorKind::InvalidData) {
                shelf.forget(wanted.clone()).await;
            }
        }
        self.fetch(|ranges| remote.download(ranges), wanted, staging).await
    }

    async fn fetch<S: Stream<Item = Result<Vec<Piece>, TransferError>>>(
        &mut self,
        scheduler: impl Fn(&[BlobRange]) -> S,
        mut wanted: Vec<BlobRange>,
        staging: &BlobStore,
    ) -> Result<(), TransferError> {
        // Of a node that is so slow that the scheduler is to be tried.
        let mut slow_rate: Option<f64> = None;
        while !wanted.is_empty() {
            let link = if slow_rate.is_none() { self.connect(&wanted).await } else { None };
            let ended = match link {
                Some(link) => {
                    let ended;
                    (slow_rate, ended) = self.take(link, &scheduler, &wanted, staging).await;
                    ended
                }
                None => {
                    let least = slow_rate.take().map_or(0.0, |rate| rate * CLEARLY_FASTER);
                    let batches = scheduler(&wanted).map_ok(|pieces| (pieces, true));
                    match self.pour(batches, staging, |rate, _| rate < least).await {
                        Ok(None) => break,
                        Ok(Some(_)) => {
                            self.is_patient = true;
                            Ok(())
                        }
                        Err(error) => {
                            if least > 0.0 && error.is_bad_checksum() {
                                self.strike_off(&error);
                            }
                            Err(error)
                        }
                    }
                }
            };
            match ended {
                Err(error) if error.is_bad_checksum() && self.doubtful_starts > 0 => {
                    self.doubtful_starts -= 1
                }
                ended => ended?,
            }
            wanted = still_missing(wanted, staging).await?;
        }
        Ok(())
    }

    async fn connect(&mut self, wanted: &[BlobRange]) -> Option<Link> {
        let bytes = bytes_left(wanted);
        let is_worth_it =
            |route: &&mut Route| bytes.saturating_mul(route.nodes as u64) >= LEAST_BYTES;
        take::connect(self.route.as_mut().filter(is_worth_it)?).await
    }

    /// Takes what the nearest source has, and the rest from the scheduler. Returns the source's
    /// rate if it was left for being slow, and how the scheduler's part ended.
    async fn take<S: Stream<Item = Result<Vec<Piece>, TransferError>>>(
        &mut self,
        mut link: Link,
        scheduler: &impl Fn(&[BlobRange]) -> S,
        wanted: &[BlobRange],
        staging: &BlobStore,
    ) -> (Option<f64>, Result<(), TransferError>) {
        let (taken, rest) = match take::ask(&mut link, wanted).await {
            Ok((coming, declined)) => {
                let bytes = bytes_left(wanted).saturating_sub(bytes_left(&declined));
                let is_slow = |rate, taken: u64| {
                    !self.is_patient && bytes.saturating_sub(taken) as f64 > rate * LONG_SECONDS
                };
                let taken = self.pour(take::batches(link, coming), staging, is_slow);
                tokio::join!(taken, self.receive(scheduler(&declined), staging))
            }
            Err(error) => (Err(error), Ok(())),
        };
        if !matches!(taken, Ok(None)) {
            self.doubtful_starts += 1;
        }
        (taken.inspect_err(|error| self.strike_off(error)).ok().flatten(), rest)
    }

    /// Wrong bytes may have come from further up, so this is held against no node.
    fn strike_off(&mut self, why: &dyn std::fmt::Display) {
        if let Some(route) = self.route.as_mut().filter(|route| !route.sources.is_empty()) {
            let address = route.sources.remove(0);
            tracing::info!("takes no more files through {address}: {why}");
        }
    }

    /// Like `receive`, but it stops and returns the rate once `is_slow` says so of that rate and
    /// the bytes so far. Only the batches that are marked are timed, and no time at the disk counts.
    async fn pour<E: From<io::Error>>(
        &self,
        batches: impl Stream<Item = Result<(Vec<Piece>, bool), E>>,
        staging: &BlobStore,
        is_slow: impl Fn(f64, u64) -> bool,
    ) -> Result<Option<f64>, E> {
        let mut meter = Meter::default();
        let timed = stream::unfold((Box::pin(batches), &mut meter), |(mut batches, meter)| {
            let is_slow = &is_slow;
            async move {
                meter.slow_rate = meter.take_rate().filter(|rate| is_slow(*rate, meter.total));
                if meter.slow_rate.is_some() {
                    return None;
                }
                let asked = Instant::now();
                let batch = batches.next().await?.map(|(pieces, is_timed)| {
                    meter.count(&pieces, is_timed.then(|| asked.elapsed()));
                    pieces
                });
                Some((batch, (batches, meter)))
            }
        });
        self.receive(timed, staging).await?;
        Ok(meter.slow_rate)
    }

    async fn receive<E: From<io::Error>>(
        &self,
        batches: impl Stream<Item = Result<Vec<Piece>, E>>,
        staging: &BlobStore,
    ) -> Result<(), E> {
        // The store asks for a batch once it has written the last.
        let batches = pin!(batches);
        let announced = stream::unfold(batches, |mut batches| async move {
            self.news.send_modify(|_| {});
            Some((batches.next().await?, batches))
        });
        staging.receive(announced).await
    }
}

async fn still_missing(wanted: Vec<BlobRange>, staging: &BlobStore) -> io::Result<Vec<BlobRange>> {
    staging.missing(wanted.into_iter().filter_map(|range| range.blob).collect()).await
}

#[derive(Default)]
struct Meter {
    total: u64,
    /// Within this window.
    bytes: u64,
    waited: Duration,
    slow_rate: Option<f64>,
}

impl Meter {
    fn count(&mut self, pieces: &[Piece], waited: Option<Duration>) {
        let bytes: u64 = pieces.iter().map(|piece| piece.data.len() as u64).sum();
        self.total += bytes;
        if let Some(waited) = waited {
            (self.bytes, self.waited) = (self.bytes + bytes, self.waited + waited);
        }
    }

    /// In bytes a second, at the end of each window.
    fn take_rate(&mut self) -> Option<f64> {
        (self.waited >= WINDOW).then(|| {
            std::mem::take(&mut self.bytes) as f64 / std::mem::take(&mut self.waited).as_secs_f64()
        })
    }
}
