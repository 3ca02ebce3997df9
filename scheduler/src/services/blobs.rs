use super::{
    Replies, Reply, Services,
    credential::{Credential, open},
    disk_failed,
    retention::Room,
};
use crate::core::JobId;
use futures_util::{StreamExt, TryStreamExt, stream};
use ranq_files::{TransferError, read_pieces};
use ranq_proto::v1::{
    DownloadRequest, DownloadResponse, FindMissingRequest, FindMissingResponse, UploadRequest,
    UploadResponse, blobs_server::Blobs,
};
use tonic::{Request, Response, Status, Streaming};

impl Services {
    async fn owner_of(
        &self,
        credential: &Credential,
        job: JobId,
    ) -> Result<(String, Option<String>), Status> {
        let credential = credential.clone();
        self.engine.call(move |state| credential.blob_owner(state, job)).await
    }

    async fn room_for(&self, credential: &Credential, owner: &str) -> Result<Room, Status> {
        if credential.is_node() { Ok(Room::UNLIMITED) } else { self.check_quota(owner).await }
    }
}

#[tonic::async_trait]
impl Blobs for Services {
    async fn find_missing(
        &self,
        request: Request<FindMissingRequest>,
    ) -> Reply<FindMissingResponse> {
        let (credential, request) = open(request);
        let (owner, key) = self.owner_of(&credential, request.job).await?;
        let mut room = self.room_for(&credential, &owner).await?;
        if let Some(key) = key {
            self.claims.add(&owner, &key, &request.blobs).await.map_err(disk_failed)?;
        }
        let missing = self.data.blobs(&owner).missing(request.blobs).await.map_err(disk_failed)?;
        // So that the refusal comes before the upload, and not hours into it.
        for range in &missing {
            room.take(range.blob.as_ref().map_or(0, |blob| blob.size - range.offset))?;
        }
        Ok(Response::new(FindMissingResponse { missing }))
    }

    async fn upload(&self, request: Request<Streaming<UploadRequest>>) -> Reply<UploadResponse> {
        let (credential, mut rest) = open(request);
        let first = rest.message().await?.unwrap_or_default();
        let (owner, _) = self.owner_of(&credential, first.job).await?;
        let mut room = self.room_for(&credential, &owner).await?;
        let batches = stream::iter([Ok(first)]).chain(rest).map(move |batch| {
            let pieces = batch?.pieces;
            room.take(pieces.iter().map(|piece| piece.data.len() as u64).sum())?;
            Ok(pieces)
        });
        match self.data.blobs(&owner).receive(batches).await {
            Ok(()) => Ok(Response::new(UploadResponse {})),
            Err(TransferError::Local(error)) => Err(disk_failed(error)),
            Err(TransferError::Scheduler(status)) => Err(status),
        }
    }

    type DownloadStream = Replies<DownloadResponse>;

    async fn download(&self, request: Request<DownloadRequest>) -> Reply<Self::DownloadStream> {
        let (credential, request) = open(request);
        let store = self.data.blobs(&self.owner_of(&credential, request.job).await?.0);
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
