//! Copies the job's output from pipes into capped logs.
//!
//! Pipes rather than files, so that the cap holds and `> /dev/stdout` truncates nothing.

use cap_std::fs::Dir;
use nix::{errno::Errno, sys::stat::Mode};
use ranq_files::log::{self, Log};
use ranq_proto::v1::{LogSource, LogStream};
use std::{
    cell::{Cell, RefCell},
    io,
    os::fd::OwnedFd,
    path::Path,
    rc::{Rc, Weak},
};
use tokio::{io::Interest, net::unix::pipe, sync::Notify, task::spawn_local};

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
    grew: Rc<Notify>,
    buffer: RefCell<Vec<u8>>,
    bytes_seen: Cell<u64>,
    write_error: RefCell<Option<String>>,
}

struct Pump {
    pipe: pipe::Receiver,
    log: RefCell<Log>,
    /// Bytes read so far. It runs ahead of the log only if a write has failed.
    offset: Cell<u64>,
    shared: Rc<Shared>,
}

impl Logs {
    pub fn new(dir: Dir, limit: u64, grew: Rc<Notify>) -> Self {
        let shared = Shared {
            dir,
            limit,
            grew,
            buffer: vec![0; 64 << 10].into(),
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
        let pump = Rc::new(Pump {
            pipe,
            log: Log::new(stream).into(),
            offset: 0.into(),
            shared: self.shared.clone(),
        });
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

    pub fn stderr_tail(&self, source: LogSource, index: u32) -> String {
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
    /// A full disk costs log data, marked as cut. It never blocks or kills the job.
    fn copy(&self) -> io::Result<usize> {
        let Shared { dir, limit, grew, buffer, bytes_seen, write_error } = &*self.shared;
        let mut buffer = buffer.borrow_mut();
        let length = loop {
            match nix::unistd::read(&self.pipe, &mut buffer) {
                Err(Errno::EINTR) => {}
                read => break read?,
            }
        };
        if length > 0 {
            bytes_seen.update(|seen| seen + length as u64);
            let offset = self.offset.replace(self.offset.get() + length as u64);
            match self.log.borrow_mut().write(dir, offset, &buffer[..length], *limit) {
                Ok(()) => grew.notify_one(),
                Err(error) => drop(write_error.replace(Some(error.to_string()))),
            }
        }
        Ok(length)
    }
}
