//! Lists a job's outputs, and brings in those that are still on its nodes.

use super::{
    Replies, Reply, Services, credential::Credential, disk_failed, produce, storage_relay::Access,
};
use crate::{
    core::model::{Attempt, JobId},
    data::{
        Owner,
        outputs::{Merged, NodeFiles, merge},
    },
};
use ranq_files::{link_stays_inside, path_of, selects};
use ranq_proto::v1::{
    File, FileKind, ListFilesRequest, ListFolderRequest, Manifest, Place, RetrieveQuestion, answer,
    errand::Work, question::Topic,
};
use tonic::{Code, Status};

const FILES_PER_MESSAGE: usize = 1000;

struct Selection {
    owner: Owner,
    attempt: Option<Attempt>,
    files: Vec<Merged>,
    /// Why those on storage are not among them.
    storage_failure: Option<Status>,
}

impl Services {
    /// What was collected when the attempt ended.
    pub(super) async fn manifests(
        &self,
        user: &str,
        attempt: Option<&Attempt>,
    ) -> Result<Vec<NodeFiles>, Status> {
        let mut nodes = Vec::new();
        for (node_rank, share) in
            attempt.map_or(&[][..], |attempt| &attempt.shares).iter().enumerate()
        {
            let Some(collected) = &share.report.collected else { continue };
            let files = match collected.manifest.clone() {
                Some(blob) => {
                    self.data
                        .blobs
                        .reader(user)
                        .read_manifest(blob)
                        .await
                        .map_err(disk_failed)?
                        .files
                }
                None => Vec::new(),
            };
            nodes.push(NodeFiles { node_rank, files });
        }
        Ok(nodes)
    }

    /// Adds what has been retrieved since, and a placeholder for each node that may hold more.
    pub(super) async fn current_manifests(
        &self,
        user: &str,
        attempt: &Attempt,
    ) -> Result<Vec<NodeFiles>, Status> {
        let mut nodes = self.manifests(user, Some(attempt)).await?;
        for (node_rank, share) in attempt.shares.iter().enumerate() {
            if share.is_uncollected() && attempt.has_ended() {
                nodes.push(NodeFiles { node_rank, files: Vec::new() });
            }
        }
        for NodeFiles { node_rank, files } in &mut nodes {
            let share = &attempt.shares[*node_rank];
            if share.is_uncollected() || files.iter().any(|file| file.on_node) {
                let later =
                    self.data.retrieved.list(attempt.id, *node_rank).await.map_err(disk_failed)?;
                if share.is_uncollected() && later.is_empty() {
                    let (path, kind) =
                        (format!(".nodes/{node_rank}").into(), FileKind::Folder.into());
                    files.push(File { path, kind, on_node: true, ..File::default() });
                }
                for blob in later {
                    files.extend(
                        self.data
                            .blobs
                            .reader(user)
                            .read_manifest(blob)
                            .await
                            .map_err(disk_failed)?
                            .files,
                    );
                }
                files.sort_by(|a, b| {
                    (a.from_work, &a.path, a.on_node).cmp(&(b.from_work, &b.path, b.on_node))
                });
                files.dedup_by(|a, b| (a.from_work, &a.path) == (b.from_work, &b.path));
            }
            files.iter_mut().for_each(|file| file.node.clone_from(&share.node));
        }
        Ok(nodes)
    }

    async fn outputs_on_storage(
        &self,
        credential: Credential,
        place: Place,
    ) -> Result<Vec<File>, Status> {
        let mut relay = self.relay(credential, Some(place), Access::Read).await?;
        relay.send(Work::List(ListFolderRequest { place: None, recursive: true })).await?;
        let mut files = Vec::new();
        loop {
            match relay.reply().await {
                Ok(Some(reply)) => match reply.problems.first() {
                    Some(problem) => {
                        return Err(Status::failed_precondition(format!(
                            "cannot list {problem}; `ranq storage download` fetches the rest"
                        )));
                    }
                    None => files.extend(reply.files),
                },
                Ok(None) => break,
                // It has not been made yet, or is empty on a store that has no folders.
                Err(status) if status.code() == Code::NotFound => break,
                Err(status) => return Err(status),
            }
        }
        files.retain(|file| {
            file.kind() != FileKind::Link
                || link_stays_inside(path_of(&file.path), path_of(&file.link_target))
        });
        Ok(files)
    }

