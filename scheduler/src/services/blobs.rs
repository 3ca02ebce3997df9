use super::{
    Replies, Reply, Services,
    credential::{Credential, open},
    disk_failed,
    retention::UploadLimit,
};
use crate::{core::model::JobId, data::Owner, state::State, store::TaskKind};
use futures_util::{StreamExt, TryStreamExt, stream};
use ranq_files::{TransferError, read_pieces};
use ranq_proto::v1::{
    BlobRange, DownloadRequest, DownloadResponse, FindMissingRequest, FindMissingResponse,
    UploadRequest, UploadResponse, blobs_server::Blobs,
};
use tonic::{Request, Response, Status, Streaming};

impl Services {
    /// Whose blobs the caller may reach by naming this job. A user names none for a new job's files.
    async fn owner_of(&self, credential: &Credential, job: u64) -> Result<Owner, Status> {
        let (caller, id) = (credential.clone(), JobId(job));
        let look = move |state: &mut State| {
            if !caller.is_node() && job == 0 {
                return Ok((Owner::user(caller.user(state)?.name), true));
            } else if !caller.is_node() {
                return Ok((Owner::of(&*caller.job(state, id)?), true));
            }
            let (node, job) = (state.tables().node(caller.node(state)?)?, state.job(id)?);
            let runs_it = node.live.held.keys().any(|&attempt| JobId::from(attempt) == id);
            let ran_it =
                job.progress.is_none() && job.task(0).is_some_and(|it| it.ran_on(&node.name));
            let mut running = job.tasks.values().filter_map(|task| task.active_attempt());
            let mut is_spare =
                || running.any(|it| it.live.spares.values().any(|it| *it == node.name));
            Ok((Owner::of(&job), runs_it || ran_it || is_spare()))
        };
        let (owner, is_allowed) = self.engine.ask(look).await?;
        if is_allowed {
            return Ok(owner);
        }
        let (node, mut tasks) =
            (credential.node_at_gate()?, self.history.tasks(id, TaskKind::WithLeftFiles));
        while let Some(task) = tasks.try_next().await? {
            if task.ran_on(node) {
                return Ok(owner);
            }
        }
        Err(Status::permission_denied(format!("node {node} has no part in job {id}")))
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
        let claimant = match request.save_point_of_task.filter(|_| credential.is_node()) {
            Some(task) => owner.for_save_point(task, "sending"),
            None => owner.clone(),
        };
        self.data.claims.add(&claimant, &request.blobs).await.map_err(disk_failed)?;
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
        let (save_points, job) = (self.save_points.clone(), JobId(request.job));
        let batches = batches.inspect(move |_| save_points.note_download(job));
        Ok(Response::new(Box::pin(
            batches.map_ok(|pieces| DownloadResponse { pieces }).map_err(disk_failed),
        )))
    }
}
