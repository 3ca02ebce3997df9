//! Reads events from a cursor on, for the gRPC service and the webhook.

use crate::{
    engine::{State, store_failed},
    store::EventFilter,
};
use ranq_proto::v1::{ListEventsRequest, ListEventsResponse};
use tonic::Status;

const PAGE_LENGTH: u32 = 1000;

/// For a state that is committed, since the cursor passes whatever the core has told of.
/// `user` leaves out other users' jobs.
pub fn page(
    state: &State,
    request: &ListEventsRequest,
    user: Option<String>,
) -> Result<ListEventsResponse, Status> {
    let limit = if request.limit == 0 { PAGE_LENGTH } else { request.limit.min(PAGE_LENGTH) };
    let filter = EventFilter {
        after: request.after,
        since: request.since_ms.map(|ms| state.core.now().saturating_sub_unsigned(ms)),
        job: request.job,
        node: request.node.clone(),
        user,
        limit: limit + 1,
        newest_first: request.newest,
    };
    let mut events = state.store.events(&filter).map_err(store_failed)?;
    let has_more = events.len() > limit as usize;
    events.truncate(limit as usize);
    let next_after = match events.last() {
        Some(last) if has_more && !request.newest => last.id,
        _ => state.core.last_event(),
    };
    events.sort_by_key(|event| event.id);
    Ok(ListEventsResponse { events, next_after, has_more })
}
