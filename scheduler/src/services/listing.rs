//! Pages of jobs. The rows are read off the engine, which only words them.

use super::{Services, credential::Credential};
use crate::{
    core::{
        model::{Caller, Job, JobId, Time},
        view::{self, job::Detail},
    },
    state::State,
    store::{JobFilter, Store},
};
use prost::Message;
use ranq_proto::{
    MAX_MESSAGE_BYTES,
    v1::{JobState, ListJobsRequest, ListJobsResponse},
};
use tonic::{Code, Status};

const JOBS_PER_PAGE: u32 = 1000;

/// With its job, if that has ended.
fn read_job(
    store: &dyn Store,
    (id, has_ended): (JobId, bool),
) -> anyhow::Result<(JobId, Option<Job>)> {
    let job = if has_ended { store.job(id)? } else { None };
    // A line of the list needs none of the names, which can take megabytes.
    Ok((id, job.filter(|job| job.outcome.is_some()).map(|job| Job { files: Vec::new(), ..job })))
}

fn filter_of(request: &ListJobsRequest, caller: Caller) -> Result<JobFilter, Status> {
    let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let user = given(&request.user).or((!caller.admin).then(|| caller.name.clone()));
    if !caller.admin && user != Some(caller.name) {
        return Err(Status::permission_denied(
            "only an admin can list another user's jobs; `ranq usage --now` shows what each holds",
        ));
    }
    let state = |&number: &i32| {
        let known = JobState::try_from(number).ok().filter(|it| *it != JobState::Unspecified);
        known.ok_or_else(|| {
            Status::invalid_argument(format!("`states` has {number}, which is no JobState"))
        })
    };
    Ok(JobFilter {
        user,
        name: given(&request.name),
        pool: given(&request.pool),
        node: given(&request.node),
        states: request.states.iter().map(state).collect::<Result<_, _>>()?,
        since: request.since.map(Time::from),
        only_active: request.only_active,
    })
}

/// How many of the lines fit in one answer. The nodes of large gangs can fill it.
pub(super) fn fitting(lines: &[impl Message]) -> usize {
    let mut bytes = 0;
    let fits = |more: &usize| {
        bytes += more;
        bytes <= MAX_MESSAGE_BYTES / 8
    };
    lines.iter().map(Message::encoded_len).take_while(fits).count().max(1)
}

impl Services {
    pub(super) async fn job_page(
        &self,
        credential: Credential,
        request: ListJobsRequest,
    ) -> Result<ListJobsResponse, Status> {
        let caller = self.engine.call(move |state| credential.user(state)).await?;
        let limit =
            if request.limit == 0 { JOBS_PER_PAGE } else { request.limit.min(JOBS_PER_PAGE) };
        let before = if request.before == 0 { JobId::MAX } else { JobId(request.before) };
        let filter = filter_of(&request, caller)?;
        let read = self.history.read(move |store| {
            let page = store.find_jobs(&filter, before, limit as usize)?;
            let rows = page.jobs.into_iter().map(|row| read_job(store, row));
            Ok((rows.collect::<anyhow::Result<Vec<_>>>()?, page.next_before))
        });
        let (rows, next_before) = read.await?;
        let line = |state: &State, (id, stored): &(JobId, Option<Job>)| {
            let summary = |job: &Job| Some(view::job::whole(state.tables(), job, Detail::Summary));
            match state.tables().jobs.find(*id).or(stored.as_ref()) {
                Some(job) => Ok(summary(job)),
                // It has ended since the page was read, and may even have been removed.
                None => match state.job(*id) {
                    Err(status) if status.code() == Code::NotFound => Ok(None),
                    job => Ok(summary(&*job?)),
                },
            }
        };
        let mut jobs = Vec::from_iter(self.engine.map(rows, line).await?.into_iter().flatten());
        jobs.retain(|job| request.states.is_empty() || request.states.contains(&job.state));
        jobs.iter_mut().for_each(|job| self.note_wait_for_room(job));
        let count = fitting(&jobs);
        let next_before = jobs.get(count).map(|next| next.id + 1).or(next_before.map(|id| id.0));
        jobs.truncate(count);
        Ok(ListJobsResponse { jobs, next_before: next_before.unwrap_or(0), knows_filters: true })
    }
}
