use super::{
    Replies, Reply, Services,
    credential::{Credential, open},
    disk_failed,
    retention::UploadLimit,
};
use crate::{core::JobId, data::Owner};
use futures_util::{StreamExt, TryStreamExt, stream};
use ranq_files::{TransferError, read_pieces};
use ranq_proto::v1::{
    BlobRange, DownloadRequest, DownloadResponse, FindMissingRequest, FindMissingResponse,
    UploadRequest, UploadResponse, blobs_server::Blobs,
};
use tonic::{Request, Response, Status, Streaming};

impl Services {
    async fn owner_of(&self, credential: &Credential, job: JobId) -> Result<Owner, Status> {
        let credential = credential.clone();
        self.engine.call(move |state| credential.blob_owner(state, job)).await
    }

    async fn limit_for(&self, credential: &Credential, user: &str) -> Result<UploadLimit, Status> {
        if credential.is_node() { Ok(UploadLimit::NONE) } else { self.check_quota(user).await }
    }
}

#[tonic::async_trait]
impl Blobs for Services {
    async fn find_missing(
        &self,
        request: Request<FindMissingRequest>,
    ) -> Reply<FindMissingResponse> {
        let (credential, request) = open(request);
        let owner = self.owner_of(&credential, request.job).await?;
        let limit = self.limit_for(&credential, &owner.user).await?;
        // So that a refusal comes before the upload, and not hours into it.
        let check = async |missing: &[BlobRange]| {
            let left = |it: &BlobRange| it.blob.as_ref().map_or(0, |blob| blob.size - it.offset);
            let bytes = missing.iter().map(left).fold(0, u64::saturating_add);
            limit.clone().take(bytes)?;
            self.data.room.check(&owner, bytes).await.map_err(disk_failed)
        };
        let (blobs, user) = (&self.data.blobs, &owner.user);
        self.data.claims.add(&owner, &request.blobs).await.map_err(disk_failed)?;
        // A node that waits for room asks again and again, so this comes before any blob is read.
        check(&blobs.reader(user).missing(request.blobs.clone()).await.map_err(disk_failed)?)
            .await?;
        let missing = blobs.missing_or_damaged(user, request.blobs).await.map_err(disk_failed)?;
        Ok(Response::new(FindMissingResponse { missing }))
    }

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> Reply<UploadResponse> {
        let (credential, mut rest) = open(request);
        let first = rest.message().await?.unwrap_or_default();
        let owner = self.owner_of(&credential, first.job).await?;
        let mut limit = self.limit_for(&credential, &owner.user).await?;
        let batches = stream::iter([Ok(first)]).chain(rest).map(move |batch| {
            let pieces = batch?.pieces;
            limit.take(pieces.iter().map(|piece| piece.data.len() as u64).sum())?;
            Ok(pieces)
        });
        match self.data.blobs.writer(&owner).receive(batches).await {
            Ok(()) => Ok(Response::new(UploadResponse {})),
            Err(TransferError::Local(error)) => Err(disk_failed(error)),
            Err(TransferError::Scheduler(status)) => Err(status),
        }
    }

    type DownloadStream = Replies<DownloadResponse>;

    async fn download(&self, request: Request<DownloadRequest>) -> Reply<Self::DownloadStream> {
        let (credential, request) = open(request);
        let store = self.data.blobs.reader(&self.owner_of(&credential, request.job).await?.user);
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
