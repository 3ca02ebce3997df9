//! The caller's side of the Blobs service. Each call takes up where a broken one left off.

use crate::{
    BlobStore, Folder, MAX_MANIFEST_BYTES, MAX_MANIFEST_FILES, Origin, Skipped, Source, blob_of,
    blob_of_bytes,
    blob_store::{decode_manifest, too_many_files},
    read_pieces,
    tree::{is_in_place, lay_out},
};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use prost::Message;
use ranq_proto::{
    Connection,
    v1::{
        Blob, BlobRange, DownloadRequest, File, FindMissingRequest, Manifest, Piece, UploadRequest,
    },
};
use std::{collections::BTreeMap, io, pin::pin, sync::Arc};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Response, Status};

/// Within the folder that is downloaded to. Files wait there under their digests.
pub const STAGING: &str = ".ranq-partial";
pub const BLOBS_PER_CALL: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("{}", ranq_proto::describe(.0))]
    Scheduler(Status),
    #[error(transparent)]
    Local(#[from] io::Error),
}

impl From<Status> for TransferError {
    fn from(status: Status) -> Self {
        Self::Scheduler(status)
    }
}

impl TransferError {
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Scheduler(status) => ranq_proto::is_transient(status),
            Self::Local(error) => error.kind() == io::ErrorKind::ResourceBusy,
        }
    }

    /// The receiver has dropped what it had of the file, so a second try starts it afresh.
    pub fn is_bad_checksum(&self) -> bool {
        match self {
            Self::Scheduler(status) => status.code() == Code::DataLoss,
            Self::Local(error) => error.kind() == io::ErrorKind::InvalidData,
        }
    }
}

/// Hears how many bytes a transfer has to move, and then of each step.
pub trait Progress: Send + Sync {
    fn start(&self, _bytes: u64) {}
    fn advance(&self, _bytes: u64) {}
}

impl Progress for () {}

#[derive(Clone)]
pub struct Remote {
    connection: Connection,
    job: u64,
    save_point_of_task: Option<u32>,
    progress: Arc<dyn Progress>,
}

impl Remote {
    /// The store of that job's owner, or with 0 the caller's own.
    pub fn new(connection: Connection, job: u64) -> Self {
        Self { connection, job, save_point_of_task: None, progress: Arc::new(()) }
    }

    pub fn for_save_point_of(self, task: u32) -> Self {
        Self { save_point_of_task: Some(task), ..self }
    }

    pub fn with_progress(self, progress: Arc<dyn Progress>) -> Self {
        Self { progress, ..self }
    }

    /// Sends what the scheduler lacks of the files, and returns the name of their manifest.
    pub async fn upload_tree(
        &self,
        manifest: &Manifest,
        sources: &[Source],
    ) -> Result<Blob, TransferError> {
        let encoded = manifest.encode_to_vec();
        let blob = blob_of_bytes(&encoded);
        if blob.size > MAX_MANIFEST_BYTES || manifest.files.len() > MAX_MANIFEST_FILES {
            return Err(too_many_files().into());
        }
        let listing =
            Source { blob: blob.clone(), origin: Origin::Memory(encoded.into()), offset: 0 };
        let missing = self.find_missing(sources, &listing).await?;
        self.progress.start(
            missing.iter().map(|source| source.blob.size.saturating_sub(source.offset)).sum(),
        );
        if !missing.is_empty() {
            self.upload(missing).await?;
        }
        Ok(blob)
    }

    async fn find_missing(
        &self,
        sources: &[Source],
        listing: &Source,
    ) -> Result<Vec<Source>, Status> {
        let by_digest: BTreeMap<_, _> = sources
            .iter()
            .chain([listing])
            .map(|source| (source.blob.sha256.as_str(), source))
            .collect();
        let blobs: Vec<_> = by_digest.values().map(|source| source.blob.clone()).collect();
        let mut missing = Vec::new();
        for page in blobs.chunks(BLOBS_PER_CALL) {
            let Self { job, save_point_of_task, .. } = *self;
            let request = FindMissingRequest { job, blobs: page.to_vec(), save_point_of_task };
            for range in self.connection.blobs().find_missing(request).await?.into_inner().missing {
                if let Some(&source) = by_digest.get(range.blob.unwrap_or_default().sha256.as_str())
                {
                    missing.push(Source { offset: range.offset, ..source.clone() });
                }
            }
        }
        Ok(missing)
    }

