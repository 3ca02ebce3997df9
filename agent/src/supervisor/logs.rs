//! Copies the job's output from pipes into capped logs.
//!
//! Pipes rather than files, so that the cap holds and `> /dev/stdout` truncates nothing.

use crate::clock;
use cap_std::fs::Dir;
use nix::sys::stat::Mode;
use ranq_files::log::{self, Log, times::Mark};
use ranq_proto::v1::{Assignment, LogSource, LogStream, ShortLog};
use rustix::io::retry_on_intr;
use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    io,
    mem::MaybeUninit,
    os::fd::OwnedFd,
    path::Path,
    rc::{Rc, Weak},
    time::Duration,
};
use tokio::{io::Interest, net::unix::pipe, sync::Notify, task::spawn_local};

const HOLD: Duration = Duration::from_millis(50);
const TAIL_BYTES: usize = 8 << 10;
/// More reads than any pipe can hold, in case a writer survives the final kill.
const FINAL_READS: usize = 64;

pub struct Logs {
    shared: Rc<Shared>,
    open: Vec<Weak<Pump>>,
}

struct Shared {
    dir: Dir,
    limit: u64,
    keeps_times: bool,
    grew: Rc<Notify>,
    held: RefCell<Held>,
    written: RefCell<BTreeMap<LogStream, Written>>,
    bytes_seen: Cell<u64>,
    write_error: RefCell<Option<String>>,
}

struct Written {
    log: Log,
    /// The bytes that it has had. That runs ahead of its log only if a write has failed.
    offset: u64,
    times: Log,
    marked_ms: i64,
}

/// The first few bytes wait a moment in memory. If the job ends meanwhile they go with its report,
/// and neither this node nor the scheduler makes a file for them.
#[derive(Default)]
struct Held {
    /// Each write, with its time.
    streams: BTreeMap<LogStream, Vec<(i64, Vec<u8>)>>,
    room: usize,
}

struct Pump {
    pipe: pipe::Receiver,
    stream: LogStream,
    shared: Rc<Shared>,
}

impl Logs {
    pub fn new(dir: Dir, assignment: &Assignment, grew: Rc<Notify>) -> Self {
        let shared = Shared {
            dir,
            limit: assignment.log_limit_bytes,
            keeps_times: assignment.keeps_log_times,
            grew,
            held: Held { room: assignment.short_log_bytes as usize, ..Held::default() }.into(),
            written: RefCell::default(),
            bytes_seen: 0.into(),
            write_error: None.into(),
        };
        Self { shared: shared.into(), open: Vec::new() }
    }

    /// The writing ends for a child's stdout and stderr.
    pub fn pipes(&mut self, source: LogSource, index: u32) -> io::Result<(OwnedFd, OwnedFd)> {
        let mut one = |stderr| {
            let (reader, writer) = io::pipe()?;
            self.pump(
                LogStream::new(source, index, stderr),
                pipe::Receiver::from_owned_fd(reader.into())?,
            );
            io::Result::Ok(OwnedFd::from(writer))
        };
        Ok((one(false)?, one(true)?))
    }

    /// For a rank that mpirun starts, and that so inherits nothing from us.
    pub fn fifo(&mut self, stream: LogStream, path: &Path) -> io::Result<()> {
        nix::unistd::mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
        // With a writer of our own it never reads as closed, whenever the rank opens it.
        self.pump(stream, pipe::OpenOptions::new().read_write(true).open_receiver(path)?);
        Ok(())
    }

    fn pump(&mut self, stream: LogStream, pipe: pipe::Receiver) {
        let pump = Rc::new(Pump { pipe, stream, shared: self.shared.clone() });
        self.open.push(Rc::downgrade(&pump));
        spawn_local(async move {
            while pump.pipe.ready(Interest::READABLE).await.is_ok() {
                match pump.pipe.try_io(|| pump.copy()) {
                    Ok(1..) => tokio::task::yield_now().await,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Ok(0) | Err(_) => return,
                }
            }
        });
    }

