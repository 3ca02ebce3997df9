use super::{Replies, Reply, Services, credential::open, produce, storage_relay::Access};
use crate::core::{
    model::{self, Act, Refusal},
    reactor, view,
};
use ranq_proto::{
    random_hex,
    v1::{self, EventKind, errand::Work, storage_server::Storage},
};
use ranq_spec::{Document, key_settings};
use tonic::{Request, Response, Status, Streaming};

const LONGEST_KEY: usize = 64 << 10;

fn read_definition(request: &v1::AddStorageRequest) -> Result<ranq_spec::Storage, String> {
    // A file's errors quote its line, and this one may hold a password by mistake.
    let first_line =
        |error: ranq_spec::FileError| error.to_string().lines().take(1).collect::<String>();
    let spec = Document::from_bytes("storage_file", request.storage_file.as_bytes())
        .and_then(|file| file.parse_checked(ranq_spec::Storage::check))
        .map_err(first_line)?;
    match &request.key {
        Some(key) if key.len() > LONGEST_KEY => Err("the key is longer than 64 KiB".into()),
        Some(key) => key_settings(&spec.source, key).map(|_| spec),
        None => Ok(spec),
    }
}

#[tonic::async_trait]
impl Storage for Services {
    async fn list_storage(
        &self,
        request: Request<v1::ListStorageRequest>,
    ) -> Reply<v1::ListStorageResponse> {
        self.as_user(request, |core, caller, _| {
            let usable = core.tables().storage.values().filter(|storage| storage.admits(&caller));
            Ok(v1::ListStorageResponse {
                storage: usable.map(|it| view::cluster::storage(it, &caller)).collect(),
            })
        })
        .await
    }

    async fn add_storage(
        &self,
        request: Request<v1::AddStorageRequest>,
    ) -> Reply<v1::NamedStorage> {
        let key =
            request.get_ref().key.as_ref().map(|key| self.settings.vault.seal(key)).transpose()?;
        let revision = random_hex(8)?;
        self.as_admin(request, |core, caller, request| {
            let spec = read_definition(&request).map_err(Refusal::Invalid)?;
            let storage = model::Storage { spec, key, revision };
            let view = view::cluster::storage(&storage, &caller);
            let is_new = !core.tables().storage.contains_key(&view.name);
            reactor::on_add_storage(core, storage)?;
            let what =
                format!("{} storage {}", if is_new { "added" } else { "changed" }, view.name);
            reactor::on_act(core, &caller, Act::new(EventKind::StorageAdded, what));
            Ok(view)
        })
        .await
    }

    async fn remove_storage(
        &self,
        request: Request<v1::RemoveStorageRequest>,
    ) -> Reply<v1::RemoveStorageResponse> {
        self.as_admin(request, |core, caller, request| {
            reactor::on_remove_storage(core, &request.name, &caller)?;
            let what = format!("removed storage {}", request.name);
            reactor::on_act(core, &caller, Act::new(EventKind::StorageRemoved, what));
            Ok(v1::RemoveStorageResponse {})
        })
        .await
    }

    type ListFolderStream = Replies<v1::ListFolderResponse>;

    async fn list_folder(
        &self,
        request: Request<v1::ListFolderRequest>,
    ) -> Reply<Self::ListFolderStream> {
        let (credential, mut request) = open(request);
        let mut relay = self.relay(credential, request.place.take(), Access::Read).await?;
        produce(|sink| async move {
            relay.send(Work::List(request)).await?;
            while let Some(v1::ErrandReply { files, problems, .. }) = relay.reply().await? {
                sink.send(v1::ListFolderResponse { files, problems }).await?;
            }
            Ok(())
        })
    }

    type ReadFilesStream = Replies<v1::ReadFilesResponse>;

    async fn read_files(
        &self,
        request: Request<v1::ReadFilesRequest>,
    ) -> Reply<Self::ReadFilesStream> {
        let (credential, mut request) = open(request);
        let mut relay = self.relay(credential, request.place.take(), Access::Read).await?;
        produce(|sink| async move {
            relay.send(Work::Read(request)).await?;
            while let Some(reply) = relay.reply().await? {
                sink.send(v1::ReadFilesResponse { pieces: reply.pieces }).await?;
            }
            Ok(())
        })
    }

    async fn plan_write(
        &self,
        request: Request<v1::PlanWriteRequest>,
    ) -> Reply<v1::PlanWriteResponse> {
        let (credential, mut request) = open(request);
        let mut relay = self.relay(credential, request.place.take(), Access::Write).await?;
        relay.send(Work::Plan(request)).await?;
        let ranges = relay.reply().await?.unwrap_or_default().ranges;
        Ok(Response::new(v1::PlanWriteResponse { ranges }))
    }

    async fn write_files(
        &self,
        request: Request<Streaming<v1::WriteFilesRequest>>,
    ) -> Reply<v1::WriteFilesResponse> {
        let (credential, mut rest) = open(request);
        let mut first =
            rest.message().await?.ok_or_else(|| Status::invalid_argument("no place is named"))?;
        let mut relay = self.relay(credential, first.place.take(), Access::Write).await?;
        relay.send(Work::Write(first)).await?;
        while let Some(batch) = rest.message().await? {
            relay.send(Work::Write(batch)).await?;
        }
        relay.send(Work::Flush(v1::Done {})).await?;
        let problems = relay.reply().await?.unwrap_or_default().problems;
        Ok(Response::new(v1::WriteFilesResponse { problems }))
    }
}
