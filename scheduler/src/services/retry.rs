//! Queues an ended job again, and with it the jobs that its end had cancelled.

use super::{Services, credential::Credential, submit::ended_before};
use crate::{
    core::{
        model::{self, Caller, JobId, Refusal},
        reactor::{self, Own},
    },
    state::State,
};
use ranq_proto::v1::{GetJobRequest, Job};
use std::collections::BTreeSet;
use tonic::Status;

fn retry(state: &mut State, credential: &Credential, job: model::Job) -> Result<(), Status> {
    let ended = ended_before(state, credential, [&*job.spec].into_iter())?;
    let (by, before) = (credential.user(state)?, state.core.last_event());
    reactor::on_retry(&mut state.core, job, &ended)?;
    reactor::on_own_events(&mut state.core, &by, before, Own::Retried);
    Ok(())
}

impl Services {
    pub(super) async fn retry(&self, credential: Credential, id: JobId) -> Result<Job, Status> {
        let caller = credential.clone();
        let reopen = move |state: &mut State, id, _: &Caller| {
            let job = state.job(id)?;
            if job.outcome.is_none() {
                return Err(Refusal::not_ended(id, "wait for it, or cancel it first").into());
            }
            let job = (*job).clone();
            retry(state, &caller, job)
        };
        let target = GetJobRequest { job: id.0, task: None };
        let job = self.change(credential.clone(), target, reopen).await?;
        self.with_revived(credential, job).await
    }

    /// Queues again what the earlier end of `job` had cancelled, and so on down the chain.
    pub(super) async fn with_revived(
        &self,
        credential: Credential,
        job: Job,
    ) -> Result<Job, Status> {
        let (services, first) = (self.clone(), JobId(job.id));
        // It goes on if the caller leaves, or half of a pipeline would stay cancelled.
        let revived = tokio::spawn(async move { services.revive_after(credential, first).await });
        Ok(Job { revived: revived.await.map_err(std::io::Error::from)??, ..job })
    }

    async fn revive_after(&self, credential: Credential, first: JobId) -> Result<Vec<u64>, Status> {
        let cancelled_for = async |id| {
            let found = self.history.read(move |store| store.jobs_cancelled_for(id)).await?;
            Ok::<_, Status>(found.into_iter().map(move |other| (other, id)))
        };
        // A job depends only on older ones, so in order of id each finds those open already.
        let (mut left, mut revived) =
            (BTreeSet::from_iter(cancelled_for(first).await?), Vec::new());
        while let Some((id, cause)) = left.pop_first() {
            let caller = credential.clone();
            let revive = move |state: &mut State| {
                let job = caller.job(state, id)?;
                let is_meant = job.outcome.is_some() && job.cancelled_for == Some(cause);
                if !is_meant || job.cancelled_by.is_some() {
                    return Ok(false);
                }
                let job = (*job).clone();
                retry(state, &caller, job)?;
                Ok(state.job(id)?.outcome.is_none())
            };
            match self.engine.ask(revive).await {
                Ok(true) => {
                    revived.push(id.0);
                    left.extend(cancelled_for(id).await?);
                }
                Ok(false) => {}
                Err(status) if ranq_proto::is_transient(&status) => return Err(status),
                // It may be another user's, or need something that is gone. `ranq retry` says why.
                Err(status) => tracing::debug!("job {id} stays cancelled: {}", status.message()),
            }
        }
        Ok(revived)
    }
}
