//! A job's outputs: listed, and fetched from the scheduler, a node or storage.

use super::{
    PAGE_LENGTH, PageRequest,
    answer::{self, Answer, url_encoded},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use ranq_files::path_of;
use ranq_proto::v1::{
    Blob, BlobRange, DownloadRequest, File, FileKind, FileRange, ListFilesRequest, Place,
    ReadFilesRequest, blobs_server::Blobs, jobs_server::Jobs, storage_server::Storage,
};
use serde_json::{Value, json};
use tonic::Status;

impl PageRequest<'_> {
    fn files_of_attempt(&self) -> Result<ListFilesRequest, Status> {
        Ok(ListFilesRequest {
            job: self.query.required("job")?,
            task: self.query.or_default("task")?,
            attempt: self.query.or_default("attempt")?,
            paths: Vec::new(),
        })
    }

    pub(super) async fn files(&self) -> Answer {
        let from: usize = self.query.or_default("from")?;
        let listing = self.services.list_files(self.ask(self.files_of_attempt()?)).await?;
        let (mut listing, mut files, mut total) = (listing.into_inner(), Vec::new(), 0);
        let mut problem = None;
        while let Some(manifest) = listing.next().await {
            match manifest {
                Ok(manifest) => {
                    let rest = manifest.files.iter().skip(from.saturating_sub(total));
                    files.extend(rest.take(PAGE_LENGTH - files.len()).map(row));
                    total += manifest.files.len();
                }
                Err(status) => problem = Some(status.message().to_owned()),
            }
        }
        let next = Some(from.saturating_add(PAGE_LENGTH)).filter(|&next| next < total);
        answer::json(&json!({"files": files, "total": total, "next": next, "problem": problem}))
    }

    async fn find_file(&self, request: &ListFilesRequest, path: &[u8]) -> Result<File, Status> {
        let listing = self.services.list_files(self.ask(request.clone())).await?.into_inner();
        let manifests: Vec<_> = listing.try_collect().await?;
        let mut files = manifests.into_iter().flat_map(|manifest| manifest.files);
        files.find(|file| file.path == path && file.kind() == FileKind::File).ok_or_else(|| {
            let (path, job) = (path_of(path).display(), request.job);
            Status::not_found(format!("`{path}` is not a plain file; `ranq get {job}` fetches all"))
        })
    }

    pub(super) async fn download_file(&self) -> Answer {
        let path = self.query.bytes("path").unwrap_or_default();
        let request = ListFilesRequest { paths: vec![path.clone()], ..self.files_of_attempt()? };
        let mut file = self.find_file(&request, &path).await?;
        if file.on_node {
            self.services.retrieve_files(self.ask(request.clone())).await?;
            file = self.find_file(&request, &path).await?;
        }
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let (ListFilesRequest { job, task, .. }, size) = (request, file.size);
        let body = if file.on_node {
            return Err(Status::failed_precondition(format!(
                "node {} did not hand the file over; `ranq get {job}` tries again",
                file.node
            )));
        } else if file.on_storage {
            let request = ReadFilesRequest {
                place: Some(Place { job, task, ..Place::default() }),
                ranges: vec![FileRange { file: Some(file), ..FileRange::default() }],
            };
            let batches = self.services.read_files(self.ask(request)).await?.into_inner();
            let batches = batches.map_ok(|batch| {
                stream::iter(batch.pieces).map(|piece| match piece.problem.as_str() {
                    "" => Ok(piece.data),
                    why => Err(Status::failed_precondition(format!("cannot read the file: {why}"))),
                })
            });
            batches.try_flatten().boxed()
        } else {
            let blob = Some(Blob { sha256: file.sha256, size });
            let request = DownloadRequest { job, ranges: vec![BlobRange { blob, offset: 0 }] };
            let batches = self.services.download(self.ask(request)).await?.into_inner();
            let batches = batches.map_ok(|batch| stream::iter(batch.pieces).map(|it| Ok(it.data)));
            batches.try_flatten().boxed()
        };
        answer::attachment(name, Some(size), body).await
    }
}

fn row(file: &File) -> Value {
    json!({
        "path": String::from_utf8_lossy(&file.path),
        "path_in_url": url_encoded(&file.path),
        "kind": file.kind(),
        "size_bytes": file.size,
        "link_target": String::from_utf8_lossy(&file.link_target),
        "node": file.node,
        "on_node": file.on_node,
    })
}
