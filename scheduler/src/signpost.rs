//! Where the scheduler is and how to know it: its addresses and its CAs, which change as it runs.
//! Tokens, TLS, agents, clients, `ca.pem` and `admin.yaml` all get them from here.

use crate::{authority::Authority, core::reactor, engine::Engine, state_dir::StateDir};
use anyhow::Result;
use hyper::HeaderMap;
use ranq_proto::{Token, TokenKind, v1::Directions};
use rustls::ServerConfig;
use std::{sync::Arc, time::Duration};
use tokio::sync::{Mutex, watch};

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct Signpost {
    engine: Engine,
    state_dir: Arc<StateDir>,
    own_addresses: Vec<String>,
    admin_secret: String,
    posted: watch::Sender<Arc<Posted>>,
    /// Held during a refresh, so that an older state never replaces a newer. True once all know.
    is_shared: Mutex<bool>,
}

/// What holds at one moment.
pub struct Posted {
    pub authority: Authority,
    /// The one that is being replaced.
    pub old_authority: Option<Authority>,
    pub directions: Directions,
    /// For each answer to a client.
    pub headers: HeaderMap,
    pub tls: Arc<ServerConfig>,
    source: Source,
}

#[derive(PartialEq)]
struct Source {
    /// A certificate and its key.
    ca: [String; 2],
    old_ca: Option<[String; 2]>,
    /// Our own come first, and then those of the standbys.
    addresses: Vec<String>,
}

/// A query that fails must not drop the standbys.
fn addresses(own: &[String], fellows: Result<Vec<String>>, known: Vec<String>) -> Vec<String> {
    let others = fellows.unwrap_or(known).into_iter().filter(|address| !own.contains(address));
    own.iter().cloned().chain(others).collect()
}

impl Source {
    /// `known` are the addresses so far.
    async fn read(engine: &Engine, own: &[String], known: &[String]) -> Result<Self> {
        let (own, known) = (own.to_vec(), known.to_vec());
        let read = engine.call(move |state| {
            let addresses = addresses(&own, state.store.meet(&own), known);
            let cluster = &state.tables().cluster;
            let ca = [cluster.ca_certificate_pem.clone(), cluster.ca_key_pem.clone()];
            let old_ca =
                cluster.old_ca().map(|(certificate, key)| [certificate.into(), key.into()]);
            Ok(Self { ca, old_ca, addresses })
        });
        Ok(read.await?)
    }
}

impl Posted {
    fn new(source: Source) -> Result<Self> {
        let load = |[certificate, key]: &[String; 2]| Authority::load(certificate, key);
        let (authority, old_authority) =
            (load(&source.ca)?, source.old_ca.as_ref().map(load).transpose()?);
        let tls = authority.server_tls(old_authority.as_ref(), &source.addresses)?.into();
        let (addresses, ca_fingerprint) = (source.addresses.clone(), authority.fingerprint.clone());
        let directions = Directions { addresses, ca_fingerprint };
        Ok(Self {
            authority,
            old_authority,
            headers: directions.to_headers()?,
            directions,
            tls,
            source,
        })
    }

    pub fn token(&self, kind: TokenKind, secret: String) -> Token {
        let Directions { addresses, ca_fingerprint } = self.directions.clone();
        Token { kind, addresses, ca_fingerprint, secret }
    }
}

impl Signpost {
    pub async fn new(
        engine: Engine,
        state_dir: Arc<StateDir>,
        own_addresses: Vec<String>,
        admin_secret: String,
    ) -> Result<Arc<Self>> {
        let posted = Posted::new(Source::read(&engine, &own_addresses, &[]).await?)?;
        let (posted, is_shared) = (watch::Sender::new(posted.into()), Mutex::new(true));
        let signpost = Self { engine, state_dir, own_addresses, admin_secret, posted, is_shared };
        signpost.share().await.map(|()| signpost.into())
    }

    pub fn posted(&self) -> Arc<Posted> {
        self.posted.borrow().clone()
    }

    pub fn admin_token(&self) -> Token {
        self.posted().token(TokenKind::Login, self.admin_secret.clone())
    }

    async fn share(&self) -> Result<()> {
        let posted = self.posted();
        let blank = posted.token(TokenKind::Login, String::new());
        self.engine.tell(move |state| reactor::on_addresses(&mut state.core, blank)).await;
        let trusted = [&posted.authority].into_iter().chain(&posted.old_authority);
        let certificates = String::from_iter(trusted.map(|ca| &*ca.certificate_pem));
        self.state_dir.publish(&self.admin_token(), &certificates)
    }

    /// Takes in a change of the CAs, or of the standbys.
    pub async fn refresh(&self) -> Result<()> {
        let mut is_shared = self.is_shared.lock().await;
        let old = self.posted();
        let source = Source::read(&self.engine, &self.own_addresses, &old.source.addresses).await?;
        if source.addresses != old.source.addresses {
            tracing::info!("new tokens lead to {}", source.addresses.join(", "));
        }
        if source != old.source {
            self.posted.send_replace(Posted::new(source)?.into());
            *is_shared = false;
        }
        if !*is_shared {
            if let Err(error) = self.share().await {
                tracing::error!("{error:#}; the scheduler's next start writes it");
            }
            *is_shared = true;
        }
        Ok(())
    }

    /// Never returns.
    pub async fn keep_fresh(&self) {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            if let Err(error) = self.refresh().await {
                tracing::debug!("cannot look for new addresses or CAs: {error:#}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_replaces_the_standbys_and_a_failed_query_keeps_them() {
        let list = |text: &str| Vec::from_iter(text.split(' ').map(String::from));
        let after = |fellows| addresses(&list("b"), fellows, list("b a"));
        assert_eq!(after(Ok(list("b c"))), ["b", "c"]);
        assert_eq!(after(Ok(list("b"))), ["b"]);
        assert_eq!(after(Err(anyhow::anyhow!("it is away"))), ["b", "a"]);
    }
}
