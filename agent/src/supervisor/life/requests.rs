//! What the launch socket and the other nodes ask of the supervisor.

use super::{Child, Life};
use crate::{
    process::Process,
    supervisor::{environment::Variables, launch::Route, remote::Session, wire},
};
use ranq_proto::v1::Exit;
use std::{ffi::OsString, io};
use tokio::sync::{mpsc, oneshot};

/// Served only while the job may start processes.
pub enum Request {
    Route {
        host: String,
        command: Vec<u8>,
        variables: Variables,
        reply: oneshot::Sender<Option<Route>>,
    },
    Exec {
        command: OsString,
        variables: Variables,
        reply: oneshot::Sender<io::Result<Session>>,
    },
    Rank {
        rank: u32,
        wrapper: Process,
        reply: oneshot::Sender<io::Result<(u8, Vec<u8>)>>,
    },
}

impl Request {
    pub async fn ask<T>(
        requests: &mpsc::Sender<Self>,
        request: impl FnOnce(oneshot::Sender<T>) -> Self,
    ) -> io::Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = requests.send(request(reply)).await;
        answer.await.map_err(|_| io::Error::other("the job is ending"))
    }
}

pub struct RankEnded {
    pub rank: u32,
    pub exit: Option<Exit>,
    pub by_launcher: bool,
    /// Lets the wrapper exit, which mpirun then sees.
    pub release: oneshot::Sender<()>,
}

impl Life {
    pub(super) fn takes_requests(&self) -> bool {
        self.lifecycle.has_launched() && self.lifecycle.is_at_work()
    }

    pub(super) fn serve(&mut self, request: Request) {
        match request {
            Request::Route { host, command, variables, reply } => {
                drop(reply.send(self.launcher.route(&host, &command, variables)))
            }
            Request::Exec { command, variables, reply } => {
                let started = self.launcher.start_session(command, variables).map(
                    |(pid, exited, session)| {
                        self.started(Ok(pid), Child::Session(exited));
                        session
                    },
                );
                let _ = reply.send(started);
            }
            // A rank that comes this late is not started.
            Request::Rank { .. } if self.stopping.is_some() => {}
            Request::Rank { rank, wrapper, reply } => {
                let answer = self.launcher.admit_rank(rank, wrapper);
                if matches!(answer, Ok((wire::START, _))) {
                    self.wrappers.insert(rank, wrapper);
                }
                let _ = reply.send(answer);
            }
        }
    }
}
