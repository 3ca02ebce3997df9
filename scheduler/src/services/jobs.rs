use super::{
    Replies, Reply, Services,
    control::audit,
    credential::{Credential, open},
    list, produce,
    removal::Remover,
    submit::receive_list,
};
use crate::{
    core::{
        model::JobId,
        reactor,
        view::{self, job::Detail},
    },
    data::log_dir,
    state::State,
    watchers::Interest,
};
use ranq_proto::v1::{
    CancelJobRequest, CancelJobsRequest, CancelJobsResponse, EventKind, Explanation, GetJobRequest,
    GetResourceUseRequest, GetStacksRequest, HoldJobRequest, Job, ListFilesRequest,
    ListJobsRequest, ListJobsResponse, ListTasksRequest, ListTasksResponse, LogChunk, Manifest,
    ReadLogsRequest, ReleaseJobRequest, RemoveJobRequest, RemoveJobResponse, RequeueJobRequest,
    ResourceUse, RetrieveFilesResponse, RetryJobRequest, SetPriorityRequest, SignalJobRequest,
    Stacks, SubmitJobRequest, SubmitJobsRequest, UpdateJobRequest, jobs_server::Jobs,
};
use std::time::{Duration, Instant};
use tonic::{Request, Response, Status, Streaming};

/// Why a job waits changes with the other jobs and nodes, and nothing announces that.
const RECHECK: Duration = Duration::from_secs(2);

impl Services {
    async fn view(&self, credential: Credential, request: GetJobRequest) -> Result<Job, Status> {
        let look = self.engine.ask(move |state| {
            let job = credential.job(state, JobId(request.job))?;
            if job.progress.is_some() && request.task.is_none() {
                return Ok((view::job::whole(state.tables(), &job, Detail::Full), None));
            }
            let task = state.task(&job, request.task())?;
            let stream = view::attempt::failed_stream(&task)
                .map(|(attempt, node_rank, stream)| (log_dir(attempt.id, node_rank), stream));
            Ok((view::job::of_task(state.tables(), &job, &task, Detail::Full), stream))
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
        let job = self.submit(credential, vec![request]).await?.pop();
        job.map(Response::new).ok_or_else(|| Status::internal("the job was lost"))
    }

    type SubmitJobsStream = Replies<Job>;

    async fn submit_jobs(
        &self,
        request: Request<Streaming<SubmitJobsRequest>>,
    ) -> Reply<Replies<Job>> {
        let (credential, stream) = open(request);
        list(self.submit(credential, receive_list(stream).await?).await?)
    }

    async fn retry_job(&self, request: Request<RetryJobRequest>) -> Reply<Job> {
        let (credential, request) = open(request);
        self.retry(credential, JobId(request.job)).await.map(Response::new)
    }

    async fn set_priority(&self, request: Request<SetPriorityRequest>) -> Reply<Job> {
        let (credential, SetPriorityRequest { job, priority }) = open(request);
        let priority = priority.to_string().parse().map_err(Status::invalid_argument)?;
        let change = self.engine.ask(move |state| {
            let (by, job) = (credential.user(state)?, credential.job(state, JobId(job))?.id);
            reactor::on_set_priority(&mut state.core, job, priority, &by)?;
            let what = format!("gave priority {} to", priority.0);
            audit(state, &by, (job, None), EventKind::JobUpdated, &what)?;
            Ok(view::job::whole(state.tables(), &*state.job(job)?, Detail::Full))
        });
        change.await.map(Response::new)
    }

    async fn explain_job(&self, request: Request<GetJobRequest>) -> Reply<Explanation> {
        let (credential, request) = open(request);
        let explain = move |state: &mut State| {
            let job = credential.job(state, JobId(request.job))?;
            Ok((view::explain::of(state.tables(), &job), job.spec.has_many_tasks()))
        };
        let (mut why, has_tasks) = self.engine.ask(explain).await?;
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

    async fn get_stacks(&self, request: Request<GetStacksRequest>) -> Reply<Stacks> {
        let (credential, request) = open(request);
        self.stacks(credential, request).await.map(Response::new)
    }

    async fn list_tasks(&self, request: Request<ListTasksRequest>) -> Reply<ListTasksResponse> {
        let (credential, request) = open(request);
        self.task_page(credential, request).await.map(Response::new)
    }

    async fn remove_job(&self, request: Request<RemoveJobRequest>) -> Reply<RemoveJobResponse> {
        let (credential, request) = open(request);
        self.remove(Remover::User(credential), JobId(request.job), request.force)
            .await
            .map(Response::new)
    }

    async fn get_job(&self, request: Request<GetJobRequest>) -> Reply<Job> {
        let (credential, request) = open(request);
        self.view(credential, request).await.map(Response::new)
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Reply<ListJobsResponse> {
        let (credential, request) = open(request);
        self.job_page(credential, request).await.map(Response::new)
    }

    type WatchJobStream = Replies<Job>;

    async fn watch_job(&self, request: Request<GetJobRequest>) -> Reply<Self::WatchJobStream> {
        let ((credential, request), services) = (open(request), self.clone());
        let mut changes = self.watchers.watch(JobId(request.job), Interest::State);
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
        match request.task {
            None => self.cancel(credential, JobId(request.job)).await,
            Some(index) => self.cancel_task(credential, request.job, index).await,
        }
        .map(Response::new)
    }

    async fn update_job(&self, request: Request<UpdateJobRequest>) -> Reply<Job> {
        let (credential, request) = open(request);
        self.update(credential, request).await.map(Response::new)
    }

    async fn hold_job(&self, request: Request<HoldJobRequest>) -> Reply<Job> {
        let (credential, request) = open(request);
        self.set_hold(credential, request.job, true).await.map(Response::new)
    }

    async fn release_job(&self, request: Request<ReleaseJobRequest>) -> Reply<Job> {
        let (credential, request) = open(request);
        self.set_hold(credential, request.job, false).await.map(Response::new)
    }

    async fn signal_job(&self, request: Request<SignalJobRequest>) -> Reply<Job> {
        let (credential, request) = open(request);
        self.signal(credential, request).await.map(Response::new)
    }

    async fn requeue_job(&self, request: Request<RequeueJobRequest>) -> Reply<Job> {
        let (credential, request) = open(request);
        self.requeue(credential, request).await.map(Response::new)
    }

    async fn cancel_jobs(&self, request: Request<CancelJobsRequest>) -> Reply<CancelJobsResponse> {
        let (credential, request) = open(request);
        let results = self.cancel_all(credential, request.jobs).await?;
        Ok(Response::new(CancelJobsResponse { results }))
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
