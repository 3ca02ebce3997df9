//! Runs a step from the job's first node: finds it room, starts its shares, and joins their
//! output, fences and ends.

use super::{
    Call, Layout, Share, TaskEnd,
    course::Course,
    options::{Mpi, Options, Sharing},
    room::{self, Room},
};
use crate::{
    cause::Cause,
    supervisor::{
        job::Job,
        life::Request,
        remote::{Dialer, FencePieces, Link, Stream, fence_frames, receive},
        wire,
    },
};
use clap::Parser;
use futures_util::future::{join_all, try_join_all};
use nix::sys::signal::Signal;
use prost::Message;
use ranq_proto::Member;
use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ffi::OsString,
    io,
    os::unix::ffi::OsStringExt,
    rc::Rc,
    time::Duration,
};
use tokio::{
    io::ReadHalf,
    sync::{Notify, mpsc},
    time::{Instant, sleep_until},
};

const USAGE_ERROR: u8 = 2;
/// For a task to exit by itself after MPI_Abort.
const ABORT_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Limit,
    Wait,
    Abort,
    Grace,
}

/// What all of a job's steps have in common.
pub struct Steps {
    pub dialer: Dialer,
    members: Vec<Member>,
    grace: Duration,
    granted: Vec<Room>,
    free: RefCell<Vec<Room>>,
    freed: Notify,
    next_id: Cell<u32>,
    running: Cell<u32>,
    /// Of the last step to end, if that failed.
    failure: RefCell<Option<String>>,
}

/// A running step's hold on its nodes.
struct Hold<'a>(&'a Steps, Vec<(u32, Room)>);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let Self(steps, parts) = self;
        for (node, part) in parts {
            steps.free.borrow_mut()[*node as usize].give_back(part);
        }
        steps.running.update(|running| running - 1);
        steps.freed.notify_waiters();
    }
}

/// The nodes of a step, each of which has accepted its share.
pub struct Gang(Vec<Stream>);

/// What a step's caller can be told, and what it has said.
struct Caller<'a> {
    link: &'a Link,
    frames: mpsc::Receiver<(u8, Vec<u8>)>,
}

impl Steps {
    pub fn new(job: &Job, dialer: Dialer) -> Rc<Self> {
        let grants = (0..job.members().len()).map(|node| job.grant_on(node));
        let granted = Vec::from_iter(grants.map(|(cpus, gpus)| Room::new(cpus, gpus)));
        Rc::new(Self {
            dialer,
            members: job.members().into(),
            grace: Duration::from_millis(job.assignment.grace_ms.min(u32::MAX.into())),
            free: granted.clone().into(),
            granted,
            freed: Notify::new(),
            next_id: 0.into(),
            running: 0.into(),
            failure: None.into(),
        })
    }

    pub fn are_running(&self) -> bool {
        self.running.get() > 0
    }

    pub fn last_failure(&self) -> Option<String> {
        self.failure.borrow().clone()
    }

    /// The step ends if its caller goes away.
    pub async fn serve(&self, stream: Stream, call: Call) -> io::Result<()> {
        let ((mut reader, link), (sender, frames)) = (Link::split(stream), mpsc::channel(16));
        let listen = async {
            loop {
                let _ = sender.send(receive(&mut reader).await?).await;
            }
        };
        let answer = async {
            match self.run(call, Caller { link: &link, frames }).await {
                Ok(code) => link.send(wire::EXITED, &[code]).await,
                Err(error) => link.send(wire::REFUSED, error.to_string().as_bytes()).await,
            }
        };
        // It reads on after the answer, since closing with input unread could lose that.
        tokio::select! {
            hung_up = listen => hung_up,
            Err(error) = answer => Err(error),
        }
    }

    async fn run(&self, call: Call, mut caller: Caller<'_>) -> io::Result<u8> {
        let options =
            match Options::try_parse_from(call.args.iter().cloned().map(OsString::from_vec)) {
                Ok(options) => options,
                Err(error) => {
                    let (tag, code) = if error.use_stderr() {
                        (wire::STDERR, USAGE_ERROR)
                    } else {
                        (wire::STDOUT, 0)
                    };
                    return caller
                        .link
                        .send(tag, error.to_string().as_bytes())
                        .await
                        .map(|()| code);
                }
            };
        let layout = options.layout(&self.members).map_err(io::Error::other)?;
        let (parts, _hold) = tokio::select! {
            room = self.wait_for_room(&options, &layout, caller.link) => room?,
            Some((wire::SIGNAL, number)) = caller.frames.recv() => {
                return Ok(number.first().map_or(1, |number| number.wrapping_add(128)));
            }
        };
        let args = options.argv.iter().cloned().map(OsString::into_vec).collect();
        let share = Share {
            call: Some(Call { args, ..call }),
            step: self.next_id.replace(self.next_id.get() + 1),
            world: if options.mpi == Mpi::Auto { world_name()? } else { String::new() },
            is_labelled: options.label,
            stdin_from: options.stdin.start,
            stdin_to: options.stdin.end,
            gpus_per_task: options.gpus_per_task,
            grace_ms: self.grace.as_millis() as u64,
            layout,
            ..Share::default()
        };
        let gang = self.gather(&share, &parts).await?;
        let name = format!("step {} ({})", share.step, options.name());
        let (code, failure) = self.follow(gang, &share.layout, Some((&options, caller))).await?;
        self.failure.replace(failure.map(|failure| format!("in {name}, {failure}")));
        Ok(code)
    }

