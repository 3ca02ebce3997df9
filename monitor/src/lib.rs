//! The HTTP side that both daemons share. It has no authentication, so nothing that a user or
//! a script wrote may appear in it.

mod sheet;

pub use sheet::Sheet;

use anyhow::{Context, Result};
use axum::{Router, routing::get};
use std::net::SocketAddr;
use tokio::net::TcpListener;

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

    /// Adds `/healthz`, which only shows that the daemon answers. Never returns.
    pub async fn serve(self, routes: Router) {
        if let Some((address, listener)) = self.address().zip(self.0) {
            tracing::info!("metrics are at http://{address}/metrics");
            let _ = axum::serve(listener, routes.route("/healthz", get("ok\n"))).await;
        }
        std::future::pending().await
    }
}
