//! The gRPC port: TLS, then the gate, then the services.

use super::{Services, tunnels::MOST_INPUT_BYTES};
use futures_util::StreamExt;
use ranq_proto::{
    DESCRIPTORS, MAX_MESSAGE_BYTES,
    v1::{
        agents_server::AgentsServer, blobs_server::BlobsServer, cluster_server::ClusterServer,
        dashboard_server::DashboardServer, jobs_server::JobsServer, storage_server::StorageServer,
        tunnels_server::TunnelsServer,
    },
};
use std::{convert::Infallible, time::Duration};
use tokio::{net::TcpListener, time::timeout};
use tokio_rustls::TlsAcceptor;
use tonic::{service::Routes, transport::Server};

/// More than the gate lets a user have, since past this a client waits and is not told why.
const STREAMS_PER_CONNECTION: u32 = 4096;
const HANDSHAKE: Duration = Duration::from_secs(10);
/// For health and reflection, which anyone may call.
const PUBLIC_MESSAGE_BYTES: usize = 4096;

/// Takes no more connections once `shutdown` resolves, and returns when the last has closed.
pub async fn serve(
    services: Services,
    listener: TcpListener,
    shutdown: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let (gate, routes) = (services.gate.clone(), routes(&services).await?);
    let gated = tower::service_fn({
        let (gate, signpost) = (gate.clone(), services.signpost.clone());
        move |request| {
            let (gate, routes, signpost) = (gate.clone(), routes.clone(), signpost.clone());
            async move { Ok::<_, Infallible>(gate.call(routes, request, &signpost).await) }
        }
    });
    // It is not tonic's own TLS, which cannot take a new CA while it serves.
    let shake_hands = |socket: Result<_, Infallible>| {
        let (Ok(socket), tls) = (socket, TlsAcceptor::from(services.signpost.posted().tls.clone()));
        tokio::spawn(timeout(HANDSHAKE, tls.accept(socket)))
    };
    // The gate bounds how many connections have yet to show a credential.
    let connections = (gate.accept(listener).map(shake_hands).buffer_unordered(usize::MAX))
        .filter_map(async |shaken| shaken.ok()?.ok()?.ok().map(Ok::<_, Infallible>));
    let serving = Server::builder()
        .http2_keepalive_interval(Some(Duration::from_secs(30)))
        .http2_keepalive_timeout(Some(Duration::from_secs(30)))
        .initial_stream_window_size(4 << 20)
        .initial_connection_window_size(16 << 20)
        .max_frame_size(256 << 10)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .serve_with_incoming_shutdown(gated, connections, shutdown);
    tokio::select! {
        served = serving => Ok(served?),
        never = gate.patrol() => match never {},
    }
}

async fn routes(services: &Services) -> anyhow::Result<Routes> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<JobsServer<Services>>().await;
    reporter.set_serving::<BlobsServer<Services>>().await;
    reporter.set_serving::<ClusterServer<Services>>().await;
    reporter.set_serving::<AgentsServer<Services>>().await;
    reporter.set_serving::<StorageServer<Services>>().await;
    reporter.set_serving::<TunnelsServer<Services>>().await;
    reporter.set_serving::<DashboardServer<Services>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Routes::new(health.max_decoding_message_size(PUBLIC_MESSAGE_BYTES))
        .add_service(reflection().build_v1()?.max_decoding_message_size(PUBLIC_MESSAGE_BYTES))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(PUBLIC_MESSAGE_BYTES))
        .add_service(JobsServer::new(services.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(
            BlobsServer::new(services.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(
            AgentsServer::new(services.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(
            StorageServer::new(services.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
        )
        .add_service(
            TunnelsServer::new(services.clone()).max_decoding_message_size(MOST_INPUT_BYTES),
        )
        .add_service(ClusterServer::new(services.clone()))
        .add_service(DashboardServer::new(services.clone()))
        .prepare())
}
