//! The HTTP side that both daemons share. It has no authentication, so nothing that a user or
//! a script wrote may appear in it.
//!
//! Internal to ranq: any item may change.

mod durations;
mod sheet;

pub use durations::Durations;
pub use sheet::Sheet;

use anyhow::{Context, Result};
use axum::{Extension, Router, routing::get};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use std::{collections::VecDeque, net::SocketAddr, time::Duration};
use tokio::{net::TcpListener, task::JoinHandle};

const MOST_CONNECTIONS: usize = 256;
/// For the head of each request, and so also between requests.
const PATIENCE: Duration = Duration::from_secs(20);
const LONGEST_HEAD: usize = 64 << 10;

pub struct Http(Option<TcpListener>);

impl Http {
    /// `given` is the `--http` flag. Without one a taken port is no error, so that several
    /// daemons can share a machine.
    pub async fn bind(given: Option<&str>, usual: &str) -> Result<Self> {
        Ok(Self(match given {
            Some("off") => None,
            Some(address) => {
                let advice = || {
                    format!("cannot listen on {address}; give another --http HOST:PORT, or `off`")
                };
                Some(TcpListener::bind(address).await.with_context(advice)?)
            }
            None => TcpListener::bind(usual)
                .await
                .inspect_err(|error| tracing::warn!("no metrics on {usual}: {error}"))
                .ok(),
        }))
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.0.as_ref()?.local_addr().ok()
    }

    /// Adds `/healthz`, which only shows that the daemon answers. Each request has its sender's
    /// `SocketAddr` as an extension. Never returns.
    pub async fn serve(self, routes: Router) {
        if let Some((address, listener)) = self.address().zip(self.0) {
            tracing::info!("metrics are at http://{address}/metrics");
            serve_on(listener, routes.route("/healthz", get("ok\n"))).await;
        }
        std::future::pending().await
    }
}

/// Past the limit the oldest connection goes, so that idle ones cannot keep a scrape out.
async fn serve_on(listener: TcpListener, routes: Router) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() >= MOST_CONNECTIONS {
            open.pop_front().inspect(JoinHandle::abort);
        }
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(PATIENCE)
            .max_buf_size(LONGEST_HEAD)
            .serve_connection(
                TokioIo::new(stream),
                TowerToHyperService::new(routes.clone().layer(Extension(peer))),
            );
        open.push_back(tokio::spawn(connection));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpStream,
    };

    async fn scrape(mut stream: TcpStream) -> String {
        let mut reply = String::new();
        let _ = stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await;
        let _ = stream.read_to_string(&mut reply).await;
        reply
    }

    #[tokio::test]
    async fn idle_connections_give_way_to_a_scrape_whose_labels_stay_text() {
        let metrics = async || {
            let mut sheet = Sheet::default();
            sheet.add("checks", "help", &[("name", "a\"} 1\nforged{b=\"\\")], 1.0);
            sheet
        };
        let http = Http::bind(Some("127.0.0.1:0"), "").await.unwrap();
        let address = http.address().unwrap();
        tokio::spawn(http.serve(Router::new().route("/metrics", get(metrics))));
        let mut idle = Vec::new();
        for _ in 0..MOST_CONNECTIONS {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
        let reply = scrape(TcpStream::connect(address).await.unwrap()).await;
        assert_eq!(reply.lines().last(), Some(r#"checks{name="a\"} 1\nforged{b=\"\\"} 1"#));
        assert_eq!(scrape(idle.remove(0)).await, "");
        assert!(scrape(idle.remove(0)).await.contains("200 OK"));
    }
}
