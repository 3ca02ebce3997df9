//! Passes a node's files on to the nodes downstream of it, as they arrive.

use super::{
    stock::Stock,
    wire::{self, BEAT, Link, Reply, Route, SILENCE, Want},
};
use std::{collections::VecDeque, convert::Infallible, io, sync::Arc};
use tokio::{
    net::TcpListener,
    sync::watch,
    task::{JoinSet, spawn_blocking},
    time::{Instant, sleep, timeout, timeout_at},
};

/// No more than 14 nodes have this one among their sources.
const MOST_LINKS: usize = 32;

/// It changes whenever more has arrived, and closes once no more will.
pub type News = watch::Receiver<Option<Arc<Stock>>>;

pub async fn listen<F: Future<Output = io::Result<()>> + Send + 'static>(
    route: Route,
    serve: impl Fn(Link) -> F + Clone + Send + 'static,
) -> Infallible {
    // While something else has the port, the others pass this node over.
    let listener = loop {
        match TcpListener::bind(route.own).await {
            Ok(listener) => break listener,
            Err(_) => sleep(BEAT).await,
        }
    };
    let mut links = JoinSet::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(BEAT).await;
            continue;
        };
        while links.try_join_next().is_some() {}
        if links.len() < MOST_LINKS {
            let (route, serve) = (route.clone(), serve.clone());
            links.spawn(async move {
                let link = timeout(SILENCE, route.tls()?.accept(stream)).await??;
                serve(link).await
            });
        }
    }
}

pub async fn pass_files(link: Link, news: News) -> io::Result<()> {
    let mut taker = Taker { link, news, last_said: Instant::now() };
    let stock = loop {
        let (has_all, stock) = taker.look();
        match stock {
            Some(stock) => break stock,
            None if has_all => return Ok(()),
            None => taker.wait().await?,
        }
    };
    taker.say(Reply { is_ready: true, ..Reply::default() }).await?;
    let mut wanted = VecDeque::new();
    loop {
        let Want { ranges, is_last } = wire::receive(&mut taker.link).await?;
        let will_send = ranges.iter().map(|range| stock.has(range)).collect();
        let ours = ranges.into_iter().filter(|range| stock.has(range));
        wanted.extend(ours.map(|range| (range.blob.unwrap_or_default(), range.offset)));
        if wanted.len() > stock.len() {
            return Err(io::Error::other("it asks for a file twice"));
        }
        taker.say(Reply { will_send, ..Reply::default() }).await?;
        if is_last {
            break;
        }
    }
    while !wanted.is_empty() {
        let ((has_all, _), stock) = (taker.look(), stock.clone());
        let parts;
        (parts, wanted) = spawn_blocking(move || (stock.read(&mut wanted), wanted)).await?;
        if !parts.is_empty() {
            taker.say(Reply { parts, has_all, ..Reply::default() }).await?;
        } else if has_all {
            // The job's prep has removed the file, or it never came.
            break;
        } else {
            taker.wait().await?;
        }
    }
    Ok(())
}

struct Taker {
    link: Link,
    news: News,
    last_said: Instant,
}

impl Taker {
    /// Whether all has arrived that will, and the stock once that is known.
    fn look(&mut self) -> (bool, Option<Arc<Stock>>) {
        (self.news.has_changed().is_err(), self.news.borrow_and_update().clone())
    }

    async fn say(&mut self, reply: Reply) -> io::Result<()> {
        wire::send(&mut self.link, &reply).await?;
        self.last_said = Instant::now();
        Ok(())
    }

    /// For news since the last look, or until a sign of life is due.
    async fn wait(&mut self) -> io::Result<()> {
        let _ = timeout_at(self.last_said + BEAT, self.news.changed()).await;
        if self.last_said.elapsed() >= BEAT { self.say(Reply::default()).await } else { Ok(()) }
    }
}
