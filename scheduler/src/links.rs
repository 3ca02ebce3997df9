//! The sending ends of the agents' control streams.

use crate::core::model::SessionId;
use ranq_proto::v1::{Answer, Question, ToAgent, answer, question::Topic, to_agent::Body};
use std::collections::HashMap;
use tokio::sync::{mpsc, oneshot};

/// An agent that falls this far behind is dropped, and gets a snapshot when it returns.
const BACKLOG: usize = 16_384;

#[derive(Default)]
pub struct Links(HashMap<SessionId, Link>);

struct Link {
    /// Even an idle channel keeps room for 64 items, so they are boxed.
    sender: mpsc::Sender<Box<ToAgent>>,
    sequence: u64,
    /// By the sequence number of the question.
    awaited: HashMap<u64, oneshot::Sender<answer::Result>>,
    _open: oneshot::Sender<()>,
}

pub struct Opened {
    pub messages: mpsc::Receiver<Box<ToAgent>>,
    /// Resolves when the link is closed from this side.
    pub closed: oneshot::Receiver<()>,
}

impl Links {
    pub fn open(&mut self, session: SessionId) -> Opened {
        let (sender, messages) = mpsc::channel(BACKLOG);
        let (_open, closed) = oneshot::channel();
        self.0.insert(session, Link { sender, sequence: 0, awaited: HashMap::new(), _open });
        Opened { messages, closed }
    }

    pub fn close(&mut self, session: SessionId) {
        self.0.remove(&session);
    }

    pub fn send(&mut self, session: SessionId, body: Body) {
        let Some(link) = self.0.get_mut(&session) else { return };
        link.sequence += 1;
        let message = ToAgent { sequence: link.sequence, body: Some(body) };
        if link.sender.try_send(message.into()).is_err() {
            self.close(session);
        }
    }

    /// The receiver fails if the link closes first.
    pub fn ask(&mut self, session: SessionId, topic: Topic) -> oneshot::Receiver<answer::Result> {
        let (reply, answer) = oneshot::channel();
        if let Some(link) = self.0.get_mut(&session) {
            let id = link.sequence + 1;
            link.awaited.retain(|_, reply| !reply.is_closed());
            link.awaited.insert(id, reply);
            self.send(session, Body::Question(Question { id, topic: Some(topic) }.into()));
        }
        answer
    }

    pub fn answered(&mut self, session: SessionId, answer: Answer) {
        let reply = self.0.get_mut(&session).and_then(|link| link.awaited.remove(&answer.id));
        if let (Some(reply), Some(result)) = (reply, answer.result) {
            let _ = reply.send(result);
        }
    }
}
