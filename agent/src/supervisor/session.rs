//! Joins processes to the connection of whoever asked for them: a shell for `ssh`, or a step's tasks.

use super::{
    environment::Variables,
    life::Request,
    remote::{FencePieces, Link, Stream, send},
    step::Share,
    streams::Streams,
    wire,
};
use bytes::Bytes;
use futures_util::{FutureExt, future::join_all};
use nix::unistd::Pid;
use ranq_proto::v1::Exit;
use std::{ffi::OsStr, io, os::unix::ffi::OsStrExt, pin::pin, time::Duration};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, ReadHalf},
    net::unix::pipe,
    sync::{mpsc, oneshot},
    time::timeout,
};

/// A longer line is passed on in pieces.
const LONGEST_LINE_BYTES: usize = 64 << 10;
/// Of up to 64 KiB each. Often only an MPI program's first rank reads the input that all are given.
const BACKLOG_PIECES: usize = 256;
const INPUT_PATIENCE: Duration = Duration::from_secs(10);
const UNREAD_INPUT: &str = "ranq: a task is not reading its input, which holds up the other tasks'; \
    give the input to one task, with `ranq-step --stdin=0` or `srun --input=0`\n";

pub struct Session {
    /// It leads a process group.
    pub pid: Pid,
    /// One of the job's own ranks has logs instead.
    pub streams: Option<Streams>,
    pub exit: oneshot::Receiver<Exit>,
}

impl Session {
    /// With the way to tell it of the exit.
    pub fn of(pid: Pid, streams: Option<Streams>) -> (Self, oneshot::Sender<Exit>) {
        let (exited, exit) = oneshot::channel();
        (Self { pid, streams, exit }, exited)
    }
}

/// If the caller goes away the command loses its pipes but lives on, until the job ends:
/// Open MPI's daemons count on that.
pub async fn run_shell(
    mut stream: Stream,
    exec: &[u8],
    requests: &mpsc::Sender<Request>,
) -> io::Result<()> {
    let mut items = wire::split(exec).skip(1);
    let command = OsStr::from_bytes(items.next().unwrap_or_default()).to_owned();
    let variables = Variables::parse(items);
    let started = Request::ask(requests, |reply| Request::Exec { command, variables, reply });
    let Session { mut streams, exit, .. } = match started.await? {
        Ok(session) => session,
        Err(error) => {
            let why = format!("cannot start a shell: {error}");
            return send(&mut stream, wire::REFUSED, why.as_bytes()).await;
        }
    };
    send(&mut stream, wire::ACCEPTED, &[]).await?;
    let (reader, link) = Link::split(stream);
    let stdin = Vec::from_iter(streams.as_mut().and_then(|streams| streams.stdin.take()));
    let output = async {
        forward(streams, None, &link, std::future::pending).await?;
        link.send(wire::EXITED, &[exit.await.map_err(io::Error::other)?.code as u8]).await
    };
    tokio::try_join!(listen(reader, stdin, &link, None, drop), output).map(drop)
}

/// With a label, which may be empty, it sends whole lines, so that several tasks' do not mix.
/// Once `is_over` has ended it waits for no more, since a stray process may hold the pipes.
pub async fn forward<Over: Future<Output = ()>>(
    streams: Option<Streams>,
    label: Option<&str>,
    link: &Link,
    is_over: impl Fn() -> Over,
) -> io::Result<()> {
    let Some(Streams { stdout, stderr, .. }) = streams else { return Ok(()) };
    let one = async |pipe: Option<pipe::Receiver>, tag| {
        let Some(mut pipe) = pipe else { return Ok(()) };
        let (mut over, mut data) = (pin!(is_over()), Vec::new());
        loop {
            data.reserve(16 << 10);
            let is_last = tokio::select! {
                biased;
                length = pipe.read_buf(&mut data) => length? == 0,
                () = &mut over => true,
            };
            let ready = take_ready(&mut data, label, is_last);
            if !ready.is_empty() {
                link.send(tag, &ready).await?;
            }
            if is_last {
                return io::Result::Ok(());
            }
        }
    };
    tokio::try_join!(one(Some(stdout), wire::STDOUT), one(stderr, wire::STDERR)).map(drop)
}

