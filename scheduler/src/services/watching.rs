//! What jobs use, and what has happened.

use super::{Services, credential::Credential};
use crate::{
    core::{
        model::{JobId, Millis},
        view,
    },
    state::State,
    store::EventFilter,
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
        let look = move |state: &mut State| {
            let (t, job) = (state.tables(), credential.job(state, JobId(request.job))?);
            if job.progress.is_some() && request.task.is_none() {
                return Ok((view::resources::of_running_tasks(t, &job), None));
            }
            let task = state.task(&job, request.task())?;
            let attempt = match request.attempt {
                0 => task.begun_attempts().last(),
                number => Some(task.attempt(number)?),
            };
            let in_store = attempt.map(|it| it.id).filter(|&id| t.meters.find(id).is_none());
            Ok((view::resources::of_task(t, &job, &task, attempt), in_store))
        };
        let (mut view, in_store) = self.engine.ask(look).await?;
        if let Some(id) = in_store
            && let Some(meter) = self.history.read(move |store| store.meter(id)).await?
        {
            meter.fill_in_series(&mut view);
        }
        Ok(view)
    }

    pub(super) async fn events(
        &self,
        credential: Credential,
        request: ListEventsRequest,
    ) -> Result<ListEventsResponse, Status> {
        let (mut last_event, deadline) =
            (self.watchers.last_event(), Instant::now() + LONGEST_WAIT);
        let holder = credential.clone();
        let caller = self.engine.call(move |state| holder.user(state)).await?;
        let mut filter = EventFilter {
            after: request.after,
            since: request.since_ms.map(|ms| self.clock.now() - Millis::from_wire(ms)),
            job: request.job.map(JobId),
            node: request.node,
            user: (!caller.admin).then_some(caller.name),
            only_calls: request.audit,
            by: request.by,
            limit: request.limit,
            newest_first: request.newest,
        };
        loop {
            let committed = *last_event.borrow();
            let page = self.history.events(filter.clone(), committed).await?;
            // What has been removed still has its events, and a mistyped name has none.
            if page.events.is_empty() && filter.after == 0 && filter.since.is_none() {
                self.check_names(credential.clone(), filter.clone()).await?;
            }
            if !request.wait || !page.events.is_empty() {
                return Ok(page);
            }
            filter.after = page.next_after;
            sleep(REST).await;
            let news = last_event.wait_for(|&last| last > filter.after);
            if Instant::now() >= deadline || timeout_at(deadline, news).await.is_err() {
                return Ok(page);
            }
        }
    }

    async fn check_names(&self, credential: Credential, filter: EventFilter) -> Result<(), Status> {
        let look = move |state: &mut State| {
            filter.job.map(|job| credential.job(state, job)).transpose()?;
            filter.node.as_ref().map(|node| state.tables().node(node)).transpose()?;
            let by = filter.by.as_ref().filter(|_| filter.user.is_none());
            by.map(|name| state.tables().user(name)).transpose()?;
            Ok(())
        };
        self.engine.ask(look).await
    }
}
