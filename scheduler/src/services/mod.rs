//! The gRPC services. A call that changes something checks its credential in the same turn of
//! the engine.

mod acts;
mod agents;
mod blobs;
mod cancel;
mod certificates;
mod cluster;
mod control;
mod credential;
mod files;
mod gate;
mod job_inputs;
mod jobs;
mod listing;
mod logs;
mod node_commands;
mod removal;
mod retention;
mod retry;
mod save_points;
mod server;
mod stacks;
mod storage;
mod storage_relay;
mod submit;
mod task_listing;
mod tickets;
mod tunnels;
mod users;
mod watching;

pub use credential::{Credential, open};
pub use gate::Gate;
pub use retention::Retention;
pub use server::serve;

use crate::{
    clock::Clock,
    core::{
        Core,
        model::{Caller, Refusal, Settings},
        reactor,
        view::wait::NO_ROOM,
    },
    data::Data,
    engine::Engine,
    history::History,
    signpost::Signpost,
    watchers::Watchers,
};
use futures_util::{Stream, stream};
use ranq_proto::v1::{answer, question::Topic};
use std::{io, pin::Pin, sync::Arc, time::Duration};
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};

pub type Reply<T> = Result<Response<T>, Status>;
pub type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[derive(Clone)]
pub struct Services {
    pub engine: Engine,
    pub gate: Arc<Gate>,
    pub watchers: Arc<Watchers>,
    pub data: Data,
    pub history: History,
    pub clock: Clock,
    pub settings: Arc<Settings>,
    pub removals: removal::UnderWay,
    pub input_manifests: job_inputs::InputManifests,
    pub retention: Retention,
    pub save_points: Arc<save_points::SavePoints>,
    pub tickets: Arc<tickets::Tickets>,
    pub signpost: Arc<Signpost>,
}

impl Services {
    pub(super) async fn as_user<T: Send + 'static, R: Send + 'static>(
        &self,
        request: Request<T>,
        work: impl FnOnce(&mut Core, Caller, T) -> Result<R, Refusal> + Send + 'static,
    ) -> Reply<R> {
        let (credential, request) = open(request);
        let call = self.engine.call(move |state| {
            let caller = credential.user(state)?;
            Ok(work(&mut state.core, caller, request)?)
        });
        call.await.map(Response::new)
    }

    pub(super) async fn as_admin<T: Send + 'static, R: Send + 'static>(
        &self,
        request: Request<T>,
        work: impl FnOnce(&mut Core, Caller, T) -> Result<R, Refusal> + Send + 'static,
    ) -> Reply<R> {
        self.as_user(request, |core, caller, request| {
            caller.require_admin().and_then(|()| work(core, caller, request))
        })
        .await
    }

    async fn ask_node(&self, node: String, topic: Topic) -> Result<answer::Result, Status> {
        let away = Status::failed_precondition(format!(
            "node {node} is out of reach; try again when it is back"
        ));
        let name = node.clone();
        let ask = self.engine.call(move |state| {
            let session = state.tables().node(&name)?.session();
            if session.is_none()
                && reactor::on_transfer_wanted(&mut state.core, Some(&name), "", None).is_some()
            {
                return Err(Status::failed_precondition(format!(
                    "node {name} is being switched on for this; try again when it is ready"
                )));
            }
            Ok(session.map(|session| state.links.ask(session, topic)))
        });
        match ask.await?.ok_or(away.clone())?.await.map_err(|_| away)? {
            answer::Result::Error(why) => {
                Err(Status::failed_precondition(format!("node {node}: {why}")))
            }
            result => Ok(result),
        }
    }
}

fn list<T: Send + 'static>(items: Vec<T>) -> Reply<Replies<T>> {
    Ok(Response::new(Box::pin(stream::iter(items.into_iter().map(Ok)))))
}

struct Sink<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Sink<T> {
    /// Waits for a slow reader, so that it holds one message and no more.
    async fn send(&self, item: T) -> Result<(), Status> {
        self.0.send(Ok(item)).await.map_err(|_| Status::cancelled("the caller has gone"))
    }
}

/// Streams what `produce` sends, and drops it as soon as the caller goes.
fn produce<T, F>(produce: impl FnOnce(Sink<T>) -> F) -> Reply<Replies<T>>
where
    T: Send + 'static,
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(1);
    let producing = produce(Sink(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            result = producing => if let Err(status) = result {
                let _ = sender.send(Err(status)).await;
            }
        }
    });
    Ok(Response::new(Box::pin(tokio_stream::wrappers::ReceiverStream::new(receiver))))
}

fn disk_failed(error: io::Error) -> Status {
    match error.kind() {
        io::ErrorKind::InvalidInput => Status::invalid_argument(error.to_string()),
        io::ErrorKind::InvalidData => Status::data_loss(error.to_string()),
        io::ErrorKind::ResourceBusy => Status::aborted(error.to_string()),
        io::ErrorKind::NotFound => {
            Status::not_found(format!("the scheduler has no such file: {error}"))
        }
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            Status::resource_exhausted(NO_ROOM)
        }
        _ => Status::internal(format!("the scheduler's disk failed: {error}")),
    }
}

/// Keeps a follower of a large job from taking the engine's time, and costs a small one nothing.
async fn rest_after(cost: Duration) {
    if cost > Duration::from_millis(20) {
        tokio::time::sleep((cost * 2).min(Duration::from_secs(1))).await;
    }
}
