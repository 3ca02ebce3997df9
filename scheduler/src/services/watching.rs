//! What jobs use, and what has happened.

use super::{Services, credential::Credential};
use crate::{
    engine::{State, store_failed},
    events,
};
use ranq_proto::v1::{GetResourceUseRequest, ListEventsRequest, ListEventsResponse, ResourceUse};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Status;

const LONGEST_WAIT: Duration = Duration::from_secs(15);
/// Keeps those who wait for a rare event from costing a query at each commit.
const REST: Duration = Duration::from_millis(50);

impl Services {
    pub(super) async fn resource_use(
        &self,
        credential: Credential,
        request: GetResourceUseRequest,
    ) -> Result<ResourceUse, Status> {
        let look = move |state: &State, ()| {
            let job = credential.job(state, request.job)?;
            if job.progress.is_some() && request.task.is_none() {
                return Ok(state.core.use_of_running_tasks(&job));
            }
            let task = state.task(&job, request.task())?;
            let attempt = match request.attempt {
                0 => task.attempts.last(),
                number => Some(task.get_attempt(number)?),
            };
            let mut view = state.core.use_of_task(&job, &task, attempt);
            let Some(id) = attempt.map(|attempt| attempt.id) else { return Ok(view) };
            if let Some(meter) = state.core.live_meter(id) {
                meter.fill_in_series(&mut view);
            } else if let Some(meter) = state.store.meter(id).map_err(store_failed)? {
                meter.fill_in_series(&mut view);
            }
            Ok(view)
        };
        self.engine.call_then(|_| Ok(()), look).await
    }

    pub(super) async fn events(
        &self,
        credential: Credential,
        mut request: ListEventsRequest,
    ) -> Result<ListEventsResponse, Status> {
        let (mut last_event, deadline) =
            (self.watchers.last_event(), Instant::now() + LONGEST_WAIT);
        loop {
            let (credential, wanted) = (credential.clone(), request.clone());
            let look = move |state: &State, ()| {
                let caller = credential.user(state)?;
                let page = events::page(state, &wanted, (!caller.admin).then_some(caller.name))?;
                // What has been removed still has its events, and a mistyped name has none.
                if page.events.is_empty() && wanted.after == 0 && wanted.since_ms.is_none() {
                    wanted.job.map(|job| credential.job(state, job)).transpose()?;
                    wanted.node.map(|node| state.core.node(&node)).transpose()?;
                }
                Ok(page)
            };
            let page = self.engine.call_then(|_| Ok(()), look).await?;
            if !request.wait || !page.events.is_empty() {
                return Ok(page);
            }
            request.after = page.next_after;
            sleep(REST).await;
            let news = last_event.wait_for(|&last| last > request.after);
            if Instant::now() >= deadline || timeout_at(deadline, news).await.is_err() {
                return Ok(page);
            }
        }
    }
}
