//! Passes the requests of the browser that has signed in on to the scheduler.

use super::{
    neighbours,
    sign_in::{LINK_PREFIX, SignIn},
};
use axum::{
    Router,
    body::Body,
    extract::ConnectInfo,
    http::{HeaderMap, Method, StatusCode, Uri, header},
    response::{AppendHeaders, IntoResponse, Redirect, Response},
    routing::any,
    serve::ListenerExt,
};
use ranq_proto::{
    Connection, describe, is_transient, outage_page, page_headers, refusal_page, v1::GetPageRequest,
};
use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::net::TcpListener;
use tokio_stream::StreamExt;
use tonic::{Code, Status};

const PAGE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Relay {
    pub sign_in: SignIn,
    /// The URL fragment that signing in leads to.
    pub first_view: String,
    pub connection: Connection,
    pub address: SocketAddr,
}

impl Relay {
    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> io::Result<()> {
        let answer = move |ConnectInfo(peer), method, uri, headers| async move {
            self.answer(peer, method, uri, headers).await
        };
        let routes = Router::new().fallback(any(answer));
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        axum::serve(listener, routes.into_make_service_with_connect_info::<SocketAddr>()).await
    }

    async fn answer(
        &self,
        peer: SocketAddr,
        method: Method,
        uri: Uri,
        headers: HeaderMap,
    ) -> Response {
        let text = |name| {
            headers.get(name).map(|it| String::from_utf8_lossy(it.as_bytes())).unwrap_or_default()
        };
        // A site can point its own name at our address. Any port will do, for the sake of tunnels.
        if !matches!(text(header::HOST).split(':').next(), Some("127.0.0.1" | "localhost")) {
            return refuse("The page opens only at 127.0.0.1.");
        }
        if let Some(code) = uri.path().strip_prefix(LINK_PREFIX).filter(|_| method == Method::GET) {
            return self.redeem(code, peer);
        }
        let path = uri.path_and_query().map_or("", |path| path.as_str());
        let Some(path) = self.sign_in.admit(path, &text(header::COOKIE)) else {
            return refuse("This address needs a sign-in.");
        };
        if method != Method::GET {
            let why = "the page is read-only; the `ranq` command makes changes".into();
            return ([(header::ALLOW, "GET")], fail(StatusCode::METHOD_NOT_ALLOWED, why))
                .into_response();
        }
        if path.is_empty() {
            return self.first_page().await;
        }
        self.fetch(path).await.unwrap_or_else(pass_on)
    }

    /// Until this has loaded, the browser has no script that would try again.
    async fn first_page(&self) -> Response {
        match tokio::time::timeout(PAGE_TIMEOUT, self.fetch("")).await {
            Ok(Ok(page)) => page,
            Ok(Err(status)) if !is_transient(&status) => pass_on(status),
            _ => (StatusCode::SERVICE_UNAVAILABLE, outage_page()).into_response(),
        }
    }

    fn redeem(&self, code: &str, peer: SocketAddr) -> Response {
        if self.sign_in.is_unused()
            && neighbours::is_another_accounts(peer.port(), self.address.port())
        {
            return refuse("This link is for another account on this machine.");
        }
        let Some((home, cookie)) = self.sign_in.redeem(code, Instant::now()) else {
            return refuse("This link has been used, or has expired.");
        };
        let onward = Redirect::to(&format!("{home}{}", self.first_view));
        ([(header::SET_COOKIE, cookie)], page_headers("text/plain", "sandbox"), onward)
            .into_response()
    }

    async fn fetch(&self, path: &str) -> Result<Response, Status> {
        let request = GetPageRequest { path: path.into() };
        let mut pieces = self.connection.dashboard().get_page(request).await?.into_inner();
        let first = pieces.message().await?.unwrap_or_default();
        let body = tokio_stream::once(Ok(first.data)).chain(pieces.map(|it| it.map(|it| it.data)));
        Ok((AppendHeaders(first.headers), Body::from_stream(body)).into_response())
    }
}

fn refuse(why: &'static str) -> Response {
    (StatusCode::UNAUTHORIZED, refusal_page(why)).into_response()
}

fn fail(code: StatusCode, why: String) -> Response {
    (code, page_headers("text/plain; charset=utf-8", "sandbox"), why).into_response()
}

fn pass_on(status: Status) -> Response {
    let code = match status.code() {
        _ if is_transient(&status) => StatusCode::SERVICE_UNAVAILABLE,
        Code::Unauthenticated => {
            return refuse("Your token was revoked, or has expired; ask an admin for a new one.");
        }
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::FailedPrecondition => StatusCode::CONFLICT,
        _ => StatusCode::BAD_GATEWAY,
    };
    fail(code, describe(&status))
}
