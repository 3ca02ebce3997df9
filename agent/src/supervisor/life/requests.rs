//! What the launch socket and the other nodes ask of the supervisor.

use super::{Child, Life};
use crate::{
    cause::Cause,
    process::Process,
    supervisor::{
        environment::Variables,
        launch::Route,
        programs::Unstarted,
        session::Session,
        step::{Call, Share, Welcome, pmix},
        wire,
    },
};
use ranq_proto::v1::Exit;
use std::{ffi::OsString, io, net::SocketAddr, rc::Rc};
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
    Address {
        node: usize,
        reply: oneshot::Sender<Option<(String, SocketAddr)>>,
    },
    Call {
        payload: Vec<u8>,
        reply: oneshot::Sender<Call>,
    },
    Share {
        share: Rc<Share>,
        reply: oneshot::Sender<io::Result<Option<pmix::Plan>>>,
    },
    Tasks {
        share: Rc<Share>,
        welcomes: Vec<Welcome>,
        reply: oneshot::Sender<Vec<Result<Session, Unstarted>>>,
    },
    /// One of the job's own ranks is about to exit, for this reason.
    Aborted {
        rank: u32,
        detail: String,
        reply: oneshot::Sender<()>,
    },
    Fail(Cause),
    /// The job's ranks have run as a step, or could not.
    RanksOver(io::Result<bool>),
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
                let started =
                    self.launcher.start_session(command, variables).map(|(session, exited)| {
                        self.started(Ok(session.pid), Child::Session(exited));
                        session
                    });
                let _ = reply.send(started);
            }
            Request::Address { node, reply } => drop(reply.send(self.launcher.address_of(node))),
            Request::Call { payload, reply } => drop(reply.send(self.launcher.read_call(&payload))),
            Request::Share { share, reply } => drop(reply.send(self.launcher.open_share(&share))),
            Request::Aborted { rank, detail, reply } => {
                self.aborts.insert(rank, detail);
                let _ = reply.send(());
            }
            Request::Fail(cause) => self.fail(cause),
            Request::RanksOver(ran) => {
                self.leads_ranks = false;
                match ran {
                    Ok(false) if self.stopping.is_none() => self.start_mpirun(),
                    Ok(_) => {}
                    Err(error) => self
                        .fail(Cause::Launcher { exit: None, detail: format!("failed: {error}") }),
                }
            }
            // A rank that comes this late is not started.
            Request::Tasks { share, .. } if self.stopping.is_some() && share.call.is_none() => {}
            Request::Tasks { share, welcomes, reply } => {
                drop(reply.send(self.start_tasks(&share, welcomes)))
            }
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

    fn start_tasks(
        &mut self,
        share: &Share,
        welcomes: Vec<Welcome>,
    ) -> Vec<Result<Session, Unstarted>> {
        let (ranks, are_own) = (share.ranks(), share.call.is_none());
        let started = match are_own {
            true => (ranks.iter().zip(welcomes))
                .map(|(&rank, welcome)| {
                    Ok(Session::of(self.launcher.start_rank(rank, welcome)?, None))
                })
                .collect(),
            false => self.launcher.start_tasks(share, welcomes),
        };
        let adopt = |(rank, started): (u32, Result<(Session, _), Unstarted>)| match started {
            Ok((session, exited)) => {
                self.started(Ok(session.pid), Child::Task(exited, are_own.then_some(rank)));
                Ok(session)
            }
            Err(unstarted) if are_own => {
                self.started(Err(unstarted.clone()), Child::Rank(rank));
                Err(unstarted)
            }
            Err(unstarted) => Err(unstarted),
        };
        ranks.into_iter().zip(started).map(adopt).collect()
    }
}