fn take_ready(data: &mut Vec<u8>, label: Option<&str>, is_last: bool) -> Vec<u8> {
    // A progress bar ends its lines with a return alone.
    let ends_line = |byte: &u8| *byte == b'\n' || (*byte == b'\r' && label == Some(""));
    let length = match data.iter().rposition(ends_line) {
        _ if is_last || label.is_none() => data.len(),
        Some(end) => end + 1,
        None if data.len() >= LONGEST_LINE_BYTES => data.len(),
        None => 0,
    };
    let ready = Vec::from_iter(data.drain(..length));
    let Some(label) = label.filter(|label| !label.is_empty()) else { return ready };
    let lines =
        ready.split_inclusive(ends_line).map(|line| line.strip_suffix(b"\n").unwrap_or(line));
    lines.flat_map(|line| [label.as_bytes(), line, b"\n"]).flatten().copied().collect()
}

/// Copies input to each of the pipes, and hands other frames on. It reads until the caller hangs up:
/// closing with input unread would reset the connection, and could lose the last of the output.
pub async fn listen(
    mut reader: ReadHalf<Stream>,
    pipes: Vec<pipe::Sender>,
    link: &Link,
    step: Option<&Share>,
    mut hear: impl FnMut((u8, Vec<u8>)),
) -> io::Result<()> {
    let ((input, mut inputs), mut pieces) = (mpsc::channel(1), FencePieces::default());
    let read = async {
        loop {
            match pieces.receive(&mut reader).await? {
                (wire::STDIN, data) => drop(input.send(data).await),
                frame => hear(frame),
            }
        }
    };
    let (queues, backlogs): (Vec<_>, Vec<_>) =
        pipes.iter().map(|_| mpsc::channel::<Bytes>(BACKLOG_PIECES)).unzip();
    let writers = pipes.into_iter().zip(backlogs).map(async |(mut pipe, mut backlog)| {
        while let Some(data) = backlog.recv().await.filter(|data| !data.is_empty()) {
            pipe.write_all(&data).await?;
        }
        io::Result::Ok(())
    });
    let feed = async {
        let mut may_warn = step.is_some_and(Share::shares_input);
        while let Some(data) = inputs.recv().await.map(Bytes::from) {
            for queue in &queues {
                if may_warn && timeout(INPUT_PATIENCE, queue.reserve()).await.is_err() {
                    may_warn = false;
                    link.send(wire::STDERR, UNREAD_INPUT.as_bytes()).await?;
                }
                let _ = queue.send(data.clone()).await;
            }
            if step.is_some() {
                link.send(wire::TAKEN, &[]).await?;
            }
        }
        io::Result::Ok(())
    };
    tokio::select! {
        failed = read => failed,
        failed = feed => failed,
        never = join_all(writers).then(|_| std::future::pending()) => never,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn part_of_a_line_waits_for_the_rest() {
        let take = |text: &str, label, is_last| {
            let mut data = Vec::from(text);
            [take_ready(&mut data, label, is_last), data].map(|it| String::from_utf8(it).unwrap())
        };
        assert_eq!(take("a\nb", None, false), ["a\nb", ""]);
        assert_eq!(take("a\n9%\rb", Some(""), false), ["a\n9%\r", "b"]);
        assert_eq!(take("a\n\nb", Some("1: "), false), ["1: a\n1: \n", "b"]);
        assert_eq!(take("b", Some("1: "), true), ["1: b\n", ""]);
        assert_eq!(take(&"x".repeat(LONGEST_LINE_BYTES), Some(""), false)[1], "");
    }
}
