//! A connection to the scheduler that rides out its restarts.

use crate::{
    error::{describe, status_in},
    profile,
    terminal::say,
};
use anyhow::{Context, Result, bail};
use ranq_files::TransferError;
use ranq_proto::{
    Backoff, Connection, Token, is_transient, is_unreachable,
    v1::{self, NodeState},
};
use std::{
    collections::BTreeMap,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

/// How long a call or a transfer is tried again. Following a job has no such limit.
const PATIENCE: Duration = Duration::from_secs(60);
/// A try that lasted this long got somewhere, so patience starts afresh.
const PROGRESS: Duration = Duration::from_secs(20);
/// A shorter absence is not worth a word.
const QUIET: Duration = Duration::from_secs(3);
const LEARN_EVERY: Duration = Duration::from_secs(60);

pub struct Client {
    pub(crate) connection: Connection,
    has_reached: AtomicBool,
    /// It is for the cluster of a plain `ranq up`.
    is_local: bool,
}

impl Client {
    pub fn new(token: &Token) -> Result<Self> {
        let connection = Connection::with_token(token)?;
        Ok(Self { connection, has_reached: false.into(), is_local: false })
    }

    /// The file learns the scheduler's new addresses and CA, if it can be written.
    pub fn from_file(path: &Path) -> Result<Self> {
        let ((token, fixed), path) = (profile::load(path)?, std::path::absolute(path)?);
        let is_local = profile::local_cluster_dir().is_ok_and(|dir| path.starts_with(dir));
        let save = move |token: &Token| profile::update(&path, token).is_ok();
        let connection = Connection::with_saved_token(&token, &fixed, save)?;
        Ok(Self { connection, has_reached: false.into(), is_local })
    }

    pub(crate) fn from_profile() -> Result<Self> {
        Self::from_file(&profile::profile_in_use()?)
    }

    /// For work that is safe to repeat.
    pub(crate) async fn retry<T>(&self, work: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        self.retry_for(PATIENCE, work).await
    }

    pub(crate) async fn retry_for_ever<T>(
        &self,
        work: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        // One stream may last for days, and only the start of a call tells of a new CA.
        let keep_learning = async {
            loop {
                tokio::time::sleep(LEARN_EVERY).await;
                let _ = self.connection.cluster().get_caller(v1::GetCallerRequest {}).await;
            }
        };
        tokio::select! {
            done = self.retry_for(Duration::MAX, work) => done,
            never = keep_learning => never,
        }
    }

    async fn retry_for<T>(
        &self,
        patience: Duration,
        mut work: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        let (mut backoff, mut failing_since, mut told, mut bad_checksums) =
            (Backoff::default(), None, false, 0);
        loop {
            let started = Instant::now();
            let result = work().await;
            let status = result.as_ref().err().and_then(status_in);
            // A scheduler that was never there is more likely a wrong address than a restart.
            let is_reached = !status.is_some_and(is_unreachable);
            let was_reached = self.has_reached.fetch_or(is_reached, Relaxed);
            let Err(error) = &result else { return result };
            let transfer = error.downcast_ref::<TransferError>();
            bad_checksums += u32::from(transfer.is_some_and(TransferError::is_bad_checksum));
            let may_pass = status.is_some_and(is_transient)
                || transfer.is_some_and(|error| {
                    error.is_transient() || (error.is_bad_checksum() && bad_checksums < 2)
                });
            if started.elapsed() > PROGRESS && is_reached {
                (backoff, failing_since, told) = (Backoff::default(), None, false);
            }
            let failing_for = failing_since.get_or_insert_with(Instant::now).elapsed();
            if self.is_local && !is_reached && !was_reached {
                return result.context("this machine's cluster is down, and `ranq up` starts it");
            } else if !may_pass || !(is_reached || was_reached) || failing_for > patience {
                return result;
            }
            if failing_for > QUIET && !std::mem::replace(&mut told, true) {
                say(&format!("{}; still trying", describe(error)));
            }
            backoff.wait().await;
        }
    }

    pub(crate) async fn job(&self, job: u64) -> Result<v1::Job> {
        self.job_or_task(job, None).await
    }

    pub(crate) async fn job_or_task(&self, job: u64, task: Option<u32>) -> Result<v1::Job> {
        self.retry(async || {
            Ok(self.connection.jobs().get_job(v1::GetJobRequest { job, task }).await?.into_inner())
        })
        .await
    }

    /// Shows `is_enough` each state of the job until it says so, or the job ends. Returns the last.
    pub(crate) async fn watch(
        &self,
        job: u64,
        task: Option<u32>,
        mut is_enough: impl FnMut(&v1::Job) -> bool,
    ) -> Result<v1::Job> {
        self.retry_for_ever(async || {
            let request = v1::GetJobRequest { job, task };
            let mut changes = self.connection.jobs().watch_job(request).await?.into_inner();
            while let Some(job) = changes.message().await? {
                if is_enough(&job) || job.state().has_ended() {
                    return Ok(job);
                }
            }
            Err(tonic::Status::unavailable("the scheduler stopped").into())
        })
        .await
    }

    pub(crate) async fn cancel(&self, job: u64) -> Result<v1::Job> {
        self.retry(async || {
            Ok(self
                .connection
                .jobs()
                .cancel_job(v1::CancelJobRequest { job, task: None })
                .await?
                .into_inner())
        })
        .await
    }

    /// Cancels them together, so that none starts in the room that another leaves. Returns each
    /// one's state afterwards, or why it was refused.
    pub(crate) async fn cancel_each(&self, ids: &[u64]) -> Result<Vec<Result<v1::JobState>>> {
        if let &[only] = ids {
            return Ok(vec![self.cancel(only).await.map(|job| job.state())]);
        }
        let state_of = |result: v1::Cancellation| match result.refusal_code.into() {
            tonic::Code::Ok => Ok(result.state()),
            code => Err(tonic::Status::new(code, result.refusal).into()),
        };
        // A list that is too long for one call goes the newest first, since those mostly wait.
        let (mut sorted, mut states) = (ids.to_vec(), BTreeMap::new());
        sorted.sort_unstable();
        for part in sorted.rchunks(ranq_proto::MOST_CANCELLED_AT_ONCE) {
            let cancel = async || {
                let request = v1::CancelJobsRequest { jobs: part.to_vec() };
                Ok(self.connection.jobs().cancel_jobs(request).await?.into_inner().results)
            };
            states.extend(self.retry(cancel).await?.into_iter().map(|it| (it.job, it)));
        }
        Ok(ids.iter().map(|id| state_of(states.get(id).cloned().unwrap_or_default())).collect())
    }

    /// Newest first. The flag says whether there are more than `most`.
    pub(crate) async fn jobs(
        &self,
        only_active: bool,
        most: usize,
    ) -> Result<(Vec<v1::Job>, bool)> {
        self.jobs_matching(v1::ListJobsRequest { only_active, ..Default::default() }, most).await
    }

    /// The same, for the jobs that pass the request's filters.
    pub(crate) async fn jobs_matching(
        &self,
        filters: v1::ListJobsRequest,
        most: usize,
    ) -> Result<(Vec<v1::Job>, bool)> {
        let unfiltered =
            v1::ListJobsRequest { only_active: filters.only_active, ..Default::default() };
        let (mut jobs, mut before) = (Vec::new(), 0);
        loop {
            let limit = (most - jobs.len()).saturating_add(1).try_into().unwrap_or(0);
            let request = v1::ListJobsRequest { before, limit, ..filters.clone() };
            let page = self
                .retry(async || {
                    Ok(self.connection.jobs().list_jobs(request.clone()).await?.into_inner())
                })
                .await?;
            if !page.knows_filters && filters != unfiltered {
                anyhow::bail!("the scheduler is too old for this; an admin must upgrade it");
            }
            jobs.extend(page.jobs);
            before = page.next_before;
            if before == 0 || jobs.len() > most {
                let has_more = jobs.len() > most;
                jobs.truncate(most);
                return Ok((jobs, has_more));
            }
        }
    }

    /// An empty name means all.
    pub(crate) async fn nodes(&self, name: &str) -> Result<Vec<v1::Node>> {
        self.retry(async || {
            let request = v1::ListNodesRequest { name: name.to_owned() };
            let (mut stream, mut nodes) =
                (self.connection.cluster().list_nodes(request).await?.into_inner(), Vec::new());
            while let Some(node) = stream.message().await? {
                nodes.push(node);
            }
            Ok(nodes)
        })
        .await
    }

    pub(crate) async fn pools(&self) -> Result<Vec<v1::Pool>> {
        Ok(self.connection.cluster().list_pools(v1::ListPoolsRequest {}).await?.into_inner().pools)
    }

    pub(crate) async fn pool(&self, name: &str) -> Result<v1::Pool> {
        let pools = self.pools().await?;
        let hint = ranq_spec::did_you_mean(name, pools.iter().map(|pool| &*pool.name));
        let absent = || crate::Usage(format!("there is no pool {name:?} in `ranq pools`{hint}"));
        Ok(pools.into_iter().find(|pool| pool.name == name).ok_or_else(absent)?)
    }

    /// For the nodes of a local cluster.
    pub async fn join_token(&self) -> Result<String> {
        let request = v1::CreateTokenRequest { grant: None, ttl_ms: Some(600_000) };
        Ok(self.connection.cluster().create_token(request).await?.into_inner().token)
    }

    /// Whether each of these nodes is connected and prepared. One that is unhealthy is an error,
    /// unless it is drained.
    pub async fn are_ready(&self, names: &[String]) -> Result<bool> {
        let mut nodes = self.nodes("").await?;
        nodes.retain(|node| names.contains(&node.name));
        let is_unhealthy = |node: &&v1::Node| node.state() == NodeState::Unhealthy;
        if let Some(node) = nodes.iter().filter(is_unhealthy).find(|node| !node.drained) {
            bail!("node {} is unhealthy: {}", node.name, node.reason);
        }
        Ok(nodes
            .iter()
            .filter(|node| {
                matches!(node.state(), NodeState::Ready | NodeState::Drained) || is_unhealthy(node)
            })
            .count()
            == names.len())
    }

    /// Cancels every job in sight, and waits until they have ended.
    pub async fn cancel_all(&self) -> Result<()> {
        let (jobs, _) = self.jobs(true, usize::MAX).await?;
        let ids = Vec::from_iter(jobs.iter().map(|job| job.id));
        for (id, state) in ids.iter().zip(self.cancel_each(&ids).await?) {
            state?;
            say(&format!("cancelling job {id}"));
        }
        for job in &jobs {
            self.watch(job.id, None, |_| false).await?;
        }
        Ok(())
    }
}
