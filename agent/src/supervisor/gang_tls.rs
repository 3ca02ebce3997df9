//! TLS between the nodes of one attempt. Each derives the same key and certificate from
//! the gang's secret, and trusts that certificate alone, so no other job or host can take part.

use anyhow::Result;
use rcgen::{CertificateParams, KeyPair};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{PrivatePkcs8KeyDer, ServerName},
    server::WebPkiClientVerifier,
};
use std::{io, net::SocketAddr, sync::Arc, time::Duration};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

const NAME: &str = "ranq-gang";
const HANDSHAKE: Duration = Duration::from_secs(30);
/// What comes before the 32-byte seed in the PKCS#8 form of an Ed25519 key (RFC 8410).
const ED25519_PREFIX: &str = "302e020100300506032b657004220420";

#[derive(Clone)]
pub struct GangTls(TlsAcceptor, TlsConnector);

impl GangTls {
    pub fn new(secret: &str) -> Result<Self> {
        let seed = ranq_proto::sha256_hex(secret.as_bytes());
        let key = PrivatePkcs8KeyDer::from(hex::decode(format!("{ED25519_PREFIX}{seed}"))?);
        let certificate =
            CertificateParams::new([NAME.to_owned()])?.self_signed(&KeyPair::try_from(&key)?)?;
        let (chain, provider) = (vec![certificate.der().clone()], ranq_proto::crypto_provider());
        let mut roots = RootCertStore::empty();
        roots.add(certificate.der().clone())?;
        let roots = Arc::new(roots);
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
                    .build()?,
            )
            .with_single_cert(chain.clone(), key.clone_key().into())?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key.into())?;
        Ok(Self(Arc::new(server).into(), Arc::new(client).into()))
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        stream.set_nodelay(true)?;
        Ok(timeout(HANDSHAKE, self.0.accept(stream)).await??.into())
    }

    pub async fn connect(&self, address: SocketAddr) -> io::Result<TlsStream<TcpStream>> {
        let stream = timeout(HANDSHAKE, TcpStream::connect(address)).await??;
        stream.set_nodelay(true)?;
        let name = ServerName::try_from(NAME).map_err(io::Error::other)?;
        Ok(timeout(HANDSHAKE, self.1.connect(name, stream)).await??.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn is_accepted(server: &str, client: &str) -> bool {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (server, client) = (GangTls::new(server).unwrap(), GangTls::new(client).unwrap());
        let accepting = async { server.accept(listener.accept().await.unwrap().0).await };
        tokio::join!(accepting, client.connect(listener.local_addr().unwrap())).0.is_ok()
    }

    #[tokio::test]
    async fn only_the_same_gang_gets_in() {
        assert!(is_accepted("ours", "ours").await);
        assert!(!is_accepted("ours", "theirs").await);
    }
}