    async fn select(
        &self,
        credential: Credential,
        request: ListFilesRequest,
    ) -> Result<Selection, Status> {
        let ListFilesRequest { job: id, task, attempt, paths } = request;
        let (caller, place) = (credential.clone(), Place { job: id, task, ..Place::default() });
        let look = self.engine.ask(move |state| {
            let job = caller.job(state, JobId(id))?;
            let task = state.task(&job, task)?;
            let latest = task.last_collected(u32::MAX).or(task.attempts.last());
            let is_current = attempt == 0 || attempt as usize == task.attempts.len();
            let on_storage = job.spec.output_to.is_some() && is_current && latest.is_some();
            let attempt = if attempt == 0 { latest } else { Some(task.attempt(attempt)?) };
            Ok((Owner::of(&job), attempt.cloned(), on_storage))
        });
        let (owner, attempt, on_storage) = look.await?;
        let mut nodes = match &attempt {
            Some(attempt) => self.current_manifests(&owner.user, attempt).await?,
            None => Vec::new(),
        };
        let mut storage_failure = None;
        if on_storage {
            match self.outputs_on_storage(credential, place).await {
                Ok(files) => nodes.insert(0, NodeFiles { node_rank: 0, files }),
                Err(status) => storage_failure = Some(status),
            }
        }
        let mut files =
            tokio::task::spawn_blocking(|| merge(nodes)).await.map_err(std::io::Error::from)?;
        // A placeholder may stand for any path.
        let is_wanted = |path: &Vec<u8>, file: &File| {
            selects(path, file) || (file.on_node && file.kind() == FileKind::Folder)
        };
        if let Some(absent) =
            paths.iter().find(|path| !files.iter().any(|merged| is_wanted(path, &merged.file)))
        {
            let absent = path_of(absent).display();
            return Err(storage_failure.unwrap_or_else(|| {
                Status::not_found(format!(
                    "job {id} has no output `{absent}`; `ranq files {id}` lists them"
                ))
            }));
        }
        files.retain(|merged| {
            paths.is_empty() || paths.iter().any(|path| is_wanted(path, &merged.file))
        });
        // The files that are named may all be among those that the scheduler has.
        Ok(Selection {
            owner,
            attempt,
            files,
            storage_failure: storage_failure.filter(|_| paths.is_empty()),
        })
    }

    /// The stream ends with an error if some could not be listed.
    pub(super) async fn list_outputs(
        &self,
        credential: Credential,
        request: ListFilesRequest,
    ) -> Reply<Replies<Manifest>> {
        let Selection { files, storage_failure, .. } = self.select(credential, request).await?;
        produce(|sink| async move {
            for page in files.chunks(FILES_PER_MESSAGE) {
                sink.send(Manifest {
                    files: page.iter().map(|merged| merged.file.clone()).collect(),
                })
                .await?;
            }
            storage_failure.map_or(Ok(()), Err)
        })
    }

    /// Every node is asked, even if one fails.
    pub(super) async fn retrieve_outputs(
        &self,
        credential: Credential,
        request: ListFilesRequest,
    ) -> Result<(), Status> {
        let Selection { owner, attempt, files, .. } = self.select(credential, request).await?;
        let Some(attempt) = attempt else { return Ok(()) };
        let from_each = (0..attempt.shares.len()).map(|node_rank| {
            let held =
                files.iter().filter(|merged| merged.file.on_node && merged.node_rank == node_rank);
            let held = held
                .map(|merged| File { path: merged.path_on_node.clone(), ..merged.file.clone() });
            self.retrieve_from(&owner, &attempt, node_rank, held.collect())
        });
        futures_util::future::join_all(from_each).await.into_iter().collect()
    }

    async fn retrieve_from(
        &self,
        owner: &Owner,
        attempt: &Attempt,
        node_rank: usize,
        files: Vec<File>,
    ) -> Result<(), Status> {
        let wanted = match files.first().map(File::kind) {
            None => return Ok(()),
            Some(FileKind::Folder) => None,
            Some(_) => Some(
                self.data.write_manifest(owner, &Manifest { files }).await.map_err(disk_failed)?,
            ),
        };
        let question = Topic::Retrieve(RetrieveQuestion { attempt: Some(attempt.id), wanted });
        match self.ask_node(attempt.shares[node_rank].node.clone(), question).await? {
            answer::Result::Retrieved(manifest) => {
                self.data.retrieved.add(attempt.id, node_rank, manifest).await.map_err(disk_failed)
            }
            _ => Err(Status::internal("the node answered another question")),
        }
    }
}
