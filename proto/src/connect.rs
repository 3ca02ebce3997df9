//! TLS connections to a scheduler that is known only by its CA's fingerprint.

use crate::{
    MAX_MESSAGE_BYTES, Token,
    route::{Login, Reached, Route},
    sha256_hex,
    v1::{
        Directions, GetCallerRequest, agents_client::AgentsClient, blobs_client::BlobsClient,
        cluster_client::ClusterClient, dashboard_client::DashboardClient, jobs_client::JobsClient,
        storage_client::StorageClient, tunnels_client::TunnelsClient,
    },
};
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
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
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll},
    time::{Duration, Instant},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};
use tonic::{
    Code, Status,
    body::Body,
    codegen::http::{self, header::AUTHORIZATION},
    transport::{Channel, Endpoint},
};

/// Every scheduler's certificate has this name, so any address or tunnel can lead to it.
pub const SERVER_NAME: &str = "ranq-scheduler";

/// While a scheduler has two CAs, a caller who asks for this name gets that CA's certificate.
pub fn server_name_under(ca_fingerprint: &str) -> String {
    format!("{ca_fingerprint:.16}.{SERVER_NAME}")
}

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
    login: Option<Arc<Login>>,
}

impl tower::Service<http::Request<Body>> for Connection {
    type Response = http::Response<Body>;
    type Error = tonic::transport::Error;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.channel.poll_ready(cx)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        let Some(login) = self.login.clone() else { return self.channel.call(request).boxed() };
        request.headers_mut().insert(AUTHORIZATION, login.bearer());
        let (answer, connection) = (self.channel.call(request), self.clone());
        Box::pin(async move {
            let response = answer.await?;
            if Directions::from_headers(response.headers()).is_some_and(|it| login.learn(it)) {
                // This shows the scheduler that the new CA has been saved here.
                let _ = connection.cluster().get_caller(GetCallerRequest {}).await;
            }
            Ok(response)
        })
    }
}

impl Connection {
    /// It follows the scheduler to new addresses and a new CA for as long as it lives.
    pub fn with_token(token: &Token) -> io::Result<Self> {
        Self::with_saved_token(token, &[], |_| false)
    }

    /// The same, and it offers `save` the token with what it has learnt. That returns whether it
    /// has kept it. If there are `fixed` addresses, only they are dialled.
    pub fn with_saved_token(
        token: &Token,
        fixed: &[String],
        save: impl Fn(&Token) -> bool + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let login = Login::new(token, fixed, Box::new(save))?;
        Ok(Self { channel: open(&login.route), login: Some(login.into()) })
    }

    pub fn as_node(
        addresses: &[String],
        ca_fingerprint: &str,
        credential: &NodeCredential,
    ) -> io::Result<Self> {
        let directions =
            Directions { addresses: addresses.into(), ca_fingerprint: ca_fingerprint.into() };
        Ok(Self::on_route(&Route::new(directions, Some(credential))?))
    }

    /// Each time that it dials, it takes the route as that then is.
    pub fn on_route(route: &Route) -> Self {
        Self { channel: open(route), login: None }
    }

    /// The bare channel, which sends no token.
    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    pub fn jobs(&self) -> JobsClient<Self> {
        JobsClient::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn blobs(&self) -> BlobsClient<Self> {
        BlobsClient::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn storage(&self) -> StorageClient<Self> {
        StorageClient::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn tunnels(&self) -> TunnelsClient<Self> {
        TunnelsClient::new(self.clone())
    }

    pub fn cluster(&self) -> ClusterClient<Self> {
        ClusterClient::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn dashboard(&self) -> DashboardClient<Self> {
        DashboardClient::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn agents(&self) -> AgentsClient<Self> {
        AgentsClient::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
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

fn open(route: &Route) -> Channel {
    // A frozen leader must be given up sooner, at some risk to a transfer on a very slow link.
    let has_many = route.directions().addresses.len() > 1;
    let (keep_alive, route) = (Duration::from_secs(if has_many { 4 } else { 10 }), route.clone());
    let connector = tower::service_fn(move |_| {
        let route = route.clone();
        async move {
            let (directions, tls) = route.to_dial();
            let (stream, reached) = dial_any(&tls.into(), &directions).await?;
            route.note(reached);
            Ok::<_, Unreachable>(TokioIo::new(stream))
        }
    });
    // The scheme only stops tonic from adding TLS of its own on top of ours.
    Endpoint::from_static("http://ranq-scheduler")
        .origin(tonic::transport::Uri::from_static("https://ranq-scheduler"))
        .http2_keep_alive_interval(keep_alive)
        .keep_alive_timeout(2 * keep_alive)
        .initial_stream_window_size(4 << 20)
        // So that streams whose readers have paused hold up no other.
        .initial_connection_window_size(1 << 30)
        .max_frame_size(256 << 10)
        .connect_with_connector_lazy(connector)
}

/// Only the leader listens, so of several schedulers none may for a few seconds.
async fn dial_any(
    tls: &TlsConnector,
    Directions { addresses, ca_fingerprint }: &Directions,
) -> Result<(TlsStream<TcpStream>, Reached), Unreachable> {
    let (name, refused) = (server_name_under(ca_fingerprint), Mutex::new(Vec::new()));
    let refused = || refused.lock().unwrap_or_else(PoisonError::into_inner);
    let give_up_at = Instant::now() + if addresses.len() > 1 { FAILOVER } else { Duration::ZERO };
    let keep_dialling = async |address: &String, mut pause: Duration| {
        loop {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            let error = match tokio::time::timeout(CONNECT_TIMEOUT, dial(tls, address, &name)).await
            {
                Ok(Ok(stream)) => return Ok((stream, address.clone())),
                Ok(Err(error)) => error,
                Err(_) => io::Error::other("no answer"),
            };
            if !refused().contains(address) {
                refused().push(address.clone());
            }
            // `InvalidData` is a certificate that will be no better later.
            if Instant::now() >= give_up_at || error.kind() == io::ErrorKind::InvalidData {
                return Err(match error.get_ref().and_then(|it| it.downcast_ref()) {
                    // These are our own words, which rustls would call an "unexpected error".
                    Some(rustls::Error::General(why)) => format!("{address}: {why}"),
                    _ => format!("{address}: {error}"),
                });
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
            Ok((stream, address)) => {
                let peer = stream.get_ref().0.peer_addr();
                let is_local = peer.is_ok_and(|peer| peer.ip().to_canonical().is_loopback());
                // If this one has failed too, the scheduler was away, and the rest may be sound.
                let failed = Some(refused().clone()).filter(|it| !it.contains(&address));
                return Ok((
                    stream,
                    Reached { address, is_local, failed: failed.unwrap_or_default() },
                ));
            }
            Err(failure) => failures.push(failure),
        }
    }
    Err(Unreachable(failures.join("; nor at ")))
}

async fn dial(tls: &TlsConnector, address: &str, name: &str) -> io::Result<TlsStream<TcpStream>> {
    let stream = connect_tcp(address).await?;
    tls.connect(ServerName::try_from(name.to_owned()).map_err(io::Error::other)?, stream).await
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

pub(crate) fn tls_config(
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
        _: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(ca) = chain.iter().find(|ca| sha256_hex(ca) == self.fingerprint) else {
            let why = "it is not the cluster that made this token, or its CA has been replaced; \
                       ask its admin for a new one";
            return Err(rustls::Error::General(why.into()));
        };
        let name = ServerName::try_from(SERVER_NAME);
        let name = &name.map_err(|error| rustls::Error::General(error.to_string()))?;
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
