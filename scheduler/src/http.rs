//! Metrics, probes, and the list of nodes for Prometheus to scrape.

use crate::{
    core::{model::Node, policy::addresses, tables::Tables, view},
    data::Room,
    engine::Engine,
    metrics,
};
use axum::{
    Extension, Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::get,
};
use ranq_proto::{refusal_page, v1::NodeState};
use serde_json::{Value, json};
use std::net::SocketAddr;

const NO_PAGE_HERE: &str = "This port is not encrypted, so it has only metrics and probes.";

type Answer<T> = Result<T, StatusCode>;

pub fn routes(engine: Engine, room: Room) -> Router {
    let all_metrics = async move |State(engine)| {
        metrics::scrape(&engine, &room).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
    };
    Router::new()
        .route("/metrics", get(all_metrics))
        .route("/readyz", get(async |State(engine)| look(engine, |_| "ok\n").await))
        .route("/targets", get(targets))
        .route("/nodes/{name}/readyz", get(node_readiness))
        .fallback((StatusCode::UNAUTHORIZED, refusal_page(NO_PAGE_HERE)))
        .with_state(engine)
}

async fn look<T: Send + 'static>(
    engine: Engine,
    at: impl FnOnce(&Tables) -> T + Send + 'static,
) -> Answer<T> {
    engine.call(|state| Ok(at(state.tables()))).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
}

async fn node_readiness(
    State(engine): State<Engine>,
    Path(name): Path<String>,
) -> Answer<(StatusCode, String)> {
    let node = look(engine, move |t| t.nodes.find(&name).map(view::node::whole))
        .await?
        .ok_or(StatusCode::NOT_FOUND)?;
    let status = if node.state() == NodeState::Ready {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    let words: Vec<_> = [node.state_and_drain()]
        .into_iter()
        .chain(node.findings.into_iter().map(|finding| finding.check))
        .collect();
    Ok((status, words.join(" ") + "\n"))
}

/// In the form of Prometheus's HTTP service discovery.
async fn targets(
    State(engine): State<Engine>,
    Extension(scraper): Extension<SocketAddr>,
) -> Answer<Json<Vec<Value>>> {
    let target = move |node: &Node| {
        let address = addresses::of_metrics(node, scraper.ip().to_canonical())?;
        (node.state() != NodeState::Off).then(|| (address, node.name.clone(), node.pool.clone()))
    };
    let found = look(engine, move |t| Vec::from_iter(t.nodes.iter().filter_map(target))).await?;
    let entry = |(address, node, pool)| json!({"targets": [address], "labels": {"node": node, "pool": pool}});
    Ok(Json(found.into_iter().map(entry).collect()))
}
