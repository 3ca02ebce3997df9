//! Takes a job in: checks it, claims its files, lists those of `each_file`, and queues it.

use super::{Services, credential::Credential, disk_failed, errands::Access};
use crate::{
    core::{Detail, Ended, JobId, Submission, claim_key},
    data::{NO_ROOM, Owner},
    engine::{State, store_failed},
    store::TaskKind,
};
use ranq_files::path_of;
use ranq_proto::{
    random_hex,
    v1::{Blob, FileKind, Job, JobState, ListFolderRequest, Place, SubmitJobRequest, errand::Work},
};
use ranq_spec::Document;
use std::collections::BTreeSet;
use tonic::{Code, Status};

const LONGEST_KEY: usize = 200;
/// The list is part of the job's row.
const MOST_FILES: usize = 100_000;
/// A task that is retried is held in memory with its earlier attempts.
const MOST_RETRIED: u32 = 100_000;

/// A long one is read where it holds up no other call.
async fn read_job_file(text: String) -> Result<ranq_spec::Job, Status> {
    let is_short = text.len() < 4096;
    let read = move || {
        Document::from_bytes("job_file", text.as_bytes())
            .and_then(|file| file.parse_checked(ranq_spec::Job::check))
            .map_err(|error| Status::invalid_argument(error.to_string()))
    };
    if is_short {
        read()
    } else {
        tokio::task::spawn_blocking(read).await.map_err(std::io::Error::from)?
    }
}

fn ended_before(
    state: &State,
    credential: &Credential,
    spec: &ranq_spec::Job,
) -> Result<Ended, Status> {
    let mut ended = Ended::new();
    for &id in BTreeSet::from_iter(spec.after.iter().chain(&spec.after_any)) {
        ended
            .extend(credential.job(state, id)?.outcome.as_ref().map(|outcome| (id, outcome.state)));
    }
    Ok(ended)
}

impl Services {
    pub(super) async fn submit(
        &self,
        credential: Credential,
        request: SubmitJobRequest,
    ) -> Result<Job, Status> {
        let (SubmitJobRequest { job_file, idempotency_key, inputs }, caller) =
            (request, credential.clone());
        let user = self.engine.call(move |state| caller.user(state)).await?.name;
        let spec = read_job_file(job_file).await?;
        if !spec.needs.is_empty() {
            return Err(Status::invalid_argument(
                "`needs` is for a file of several jobs; give their ids in `after`",
            ));
        }
        if idempotency_key.len() > LONGEST_KEY || idempotency_key.contains(char::is_control) {
            return Err(Status::invalid_argument(
                "`idempotency_key` must be one line of up to 200 bytes",
            ));
        }
        let (secret, files) =
            (random_hex(32)?, self.matching_files(credential.clone(), &spec).await?);
        let claim = inputs.clone().map(|inputs| {
            (Owner { claim_key: Some(claim_key(&secret)), ..Owner::user(user.clone()) }, inputs)
        });
        let idempotency_key = Some(idempotency_key).filter(|key| !key.is_empty());
        let submit = async {
            match &claim {
                // The quota was checked at the upload.
                Some((owner, inputs)) => self.claim_inputs(owner, inputs).await?,
                None if spec.send.is_empty() => _ = self.check_quota(&user).await?,
                None => {
                    return Err(Status::invalid_argument(
                        "the job has `send`, so upload its files and give `inputs`",
                    ));
                }
            }
            let submission = Submission {
                user: user.clone(),
                spec,
                inputs,
                idempotency_key,
                secret,
                files,
                ended: Ended::new(),
            };
            self.enqueue(credential, submission).await
        };
        let submitted = submit.await;
        // After any other failure the job may have been stored.
        let is_unneeded = match &submitted {
            Ok((_, is_new)) => !is_new,
            Err(status) => ![Code::Unavailable, Code::Internal].contains(&status.code()),
        };
        if let Some((owner, _)) = claim.filter(|_| is_unneeded) {
            let _ = self.data.claims.withdraw(&owner).await;
        }
        submitted.map(|(job, _)| job)
    }

