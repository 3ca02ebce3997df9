//! A step's MPI world as one node sees it, whichever protocol its tasks speak.

use super::{MpiState, Share, TaskEnd};
use crate::supervisor::{
    life::Request,
    remote::{Dialer, Link, fence_frames},
    wire,
};
use prost::Message;
use ranq_proto::v1::Exit;
use std::{cell::RefCell, collections::BTreeMap, io};
use tokio::sync::{Mutex, mpsc};

pub struct World<'a> {
    pub share: &'a Share,
    pub link: &'a Link,
    pub supervisor: &'a Dialer,
    /// The coordinator's answers to fences.
    pub fences: Mutex<mpsc::Receiver<Vec<u8>>>,
    pub states: RefCell<BTreeMap<u32, MpiState>>,
}

impl World<'_> {
    pub async fn join(&self, rank: u32) -> io::Result<()> {
        self.states.borrow_mut().insert(rank, MpiState::Joined);
        self.link.send(wire::JOINED, &rank.to_be_bytes()).await
    }

    pub fn finalize(&self, rank: u32) {
        self.states.borrow_mut().insert(rank, MpiState::Finalized);
    }

    /// Gives this node's data, and returns that of all nodes, one after another.
    pub async fn fence(&self, data: &[u8]) -> io::Result<Vec<u8>> {
        let mut fences = self.fences.lock().await;
        for (tag, piece) in fence_frames(data) {
            self.link.send(tag, piece).await?;
        }
        fences.recv().await.ok_or(io::ErrorKind::BrokenPipe.into())
    }

    pub async fn abort(&self, rank: u32, code: i32) -> io::Result<()> {
        let end = self.end_of(rank, Exit::with_code(code & 0xff));
        if self.share.call.is_none() {
            let detail = end.describe_abort();
            Request::ask(&self.supervisor.requests, |reply| Request::Aborted {
                rank,
                detail,
                reply,
            })
            .await?;
        }
        self.link.send(wire::ABORTED, &end.encode_to_vec()).await
    }

    pub fn end_of(&self, rank: u32, exit: Exit) -> TaskEnd {
        let mpi = self.states.borrow().get(&rank).copied().unwrap_or(MpiState::Outside);
        TaskEnd { rank, exit, mpi: mpi.into(), was_stopped: self.supervisor.is_stopping.get() }
    }
}
