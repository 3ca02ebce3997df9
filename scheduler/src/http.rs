//! Metrics, probes, and the list of nodes for Prometheus to scrape.

use crate::{
    core::{model::Node, policy::addresses, tables::Tables, view},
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
    v1::{self, JobState, NodeState},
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
        let mut sheet = look(engine, Census::of).await?.into_sheet();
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
        (node.state() != NodeState::Off).then(
            || json!({"targets": [address], "labels": {"node": node.name, "pool": node.pool}}),
        )
    };
    look(engine, move |t| Json(t.nodes.iter().filter_map(target).collect())).await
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

/// What the metrics need of the tables. They are written out off the engine.
struct Census {
    nodes: Vec<v1::Node>,
    /// Keyed by pool and state.
    jobs: Vec<((String, &'static str), f64)>,
    ended: [(JobState, u64); 3],
}

impl Census {
    fn of(t: &Tables) -> Self {
        let states =
            t.pools.keys().flat_map(|pool| ["queued", "active"].map(|it| ((pool, it), 0.0)));
        let mut jobs = BTreeMap::from_iter(states);
        for job in t.jobs.iter().filter(|job| job.outcome.is_none()) {
            let state = if job.live.running > 0 { "active" } else { "queued" };
            *jobs.entry((&job.spec.pool, state)).or_default() += 1.0;
        }
        let endings = [JobState::Succeeded, JobState::Failed, JobState::Cancelled];
        Self {
            nodes: t.nodes.iter().map(view::node::whole).collect(),
            jobs: jobs
                .into_iter()
                .map(|((pool, state), jobs)| ((pool.clone(), state), jobs))
                .collect(),
            ended: endings.map(|state| (state, t.jobs.ended_as(state))),
        }
    }

    fn into_sheet(self) -> Sheet {
        let mut sheet = Sheet::default();
        describe_scheduler(&mut sheet, true);
        for node in self.nodes {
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
            let help = "1 while it is drained, whatever its state.";
            sheet.flag("ranq_node_drained", help, &labels, node.drained);
            for check in
                node.findings.iter().map(|finding| &*finding.check).collect::<BTreeSet<_>>()
            {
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
        for ((pool, state), jobs) in self.jobs {
            sheet.add(
                "ranq_jobs",
                "Jobs that are queued, or active on nodes.",
                &[("pool", &pool), ("state", state)],
                jobs,
            );
        }
        for (state, jobs) in self.ended {
            let help = "Jobs that have ended since the scheduler started.";
            sheet.add("ranq_jobs_ended_total", help, &[("state", &word(state))], jobs as f64);
        }
        sheet
    }
}
