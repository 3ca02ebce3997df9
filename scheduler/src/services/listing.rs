//! Pages of jobs and of tasks. The rows are read off the engine, which only words them.

use super::{Services, credential::Credential};
use crate::{
    core::{
        model::{Job, JobId, Task},
        view::{self, job::Detail},
    },
    state::State,
    store::{JobFilter, Store, TaskKind},
};
use ranq_proto::v1::{ListJobsRequest, ListJobsResponse, ListTasksRequest, ListTasksResponse};
use tonic::{Code, Status};

const JOBS_PER_PAGE: u32 = 1000;

/// Each id, with its job if that has ended.
fn read_jobs(store: &dyn Store, filter: &JobFilter) -> anyhow::Result<Vec<(JobId, Option<Job>)>> {
    let read = |(id, has_ended): (JobId, bool)| {
        let job = if has_ended { store.job(id)? } else { None };
        // A line of the list needs none of the names, which can take megabytes.
        let job =
            job.filter(|job| job.outcome.is_some()).map(|job| Job { files: Vec::new(), ..job });
        Ok((id, job))
    };
    store.job_ids(filter)?.into_iter().map(read).collect()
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
        let filter = JobFilter {
            user: match (&*request.user, caller.admin) {
                ("", true) => None,
                (user, true) => Some(user.into()),
                (user, false) if user.is_empty() || user == caller.name => Some(caller.name),
                _ => {
                    return Err(Status::permission_denied(
                        "only an admin can list another user's jobs; `ranq usage --now` shows what they hold",
                    ));
                }
            },
            before: if request.before == 0 { JobId::MAX } else { JobId(request.before) },
            limit,
            only_active: request.only_active,
        };
        let rows = self.history.read(move |store| read_jobs(store, &filter)).await?;
        let next_before = rows.get(limit as usize - 1).map_or(0, |(id, _)| id.0);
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
        let is = |wanted: &str, value: &str| wanted.is_empty() || wanted == value;
        jobs.retain(|job| {
            is(&request.name, &job.name)
                && is(&request.pool, &job.pool)
                && (request.states.is_empty() || request.states.contains(&job.state))
                && (request.node.is_empty() || job.nodes.contains(&request.node))
                && job
                    .ended_at
                    .zip(request.since)
                    .is_none_or(|(end, since)| end.seconds >= since.seconds)
        });
        jobs.iter_mut().for_each(|job| self.note_wait_for_room(job));
        Ok(ListJobsResponse { jobs, next_before })
    }

    pub(super) async fn task_page(
        &self,
        credential: Credential,
        request: ListTasksRequest,
    ) -> Result<ListTasksResponse, Status> {
        let id = JobId(request.job);
        let is_on_storage =
            self.engine.ask(move |it| Ok(credential.job(it, id)?.spec.output_to.is_some()));
        let kind = match (&request, is_on_storage.await?) {
            (ListTasksRequest { only_failed: true, .. }, _) => TaskKind::Failed,
            (ListTasksRequest { only_with_files: true, .. }, false) => TaskKind::WithFiles,
            _ => TaskKind::Any,
        };
        let (stored, next_from) = self.history.page_of_tasks(id, kind, request.from).await?;
        let line = move |state: &State, stored: &Task| {
            let job = state.job(id)?;
            Ok(view::job::task_line(state.tables(), &job, job.task(stored.index).unwrap_or(stored)))
        };
        let mut tasks = self.engine.map(stored, line).await?;
        // A task's row reads failed until a retry has come to it.
        tasks.retain(|task| !request.only_failed || task.state().has_ended());
        // A removal may have taken the rest of the tasks, and then this page must not pass for the last.
        if next_from.is_none() {
            self.engine.ask(move |state| state.job(id).map(drop)).await?;
        }
        Ok(ListTasksResponse { tasks, next_from })
    }
}
