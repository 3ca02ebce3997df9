//! Lists a job's outputs, and brings in those that are still on its nodes.

use super::{Replies, Reply, Services, credential::Credential, disk_failed, list};
use crate::{
    core::Attempt,
    outputs::{Merged, NodeFiles, merge},
};
use ranq_files::{path_of, selects};
use ranq_proto::v1::{File, ListFilesRequest, Manifest, RetrieveQuestion, answer, question::Topic};
use std::collections::HashMap;
use tonic::Status;

const FILES_PER_MESSAGE: usize = 1000;

pub fn pages(files: Vec<File>) -> Reply<Replies<Manifest>> {
    list(files.chunks(FILES_PER_MESSAGE).map(|files| Manifest { files: files.to_vec() }).collect())
}

struct Selection {
    user: String,
    attempt: Option<Attempt>,
    files: Vec<Merged>,
}

impl Services {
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
            let mut files = match collected.manifest.clone() {
                Some(blob) => {
                    self.data.blobs(user).read_manifest(blob).await.map_err(disk_failed)?.files
                }
                None => Vec::new(),
            };
            files.iter_mut().for_each(|file| file.node.clone_from(&share.node));
            nodes.push(NodeFiles { node_rank, files });
        }
        Ok(nodes)
    }

    async fn select(
        &self,
        credential: Credential,
        request: ListFilesRequest,
    ) -> Result<Selection, Status> {
        let ListFilesRequest { job: id, task, attempt, paths } = request;
        let look = self.engine.call(move |state| {
            let job = credential.job(state, id)?;
            let task = job.get_task(task)?;
            let attempt = if attempt == 0 {
                task.last_collected(u32::MAX)
            } else {
                Some(task.get_attempt(attempt)?)
            };
            Ok((job.user.clone(), attempt.cloned()))
        });
        let (user, attempt) = look.await?;
        let nodes = self.manifests(&user, attempt.as_ref()).await?;
        let mut files =
            tokio::task::spawn_blocking(|| merge(nodes)).await.map_err(std::io::Error::from)?;
        if let Some(absent) =
            paths.iter().find(|path| !files.iter().any(|merged| selects(path, &merged.file)))
        {
            let absent = path_of(absent).display();
            return Err(Status::not_found(format!(
                "job {id} has no output `{absent}`; `ranq files {id}` lists them"
            )));
        }
        files.retain(|merged| {
            paths.is_empty() || paths.iter().any(|path| selects(path, &merged.file))
        });
        Ok(Selection { user, attempt, files })
    }

    pub(super) async fn list_outputs(
        &self,
        credential: Credential,
        request: ListFilesRequest,
    ) -> Result<Vec<File>, Status> {
        Ok(self
            .select(credential, request)
            .await?
            .files
            .into_iter()
            .map(|merged| merged.file)
            .collect())
    }

    /// Returns the files that came. If none did, the error says why.
    pub(super) async fn retrieve_outputs(
        &self,
        credential: Credential,
        request: ListFilesRequest,
    ) -> Result<Vec<File>, Status> {
        let Selection { user, attempt, files } = self.select(credential, request).await?;
        let Some(attempt) = attempt else { return Ok(Vec::new()) };
        let from_each = (0..attempt.shares.len()).map(|node_rank| {
            let held =
                files.iter().filter(|merged| merged.file.on_node && merged.node_rank == node_rank);
            self.retrieve_from(&user, &attempt, held.collect())
        });
        let (mut retrieved, mut failure) = (Vec::new(), None);
        for result in futures_util::future::join_all(from_each).await {
            match result {
                Ok(files) => retrieved.extend(files),
                Err(status) => failure = Some(status),
            }
        }
        failure.filter(|_| retrieved.is_empty()).map_or(Ok(retrieved), Err)
    }

    async fn retrieve_from(
        &self,
        user: &str,
        attempt: &Attempt,
        held: Vec<&Merged>,
    ) -> Result<Vec<File>, Status> {
        let Some(node) = held.first().map(|merged| merged.file.node.clone()) else {
            return Ok(Vec::new());
        };
        let store = self.data.blobs(user);
        let files = held
            .iter()
            .map(|merged| File { path: merged.path_on_node.clone(), ..merged.file.clone() });
        let wanted = store
            .write_manifest(&Manifest { files: files.collect() })
            .await
            .map_err(disk_failed)?;
        let question = RetrieveQuestion { attempt: Some(attempt.id), wanted: Some(wanted) };
        let answer::Result::Retrieved(manifest) =
            self.ask_node(node, Topic::Retrieve(question)).await?
        else {
            return Err(Status::internal("the node answered another question"));
        };
        let listed: HashMap<_, _> =
            held.iter().map(|merged| (&merged.path_on_node, &merged.file.path)).collect();
        let files = store.read_manifest(manifest).await.map_err(disk_failed)?.files.into_iter();
        Ok(files
            .filter_map(|file| Some(File { path: (*listed.get(&file.path)?).clone(), ..file }))
            .collect())
    }
}
