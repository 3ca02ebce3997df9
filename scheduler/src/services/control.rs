//! Changes, holds, releases, signals and requeues a job.

use super::{Services, credential::Credential, submit::ended_before};
use crate::{
    core::{
        model::{Act, Caller, JobId, Refusal},
        policy::update::Update,
        reactor::{self, Own},
        view::{self, job::Detail},
    },
    state::State,
};
use ranq_proto::v1::{
    EventKind, GetJobRequest, Job, RequeueJobRequest, Signal, SignalJobRequest, SignalTarget,
    UpdateJobRequest,
};
use ranq_spec::{SignalName, input::MAX_FILE_BYTES};
use serde_json::{Map, Value};
use tonic::Status;

impl Services {
    /// Makes the change if the caller may reach the job and it has that task, and returns how they
    /// then look. `change` runs again if it misses rows, so it must look before it changes anything.
    pub(super) async fn change(
        &self,
        credential: Credential,
        target: GetJobRequest,
        change: impl Fn(&mut State, JobId, &Caller) -> Result<(), Status> + Send + 'static,
    ) -> Result<Job, Status> {
        let (caller, id) = (credential, JobId(target.job));
        let work = move |state: &mut State| {
            let (by, job) = (caller.user(state)?, caller.job(state, id)?);
            target.task.map(|index| state.task(&job, index)).transpose()?;
            change(state, id, &by)
        };
        self.engine.ask(work).await?;
        // The token of a job that has stopped itself may be gone by now, so it is not checked again.
        let view = move |state: &mut State| {
            let job = state.job(id)?;
            Ok(match target.task {
                None => view::job::whole(state.tables(), &job, Detail::Full),
                Some(index) => view::job::of_task(
                    state.tables(),
                    &job,
                    &*state.task(&job, index)?,
                    Detail::Full,
                ),
            })
        };
        self.engine.ask(view).await
    }

    pub(super) async fn update(
        &self,
        credential: Credential,
        UpdateJobRequest { job, changes }: UpdateJobRequest,
    ) -> Result<Job, Status> {
        let (caller, changes) = (credential.clone(), read_changes(&changes));
        let update = move |state: &mut State, id, by: &Caller| {
            let update =
                Update::of(&state.job(id)?.spec, changes.as_ref().map_err(Status::clone)?)?;
            // Or it could have another job, which may have more secrets and rights, run its command.
            if let Some(field) = update.deep_change().filter(|_| caller.is_job()) {
                return Err(Status::permission_denied(format!(
                    "a job's token cannot change `{field}`; use your own login"
                )));
            }
            let waits_anew = [&update.spec].into_iter().filter(|_| update.changes_order());
            let ended = ended_before(state, &caller, waits_anew)?;
            let what = update.fields().map(|fields| format!("changed {fields} of"));
            reactor::on_update(&mut state.core, id, update, (by, &ended))?;
            what.map_or(Ok(()), |what| audit(state, by, (id, None), EventKind::JobUpdated, &what))
        };
        self.change(credential, GetJobRequest { job, task: None }, update).await
    }

    pub(super) async fn set_hold(
        &self,
        credential: Credential,
        job: u64,
        hold: bool,
    ) -> Result<Job, Status> {
        let set = move |state: &mut State, id, by: &Caller| {
            reactor::on_set_hold(&mut state.core, id, hold, by)?;
            match hold {
                true => audit(state, by, (id, None), EventKind::JobHeld, "held"),
                false => audit(state, by, (id, None), EventKind::JobReleased, "released"),
            }
        };
        self.change(credential, GetJobRequest { job, task: None }, set).await
    }

    pub(super) async fn signal(
        &self,
        credential: Credential,
        SignalJobRequest { job, task, signal }: SignalJobRequest,
    ) -> Result<Job, Status> {
        let send = move |state: &mut State, id, by: &Caller| {
            let signal = checked(signal.as_ref())?;
            reactor::on_signal(&mut state.core, id, task, &signal)?;
            let what = format!("sent {} to", signal.name);
            audit(state, by, (id, task), EventKind::JobSignalled, &what)
        };
        self.change(credential, GetJobRequest { job, task }, send).await
    }

    pub(super) async fn requeue(
        &self,
        credential: Credential,
        RequeueJobRequest { job, task }: RequeueJobRequest,
    ) -> Result<Job, Status> {
        let caller = credential.clone();
        let requeue = move |state: &mut State, id, by: &Caller| {
            let job = state.job(id)?;
            if let Some(index) = task.filter(|_| job.progress.is_some())
                && state.task(&job, index)?.outcome.is_some()
            {
                return Err(Status::failed_precondition(format!(
                    "task {index} of job {id} has ended; once the job has, `ranq retry {id}` runs \
                     the tasks that did not succeed"
                )));
            } else if job.outcome.is_none() {
                reactor::on_requeue(&mut state.core, id, task, &by.name)?;
                return audit(state, by, (id, task), EventKind::JobRequeueRequested, "requeued");
            }
            let (ended, job) =
                (ended_before(state, &caller, [&*job.spec].into_iter())?, (*job).clone());
            let before = state.core.last_event();
            reactor::on_requeue_ended(&mut state.core, job, &ended)?;
            reactor::on_own_events(&mut state.core, by, before, Own::Retried);
            Ok(())
        };
        let job = self.change(credential.clone(), GetJobRequest { job, task }, requeue).await?;
        self.with_revived(credential, job).await
    }
}

/// Records a call on a job. The job's name follows `what`.
pub(super) fn audit(
    state: &mut State,
    by: &Caller,
    (id, task): (JobId, Option<u32>),
    kind: EventKind,
    what: &str,
) -> Result<(), Status> {
    let act = Act::new(kind, what).on_job(&*state.job(id)?, task);
    reactor::on_act(&mut state.core, by, act);
    Ok(())
}

fn read_changes(text: &str) -> Result<Map<String, Value>, Status> {
    let read = (text.len() as u64 <= MAX_FILE_BYTES).then(|| serde_json::from_str(text).ok());
    read.flatten().ok_or_else(|| {
        Status::invalid_argument(
            r#"`changes` must be a JSON object of up to 1 MiB, such as {"time_limit": "2h"}"#,
        )
    })
}

/// The signal under the name that nodes know it by.
fn checked(signal: Option<&Signal>) -> Result<Signal, Refusal> {
    let signal = signal.ok_or_else(|| Refusal::Invalid("give a `signal`, such as USR1".into()))?;
    let name: SignalName = signal.name.parse().map_err(Refusal::Invalid)?;
    let target = SignalTarget::try_from(signal.target)
        .map_err(|_| Refusal::Invalid("the signal's `target` is not known here".into()))?;
    Ok(Signal { name: format!("SIG{name}"), target: target.into() })
}
