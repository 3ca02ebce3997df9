//! The life of a scheduler on PostgreSQL: it stands by, leads, and stands by again.

use crate::{
    Options, Scheduler,
    daemon::bind,
    engine::NotSaved,
    state_dir::StateDir,
    store::{Database, LeaderWatch, Postgres, Server, Store},
};
use anyhow::{Context, Result};
use axum::{Router, http::StatusCode, routing::get};
use ranq_monitor::Sheet;
use std::{sync::Arc, time::Duration};
use tokio::{runtime::Runtime, sync::watch, task::spawn_blocking};

const POLL: Duration = Duration::from_millis(250);

pub async fn run(
    mut options: Options,
    server: Server,
    ready: impl FnOnce(),
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let state_dir = Arc::new(StateDir::lock(&options.location)?);
    // A standby keeps its port closed, so that callers go on to the next address at once.
    let (listener, addresses) = bind(&options).await?;
    options.listen = { listener }.local_addr()?.to_string();
    // A port of 0 must not become another with each term.
    if let (Some(address), Some(given)) = (options.bind_http().await?.address(), &mut options.http)
    {
        *given = address.to_string();
    }
    let (stopping, stopped) = watch::channel(false);
    let terms = async {
        ready();
        while !*stopped.borrow() {
            let standby = Standby {
                server: server.clone(),
                state_dir: state_dir.clone(),
                addresses: addresses.clone(),
                stopped: stopped.clone(),
            };
            let Some(store) = alone(standby.serve(options.clone())).await? else { break };
            tracing::info!("this scheduler leads");
            let (options, state_dir, mut stopped) =
                (options.clone(), state_dir.clone(), stopped.clone());
            let term = alone(async move {
                let scheduler = Scheduler::lead(options, state_dir, Box::new(store)).await?;
                scheduler.serve(async move { drop(stopped.wait_for(|&is| is).await) }).await
            });
            match term.await {
                Err(error) if error.is::<NotSaved>() || Postgres::is_outage(&error) => {
                    tracing::warn!("this scheduler no longer leads: {error:#}");
                    // Another may fare better.
                    tokio::time::sleep(4 * POLL).await;
                }
                ended => return ended,
            }
        }
        Ok(())
    };
    let pass_stop_on = async {
        stop.await;
        stopping.send_replace(true);
        std::future::pending().await
    };
    tokio::select! {
        ended = terms => ended,
        never = pass_stop_on => never,
    }
}

/// In a runtime of its own, so that every task and connection of it ends with it.
async fn alone<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let runtime = Runtime::new()?;
    let result = runtime.spawn(work).await;
    runtime.shutdown_background();
    result?
}

struct Standby {
    server: Server,
    state_dir: Arc<StateDir>,
    addresses: Vec<String>,
    stopped: watch::Receiver<bool>,
}

impl Standby {
    /// Returns the store once this scheduler leads, or `None` if it is stopped first.
    async fn serve(self, options: Options) -> Result<Option<Postgres>> {
        let metrics = async || {
            let mut sheet = Sheet::default();
            crate::metrics::describe_scheduler(&mut sheet, false);
            sheet
        };
        let routes = Router::new()
            .route("/metrics", get(metrics))
            .fallback((StatusCode::SERVICE_UNAVAILABLE, "standing by\n"));
        let (http, mut stopped) = (options.bind_http().await?, self.stopped.clone());
        tokio::select! {
            store = spawn_blocking(move || self.wait_for_lead()) => store?,
            () = http.serve(routes) => Ok(None),
            _ = stopped.wait_for(|&is| is) => Ok(None),
        }
    }

    fn wait_for_lead(&self) -> Result<Option<Postgres>> {
        let mut last_complaint = String::new();
        while !*self.stopped.borrow() {
            let connected = Postgres::connect(&self.server).inspect(|_| last_complaint.clear());
            let watched = connected.and_then(|store| self.watch(store));
            match watched.with_context(|| format!("cannot use {}", self.server)) {
                Err(error) if Postgres::is_outage(&error) => {
                    let complaint = format!("{error:#}");
                    if complaint != last_complaint {
                        tracing::warn!("{complaint}; trying again");
                        last_complaint = complaint;
                    }
                    std::thread::sleep(2 * POLL);
                }
                ended => return ended,
            }
        }
        Ok(None)
    }

    fn watch(&self, store: Postgres) -> Result<Option<Postgres>> {
        let (mut leader, mut is_fit) = (LeaderWatch::default(), false);
        while !*self.stopped.borrow() {
            // A wrong --files must show now, and not when the leader fails.
            if !is_fit
                && store.version()? > 0
                && let Some(cluster) = store.cluster()?
            {
                self.state_dir.check_belongs_to(&cluster)?;
                is_fit = true;
                tracing::info!("standing by");
            }
            if store.try_to_lead()? {
                return Ok(Some(store));
            } else if is_fit {
                store.meet(&self.addresses)?;
            }
            if store.depose_if_silent(&mut leader)? {
                tracing::warn!("the leader has gone silent, and is deposed");
            }
            std::thread::sleep(POLL);
        }
        Ok(None)
    }
}
