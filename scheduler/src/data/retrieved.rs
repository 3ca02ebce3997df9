//! The manifests that a node has sent since its attempt ended. An empty file
//! `retrieved/JOB/TASK.ATTEMPT/NODE_RANK/SHA256.SIZE` names each.

use super::{absent_is_empty, share_dir};
use crate::core::model::JobId;
use ranq_files::Folder;
use ranq_proto::v1::{AttemptId, Blob};
use std::io;

const RETRIEVED: &str = "retrieved";

#[derive(Clone)]
pub struct Retrieved(Folder);

impl Retrieved {
    pub(super) fn new(folder: Folder) -> Self {
        Self(folder)
    }

    pub async fn add(&self, id: AttemptId, node_rank: usize, manifest: Blob) -> io::Result<()> {
        ranq_files::check_blob(&manifest)?;
        let dir = share_dir(RETRIEVED, id, node_rank);
        let path = dir.join(format!("{}.{}", manifest.sha256, manifest.size));
        self.0.run(move |root| root.create_dir_all(&dir).and_then(|()| root.write(path, ""))).await
    }

    pub async fn list(&self, id: AttemptId, node_rank: usize) -> io::Result<Vec<Blob>> {
        let parse = |name: std::ffi::OsString| {
            let (sha256, size) = name.to_str()?.split_once('.')?;
            Some(Blob { sha256: sha256.into(), size: size.parse().ok()? })
        };
        let dir = share_dir(RETRIEVED, id, node_rank);
        self.0
            .run(move |root| {
                let entries = root.read_dir(dir).into_iter().flatten().flatten();
                Ok(entries.filter_map(|entry| parse(entry.file_name())).collect())
            })
            .await
    }

    pub(super) async fn remove(&self, job: JobId) -> io::Result<()> {
        let folder = format!("{RETRIEVED}/{job}");
        self.0.run(move |root| absent_is_empty(root.remove_dir_all(folder))).await
    }
}
