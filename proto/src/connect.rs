//! TLS connections to a scheduler that is known only by its CA's fingerprint.

use crate::{
    MAX_MESSAGE_BYTES, Token, sha256_hex,
    v1::{
        agents_client::AgentsClient, blobs_client::BlobsClient, cluster_client::ClusterClient,
        dashboard_client::DashboardClient, jobs_client::JobsClient, storage_client::StorageClient,
        tunnels_client::TunnelsClient,
    },
};
use futures_util::{StreamExt, stream::FuturesUnordered};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioIo};
use rustls::{
    ClientConfig, DigitallySignedStruct, NamedGroup, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, CryptoProvider},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use std::{
    error::Error,
    io,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

/// Every scheduler's certificate has this name, so any address or tunnel can lead to it.
pub const SERVER_NAME: &str = "ranq-scheduler";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Of each address over the next.
const HEAD_START: Duration = Duration::from_millis(20);
const REDIAL: Duration = Duration::from_millis(300);
const FAILOVER: Duration = Duration::from_secs(10);

pub struct NodeCredential {
    pub certificate_pem: String,
    pub key_pem: String,
}

/// One TCP connection, made on first use and made again after it breaks. Clones share it.
#[derive(Clone)]
pub struct Connection {
    channel: Channel,
    bearer: Bearer,
}

#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

type Transport = InterceptedService<Channel, Bearer>;

impl Connection {
    pub fn with_token(token: &Token) -> io::Result<Self> {
        let mut bearer: AsciiMetadataValue =
            format!("Bearer {token}").parse().map_err(io::Error::other)?;
        bearer.set_sensitive(true);
        let channel = open(&token.addresses, &token.ca_fingerprint, None)?;
        Ok(Self { channel, bearer: Bearer(Some(bearer)) })
    }

    pub fn as_node(
        addresses: &[String],
        ca_fingerprint: &str,
        credential: &NodeCredential,
    ) -> io::Result<Self> {
        Ok(Self {
            channel: open(addresses, ca_fingerprint, Some(credential))?,
            bearer: Bearer(None),
        })
    }

    /// The bare channel, which sends no token.
    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    fn transport(&self) -> Transport {
        InterceptedService::new(self.channel(), self.bearer.clone())
    }

    pub fn jobs(&self) -> JobsClient<Transport> {
        JobsClient::new(self.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn blobs(&self) -> BlobsClient<Transport> {
        BlobsClient::new(self.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn storage(&self) -> StorageClient<Transport> {
        StorageClient::new(self.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn tunnels(&self) -> TunnelsClient<Transport> {
        TunnelsClient::new(self.transport())
    }

    pub fn cluster(&self) -> ClusterClient<Transport> {
        ClusterClient::new(self.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn dashboard(&self) -> DashboardClient<Transport> {
        DashboardClient::new(self.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn agents(&self) -> AgentsClient<Transport> {
        AgentsClient::new(self.transport()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

/// Whether the same call may pass later, as opposed to having been refused.
pub fn is_transient(status: &Status) -> bool {
    // A status with a source was made on this side, from a broken connection.
    status.source().is_some()
        || matches!(
            status.code(),
            Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Aborted
        )
}

fn causes(status: &Status) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(status.source(), |&error| error.source())
}

/// Whether the call never left this machine.
pub fn is_unreachable(status: &Status) -> bool {
    causes(status).any(|error| error.is::<Unreachable>())
}

/// The scheduler's own words, or the root cause of a failure to get them.
pub fn describe(status: &Status) -> String {
    match causes(status).last() {
        Some(root) if root.is::<Unreachable>() => root.to_string(),
        Some(root) => format!("the connection to the scheduler broke: {root}"),
        None if status.code() == Code::Unimplemented => {
            "the scheduler is too old for this; an admin must upgrade it".into()
        }
        None => status.message().to_owned(),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot reach the scheduler at {0}")]
struct Unreachable(String);

fn open(
    addresses: &[String],
    ca_fingerprint: &str,
    credential: Option<&NodeCredential>,
) -> io::Result<Channel> {
    let tls = tls_config(ca_fingerprint, credential).map_err(io::Error::other)?;
    let tls = TlsConnector::from(Arc::new(tls));
    let addresses: Arc<[String]> = addresses.into();
    // A frozen leader must be given up sooner, at some risk to a transfer on a very slow link.
    let keep_alive = Duration::from_secs(if addresses.len() > 1 { 4 } else { 10 });
    let connector = tower::service_fn(move |_| {
        let (tls, addresses) = (tls.clone(), addresses.clone());
        async move { dial_any(&tls, &addresses).await.map(TokioIo::new) }
    });
    // The scheme only stops tonic from adding TLS of its own on top of ours.
    Ok(Endpoint::from_static("http://ranq-scheduler")
        .origin(tonic::transport::Uri::from_static("https://ranq-scheduler"))
        .http2_keep_alive_interval(keep_alive)
        .keep_alive_timeout(2 * keep_alive)
        .initial_stream_window_size(4 << 20)
        // So that streams whose readers have paused hold up no other.
        .initial_connection_window_size(1 << 30)
        .max_frame_size(256 << 10)
        .connect_with_connector_lazy(connector))
}

/// Only the leader listens, so of several schedulers none may for a few seconds.
async fn dial_any(
    tls: &TlsConnector,
    addresses: &[String],
) -> Result<TlsStream<TcpStream>, Unreachable> {
    let give_up_at = Instant::now() + if addresses.len() > 1 { FAILOVER } else { Duration::ZERO };
    let keep_dialling = async |address: &String, mut pause: Duration| {
        loop {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            let error = match tokio::time::timeout(CONNECT_TIMEOUT, dial(tls, address)).await {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(error)) => error,
                Err(_) => io::Error::other("no answer"),
            };
            // `InvalidData` is a certificate that will be no better later.
            if Instant::now() >= give_up_at || error.kind() == io::ErrorKind::InvalidData {
                return Err(format!("{address}: {error}"));
            }
            pause = REDIAL;
        }
    };
    let (mut dials, mut failures) = (FuturesUnordered::new(), Vec::new());
    for (place, address) in (0..).zip(addresses) {
        dials.push(keep_dialling(address, HEAD_START * place));
    }
    while let Some(dialled) = dials.next().await {
        match dialled {
            Ok(stream) => return Ok(stream),
            Err(failure) => failures.push(failure),
        }
    }
    Err(Unreachable(failures.join("; nor at ")))
}

async fn dial(tls: &TlsConnector, address: &str) -> io::Result<TlsStream<TcpStream>> {
    let stream = connect_tcp(address).await?;
    tls.connect(ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?, stream).await
}

/// To `HOST:PORT`. A name's IPv6 and IPv4 addresses are tried side by side.
pub async fn connect_tcp(address: &str) -> io::Result<TcpStream> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let target = format!("http://{address}").parse().map_err(io::Error::other)?;
    let connected = tower::ServiceExt::oneshot(connector, target).await;
    // The connector's own message is only "tcp connect error".
    connected.map(TokioIo::into_inner).map_err(|error| {
        io::Error::other(error.source().map_or(error.to_string(), ToString::to_string))
    })
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone"
)]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    crypto::ring::default_provider().into()
}

fn tls_config(
    ca_fingerprint: &str,
    credential: Option<&NodeCredential>,
) -> Result<ClientConfig, Box<dyn Error + Send + Sync>> {
    // Offered P-384 too, the scheduler would ask each command for a second, slower hello.
    let mut provider = Arc::unwrap_or_clone(crypto_provider());
    provider.kx_groups.retain(|group| group.name() == NamedGroup::X25519);
    let provider = Arc::new(provider);
    let verifier = PinnedCa { fingerprint: ca_fingerprint.to_owned(), provider: provider.clone() };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match credential {
        None => builder.with_no_client_auth(),
        Some(credential) => builder.with_client_auth_cert(
            vec![CertificateDer::from_pem_slice(credential.certificate_pem.as_bytes())?],
            PrivateKeyDer::from_pem_slice(credential.key_pem.as_bytes())?,
        )?,
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}

/// Finds the CA in the chain that the server sends, then verifies against it as usual.
#[derive(Debug)]
struct PinnedCa {
    fingerprint: String,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for PinnedCa {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(ca) = chain.iter().find(|ca| sha256_hex(ca) == self.fingerprint) else {
            let why = "it is not the cluster that made this token; ask its admin for a new one";
            return Err(rustls::Error::General(why.into()));
        };
        let mut roots = RootCertStore::empty();
        roots.add(ca.clone())?;
        WebPkiServerVerifier::builder_with_provider(Arc::new(roots), self.provider.clone())
            .build()
            .map_err(|error| rustls::Error::General(error.to_string()))?
            .verify_server_cert(leaf, &[], name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
