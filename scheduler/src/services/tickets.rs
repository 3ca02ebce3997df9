//! Nodes are never dialled. One that is wanted for a stream gets a ticket, and calls back with it.

use super::{Services, gate::Line};
use ranq_proto::{
    random_hex,
    v1::{Errand, ErrandReply, TunnelInput, TunnelReply, question::Topic},
};
use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

type Ends<To, From> = (mpsc::Sender<To>, From);
type Waiting<To, From> = HashMap<String, oneshot::Sender<Ends<To, From>>>;

#[derive(Default)]
pub struct Tickets {
    pub(super) errands: CallBacks<Errand, Streaming<ErrandReply>>,
    pub(super) tunnels: CallBacks<TunnelInput, (Streaming<TunnelReply>, Line)>,
}

/// The questions whose node has yet to call back.
pub struct CallBacks<To, From>(Mutex<Waiting<To, From>>);

impl<To, From> Default for CallBacks<To, From> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<To, From> CallBacks<To, From> {
    fn waiting(&self) -> MutexGuard<'_, Waiting<To, From>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `topic` is given the ticket.
    pub async fn request_call(
        &self,
        services: &Services,
        node: &str,
        topic: impl FnOnce(String) -> Topic,
    ) -> Result<Ends<To, From>, Status> {
        let (ticket, (sender, mut ends)) = (random_hex(16)?, oneshot::channel());
        self.waiting().retain(|_, waiting| !waiting.is_closed());
        self.waiting().insert(ticket.clone(), sender);
        services.ask_node(node.into(), topic(ticket)).await?;
        ends.try_recv().map_err(|_| Status::internal("the node did not call back"))
    }

    /// Returns what is for the node that has called back.
    pub fn redeem(&self, ticket: &str, replies: From) -> Result<ReceiverStream<To>, Status> {
        let (sender, receiver) = mpsc::channel(1);
        let handed = self.waiting().remove(ticket).and_then(|it| it.send((sender, replies)).ok());
        handed.ok_or_else(|| Status::not_found("no one waits for that ticket"))?;
        Ok(ReceiverStream::new(receiver))
    }
}
