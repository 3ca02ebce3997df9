//! The newest events: all that the visitor may see, or those of one job or node.

use super::{
    PageRequest,
    answer::{self, Answer},
};
use ranq_proto::v1::{ListEventsRequest, cluster_server::Cluster};
use serde_json::json;

impl PageRequest<'_> {
    pub(super) async fn events(&self) -> Answer {
        let request = ListEventsRequest {
            job: self.query.optional("job")?,
            node: self.query.optional("node")?,
            newest: true,
            ..ListEventsRequest::default()
        };
        let found = self.services.list_events(self.ask(request)).await?.into_inner();
        answer::json(&json!({"events": found.events, "has_more": found.has_more}))
    }
}
