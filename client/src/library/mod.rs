//! The stable face of this crate. No other crate's type may show in it.
#![deny(missing_docs)]

mod error;
mod job;
mod worker;

pub use error::{Error, ErrorKind};
pub use job::{Job, JobState, Log};

use crate::{
    Client, Usage, commands,
    job_args::LoadedJobs,
    log_printer::{LogPrinter, Subject},
    send,
};
use anyhow::Context;
use ranq_proto::{Token, TokenKind, v1};
use ranq_spec::{Document, in_order};
use std::{fmt, path::Path};
use worker::Worker;

/// A connection to a cluster, as one user. Threads may share it.
///
/// It connects on first use. Calls block, print nothing, and ride out a restart of the scheduler.
pub struct Cluster {
    client: Client,
    worker: Worker,
}

impl Cluster {
    /// The cluster that the `ranq` command would use: that of `RANQ_CONFIG`, of the last
    /// `ranq login`, or of `ranq up`.
    pub fn from_profile() -> Result<Self, Error> {
        Self::open(Client::from_profile)
    }

    /// The cluster and the user of a login token.
    pub fn from_token(token: &str) -> Result<Self, Error> {
        Self::open(|| {
            let token = Token::parse_as(token, TokenKind::Login);
            Client::new(&token.map_err(|error| Usage(error.to_string()))?)
        })
    }

    fn open(client: impl FnOnce() -> anyhow::Result<Client> + Send) -> Result<Self, Error> {
        let worker = Worker::start()?;
        Ok(Self { client: worker.run(async || client())?, worker })
    }

    /// Queues one job, given as the text of a job file, and returns its id once it is on the
    /// scheduler's disk. The paths in its `send` are relative to `folder`.
    pub fn submit(&self, job_file: &str, folder: impl AsRef<Path>) -> Result<u64, Error> {
        let base = Path::new(".").join(folder);
        self.worker.run(async || {
            let file = Document::from_bytes("job_file", job_file.as_bytes())?;
            let spec = file.parse_checked(ranq_spec::Job::check)?;
            send::check(&base, &spec.send)?;
            let mut jobs =
                LoadedJobs { specs: in_order(vec![spec])?, base, names_nodes: true, notes: None };
            let queued = commands::queue(&self.client, &mut jobs).await?;
            Ok(queued.first().context("the scheduler queued no job")?.id)
        })
    }

    /// How the job stands now.
    pub fn job(&self, id: u64) -> Result<Job, Error> {
        self.worker.run(async || Ok(Job::new(self.client.job(id).await?)))
    }

    /// Waits for the job's end, however long the scheduler is away. A job that fails is no error.
    pub fn wait(&self, id: u64) -> Result<Job, Error> {
        self.worker.run(async || Ok(Job::new(self.client.watch(id, None, |_| false).await?)))
    }

    /// Starts to stop the job. One that has ended is left as it is.
    pub fn cancel(&self, id: u64) -> Result<(), Error> {
        self.worker.run(async || self.client.cancel(id).await.map(drop))
    }

    /// What one rank has printed so far, in the task's latest attempt. A plain job is task 0.
    pub fn log(&self, id: u64, task: u32, rank: u32) -> Result<Log, Error> {
        let request = v1::ReadLogsRequest { job: id, task, rank: Some(rank), ..Default::default() };
        let read = async || {
            let mut jobs = self.client.connection.jobs();
            let mut chunks = jobs.read_logs(request.clone()).await?.into_inner();
            let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
            let mut printer = LogPrinter::new(Subject::OneRank, &mut stdout, &mut stderr);
            while let Some(chunk) = chunks.message().await? {
                printer.print(chunk)?;
            }
            Ok(Log { stdout, stderr })
        };
        self.worker.run(async || self.client.retry(read).await)
    }

    /// Fetches the job's outputs into a folder, laid out as by `ranq get`.
    pub fn fetch_outputs(&self, id: u64, to: impl AsRef<Path>) -> Result<(), Error> {
        let (request, to) = (v1::ListFilesRequest { job: id, ..Default::default() }, to.as_ref());
        self.worker.run(async || {
            commands::fetch_all(&self.client, &self.client.job(id).await?, request, to).await
        })
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").finish_non_exhaustive()
    }
}
