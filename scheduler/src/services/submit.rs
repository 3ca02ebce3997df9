//! Takes jobs in: checks them, claims their files, lists those of `each_file`, and queues them.

use super::{Services, credential::Credential, disk_failed, storage_relay::Access};
use crate::{
    core::{
        model::{self, JobId, StoreRoom, claim_key},
        reactor::{self, Ended, Own, Submission},
        view::{self, job::Detail, wait::NO_ROOM},
    },
    data::Owner,
    history::store_failed,
    state::{Found, State},
    vault::Sealed,
};
use ranq_files::path_of;
use ranq_proto::{
    random_hex,
    v1::{
        Blob, FileKind, Job, ListFolderRequest, Place, SubmitJobRequest, SubmitJobsRequest,
        errand::Work,
    },
};
use ranq_spec::{Document, Size};
use std::collections::{BTreeMap, BTreeSet};
use tonic::{Code, Status, Streaming};

const LONGEST_KEY: usize = 200;
/// The list is part of the job's row.
const MOST_FILES: usize = 100_000;
const MOST_JOBS_OF_LIST: usize = 100_000;
const MOST_TEXT_OF_LIST: Size = Size(256 << 20);

pub(super) async fn receive_list(
    mut stream: Streaming<SubmitJobsRequest>,
) -> Result<Vec<SubmitJobRequest>, Status> {
    let (mut list, mut bytes) = (Vec::new(), 0);
    while let Some(SubmitJobsRequest { job, is_last }) = stream.message().await? {
        let job = job.unwrap_or_default();
        let digest = job.inputs.as_ref().map_or(0, |inputs| inputs.sha256.len());
        let env: usize = job.private_env.iter().map(|(name, value)| name.len() + value.len()).sum();
        bytes += (job.job_file.len() + job.idempotency_key.len() + digest + env) as u64;
        list.push(job);
        if list.len() > MOST_JOBS_OF_LIST || bytes > MOST_TEXT_OF_LIST.0 {
            return Err(Status::invalid_argument(format!(
                "a list may have {MOST_JOBS_OF_LIST} jobs and {MOST_TEXT_OF_LIST} of text; split it, or use an `array`"
            )));
        } else if is_last {
            return Ok(list);
        }
    }
    Err(Status::invalid_argument(
        "the list ended before a job with `is_last`, so none of it is queued",
    ))
}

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

/// Of the jobs that these are `after`, those that have left memory. One that is gone is left out.
pub(super) fn ended_before<'a>(
    state: &State,
    credential: &Credential,
    specs: impl Iterator<Item = &'a ranq_spec::Job>,
) -> Result<Ended, Status> {
    let (mut ended, mut refusal) = (Ended::new(), None);
    for id in BTreeSet::from_iter(specs.flat_map(|spec| model::Job::dependencies(spec).into_keys()))
    {
        match credential.job(state, id) {
            Ok(Found::Stored(job)) => drop(ended.insert(id, job)),
            Ok(Found::Live(_)) => {}
            Err(status) if status.code() == Code::NotFound => {}
            Err(status) => refusal = Some(status),
        }
    }
    refusal.map_or(Ok(ended), Err)
}

/// The jobs that an earlier call with these keys has queued. The writer looks them up, since no
/// other connection sees what this turn has queued.
fn already_queued(
    state: &State,
    user: &str,
    list: &[Submission],
) -> Result<Option<Vec<JobId>>, Status> {
    let given = || list.iter().filter_map(|submission| submission.idempotency_key.as_ref());
    let mut keys = BTreeSet::new();
    for key in given() {
        if !keys.insert(key.as_str()) {
            return Err(Status::invalid_argument(
                "each job of a list needs its own `idempotency_key`",
            ));
        }
    }
    let stored = state.store.jobs_with_keys(user, &Vec::from_iter(keys)).map_err(store_failed)?;
    let id_of = |key: &String| {
        stored.get(key).copied().or_else(|| state.tables().jobs.uncommitted_with_key(user, key))
    };
    let ids = Vec::from_iter(given().filter_map(id_of));
    match ids.first() {
        Some(id) if ids.len() < list.len() => Err(Status::invalid_argument(format!(
            "job {id} has an `idempotency_key` of this list, but not all of the list was submitted with it"
        ))),
        first => Ok(first.is_some().then_some(ids)),
    }
}

