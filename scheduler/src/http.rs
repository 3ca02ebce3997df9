//! Metrics, probes, and the list of nodes for Prometheus to scrape.

use crate::{
    core::{Core, Node},
    data::Room,
    engine::Engine,
};
use axum::{
    Extension, Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::get,
};
use ranq_monitor::Sheet;
use ranq_proto::{
    refusal_page,
    v1::{JobState, NodeState},
    word,
};
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

const NODE_STATES: [NodeState; 7] = [
    NodeState::Starting,
    NodeState::Preparing,
    NodeState::Ready,
    NodeState::Drained,
    NodeState::Unhealthy,
    NodeState::Lost,
    NodeState::Off,
];

const NO_PAGE_HERE: &str = "This port is not encrypted, so it has only metrics and probes.";

type Answer<T> = Result<T, StatusCode>;

pub fn routes(engine: Engine, room: Room) -> Router {
    let all_metrics = async move |State(engine)| {
        let mut sheet = look(engine, metrics).await?;
        room.describe(&mut sheet).await;
        Answer::Ok(sheet)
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
    at: impl FnOnce(&Core) -> T + Send + 'static,
) -> Answer<T> {
    engine.call(|state| Ok(at(&state.core))).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
}

async fn node_readiness(
    State(engine): State<Engine>,
    Path(name): Path<String>,
) -> Answer<(StatusCode, String)> {
    let node = look(engine, move |core| core.node(&name).ok().map(Node::view))
        .await?
        .ok_or(StatusCode::NOT_FOUND)?;
    let status = if node.state() == NodeState::Ready {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    let words: Vec<_> = [word(node.state())]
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
        let address = node.metrics_address(scraper.ip().to_canonical())?;
        (node.view().state() != NodeState::Off).then(
            || json!({"targets": [address], "labels": {"node": node.name, "pool": node.pool}}),
        )
    };
    look(engine, move |core| Json(core.nodes().filter_map(target).collect())).await
}

pub fn describe_scheduler(sheet: &mut Sheet, leads: bool) {
    sheet.flag("ranq_scheduler_leader", "1 if it leads, and 0 if it stands by.", &[], leads);
    sheet.add(
        "ranq_scheduler_info",
        "The scheduler's version.",
        &[("version", env!("CARGO_PKG_VERSION"))],
        1.0,
    );
}

fn metrics(core: &Core) -> Sheet {
    let mut sheet = Sheet::default();
    describe_scheduler(&mut sheet, true);
    for node in core.nodes().map(Node::view) {
        let labels = [("node", &*node.name), ("pool", &*node.pool)];
        for state in NODE_STATES {
            let name = word(state);
            let labels = [labels[0], labels[1], ("state", &*name)];
            sheet.flag(
                "ranq_node_state",
                "1 for the state that the node is in.",
                &labels,
                node.state() == state,
            );
        }
        for check in node.findings.iter().map(|finding| &*finding.check).collect::<BTreeSet<_>>() {
            let labels = [labels[0], labels[1], ("check", check)];
            sheet.add(
                "ranq_node_check_failing",
                "1 for each check that failed at the node's last report.",
                &labels,
                1.0,
            );
        }
        let hardware = node.hardware.unwrap_or_default();
        sheet.add("ranq_node_cpus", "CPUs offered.", &labels, f64::from(hardware.cpus));
        sheet.add(
            "ranq_node_cpus_allocated",
            "CPUs given to jobs.",
            &labels,
            f64::from(node.cpus_used),
        );
        sheet.add(
            "ranq_node_gpus",
            "GPUs and MIG instances offered.",
            &labels,
            hardware.offered_gpus().count() as f64,
        );
        sheet.add(
            "ranq_node_gpus_allocated",
            "GPUs given to jobs.",
            &labels,
            f64::from(node.gpus_used),
        );
    }
    let mut jobs = BTreeMap::new();
    for pool in core.pool_views(false) {
        jobs.extend(["queued", "active"].map(|state| ((pool.name.clone(), state), 0.0)));
    }
    for job in core.live_jobs().filter(|job| job.outcome.is_none()) {
        *jobs
            .entry((job.spec.pool.clone(), if job.is_placed() { "active" } else { "queued" }))
            .or_default() += 1.0;
    }
    for ((pool, state), jobs) in jobs {
        sheet.add(
            "ranq_jobs",
            "Jobs that are queued, or active on nodes.",
            &[("pool", &pool), ("state", state)],
            jobs,
        );
    }
    for state in [JobState::Succeeded, JobState::Failed, JobState::Cancelled] {
        let help = "Jobs that have ended since the scheduler started.";
        sheet.add(
            "ranq_jobs_ended_total",
            help,
            &[("state", &word(state))],
            core.jobs_ended(state) as f64,
        );
    }
    sheet
}
