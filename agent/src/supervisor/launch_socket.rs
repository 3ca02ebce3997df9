//! Serves the helper: the stand-in for ssh, `ranq-step`, and the wrappers of MPI ranks.

use super::{
    environment::Variables,
    launch::Route,
    life::{RankEnded, Request},
    remote::{Stream, receive, send},
    step::Steps,
    wire,
};
use crate::process::Process;
use cap_std::fs::Dir;
use prost::Message;
use ranq_proto::{Token, v1::Exit};
use std::{cell::RefCell, io, os::fd::AsRawFd, rc::Rc, time::Duration};
use tokio::{
    net::{UnixListener, UnixStream},
    sync::{mpsc, oneshot},
    task::spawn_local,
};

#[derive(Clone)]
pub struct Server {
    pub steps: Rc<Steps>,
    pub is_first_node: bool,
    pub token: Rc<RefCell<Option<Token>>>,
    pub endings: mpsc::Sender<RankEnded>,
}

impl Server {
    pub fn start(self, job_dir: &Dir) -> io::Result<()> {
        let listener =
            UnixListener::bind(format!("/proc/self/fd/{}/{}", job_dir.as_raw_fd(), wire::SOCKET))?;
        spawn_local(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(spawn_local(self.clone().serve(stream))),
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(())
    }

    fn token(&self) -> Option<String> {
        self.token.borrow().as_ref().map(Token::to_string)
    }

    async fn serve(self, mut stream: UnixStream) -> io::Result<()> {
        let caller = stream.peer_cred()?;
        let (tag, payload) = receive(&mut stream).await?;
        // The folder's mode already keeps others out, unless the job has loosened it.
        let served = match tag {
            _ if caller.uid() != nix::unistd::geteuid().as_raw() => {
                Err(io::Error::other("this socket is another account's"))
            }
            wire::EXEC => self.exec(&mut stream, &payload).await,
            wire::STEP => {
                match Request::ask(self.requests(), |reply| Request::Call { payload, reply }).await
                {
                    Ok(call) if self.is_first_node => {
                        return self.steps.serve(Box::new(stream), call).await;
                    }
                    Ok(call) => {
                        self.pass_on(&mut stream, 0, wire::CALL, &call.encode_to_vec()).await
                    }
                    Err(error) => Err(error),
                }
            }
            wire::TOKEN => match self.token() {
                Some(token) => send(&mut stream, wire::TOKEN, token.as_bytes()).await,
                None => Err(io::Error::other("the scheduler has given this job no login")),
            },
            wire::RANK => {
                self.rank(&mut stream, &payload, caller.pid().and_then(Process::find)).await
            }
            _ => Err(io::Error::other("the supervisor does not know this request")),
        };
        match served {
            Ok(()) => Ok(()),
            Err(error) => send(&mut stream, wire::REFUSED, error.to_string().as_bytes()).await,
        }
    }

    async fn exec(&self, stream: &mut UnixStream, exec: &[u8]) -> io::Result<()> {
        let mut items = wire::split(exec);
        let host = String::from_utf8_lossy(items.next().unwrap_or_default()).into_owned();
        let (command, variables) =
            (items.next().unwrap_or_default().to_vec(), Variables::parse(items));
        let route = Request::ask(self.requests(), |reply| Request::Route {
            host: host.clone(),
            command,
            variables,
            reply,
        });
        match route.await? {
            Some(Route { node, exec }) => self.pass_on(stream, node, wire::EXEC, &exec).await,
            None => send(stream, wire::UNKNOWN_HOST, &[]).await,
        }
    }

    async fn pass_on(
        &self,
        caller: &mut UnixStream,
        node: usize,
        tag: u8,
        payload: &[u8],
    ) -> io::Result<()> {
        let mut peer: Stream = self.steps.dialer.open(node, tag, payload).await?;
        let _ = tokio::io::copy_bidirectional(caller, &mut peer).await;
        Ok(())
    }

    fn requests(&self) -> &mpsc::Sender<Request> {
        &self.steps.dialer.requests
    }

    async fn rank(
        &self,
        stream: &mut UnixStream,
        rank: &[u8],
        wrapper: Option<Process>,
    ) -> io::Result<()> {
        let rank = String::from_utf8_lossy(rank).parse().map_err(io::Error::other)?;
        let wrapper =
            wrapper.ok_or_else(|| io::Error::other("the rank's process cannot be seen"))?;
        let (tag, payload) =
            Request::ask(self.requests(), |reply| Request::Rank { rank, wrapper, reply }).await??;
        let sent = send(stream, tag, &payload).await;
        if tag != wire::START {
            return sent;
        }
        let (exit, by_launcher) =
            match receive(stream).await.as_ref().map(|(tag, exit)| (*tag, &exit[..])) {
                Ok((wire::EXITED, &[code, signal, told_to_stop, ..])) => {
                    let exit = if signal == 0 {
                        Exit::with_code(code.into())
                    } else {
                        Exit::by_signal(signal.into())
                    };
                    (Some(exit), told_to_stop == 1)
                }
                _ => (None, true),
            };
        let (release, released) = oneshot::channel();
        let _ = self.endings.send(RankEnded { rank, exit, by_launcher, release }).await;
        match released.await {
            Ok(()) => send(stream, wire::ACCEPTED, &[]).await,
            Err(_) => receive(stream).await.map(drop),
        }
    }
}