    async fn matching_files(
        &self,
        credential: Credential,
        spec: &ranq_spec::Job,
    ) -> Result<Vec<String>, Status> {
        let Some((folder, pattern)) =
            spec.files_wanted().transpose().map_err(Status::invalid_argument)?
        else {
            return Ok(Vec::new());
        };
        let refuse = |why: String| Status::invalid_argument(format!("`each_file` {why}"));
        let place = Place { path: folder.to_string(), ..Place::default() };
        let mut errands = self.errands(credential, Some(place), Access::Read).await?;
        let is_plain = pattern.is_none();
        let recursive = pattern.as_ref().is_none_or(|pattern| pattern.depth != Some(1));
        errands.send(Work::List(ListFolderRequest { place: None, recursive })).await?;
        let mut names = Vec::new();
        while let Some(reply) = errands.reply().await? {
            if let Some(problem) = reply.problems.first() {
                return Err(refuse(format!("cannot list {problem}")));
            }
            for file in reply.files.into_iter().filter(|file| file.kind() != FileKind::Folder) {
                let path = path_of(&file.path);
                if pattern.as_ref().is_none_or(|pattern| pattern.matches(path))
                    && !ranq_files::copy::is_partial(path)
                {
                    names.push(
                        path.to_str()
                            .ok_or_else(|| {
                                refuse(format!(
                                    "matches {}, whose name is not UTF-8; rename it",
                                    path.display()
                                ))
                            })?
                            .to_owned(),
                    );
                }
            }
            if names.len() > MOST_FILES {
                return Err(refuse(format!(
                    "matches more than {MOST_FILES} files; split the job, or use an `array`"
                )));
            }
        }
        names.sort_unstable();
        // A file is listed under its own name.
        if is_plain && matches!(&names[..], [only] if folder.path.rsplit('/').next() == Some(only))
        {
            return Err(refuse(format!("needs a folder or a pattern, such as {folder}*")));
        }
        if names.is_empty() {
            Err(refuse(format!("matches no file; see `ranq storage ls {folder}`")))
        } else {
            Ok(names)
        }
    }

    /// A job is acknowledged only when every file that it sends is here.
    async fn claim_inputs(&self, owner: &Owner, inputs: &Blob) -> Result<(), Status> {
        let absent = || {
            Status::failed_precondition("`inputs` names files that are not here; upload them again")
        };
        let store = self.data.blobs.reader(&owner.user);
        let manifest = match store.read_manifest(inputs.clone()).await {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Err(absent()),
            manifest => manifest.map_err(disk_failed)?,
        };
        let blobs: Vec<_> =
            manifest.files.iter().filter_map(ranq_files::blob_of).chain([inputs.clone()]).collect();
        self.data.claims.add(owner, &blobs).await.map_err(disk_failed)?;
        if store.missing(blobs).await.map_err(disk_failed)?.is_empty() {
            Ok(())
        } else {
            Err(absent())
        }
    }

    /// Returns the job, and whether it is new.
    async fn enqueue(
        &self,
        credential: Credential,
        mut submission: Submission,
    ) -> Result<(Job, bool), Status> {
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
            if state.store.is_short_of_room() {
                return Err(Status::resource_exhausted(NO_ROOM));
            }
            submission.ended = ended_before(state, &credential, &submission.spec)?;
            Ok((state.core.submit(submission)?, true))
        };
        self.engine
            .call_then(submit, |state, (id, is_new)| {
                Ok((state.core.job_view(&*state.job(id)?, Detail::Full), is_new))
            })
            .await
    }

    pub(super) async fn retry(&self, credential: Credential, id: JobId) -> Result<Job, Status> {
        let retry = move |state: &mut State| {
            let job = credential.job(state, id)?.into_owned();
            // Those that had let it go may have been removed since.
            let mut ended = Ended::new();
            for &other in job.spec.after.iter().chain(&job.spec.after_any) {
                let known = state
                    .job(other)
                    .ok()
                    .map(|other| other.outcome.as_ref().map(|outcome| outcome.state));
                let was_unmet = job.blockers.get(&other) == Some(&true);
                if known.is_none() && was_unmet {
                    return Err(Status::failed_precondition(format!(
                        "job {id} was to run after job {other}, which has been removed; submit it anew"
                    )));
                }
                ended
                    .extend(known.unwrap_or(Some(JobState::Succeeded)).map(|state| (other, state)));
            }
            let tasks = state
                .store
                .tasks(id, TaskKind::Unsuccessful, 0, MOST_RETRIED)
                .map_err(store_failed)?;
            Ok(state.core.retry(job, tasks, &ended)?)
        };
        self.engine
            .call_then(retry, move |state, ()| {
                Ok(state.core.job_view(&*state.job(id)?, Detail::Full))
            })
            .await
    }
}
