use super::{
    Replies, Reply, Services,
    credential::{Credential, open},
    produce,
};
use crate::{
    core::{Detail, JobId, failed_stream},
    data::log_dir,
    engine::{State, store_failed},
    store::{JobFilter, TaskKind},
    watchers::Interest,
};
use ranq_proto::v1::{
    CancelJobRequest, Explanation, GetJobRequest, GetResourceUseRequest, Job, ListFilesRequest,
    ListJobsRequest, ListJobsResponse, ListTasksRequest, ListTasksResponse, LogChunk, Manifest,
    ReadLogsRequest, RemoveJobRequest, RemoveJobResponse, ResourceUse, RetrieveFilesResponse,
    RetryJobRequest, SetPriorityRequest, SubmitJobRequest, jobs_server::Jobs,
};
use std::time::{Duration, Instant};
use tonic::{Request, Response, Status};

const PAGE_LENGTH: u32 = 1000;
/// Why a job waits changes with the other jobs and nodes, and nothing announces that.
const RECHECK: Duration = Duration::from_secs(2);

impl Services {
    async fn view(&self, credential: Credential, request: GetJobRequest) -> Result<Job, Status> {
        let look = self.engine.call(move |state| {
            let job = credential.job(state, request.job)?;
            if job.progress.is_some() && request.task.is_none() {
                return Ok((state.core.job_view(&job, Detail::Full), None));
            }
            let task = state.task(&job, request.task())?;
            let stream = failed_stream(&task)
                .map(|(attempt, node_rank, stream)| (log_dir(attempt.id, node_rank), stream));
            Ok((state.core.task_view(&job, &task, Detail::Full), stream))
        });
        let (mut view, stream) = look.await?;
        if let (Some(cause), Some((path, stream))) = (&mut view.cause, stream) {
            cause.last_lines = self.data.logs.last_lines(path, stream).await;
        }
        if request.task.is_none() {
            self.note_wait_for_room(&mut view);
        }
        Ok(view)
    }
}

#[tonic::async_trait]
impl Jobs for Services {
    async fn submit_job(&self, request: Request<SubmitJobRequest>) -> Reply<Job> {
        let (credential, request) = open(request);
        self.submit(credential, request).await.map(Response::new)
    }

    async fn retry_job(&self, request: Request<RetryJobRequest>) -> Reply<Job> {
        let (credential, request) = open(request);
        self.retry(credential, request.job).await.map(Response::new)
    }

    async fn set_priority(&self, request: Request<SetPriorityRequest>) -> Reply<Job> {
        let (credential, SetPriorityRequest { job, priority }) = open(request);
        let priority = priority.to_string().parse().map_err(Status::invalid_argument)?;
        let change = self.engine.call(move |state| {
            credential.job(state, job)?;
            state.core.set_priority(job, priority, &credential.user(state)?)?;
            Ok(state.core.job_view(&*state.job(job)?, Detail::Full))
        });
        change.await.map(Response::new)
    }

    async fn explain_job(&self, request: Request<GetJobRequest>) -> Reply<Explanation> {
        let (credential, request) = open(request);
        let explain = move |state: &State, ()| {
            let job = credential.job(state, request.job)?;
            Ok((state.core.explain(&job), job.spec.has_many_tasks()))
        };
        let (mut why, has_tasks) = self.engine.call_then(|_| Ok(()), explain).await?;
        self.add_wait_for_room(why.job, why.state(), has_tasks, &mut why.reason);
        Ok(Response::new(why))
    }

    async fn get_resource_use(
        &self,
        request: Request<GetResourceUseRequest>,
    ) -> Reply<ResourceUse> {
        let (credential, request) = open(request);
        self.resource_use(credential, request).await.map(Response::new)
    }

    async fn list_tasks(&self, request: Request<ListTasksRequest>) -> Reply<ListTasksResponse> {
        let (credential, request) = open(request);
        let list = move |state: &State, ()| {
            let job = credential.job(state, request.job)?;
            let kind = match request {
                ListTasksRequest { only_failed: true, .. } => TaskKind::Failed,
                ListTasksRequest { only_with_files: true, .. } if job.spec.output_to.is_none() => {
                    TaskKind::WithFiles
                }
                _ => TaskKind::Any,
            };
            let stored =
                state.store.tasks(job.id, kind, request.from, PAGE_LENGTH).map_err(store_failed)?;
            let next_from = stored
                .last()
                .filter(|_| stored.len() == PAGE_LENGTH as usize)
                .and_then(|last| last.index.checked_add(1));
            let tasks = stored
                .iter()
                .map(|task| state.core.task_line(&job, job.task(task.index).unwrap_or(task)))
                .collect();
            Ok(ListTasksResponse { tasks, next_from })
        };
        self.engine.call_then(|_| Ok(()), list).await.map(Response::new)
    }