    async fn upload(&self, sources: Vec<Source>) -> Result<(), TransferError> {
        let (sender, requests) = mpsc::channel(1);
        let read = async move {
            let mut batches = pin!(read_pieces(sources));
            while let Some(pieces) = batches.try_next().await? {
                self.progress.advance(bytes_in(&pieces));
                // The call has ended, and will say why.
                if sender.send(UploadRequest { job: self.job, pieces }).await.is_err() {
                    break;
                }
            }
            Ok::<_, TransferError>(())
        };
        let mut client = self.connection.blobs();
        let send = async { Ok(client.upload(ReceiverStream::new(requests)).await?) };
        tokio::try_join!(read, send).map(drop)
    }

    pub async fn download_manifest(&self, blob: &Blob) -> Result<Manifest, TransferError> {
        let ranges = vec![BlobRange { blob: Some(blob.clone()), offset: 0 }];
        let request = DownloadRequest { job: self.job, ranges };
        let mut batches = self.connection.blobs().download(request).await?.into_inner();
        let mut bytes = Vec::new();
        while let Some(batch) =
            batches.message().await?.filter(|_| bytes.len() as u64 <= MAX_MANIFEST_BYTES)
        {
            batch.pieces.iter().for_each(|piece| bytes.extend_from_slice(&piece.data));
        }
        Ok(decode_manifest(blob, &bytes)?)
    }

    /// Lays files out beneath `root` in `folder`, and returns those that could not be.
    pub async fn download_tree(
        &self,
        files: Vec<File>,
        folder: &Folder,
        root: &'static str,
    ) -> Result<Vec<Skipped>, TransferError> {
        let staging = BlobStore::staging(folder.clone(), STAGING);
        let still_wanted = move |dir: &_| {
            Ok(files.into_iter().filter(|file| !is_in_place(dir, root, file)).collect())
        };
        let files: Vec<File> = folder.run(still_wanted).await?;
        self.stage(files.iter().filter_map(blob_of).collect(), &staging).await?;
        Ok(folder.run(move |dir| Ok(lay_out(dir, root, &staging, &files))).await?)
    }

    /// Downloads what the store lacks of these.
    async fn stage(&self, mut blobs: Vec<Blob>, staging: &BlobStore) -> Result<(), TransferError> {
        blobs.sort_by(|a, b| a.sha256.cmp(&b.sha256));
        blobs.dedup();
        let missing = staging.missing(blobs).await?;
        let left =
            |range: &BlobRange| range.blob.as_ref().map_or(0, |blob| blob.size - range.offset);
        self.progress.start(missing.iter().map(left).sum());
        // The next batch is put together while the last is hashed and written.
        let (sender, batches) = mpsc::channel(1);
        let fetch = async move {
            let mut downloads = pin!(self.download(&missing));
            while let Ok(room) = sender.reserve().await
                && let Some(batch) = downloads.next().await
            {
                room.send(batch.inspect(|pieces| self.progress.advance(bytes_in(pieces))));
            }
            Ok(())
        };
        tokio::try_join!(fetch, staging.receive(ReceiverStream::new(batches))).map(drop)
    }

    /// In the order given. It makes no call until it is polled.
    pub fn download(
        &self,
        ranges: &[BlobRange],
    ) -> impl Stream<Item = Result<Vec<Piece>, TransferError>> + Send + use<> {
        let (connection, job) = (self.connection.clone(), self.job);
        let call = move |ranges| {
            let mut client = connection.blobs();
            async move { client.download(DownloadRequest { job, ranges }).await }
        };
        let pages = Vec::from_iter(ranges.chunks(BLOBS_PER_CALL).map(<[_]>::to_vec));
        let batches = stream::iter(pages).then(call).map_ok(Response::into_inner).try_flatten();
        batches.map_ok(|batch| batch.pieces).map_err(TransferError::from).boxed()
    }
}

fn bytes_in(pieces: &[Piece]) -> u64 {
    pieces.iter().map(|piece| piece.data.len() as u64).sum()
}