    async fn wait_for_room(
        &self,
        options: &Options,
        layout: &Layout,
        caller: &Link,
    ) -> io::Result<(Vec<Room>, Hold<'_>)> {
        let mut has_said = false;
        let parts = loop {
            let freed = self.freed.notified();
            let found = room::find(options, layout, &self.granted, &self.free.borrow());
            if let Some(parts) = found.map_err(io::Error::other)? {
                break parts;
            } else if !std::mem::replace(&mut has_said, true) {
                let notice = "ranq: the step waits for others that hold its CPUs or GPUs\n";
                caller.send(wire::STDERR, notice.as_bytes()).await?;
            }
            freed.await;
        };
        let held = layout.nodes.iter().copied().zip(parts.clone());
        let held = Vec::from_iter(held.filter(|_| options.share != Sharing::Overlap));
        held.iter().for_each(|(node, part)| self.free.borrow_mut()[*node as usize].take(part));
        self.running.update(|running| running + 1);
        Ok((parts, Hold(self, held)))
    }

    /// No task starts unless every node can start its own.
    async fn gather(&self, share: &Share, parts: &[Room]) -> io::Result<Gang> {
        let offer = async |(place, &node): (usize, &u32)| {
            let gpus = parts.get(place).map(|part| part.gpus.iter().copied().collect());
            let share =
                Share { place: place as u32, gpus: gpus.unwrap_or_default(), ..share.clone() };
            let mut stream =
                self.dialer.open(node as usize, wire::SHARE, &share.encode_to_vec()).await?;
            match receive(&mut stream).await? {
                (wire::ACCEPTED, _) => Ok(stream),
                (_, why) => Err(io::Error::other(format!(
                    "cannot start on {}: {}",
                    self.members[node as usize].name,
                    String::from_utf8_lossy(&why)
                ))),
            }
        };
        try_join_all(share.layout.nodes.iter().enumerate().map(offer)).await.map(Gang)
    }

    /// Runs the job's own ranks as a step. False if some node cannot, and so none has started.
    pub async fn run_ranks(&self) -> io::Result<bool> {
        let (nodes, counts) = (0..).zip(self.members.iter().map(|member| member.ranks)).unzip();
        let layout = Layout { nodes, counts, is_cyclic: false };
        let share = Share { layout, world: world_name()?, ..Share::default() };
        let Ok(gang) = self.gather(&share, &[]).await else { return Ok(false) };
        self.follow(gang, &share.layout, None).await.map(|_| true)
    }

