//! Reads events from a cursor on, for the gRPC service and the webhook.

use super::History;
use crate::store::EventFilter;
use ranq_proto::v1::ListEventsResponse;
use tonic::Status;

const PAGE_LENGTH: u32 = 1000;

impl History {
    /// `committed` is the last event that was committed before this call, which the cursor may pass
    /// whether or not the filter lets it through. A limit of 0 is a whole page.
    pub async fn events(
        &self,
        filter: EventFilter,
        committed: u64,
    ) -> Result<ListEventsResponse, Status> {
        let limit = if filter.limit == 0 { PAGE_LENGTH } else { filter.limit.min(PAGE_LENGTH) };
        let (is_forward, filter) =
            (!filter.newest_first, EventFilter { limit: limit + 1, ..filter });
        let mut events = self.read(move |store| store.events(&filter)).await?;
        let has_more = events.len() > limit as usize;
        events.truncate(limit as usize);
        events.sort_by_key(|event| event.id);
        let last = events.last().map_or(0, |event| event.id);
        let next_after = if has_more && is_forward { last } else { last.max(committed) };
        Ok(ListEventsResponse { events, next_after, has_more, knows_audit: true })
    }
}