    /// Takes what is still in the pipes.
    pub fn drain(&mut self) {
        for pump in self.open.drain(..).filter_map(|pump| pump.upgrade()) {
            (0..FINAL_READS).find(|_| !matches!(pump.copy(), Ok(1..)));
        }
    }

    pub fn write_out(&self) {
        self.shared.write_out();
    }

    /// What is still held in memory.
    pub fn take_short(&self) -> Vec<ShortLog> {
        let streams = self.shared.held.take().streams.into_iter();
        let short = |(stream, writes): (_, Vec<(i64, Vec<u8>)>)| ShortLog {
            stream: Some(stream),
            unix_ms: writes.first().map_or(0, |(unix_ms, _)| *unix_ms),
            data: writes.into_iter().flat_map(|(_, data)| data).collect(),
        };
        streams.map(short).collect()
    }

    pub fn stderr_tail(&self, source: LogSource, index: u32) -> String {
        self.write_out();
        let log = log::list(&self.shared.dir)
            .unwrap_or_default()
            .remove(&LogStream::new(source, index, true));
        let tail = log.and_then(|log| log.tail(&self.shared.dir, TAIL_BYTES).ok());
        String::from_utf8_lossy(&tail.unwrap_or_default()).into_owned()
    }

    pub fn bytes_seen(&self) -> u64 {
        self.shared.bytes_seen.get()
    }

    pub fn write_error(&self) -> Option<String> {
        self.shared.write_error.borrow().clone()
    }
}

impl Pump {
    fn copy(&self) -> io::Result<usize> {
        let mut buffer = [const { MaybeUninit::uninit() }; 64 << 10];
        Ok(retry_on_intr(|| {
            let (data, _) = rustix::io::read(&self.pipe, &mut buffer)?;
            if !data.is_empty() {
                self.shared.add(self.stream, data);
            }
            Ok(data.len())
        })?)
    }
}

impl Shared {
    fn add(self: &Rc<Self>, stream: LogStream, data: &[u8]) {
        self.bytes_seen.update(|seen| seen + data.len() as u64);
        let (mut held, unix_ms) = (self.held.borrow_mut(), clock::unix_ms());
        let Some(room) = held.room.checked_sub(data.len()) else {
            drop(held);
            self.write_out();
            return self.write(stream, unix_ms, data);
        };
        if held.streams.is_empty() {
            let shared = Rc::downgrade(self);
            spawn_local(async move {
                tokio::time::sleep(HOLD).await;
                shared.upgrade().inspect(|shared| shared.write_out());
            });
        }
        held.room = room;
        held.streams.entry(stream).or_default().push((unix_ms, data.into()));
    }

    fn write_out(&self) {
        for (stream, writes) in self.held.take().streams {
            writes.iter().for_each(|(unix_ms, data)| self.write(stream, *unix_ms, data));
        }
    }

    /// A full disk costs log data, marked as cut. It never blocks or kills the job.
    fn write(&self, stream: LogStream, unix_ms: i64, data: &[u8]) {
        let mut written = self.written.borrow_mut();
        let Written { log, offset, times, marked_ms } =
            written.entry(stream).or_insert_with(|| Written {
                log: Log::new(stream),
                offset: 0,
                times: Log::new(stream.times()),
                marked_ms: 0,
            });
        // The mark goes first, so that no follower sees these bytes with an older time.
        if self.keeps_times && unix_ms > *marked_ms {
            *marked_ms = unix_ms;
            let mark = Mark { offset: *offset, unix_ms }.to_bytes();
            let _ = times.write(&self.dir, times.end(), &mark, self.limit);
        }
        match log.write(&self.dir, *offset, data, self.limit) {
            Ok(()) => self.grew.notify_one(),
            Err(error) => drop(self.write_error.replace(Some(error.to_string()))),
        }
        *offset += data.len() as u64;
    }
}
