//! Cancels one job, or many in one commit.

use super::{Services, credential::Credential};
use crate::{
    core::{
        Core,
        model::{Act, Caller, JobId},
        reactor::{self, Own},
        view::{self, job::Detail},
    },
    state::State,
};
use ranq_proto::{
    MOST_CANCELLED_AT_ONCE,
    v1::{Cancellation, EventKind, GetJobRequest, Job, JobState},
};
use tonic::Status;

impl Services {
    pub(super) async fn cancel(&self, credential: Credential, id: JobId) -> Result<Job, Status> {
        let cancel = move |state: &mut State| {
            credential.job(state, id)?;
            let by = credential.user(state)?;
            cancel(&mut state.core, id, &by);
            Ok(view::job::whole(state.tables(), &*state.job(id)?, Detail::Full))
        };
        self.engine.ask(cancel).await
    }

    pub(super) async fn cancel_task(
        &self,
        credential: Credential,
        job: u64,
        index: u32,
    ) -> Result<Job, Status> {
        let cancel = move |state: &mut State, id: JobId, by: &Caller| {
            let job = state.job(id)?;
            if job.progress.is_none() {
                cancel(&mut state.core, id, by);
                return Ok(());
            }
            let is_open = job.outcome.is_none() && state.task(&job, index)?.outcome.is_none();
            let act = (is_open && job.canceller_of(index).is_none()).then(|| {
                Act::new(EventKind::JobCancelRequested, "cancelled").on_job(&job, Some(index))
            });
            reactor::on_cancel_task(&mut state.core, id.task(index), &by.name)?;
            act.into_iter().for_each(|act| reactor::on_act(&mut state.core, by, act));
            Ok(())
        };
        self.change(credential, GetJobRequest { job, task: Some(index) }, cancel).await
    }

    pub(super) async fn cancel_all(
        &self,
        credential: Credential,
        ids: Vec<u64>,
    ) -> Result<Vec<Cancellation>, Status> {
        if ids.len() > MOST_CANCELLED_AT_ONCE {
            return Err(Status::invalid_argument(format!(
                "one call cancels up to {MOST_CANCELLED_AT_ONCE} jobs"
            )));
        }
        let caller = credential.clone();
        // The ids that are not of the caller's live jobs are looked into afterwards.
        let cancel = self.engine.call(move |state| {
            let by = caller.user(state)?;
            let cancel_one = |id: JobId| {
                let job = state.tables().jobs.find(id);
                let is_allowed = job.is_some_and(|job| by.require_access(id, &job.user).is_ok());
                is_allowed.then(|| cancel(&mut state.core, id, &by));
                let job = state.tables().jobs.find(id).filter(|_| is_allowed);
                (id, job.map(state_after))
            };
            Ok(Vec::from_iter(ids.into_iter().map(JobId).map(cancel_one)))
        });
        let result = move |state: &State, &(id, known): &(JobId, Option<JobState>)| {
            let mut result = Cancellation { job: id.0, ..Cancellation::default() };
            match known.map_or_else(|| credential.job(state, id).map(|job| state_after(&job)), Ok) {
                Ok(state) => result.set_state(state),
                Err(status) => {
                    (result.refusal_code, result.refusal) =
                        (status.code().into(), status.message().into())
                }
            }
            Ok(result)
        };
        self.engine.map(cancel.await?, result).await
    }
}

/// One that has ended, or is cancelled already, is not changed and so gets no event.
fn cancel(core: &mut Core, id: JobId, by: &Caller) {
    let job = core.tables().jobs.find(id);
    let Some(job) = job.filter(|it| it.outcome.is_none() && it.cancelled_by.is_none()) else {
        return;
    };
    let act = Act::new(EventKind::JobCancelRequested, "cancelled").on_job(job, None);
    let before = core.last_event();
    reactor::on_cancel(core, id, &by.name);
    if !reactor::on_own_events(core, by, before, Own::Cancelled(id.0)) {
        reactor::on_act(core, by, act);
    }
}

fn state_after(job: &crate::core::model::Job) -> JobState {
    job.outcome.as_ref().map_or(JobState::Finishing, |outcome| outcome.state)
}
