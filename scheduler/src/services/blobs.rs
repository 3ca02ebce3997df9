use super::{
    Replies, Reply, Services,
    credential::{Credential, open},
    disk_failed,
};
use crate::core::JobId;
use futures_util::{StreamExt, TryStreamExt, stream};
use ranq_files::{BlobStore, TransferError, read_pieces};
use ranq_proto::v1::{
    DownloadRequest, DownloadResponse, FindMissingRequest, FindMissingResponse, UploadRequest,
    UploadResponse, blobs_server::Blobs,
};
use tonic::{Request, Response, Status, Streaming};

impl Services {
    async fn blobs_for(&self, credential: Credential, job: JobId) -> Result<BlobStore, Status> {
        let (owner, _) = self.engine.call(move |state| credential.blob_owner(state, job)).await?;
        Ok(self.data.blobs(&owner))
    }
}

#[tonic::async_trait]
impl Blobs for Services {
    async fn find_missing(
        &self,
        request: Request<FindMissingRequest>,
    ) -> Reply<FindMissingResponse> {
        let (credential, request) = open(request);
        let (owner, key) =
            self.engine.call(move |state| credential.blob_owner(state, request.job)).await?;
        match key {
            Some(key) => {
                self.claims.add(&owner, &key, &request.blobs).await.map_err(disk_failed)?
            }
            None => self.check_quota(&owner).await?,
        }
        let missing = self.data.blobs(&owner).missing(request.blobs).await.map_err(disk_failed)?;
        Ok(Response::new(FindMissingResponse { missing }))
    }

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> Reply<UploadResponse> {
        let (credential, mut rest) = open(request);
        let first = rest.message().await?.unwrap_or_default();
        let store = self.blobs_for(credential, first.job).await?;
        let batches = stream::iter([Ok(first)]).chain(rest).map_ok(|batch| batch.pieces);
        match store.receive(batches.map_err(TransferError::from)).await {
            Ok(()) => Ok(Response::new(UploadResponse {})),
            Err(TransferError::Local(error)) => Err(disk_failed(error)),
            Err(TransferError::Scheduler(status)) => Err(status),
        }
    }

    type DownloadStream = Replies<DownloadResponse>;

    async fn download(&self, request: Request<DownloadRequest>) -> Reply<Self::DownloadStream> {
        let (credential, request) = open(request);
        let store = self.blobs_for(credential, request.job).await?;
        let sources = request
            .ranges
            .into_iter()
            .map(|range| store.source(range.blob.unwrap_or_default(), range.offset));
        let batches = read_pieces(sources.collect::<Result<_, _>>().map_err(disk_failed)?);
        Ok(Response::new(Box::pin(
            batches.map_ok(|pieces| DownloadResponse { pieces }).map_err(disk_failed),
        )))
    }
}
