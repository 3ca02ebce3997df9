//! The list of jobs, with the filters of `ranq jobs`.

use super::{
    PAGE_LENGTH, PageRequest,
    answer::{self, Answer},
};
use ranq_proto::v1::{JobState, ListJobsRequest, ListJobsResponse, jobs_server::Jobs};
use serde_json::json;
use std::time::{Duration, SystemTime};
use tonic::Status;

/// A filter may leave a page short. The page is asked for again and again, so a search stops here.
const MOST_CALLS: usize = 20;

fn time_ago(text: &str) -> Result<prost_types::Timestamp, Status> {
    let span: ranq_spec::Duration =
        text.parse().map_err(|why| Status::invalid_argument(format!("`since`: {why}")))?;
    let then = SystemTime::now().checked_sub(Duration::from_millis(span.millis()));
    Ok(then.unwrap_or(SystemTime::UNIX_EPOCH).max(SystemTime::UNIX_EPOCH).into())
}

fn state_named(word: &str) -> Result<i32, Status> {
    let state = serde_json::from_value::<JobState>(word.into());
    let unknown = |_| Status::invalid_argument(format!("{word:.40} is not a state; choose one"));
    state.map(Into::into).map_err(unknown)
}

impl PageRequest<'_> {
    pub(super) async fn list(&self, request: ListJobsRequest) -> Result<ListJobsResponse, Status> {
        Ok(self.services.list_jobs(self.ask(request)).await?.into_inner())
    }

    fn filters(&self) -> Result<ListJobsRequest, Status> {
        let state: Option<String> = self.query.optional("state")?;
        let since: Option<String> = self.query.optional("since")?;
        let only_active = state.as_deref() == Some("active");
        let state = state.as_deref().filter(|_| !only_active).map(state_named).transpose()?;
        Ok(ListJobsRequest {
            only_active,
            states: Vec::from_iter(state),
            name: self.query.or_default("name")?,
            user: self.query.or_default("user")?,
            pool: self.query.or_default("pool")?,
            node: self.query.or_default("node")?,
            since: since.as_deref().map(time_ago).transpose()?,
            ..Default::default()
        })
    }

    pub(super) async fn jobs(&self) -> Answer {
        // One more shows whether there is another page.
        let request = ListJobsRequest { limit: PAGE_LENGTH as u32 + 1, ..self.filters()? };
        let (mut jobs, mut before) = (Vec::new(), self.query.or_default("before")?);
        for _ in 0..MOST_CALLS {
            let page = self.list(ListJobsRequest { before, ..request.clone() }).await?;
            jobs.extend(page.jobs);
            before = page.next_before;
            if before == 0 || jobs.len() > PAGE_LENGTH {
                break;
            }
        }
        let next = jobs.get(PAGE_LENGTH).map(|next| next.id + 1).or((before > 0).then_some(before));
        jobs.truncate(PAGE_LENGTH);
        answer::json(&json!({"jobs": jobs, "next": next}))
    }
}