    /// Returns the exit code, and what went wrong.
    async fn follow(
        &self,
        Gang(streams): Gang,
        layout: &Layout,
        mut called: Option<(&Options, Caller<'_>)>,
    ) -> io::Result<(u8, Option<String>)> {
        let (readers, links): (Vec<_>, Vec<_>) = streams.into_iter().map(Link::split).unzip();
        let node_name = |place: usize| &self.members[layout.nodes[place] as usize].name;
        let (options, caller) = called.as_ref().map(|(it, caller)| (*it, caller.link)).unzip();
        let (sender, mut heard) = mpsc::channel(64);
        let listen = readers.into_iter().enumerate().map(async |(place, reader)| {
            let error = listen(reader, caller, &sender).await;
            let lost = format!("the connection to {} was lost: {error}", node_name(place));
            Err::<(), _>(io::Error::other(lost))
        });
        // A node that has gone is noticed by its listener.
        let tell_all = async |tag, payload: &[u8]| {
            join_all(links.iter().map(|link| link.send(tag, payload))).await;
        };
        let tell_caller = async |tag, payload: &[u8]| match caller {
            Some(caller) => caller.send(tag, payload).await,
            None => Ok(()),
        };
        let after = |seconds: u32| Instant::now() + Duration::from_secs(seconds.into());
        let decide = async {
            tell_all(wire::GO, &[]).await;
            if options.is_some_and(|options| !options.stdin.is_empty()) {
                tell_caller(wire::TAKEN, &[]).await?;
            }
            let mut course = Course::default();
            course.kills_on_failure = options.is_some_and(|options| options.kill_on_failure);
            let limit = options.and_then(|options| options.time_limit);
            let mut timers = BTreeMap::from_iter(limit.map(|limit| (Timer::Limit, after(limit))));
            let (mut fence, mut at_fence, mut have_taken) = (Vec::new(), 0, 0);
            let (mut overdue, mut is_awaited) = (None, false);
            while course.ended() < layout.size() {
                let from_caller = async { called.as_mut()?.1.frames.recv().await };
                tokio::select! {
                    Some((tag, payload)) = from_caller => tell_all(tag, &payload).await,
                    Some((tag, payload)) = heard.recv() => match tag {
                        wire::WAITING => is_awaited = true,
                        wire::JOINED => course.is_mpi = true,
                        wire::ABORTED => {
                            course.task_aborted(TaskEnd::decode(&payload[..])?);
                            timers.entry(Timer::Abort).or_insert(Instant::now() + ABORT_PATIENCE);
                        }
                        wire::TASK_ENDED => {
                            course.task_ended(TaskEnd::decode(&payload[..])?);
                            let wait = options.and_then(|it| it.wait).filter(|_| course.ended() == 1);
                            timers.extend(wait.map(|wait| (Timer::Wait, after(wait))));
                        }
                        wire::FENCE => {
                            fence.extend(payload);
                            at_fence += 1;
                        }
                        wire::TAKEN => have_taken += 1,
                        _ => {}
                    },
                    timer = ring(&mut timers) => match timer {
                        Timer::Grace => tell_all(wire::SIGNAL, &[Signal::SIGKILL as u8]).await,
                        _ if course.is_stopping => {}
                        Timer::Abort => course.has_settled = true,
                        Timer::Limit => overdue = Some("it reached its time limit"),
                        Timer::Wait => overdue = Some("its other tasks outlasted the first"),
                    }
                }
                if have_taken == links.len() {
                    have_taken = 0;
                    tell_caller(wire::TAKEN, &[]).await?;
                }
                if at_fence == links.len() {
                    (at_fence, is_awaited) = (0, false);
                    for (tag, piece) in fence_frames(&std::mem::take(&mut fence)) {
                        tell_all(tag, piece).await;
                    }
                }
                // As mpirun does, we hold each of the job's own ranks to MPI_Finalize.
                course.is_at_fence =
                    is_awaited || at_fence > 0 || (options.is_none() && course.is_mpi);
                if !(course.must_stop() || overdue.is_some()) || course.is_stopping {
                    continue;
                }
                course.is_stopping = true;
                if options.is_some() {
                    timers.insert(Timer::Grace, Instant::now() + self.grace);
                    tell_all(wire::SIGNAL, &[Signal::SIGTERM as u8]).await;
                } else if let Some((end, detail)) = course.culprit() {
                    // Its own node cannot tell a failure from an exit with code 0.
                    let cause = Cause::Rank { rank: end.rank, exit: Some(end.exit), detail };
                    let _ = self.dialer.requests.send(Request::Fail(cause)).await;
                }
            }
            let culprit = course.culprit().map(|(&TaskEnd { rank, .. }, what)| {
                let place = layout.places().get(rank as usize).copied().unwrap_or(0);
                format!("task {rank} on {} {what}", node_name(place))
            });
            let failure = overdue.map(String::from).or(culprit);
            if let Some(failure) = &failure {
                tell_caller(wire::STDERR, format!("ranq: the step failed: {failure}\n").as_bytes())
                    .await?;
            }
            Ok((course.exit_code().max(overdue.is_some().into()), failure))
        };
        tokio::select! {
            lost = try_join_all(listen) => lost.map(|_| (1, None)),
            decided = decide => decided,
        }
    }
}

/// Takes the first, when it is due.
async fn ring(timers: &mut BTreeMap<Timer, Instant>) -> Timer {
    let first = timers.iter().min_by_key(|(_, due)| **due);
    let Some((&timer, &due)) = first else { return std::future::pending().await };
    sleep_until(due).await;
    timers.remove(&timer);
    timer
}

fn world_name() -> io::Result<String> {
    Ok(format!("ranq.{}", ranq_proto::random_hex(12).map_err(io::Error::other)?))
}

/// Output goes straight on, so that a caller who does not read it can still have its signals sent.
async fn listen(
    mut node: ReadHalf<Stream>,
    caller: Option<&Link>,
    others: &mpsc::Sender<(u8, Vec<u8>)>,
) -> io::Error {
    let mut pieces = FencePieces::default();
    loop {
        match (pieces.receive(&mut node).await, caller) {
            (Err(error), _) => return error,
            (Ok((tag @ (wire::STDOUT | wire::STDERR), data)), Some(caller)) => {
                let _ = caller.send(tag, &data).await;
            }
            (Ok(frame), _) => drop(others.send(frame).await),
        }
    }
}