/// A job's token must not be a way to its user's other secrets.
fn check_secrets(parent: &model::Job, list: &[Submission]) -> Result<(), Status> {
    let registry = |spec: &ranq_spec::Job| Some(spec.image.as_ref()?.registry()?.to_owned());
    // A login is sent to the image's registry, which the job could choose.
    let is_same_login = |spec: &ranq_spec::Job| {
        spec.image_login == parent.spec.image_login && registry(spec) == registry(&parent.spec)
    };
    let mut wanted = list.iter().flat_map(|Submission { spec, .. }| {
        spec.secrets.iter().chain(spec.image_login.iter().filter(|_| !is_same_login(spec)))
    });
    match wanted.find(|name| !parent.spec.secrets.contains(name)) {
        None => Ok(()),
        Some(name) => Err(Status::permission_denied(format!(
            "job {} cannot pass on the secret {name}, which it does not have; add it to that job's `secrets`",
            parent.id
        ))),
    }
}

/// A lone job's view, if it is still in memory. That saves its submission a second turn.
fn view_at_once(state: &State, ids: &[JobId]) -> Option<Job> {
    let job = state.tables().jobs.find(*ids.first().filter(|_| ids.len() == 1)?)?;
    Some(view::job::whole(state.tables(), job, Detail::Full))
}

impl Services {
    /// Queues all of the jobs or none.
    pub(super) async fn submit(
        &self,
        credential: Credential,
        requests: Vec<SubmitJobRequest>,
    ) -> Result<Vec<Job>, Status> {
        // It goes on if the caller leaves, or the claims that it had made would stay for ever.
        let services = self.clone();
        let submit =
            tokio::spawn(async move { services.claim_and_queue(credential, requests).await });
        submit.await.map_err(std::io::Error::from)?
    }

    async fn claim_and_queue(
        &self,
        credential: Credential,
        requests: Vec<SubmitJobRequest>,
    ) -> Result<Vec<Job>, Status> {
        let caller = credential.clone();
        let user = self.engine.call(move |state| caller.user(state)).await?.name;
        let (mut claims, mut is_prepared) = (Vec::new(), false);
        let submit = async {
            let mut list = Vec::new();
            for request in requests {
                list.push(self.prepare(&credential, &user, request, &mut claims).await?);
            }
            is_prepared = true;
            self.enqueue(credential.clone(), list).await
        };
        let submitted = submit.await;
        let may_be_stored = match &submitted {
            Ok((_, are_new, _)) => *are_new,
            Err(status) => {
                is_prepared && [Code::Unavailable, Code::Internal].contains(&status.code())
            }
        };
        for owner in claims.iter().filter(|_| !may_be_stored) {
            let _ = self.data.claims.withdraw(owner).await;
        }
        let (ids, _, view) = submitted?;
        self.views(ids, view).await
    }

    async fn views(&self, ids: Vec<JobId>, at_hand: Option<Job>) -> Result<Vec<Job>, Status> {
        let view = |state: &State, &id: &JobId| {
            Ok(view::job::whole(state.tables(), &*state.job(id)?, Detail::Full))
        };
        match at_hand {
            Some(only) => Ok(vec![only]),
            None => self.engine.map(ids, view).await,
        }
    }

