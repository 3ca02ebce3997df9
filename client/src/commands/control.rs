//! `hold`, `release`, `signal` and `requeue`.

use crate::{Client, terminal::remark};
use anyhow::Result;
use ranq_proto::v1::{self, JobState};
use ranq_spec::{SignalName, SignalTarget};

#[derive(clap::Args)]
pub struct Signal {
    job: u64,
    /// A name such as USR1, or its number on Linux
    signal: SignalName,
    /// Of a job with many tasks, only this one [default: all that run]
    #[arg(long, value_name = "N")]
    task: Option<u32>,
    /// The main process of the `ranks`, the `command` alone, or every process of the `steps` or of `all`
    #[arg(long, value_name = "WHOM", default_value = "ranks")]
    to: SignalTarget,
}

impl Signal {
    /// It is not retried, since a lost answer would then send the signal twice.
    pub async fn execute(self, client: &Client) -> Result<()> {
        let target = match self.to {
            SignalTarget::Ranks => v1::SignalTarget::Ranks,
            SignalTarget::Steps => v1::SignalTarget::Steps,
            SignalTarget::Command => v1::SignalTarget::Command,
            SignalTarget::All => v1::SignalTarget::All,
        };
        let signal = Some(v1::Signal { name: self.signal.to_string(), target: target.into() });
        let request = v1::SignalJobRequest { job: self.job, task: self.task, signal };
        client.connection.jobs().signal_job(request).await?;
        remark(&format!("SIG{} is on its way to job {}", self.signal, self.job));
        Ok(())
    }
}

/// One bad id does not spare the other jobs.
pub(super) async fn for_each(ids: &[u64], work: impl AsyncFn(u64) -> Result<()>) -> u8 {
    let mut exit_code = 0;
    for &id in ids {
        if let Err(error) = work(id).await {
            exit_code = crate::report(&error);
        }
    }
    exit_code
}

pub async fn hold(client: &Client, ids: &[u64]) -> u8 {
    let hold = async |job| {
        let call =
            async || Ok(client.connection.jobs().hold_job(v1::HoldJobRequest { job }).await?);
        let runs = client.retry(call).await?.into_inner().state() != JobState::Queued;
        let but = if runs { ", but what runs already goes on" } else { "" };
        remark(&format!("job {job} is held{but}; `ranq release {job}` lets it start"));
        Ok(())
    };
    for_each(ids, hold).await
}

pub async fn release(client: &Client, ids: &[u64]) -> u8 {
    let release = async |job| {
        let request = v1::ReleaseJobRequest { job };
        client.retry(async || Ok(client.connection.jobs().release_job(request).await?)).await?;
        remark(&format!("job {job} is released"));
        Ok(())
    };
    for_each(ids, release).await
}

/// It is not retried, since a lost answer would then stop the new attempt too.
pub async fn requeue(client: &Client, ids: &[u64], task: Option<u32>) -> u8 {
    let requeue = async |job| {
        let request = v1::RequeueJobRequest { job, task };
        let now = client.connection.jobs().requeue_job(request).await?.into_inner();
        if now.state() == JobState::Cancelled {
            anyhow::bail!("job {job} was {}", now.reason);
        }
        remark(&format!("job {job} is requeued; `ranq wait {job}` waits for it"));
        super::tasks::tell_of_revived(&now);
        Ok(())
    };
    for_each(ids, requeue).await
}

pub async fn cancel_task(client: &Client, ids: &[u64], index: u32) -> u8 {
    let cancel = async |job| {
        // A scheduler that knows no filters would cancel the whole job.
        let probe = v1::ListJobsRequest { user: client.job(job).await?.user, ..Default::default() };
        client.jobs_matching(probe, 0).await?;
        let request = v1::CancelJobRequest { job, task: Some(index) };
        let call = async || Ok(client.connection.jobs().cancel_job(request).await?.into_inner());
        let how = match client.retry(call).await?.state() {
            JobState::Cancelled => "is cancelled".into(),
            state if state.has_ended() => format!("had already {}", ranq_proto::word(state)),
            _ => "is stopping".into(),
        };
        remark(&format!("task {index} of job {job} {how}"));
        Ok(())
    };
    for_each(ids, cancel).await
}
