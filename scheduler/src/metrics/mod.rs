//! The scheduler's metrics. A scrape reads the tables in short steps, and is written out off the engine.

mod jobs;
mod nodes;
mod rollouts;

use crate::{data::Room, engine::Engine};
use axum::response::{IntoResponse, Response};
use ranq_monitor::{Durations, Sheet};
use tonic::Status;

const COMMIT_BUCKETS: [f64; 12] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];
/// From a second to three days.
const WAIT_BUCKETS: [f64; 11] =
    [1.0, 10.0, 60.0, 300.0, 900.0, 3600.0, 7200.0, 14400.0, 43200.0, 86400.0, 259200.0];

/// What the engine measures as it goes.
#[derive(Clone)]
pub struct Timings {
    pub commits: Durations,
    /// By pool.
    pub queue_waits: Durations,
}

impl Timings {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Self {
            commits: Durations::new(
                "ranq_scheduler_commit_duration_seconds",
                "How long the database took for each commit.",
                &[],
                &COMMIT_BUCKETS,
            )?,
            queue_waits: Durations::new(
                "ranq_queue_wait_seconds",
                "How long jobs that have started had waited for nodes.",
                &["pool"],
                &WAIT_BUCKETS,
            )?,
        })
    }
}

pub fn describe_scheduler(sheet: &mut Sheet, leads: bool) {
    sheet.flag("ranq_scheduler_leader", "1 if it leads, and 0 if it stands by.", &[], leads);
    let version = [("version", env!("CARGO_PKG_VERSION"))];
    sheet.add("ranq_scheduler_info", "The scheduler's version.", &version, 1.0);
}

pub async fn scrape(engine: &Engine, room: &Room) -> Result<Response, Status> {
    let (nodes, jobs) = (nodes::count(engine).await?, jobs::count(engine).await?);
    let (mut sheet, timings) = (Sheet::default(), engine.timings.clone());
    rollouts::describe(engine, &mut sheet).await?;
    room.describe(&mut sheet).await;
    let write = move || {
        describe_scheduler(&mut sheet, true);
        sheet.add_durations(&timings.commits, &[]);
        nodes.iter().for_each(|node| node.describe(&mut sheet));
        jobs.describe(&mut sheet, &timings.queue_waits);
        sheet.into_response()
    };
    tokio::task::spawn_blocking(write).await.map_err(|error| Status::internal(error.to_string()))
}
