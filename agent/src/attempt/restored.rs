//! The files that a retry starts with.

use super::{
    listing::place_of,
    record::{Note, Record},
};
use crate::node::Node;
use prost::Message;
use ranq_files::{Remote, TransferError};
use ranq_proto::v1::{Assignment, AttemptId, File, FileKind, Manifest};
use std::{collections::BTreeMap, fs, path::PathBuf};

/// By their paths in the job's folder.
#[derive(Default)]
pub struct Restored(BTreeMap<PathBuf, File>);

impl Restored {
    /// The answer is kept on the node, since the attempt's own save points replace it on the scheduler.
    pub async fn load(
        node: &Node,
        record: &Record,
        assignment: &Assignment,
    ) -> Result<Self, TransferError> {
        let kept = fs::read(record.path(Note::Restored)).ok();
        let manifest = match kept.and_then(|bytes| Manifest::decode(&bytes[..]).ok()) {
            Some(manifest) => manifest,
            None if assignment.restore_outputs => {
                let manifest = Self::download(node, record.id).await?;
                // After its start it can do without: a full disk must not keep its files here.
                let written = record.write_bytes(Note::Restored, &manifest.encode_to_vec());
                written.or_else(|error| if record.was_started() { Ok(()) } else { Err(error) })?;
                manifest
            }
            None => Manifest::default(),
        };
        Ok(Self(manifest.files.into_iter().map(|file| (place_of(&file), file)).collect()))
    }

    pub async fn download(node: &Node, id: AttemptId) -> Result<Manifest, TransferError> {
        let name = node.data.agents().get_earlier_outputs(id).await?.into_inner();
        Remote::new(node.data.clone(), id.job).download_manifest(&name).await
    }

    pub fn files(&self, from_work: bool) -> Vec<File> {
        self.0.values().filter(|file| file.from_work == from_work).cloned().collect()
    }

    /// The file as it was restored, if its size and time show no change since.
    pub fn untouched(&self, now: &File) -> Option<&File> {
        fn looks(file: &File) -> impl PartialEq {
            let time = (file.kind() == FileKind::File).then_some(file.modified_unix_ns);
            (file.kind, file.size, time, &file.link_target)
        }
        self.0.get(&place_of(now)).filter(|then| looks(then) == looks(now))
    }

    /// Sets `inherited` on a file whose digest is known.
    pub fn mark(&self, now: &mut File) {
        fn contents(file: &File) -> impl PartialEq {
            (file.kind, file.size, &file.sha256, &file.extents, &file.link_target)
        }
        let then = self.0.get(&place_of(now)).filter(|then| !then.is_own);
        now.inherited = then.is_some_and(|then| contents(then) == contents(now));
    }
}
