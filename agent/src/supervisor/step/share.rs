//! Runs one node's tasks of a step, for its coordinator.

use super::{Share, Welcome, World, pmi, pmix};
use crate::{
    process::{Family, Process},
    supervisor::{
        life::Request,
        programs::Unstarted,
        remote::{Dialer, Link, Stream, receive, send},
        session::{self, Session},
        wire,
    },
};
use futures_util::future::try_join_all;
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use prost::Message;
use ranq_proto::v1::Exit;
use std::{cell::RefCell, collections::BTreeMap, io, pin::pin, rc::Rc, time::Duration};
use tokio::{
    sync::{Notify, mpsc},
    time::{sleep, timeout},
};

/// After a task's end, for the likes of `> >(tee log)` to finish writing.
const LINGER: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(20);

/// The tasks that are the step's to signal, and that do not outlive it. Each has the processes that
/// were beneath it when it was last signalled, since those may have left its group.
#[derive(Default)]
struct Running(RefCell<BTreeMap<Pid, Vec<Process>>>);

impl Running {
    fn signal(&self, signal: Signal) {
        let mut tasks = self.0.borrow_mut();
        if tasks.is_empty() {
            return;
        }
        let family = Family::now();
        for (task, known) in tasks.iter_mut() {
            known.retain(|process| process.is_alive() && process.pid != task.as_raw());
            known.extend(Process::find(task.as_raw()));
            *known = family.with_descendants(std::mem::take(known));
            known.iter().for_each(|process| process.signal(signal));
            if signal == Signal::SIGKILL {
                let _ = killpg(*task, signal);
            }
        }
    }

    /// Whether a task that has ended was told to, and has left a program that may be saving its work.
    fn is_winding_down(&self, task: Pid, is_job_stopping: bool) -> bool {
        self.0.borrow().get(&task).is_some_and(|known| {
            known.iter().any(|process| process.is_alive())
                || ((is_job_stopping || !known.is_empty()) && killpg(task, None).is_ok())
        })
    }

    /// What it has left goes with it.
    fn end(&self, task: Pid) {
        if let Some(known) = self.0.borrow_mut().remove(&task) {
            known.into_iter().for_each(|process| process.signal(Signal::SIGKILL));
            let _ = killpg(task, Signal::SIGKILL);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}

pub async fn run(mut stream: Stream, share: Share, supervisor: &Dialer) -> io::Result<()> {
    let requests = &supervisor.requests;
    let (share, running) = (Rc::new(share), Running::default());
    let (pmix, mut welcomes) = match prepare(&share, requests).await {
        Ok(prepared) => prepared,
        Err(error) => return send(&mut stream, wire::REFUSED, error.to_string().as_bytes()).await,
    };
    let (ranks, has_mpi) = (share.ranks(), !share.world.is_empty());
    let sockets = if has_mpi { pmi::open(&share, &mut welcomes)? } else { Vec::new() };
    send(&mut stream, wire::ACCEPTED, &[]).await?;
    receive(&mut stream).await?;
    let started = |reply| Request::Tasks { share: share.clone(), welcomes, reply };
    let mut sessions = Request::ask(requests, started).await?;

    let mut stdin = Vec::new();
    for (rank, session) in ranks.iter().zip(&mut sessions) {
        if let Ok(Session { pid, streams: Some(streams), .. }) = session {
            running.0.borrow_mut().insert(*pid, Vec::new());
            let gets_input = (share.stdin_from..share.stdin_to).contains(rank);
            stdin.extend(streams.stdin.take().filter(|_| gets_input));
        }
    }
    let ((reader, link), (fenced, fences)) = (Link::split(stream), mpsc::channel(1));
    let world = World {
        share: &share,
        link: &link,
        supervisor,
        fences: fences.into(),
        states: <_>::default(),
    };
    let hear = |(tag, payload): (u8, Vec<u8>)| match (tag, &payload[..]) {
        (wire::SIGNAL, &[number]) => {
            Signal::try_from(i32::from(number)).into_iter().for_each(|it| running.signal(it))
        }
        (wire::FENCE, _) => drop(fenced.try_send(payload)),
        _ => {}
    };
    let tasks =
        ranks.iter().zip(sessions).map(|(&rank, task)| follow(rank, task, &running, &world));
    let serve_pmix = async {
        match pmix {
            Some(host) => host.serve(&world).await,
            None => Ok(()),
        }
    };
    tokio::try_join!(
        session::listen(reader, stdin, &link, Some(&share), hear),
        pmi::serve(sockets, &world),
        serve_pmix,
        try_join_all(tasks)
    )
    .map(drop)
}

async fn prepare(
    share: &Rc<Share>,
    requests: &mpsc::Sender<Request>,
) -> io::Result<(Option<pmix::Host>, Vec<Welcome>)> {
    let plan = Request::ask(requests, |reply| Request::Share { share: share.clone(), reply });
    let mut welcomes = Vec::from_iter(share.ranks().iter().map(|_| Welcome::default()));
    let host = match plan.await?? {
        Some(plan) => plan.start(&mut welcomes).await?,
        None => None,
    };
    Ok((host, welcomes))
}

async fn follow(
    rank: u32,
    task: Result<Session, Unstarted>,
    running: &Running,
    world: &World<'_>,
) -> io::Result<()> {
    let exit = match task {
        Ok(session) => relay(rank, session, running, world).await?,
        Err(Unstarted { exit, detail }) => {
            world
                .link
                .send(wire::STDERR, format!("ranq: task {rank} {detail}\n").as_bytes())
                .await?;
            exit
        }
    };
    world.link.send(wire::TASK_ENDED, &world.end_of(rank, exit).encode_to_vec()).await
}

async fn relay(
    rank: u32,
    Session { pid, streams, exit }: Session,
    running: &Running,
    World { share, link, supervisor, .. }: &World<'_>,
) -> io::Result<Exit> {
    let (size, over) = (share.layout.size(), Notify::new());
    let label = match share.is_labelled {
        true => Some(format!("{rank:width$}: ", width = (size - 1).to_string().len())),
        false => (size > 1).then(String::new),
    };
    let mut output = pin!(session::forward(streams, label.as_deref(), link, || over.notified()));
    let ending = async {
        let ended = exit.await.map_err(io::Error::other)?;
        // A shell dies of the signal at once, and the program beneath it still has its grace.
        let winding_down = async {
            while running.is_winding_down(pid, supervisor.is_stopping.get()) {
                sleep(POLL).await;
            }
        };
        let _ = timeout(Duration::from_millis(share.grace_ms), winding_down).await;
        io::Result::Ok(ended)
    };
    let mut ending = pin!(ending);
    let (ended, has_drained) = tokio::select! {
        biased;
        drained = &mut output => (drained.and(ending.await)?, true),
        ended = &mut ending => (ended?, false),
    };
    let has_drained = has_drained || timeout(LINGER, &mut output).await.is_ok();
    running.end(pid);
    if !has_drained {
        over.notify_waiters();
        output.await?;
    }
    Ok(ended)
}