    async fn remove_job(&self, request: Request<RemoveJobRequest>) -> Reply<RemoveJobResponse> {
        let (credential, request) = open(request);
        let job = self
            .engine
            .call(move |state| Ok(credential.job(state, request.job)?.into_owned()))
            .await?;
        self.remove(job, request.force).await.map(Response::new)
    }

    async fn get_job(&self, request: Request<GetJobRequest>) -> Reply<Job> {
        let (credential, request) = open(request);
        self.view(credential, request).await.map(Response::new)
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Reply<ListJobsResponse> {
        let (credential, request) = open(request);
        let list = self.engine.call(move |state| {
            let caller = credential.user(state)?;
            let filter = JobFilter {
                user: (!caller.admin).then_some(caller.name),
                before: if request.before == 0 { JobId::MAX } else { request.before },
                limit: if request.limit == 0 {
                    PAGE_LENGTH
                } else {
                    request.limit.min(PAGE_LENGTH)
                },
                only_active: request.only_active,
            };
            let ids = state.store.job_ids(&filter).map_err(store_failed)?;
            let next_before =
                ids.last().copied().filter(|_| ids.len() == filter.limit as usize).unwrap_or(0);
            let jobs = ids
                .into_iter()
                .map(|id| Ok(state.core.job_view(&*state.job(id)?, Detail::Summary)));
            Ok(ListJobsResponse { jobs: jobs.collect::<Result<_, Status>>()?, next_before })
        });
        let mut page = list.await?;
        page.jobs.iter_mut().for_each(|job| self.note_wait_for_room(job));
        Ok(Response::new(page))
    }

    type WatchJobStream = Replies<Job>;

    async fn watch_job(&self, request: Request<GetJobRequest>) -> Reply<Self::WatchJobStream> {
        let ((credential, request), services) = (open(request), self.clone());
        let mut changes = self.watchers.watch(request.job, Interest::State);
        produce(|sink| async move {
            let mut last = None;
            loop {
                let started = Instant::now();
                let view = services.view(credential.clone(), request).await?;
                let (ended, cost) = (view.state().has_ended(), started.elapsed());
                if last.as_ref() != Some(&view) {
                    sink.send(view.clone()).await?;
                }
                if ended {
                    return Ok(());
                }
                last = Some(view);
                super::rest_after(cost).await;
                // Thousands of tasks end each second, and no one reads that fast.
                if last.as_ref().is_some_and(|view| view.tasks.is_some()) {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                let _ = tokio::time::timeout(RECHECK, changes.changed()).await;
            }
        })
    }

    async fn cancel_job(&self, request: Request<CancelJobRequest>) -> Reply<Job> {
        let (credential, request) = open(request);
        let cancel = self.engine.call(move |state| {
            credential.job(state, request.job)?;
            let by = credential.user(state)?.name;
            state.core.cancel(request.job, &by);
            Ok(state.core.job_view(&*state.job(request.job)?, Detail::Full))
        });
        cancel.await.map(Response::new)
    }

    type ReadLogsStream = Replies<LogChunk>;

    async fn read_logs(&self, request: Request<ReadLogsRequest>) -> Reply<Self::ReadLogsStream> {
        let ((credential, request), services) = (open(request), self.clone());
        produce(|sink| services.send_logs(credential, request, sink))
    }

    type ListFilesStream = Replies<Manifest>;

    async fn list_files(&self, request: Request<ListFilesRequest>) -> Reply<Self::ListFilesStream> {
        let (credential, request) = open(request);
        self.list_outputs(credential, request).await
    }

    async fn retrieve_files(
        &self,
        request: Request<ListFilesRequest>,
    ) -> Reply<RetrieveFilesResponse> {
        let (credential, request) = open(request);
        self.retrieve_outputs(credential, request)
            .await
            .map(|()| Response::new(RetrieveFilesResponse {}))
    }
}
