//! Takes files from a node upstream. It can send nothing but the next bytes of what was asked for.

use super::wire::{self, Link, Reply, Route, SILENCE, Want};
use futures_util::{Stream, StreamExt, stream, stream::FuturesUnordered};
use ranq_files::BLOBS_PER_CALL;
use ranq_proto::v1::{BlobRange, Piece};
use std::{collections::VecDeque, io, time::Duration};
use tokio::time::{sleep, timeout};

/// The nodes of a gang hear of it at about the same time. One that does not answer by then is
/// dead, cut off, or too old.
const PATIENCE: Duration = Duration::from_secs(3);
/// Before the next source is tried as well.
const HEAD_START: Duration = Duration::from_secs(1);
const REDIAL: Duration = Duration::from_millis(20);

/// Connects to the nearest source that answers, and forgets those before it, or all if none does.
pub async fn connect(route: &mut Route) -> Option<Link> {
    if route.sources.is_empty() {
        return None;
    }
    let tls = route.tls().ok()?.clone();
    let dial = |(at, address)| {
        let tls = tls.clone();
        async move {
            sleep(HEAD_START * at as u32).await;
            loop {
                match tls.connect(address).await {
                    Ok(link) => return (at, link),
                    Err(_) => sleep(REDIAL).await,
                }
            }
        }
    };
    let mut calls =
        FuturesUnordered::from_iter(route.sources.iter().copied().enumerate().map(dial));
    let answered = timeout(PATIENCE, calls.next()).await.ok().flatten();
    let passed_over = answered.as_ref().map_or(route.sources.len(), |(at, _)| *at);
    for address in route.sources.drain(..passed_over) {
        tracing::info!("takes nothing from {address}, which does not answer");
    }
    answered.map(|(_, link)| link)
}

/// Returns what the other node will send, and what it will not.
pub async fn ask(
    link: &mut Link,
    wanted: &[BlobRange],
) -> io::Result<(VecDeque<BlobRange>, Vec<BlobRange>)> {
    while !wire::receive::<Reply>(link).await?.is_ready {}
    let (mut coming, mut declined) = (VecDeque::new(), Vec::new());
    let mut pages = wanted.chunks(BLOBS_PER_CALL).peekable();
    while let Some(page) = pages.next() {
        let want = Want { ranges: page.to_vec(), is_last: pages.peek().is_none() };
        timeout(SILENCE, wire::send(link, &want)).await??;
        let Reply { will_send, .. } = wire::receive(link).await?;
        if will_send.len() != page.len() {
            return Err(unasked());
        }
        for (range, is_coming) in page.iter().cloned().zip(will_send) {
            if is_coming { coming.push_back(range) } else { declined.push(range) }
        }
    }
    Ok((coming, declined))
}

/// Each batch comes with `Reply::has_all`.
pub fn batches(
    link: Link,
    coming: VecDeque<BlobRange>,
) -> impl Stream<Item = io::Result<(Vec<Piece>, bool)>> {
    stream::try_unfold((link, coming), |(mut link, mut coming)| async move {
        if coming.is_empty() {
            return Ok(None);
        }
        let Reply { parts, has_all, .. } = wire::receive(&mut link).await?;
        let mut pieces = Vec::new();
        for data in parts {
            let BlobRange { blob, offset } = coming.front_mut().ok_or_else(unasked)?;
            let (size, length) = (blob.as_ref().map_or(0, |it| it.size), data.len() as u64);
            if length > size - *offset {
                return Err(unasked());
            }
            pieces.push(Piece { blob: blob.clone(), offset: *offset, data });
            *offset += length;
            if *offset == size {
                coming.pop_front();
            }
        }
        Ok(Some(((pieces, has_all), (link, coming))))
    })
}

fn unasked() -> io::Error {
    io::Error::other("it sent what was not asked for")
}
