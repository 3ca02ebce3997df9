//! Lists a job's outputs, and brings in those that are still on its nodes.

use super::{
    Replies, Reply, Services, credential::Credential, disk_failed, produce, storage_relay::Access,
};
use crate::{
    core::model::{Attempt, JobId, Saved},
    data::{
        Owner,
        outputs::{Merged, NodeFiles, merge},
    },
};
use ranq_files::{link_stays_inside, path_of, selects};
use ranq_proto::v1::{
    Collected, File, FileKind, ListFilesRequest, ListFolderRequest, Manifest, Place,
    RetrieveQuestion, answer, errand::Work, question::Topic,
};
use ranq_spec::Pattern;
use std::collections::HashSet;
use tonic::{Code, Status};

const FILES_PER_MESSAGE: usize = 1000;

struct Selection {
    owner: Owner,
    attempt: Option<Attempt>,
    files: Vec<Merged>,
    /// Why those on storage are not among them.
    storage_failure: Option<Status>,
}

/// A folder that could not be read no longer stands for its files once they are listed.
fn drop_read_folders(files: &mut Vec<File>) {
    let is_placeholder = |file: &File| file.on_node && file.kind() == FileKind::Folder;
    let read = files.iter().filter(|file| !file.on_node);
    let above =
        read.flat_map(|it| path_of(&it.path).ancestors().map(|at| (it.from_work, at.to_owned())));
    let above = HashSet::<_>::from_iter(above);
    files.retain(|it| {
        !is_placeholder(it) || !above.contains(&(it.from_work, path_of(&it.path).into()))
    });
}

/// Keeps the files that the paths name. One with a wildcard is a pattern, and a plain name too.
/// Returns a path that names none.
fn keep_named(files: &mut Vec<Merged>, paths: &[Vec<u8>]) -> Option<Vec<u8>> {
    let mut is_named = vec![paths.is_empty(); files.len()];
    for path in paths {
        let pattern = str::from_utf8(path).ok().and_then(|text| Pattern::parse(text).ok()?);
        let matches = |file: &File| {
            let Some(pattern) = &pattern else { return false };
            let rest = path_of(&file.path).strip_prefix(pattern.fixed.trim_start_matches("./"));
            rest.is_ok_and(|rest| pattern.selects(rest))
        };
        let mut names_any = false;
        for (Merged { file, .. }, is_named) in files.iter().zip(&mut is_named) {
            // A placeholder may stand for any path.
            if selects(path, file)
                || matches(file)
                || (file.on_node && file.kind() == FileKind::Folder)
            {
                (*is_named, names_any) = (true, true);
            }
        }
        if !names_any {
            return Some(path.clone());
        }
    }
    let mut is_named = is_named.into_iter();
    files.retain(|_| is_named.next() == Some(true));
    None
}

impl Services {
    /// `parts` is as from `Saved::parts`.
    pub(super) async fn manifests(
        &self,
        user: &str,
        parts: Vec<(usize, &Collected)>,
    ) -> Result<Vec<NodeFiles>, Status> {
        let mut nodes = Vec::new();
        for (node_rank, collected) in parts {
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
        let mut nodes = self.manifests(user, Saved::End(attempt).parts()).await?;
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
                drop_read_folders(files);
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
            let is_current = attempt == 0 || attempt as usize == task.attempts.len();
            let on_storage =
                job.spec.output_to.is_some() && is_current && !task.attempts.is_empty();
            let saved = match (attempt, task.save_point.as_deref()) {
                (0, _) => task.latest_files(),
                (_, Some(point))
                    if point.attempt == attempt
                        && task.active_attempt().is_some()
                        && is_current =>
                {
                    Some(Saved::Point(point))
                }
                _ => Some(Saved::End(task.attempt(attempt)?)),
            };
            let attempt = saved.map(|saved| task.attempt(saved.attempt())).transpose()?;
            let point = task.save_point.clone().filter(|_| matches!(saved, Some(Saved::Point(_))));
            Ok((Owner::of(&job), attempt.cloned(), point, on_storage))
        });
        let (owner, attempt, point, on_storage) = look.await?;
        let mut nodes = match (&attempt, point) {
            (Some(attempt), Some(point)) => {
                let mut nodes = self.manifests(&owner.user, Saved::Point(&point).parts()).await?;
                for (node, share) in nodes.iter_mut().zip(&attempt.shares) {
                    // What a save point leaves out is fetched only after the job has stopped writing it.
                    node.files.retain(|file| !file.on_node);
                    node.files.iter_mut().for_each(|file| file.node.clone_from(&share.node));
                }
                nodes
            }
            (Some(attempt), None) => self.current_manifests(&owner.user, attempt).await?,
            (None, _) => Vec::new(),
        };
        let mut storage_failure = None;
        if on_storage {
            match self.outputs_on_storage(credential, place).await {
                Ok(files) => nodes.insert(0, NodeFiles { node_rank: 0, files }),
                Err(status) => storage_failure = Some(status),
            }
        }
        let wants_all = paths.is_empty();
        let choose = tokio::task::spawn_blocking(move || {
            let mut files = merge(nodes);
            (keep_named(&mut files, &paths), files)
        });
        let (absent, files) = choose.await.map_err(std::io::Error::from)?;
        if let Some(absent) = absent {
            let absent = path_of(&absent).display();
            return Err(storage_failure.unwrap_or_else(|| {
                Status::not_found(format!(
                    "job {id} has no output `{absent}`; `ranq files {id}` lists them, with those of the working folder under `work/`"
                ))
            }));
        }
        // The files that are named may all be among those that the scheduler has.
        Ok(Selection {
            owner,
            attempt,
            files,
            storage_failure: storage_failure.filter(|_| wants_all),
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
        futures_util::future::join_all(from_each).await.into_iter().collect::<Result<(), _>>()?;
        // No timer does this, so a node is told when it has nothing that the scheduler lacks.
        for NodeFiles { node_rank, files } in self.current_manifests(&owner.user, &attempt).await? {
            let share = &attempt.shares[node_rank];
            if attempt.has_ended() && share.has_left_files() && !files.iter().any(|it| it.on_node) {
                let _ = self.tell_node(&share.node, Topic::Discard(attempt.id)).await;
            }
        }
        Ok(())
    }

    async fn tell_node(&self, node: &str, topic: Topic) -> Result<(), Status> {
        let node = node.to_owned();
        let tell = self.engine.call(move |state| {
            let session = state.tables().node(&node)?.session();
            session.map(|session| state.links.ask(session, topic));
            Ok(())
        });
        tell.await
    }

    async fn retrieve_from(
        &self,
        owner: &Owner,
        attempt: &Attempt,
        node_rank: usize,
        files: Vec<File>,
    ) -> Result<(), Status> {
        let wanted = match files.iter().any(|file| file.kind() == FileKind::Folder) {
            _ if files.is_empty() => return Ok(()),
            true => None,
            false => Some(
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
