//! Every call passes here, so that no service has to remember any of this: a call with no good
//! credential is refused before its body is read, each caller has only so many calls and
//! connections, and both end when the credential does. What a caller may *do* is for the services.

mod guarded;
mod passes;
mod peers;

use super::credential::Credential;
use crate::{engine::Engine, signpost::Signpost};
use futures_util::Stream;
use guarded::Guarded;
use hyper::{Request, Response};
use passes::Passes;
use peers::{Peer, Socket, Strangers};
use std::{
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};
use tokio::net::TcpListener;
use tonic::{Status, body::Body, service::Routes, transport::server::TlsConnectInfo};
use tower::ServiceExt;

/// For a connection to show a credential, and for a call to begin its first message.
const PATIENCE: Duration = Duration::from_secs(20);
const PATROL_GAP: Duration = Duration::from_secs(1);
const PUBLIC_SERVICES: [&str; 2] = ["/grpc.health.", "/grpc.reflection."];

pub struct Gate {
    engine: Engine,
    passes: Arc<Passes>,
    strangers: Arc<Strangers>,
}

impl Gate {
    pub fn new(engine: Engine) -> Arc<Self> {
        Arc::new(Self { engine, passes: Arc::default(), strangers: Strangers::new() })
    }

    pub fn accept(
        &self,
        listener: TcpListener,
    ) -> impl Stream<Item = Result<Socket, Infallible>> + use<> {
        self.strangers.clone().accept(listener)
    }

    pub async fn call(
        &self,
        routes: Routes,
        request: Request<Body>,
        signpost: &Signpost,
    ) -> Response<Body> {
        self.try_call(routes, request, signpost).await.unwrap_or_else(Status::into_http)
    }

    async fn try_call(
        &self,
        routes: Routes,
        mut request: Request<Body>,
        signpost: &Signpost,
    ) -> Result<Response<Body>, Status> {
        let tls = request.extensions().get::<TlsConnectInfo<Arc<Peer>>>();
        let tls = tls.ok_or_else(|| Status::internal("the call came by no connection"))?;
        let peer = tls.get_ref().clone();
        if PUBLIC_SERVICES.iter().any(|service| request.uri().path().starts_with(service)) {
            let slot = peer.public_call()?;
            let Ok(response) = routes.oneshot(request).await;
            return Ok(response.map(|body| Guarded::response(body, std::future::pending(), slot)));
        }
        let (credential, ca_fingerprint) = Credential::of(peer.node(tls), request.headers())?;
        let pass = self.passes.get(&self.engine, &credential).await?;
        pass.admit(&peer)?;
        self.strangers.forget(&peer);
        credential.check_method(request.uri().path())?;
        let slot = pass.call(ca_fingerprint)?;
        let is_client = !credential.is_node();
        request.extensions_mut().insert(credential);
        let request = request.map(|body| Guarded::request(body, pass.ended()));
        tokio::select! {
            biased;
            Ok(mut response) = routes.oneshot(request) => {
                if is_client {
                    response.headers_mut().extend(signpost.posted().headers.clone());
                }
                Ok(response.map(|body| Guarded::response(body, pass.ended(), slot)))
            }
            why = pass.ended() => Err(why),
        }
    }

    /// Asking the core, and not being told by it, covers every way that a credential can end.
    pub async fn patrol(&self) -> Infallible {
        loop {
            tokio::time::sleep(PATROL_GAP).await;
            self.strangers.close_overdue(Instant::now());
            self.review().await;
        }
    }

    /// Tells the core which tokens were used, and ends the calls that have lost their rights.
    pub async fn review(&self) {
        for pass in self.passes.review(&self.engine).await {
            // A reader that has stalled hears nothing, so its connection has to go.
            // The others get the time to hear why.
            tokio::spawn(async move {
                tokio::time::sleep(PATROL_GAP).await;
                pass.close_connections();
            });
        }
    }
}

/// The connection that a call came by.
pub struct Line(Option<Arc<Peer>>);

impl Line {
    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        let tls = request.extensions().get::<TlsConnectInfo<Arc<Peer>>>();
        Self(tls.map(|tls| tls.get_ref().clone()))
    }

    pub fn close(&self) {
        self.0.iter().for_each(|peer| peer.close());
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