    /// If the job sends files, it claims them, and adds the claim to `claims`.
    async fn prepare(
        &self,
        credential: &Credential,
        user: &str,
        SubmitJobRequest { job_file, idempotency_key, mut inputs, private_env, rerun_of }: SubmitJobRequest,
        claims: &mut Vec<Owner>,
    ) -> Result<Submission, Status> {
        let spec = read_job_file(job_file).await?;
        if idempotency_key.len() > LONGEST_KEY || idempotency_key.contains(char::is_control) {
            return Err(Status::invalid_argument(
                "`idempotency_key` must be one line of up to 200 bytes",
            ));
        }
        let mut private_env = self.seal_env(private_env)?;
        if let Some(old) = rerun_of {
            let (sent, sealed) = self.kept_for_rerun(credential.clone(), JobId(old)).await?;
            (inputs, private_env) = (inputs.or(sent), private_env.or(sealed));
        }
        let (secret, files) =
            (random_hex(32)?, self.matching_files(credential.clone(), &spec).await?);
        match &inputs {
            // The quota was checked at the upload.
            Some(inputs) => {
                let owner =
                    Owner { claim_key: Some(claim_key(&secret)), ..Owner::user(user.into()) };
                claims.push(owner.clone());
                self.claim_inputs(&owner, inputs).await?;
            }
            None if spec.send.is_empty() => _ = self.check_quota(user).await?,
            None => {
                return Err(Status::invalid_argument(
                    "the job has `send`, so upload its files and give `inputs`",
                ));
            }
        }
        let idempotency_key = Some(idempotency_key).filter(|key| !key.is_empty());
        let is_from_job = credential.is_job();
        Ok(Submission { spec, inputs, idempotency_key, secret, files, private_env, is_from_job })
    }

    /// The files and the private variables that the job was submitted with.
    async fn kept_for_rerun(
        &self,
        credential: Credential,
        id: JobId,
    ) -> Result<(Option<Blob>, Option<Sealed>), Status> {
        let look = move |state: &mut State| {
            let (caller, job) = (credential.user(state)?, credential.job(state, id)?);
            if job.user != caller.name || credential.is_job() {
                return Err(Status::permission_denied(format!(
                    "only {}'s own login can rerun job {id}; `ranq get {id} --sent` fetches its files",
                    job.user
                )));
            }
            Ok((job.inputs.clone(), job.private_env.clone()))
        };
        self.engine.ask(look).await
    }

    fn seal_env(&self, mut env: BTreeMap<String, String>) -> Result<Option<Sealed>, Status> {
        ranq_spec::check_env(&env)
            .map_err(|why| Status::invalid_argument(format!("`private_env` {why}")))?;
        env.retain(|name, _| !ranq_spec::is_set_by_ranq(name));
        let seal = || self.settings.vault.seal(&serde_json::json!(env).to_string());
        Ok((!env.is_empty()).then(seal).transpose()?)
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
        let mut relay = self.relay(credential, Some(place), Access::Read).await?;
        let is_plain = pattern.is_none();
        let recursive = pattern.as_ref().is_none_or(|pattern| pattern.depth != Some(1));
        relay.send(Work::List(ListFolderRequest { place: None, recursive })).await?;
        let mut names = Vec::new();
        while let Some(reply) = relay.reply().await? {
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

    /// Returns the jobs' ids, whether they are new, and `view_at_once`.
    async fn enqueue(
        &self,
        credential: Credential,
        mut list: Vec<Submission>,
    ) -> Result<(Vec<JobId>, bool, Option<Job>), Status> {
        let submit = move |state: &mut State| {
            let (by, before) = (credential.user(state)?, state.core.last_event());
            if let Some(ids) = already_queued(state, &by.name, &list)? {
                return Ok(Some((ids, false)));
            } else if state.tables().store_room == StoreRoom::None {
                return Err(Status::resource_exhausted(NO_ROOM));
            }
            credential.calling_job(state)?.map_or(Ok(()), |parent| check_secrets(parent, &list))?;
            let ended = ended_before(state, &credential, list.iter().map(|it| &it.spec))?;
            let ids =
                reactor::on_submit(&mut state.core, &by.name, std::mem::take(&mut list), &ended)?;
            reactor::on_own_events(&mut state.core, &by, before, Own::Submitted);
            Ok(Some((ids, true)))
        };
        let look = |state: &State, (ids, are_new): (Vec<JobId>, bool)| {
            let view = view_at_once(state, &ids);
            (ids, are_new, view)
        };
        self.engine.ask_then(submit, look).await
    }
}
