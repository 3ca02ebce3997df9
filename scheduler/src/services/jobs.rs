use super::{
    Replies, Reply, Services,
    credential::{Credential, open},
    disk_failed, produce,
};
use crate::{
    core::{Detail, JobId, Submission, claim_key, failed_stream},
    engine::{State, store_failed},
    job_data::log_dir,
    store::JobFilter,
    watchers::Interest,
};
use ranq_proto::{
    random_hex,
    v1::{
        Blob, CancelJobRequest, GetJobRequest, Job, ListFilesRequest, ListJobsRequest,
        ListJobsResponse, LogChunk, Manifest, ReadLogsRequest, RemoveJobRequest, RemoveJobResponse,
        RetrieveFilesResponse, SubmitJobRequest, jobs_server::Jobs,
    },
};
use ranq_spec::Document;
use std::time::{Duration, Instant};
use tonic::{Code, Request, Response, Status};

const PAGE_LENGTH: u32 = 1000;
const LONGEST_KEY: usize = 200;
/// Why a job waits changes with the other jobs and nodes, and nothing announces that.
const RECHECK: Duration = Duration::from_secs(2);

impl Services {
    async fn view(&self, credential: Credential, id: JobId) -> Result<Job, Status> {
        let look = self.engine.call(move |state| {
            let job = credential.job(state, id)?;
            let stream = failed_stream(&job)
                .map(|(attempt, node_rank, stream)| (log_dir(attempt.id, node_rank), stream));
            Ok((state.core.job_view(&job, Detail::Full), stream))
        });
        let (mut view, stream) = look.await?;
        if let (Some(cause), Some((path, stream))) = (&mut view.cause, stream) {
            cause.last_lines = self.data.last_lines(path, stream).await;
        }
        Ok(view)
    }

    /// A job is acknowledged only when every file that it sends is here.
    async fn claim_inputs(&self, user: &str, key: &str, inputs: &Blob) -> Result<(), Status> {
        let absent = || {
            Status::failed_precondition("`inputs` names files that are not here; upload them again")
        };
        let store = self.data.blobs(user);
        let manifest = match store.read_manifest(inputs.clone()).await {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Err(absent()),
            manifest => manifest.map_err(disk_failed)?,
        };
        let blobs: Vec<_> =
            manifest.files.iter().filter_map(ranq_files::blob_of).chain([inputs.clone()]).collect();
        self.claims.add(user, key, &blobs).await.map_err(disk_failed)?;
        if store.missing(blobs).await.map_err(disk_failed)?.is_empty() {
            Ok(())
        } else {
            Err(absent())
        }
    }

    /// Returns the job, and whether it is new.
    async fn enqueue(&self, submission: Submission) -> Result<(Job, bool), Status> {
        let submit = move |state: &mut State| {
            if let Some(key) = &submission.idempotency_key {
                let stored =
                    state.store.job_with_key(&submission.user, key).map_err(store_failed)?;
                if let Some(id) =
                    stored.or_else(|| state.core.uncommitted_job_with_key(&submission.user, key))
                {
                    return Ok((id, false));
                }
            }
            Ok((state.core.submit(submission)?, true))
        };
        self.engine
            .call_then(submit, |state, (id, is_new)| {
                Ok((state.core.job_view(&*state.job(id)?, Detail::Full), is_new))
            })
            .await
    }
}

#[tonic::async_trait]
impl Jobs for Services {
    async fn submit_job(&self, request: Request<SubmitJobRequest>) -> Reply<Job> {
        let (credential, SubmitJobRequest { job_file, idempotency_key, inputs }) = open(request);
        let user = self.engine.call(move |state| credential.user(state)).await?.name;
        let spec = Document::from_bytes("job_file", job_file.as_bytes())
            .and_then(|file| file.parse_checked(ranq_spec::Job::check))
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        if idempotency_key.len() > LONGEST_KEY {
            return Err(Status::invalid_argument("`idempotency_key` is longer than 200 bytes"));
        }
        let secret = random_hex(32)?;
        let claim = inputs.clone().map(|inputs| (claim_key(&secret), inputs));
        let idempotency_key = Some(idempotency_key).filter(|key| !key.is_empty());
        let submit = async {
            match &claim {
                // The quota was checked before the upload, which may itself have gone past it.
                Some((key, inputs)) => self.claim_inputs(&user, key, inputs).await?,
                None if spec.send.is_empty() => self.check_quota(&user).await?,
                None => {
                    return Err(Status::invalid_argument(
                        "the job has `send`, so upload its files and give `inputs`",
                    ));
                }
            }
            self.enqueue(Submission { user: user.clone(), spec, inputs, idempotency_key, secret })
                .await
        };
        let submitted = submit.await;
        // After any other failure the job may have been stored.
        let is_unneeded = match &submitted {
            Ok((_, is_new)) => !is_new,
            Err(status) => ![Code::Unavailable, Code::Internal].contains(&status.code()),
        };
        if let Some((key, _)) = claim.filter(|_| is_unneeded) {
            let _ = self.claims.withdraw(&user, &key).await;
        }
        submitted.map(|(job, _)| Response::new(job))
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
        self.view(credential, request.job).await.map(Response::new)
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
        list.await.map(Response::new)
    }

    type WatchJobStream = Replies<Job>;

    async fn watch_job(&self, request: Request<GetJobRequest>) -> Reply<Self::WatchJobStream> {
        let ((credential, request), services) = (open(request), self.clone());
        let mut changes = self.watchers.watch(request.job, Interest::State);
        produce(|sink| async move {
            let mut last = None;
            loop {
                let started = Instant::now();
                let view = services.view(credential.clone(), request.job).await?;
                let (ended, cost) = (view.state().has_ended(), started.elapsed());
                if last.as_ref() != Some(&view) {
                    sink.send(view.clone()).await?;
                }
                if ended {
                    return Ok(());
                }
                last = Some(view);
                super::rest_after(cost).await;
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
        super::files::pages(self.list_outputs(credential, request).await?)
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
