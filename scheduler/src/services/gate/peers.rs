//! Connections. Each is a stranger until a call on it shows a good credential, and strangers
//! get little time and little memory.

use super::{PATIENCE, lock, passes::Pass};
use crate::authority::NodeIdentity;
use futures_util::{Stream, stream, task::AtomicWaker};
use nix::sys::{
    resource::{Resource, getrlimit},
    socket::{Backlog, listen},
};
use std::{
    collections::BTreeMap,
    convert::Infallible,
    io::{self, IoSlice},
    os::fd::AsRawFd,
    pin::Pin,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll},
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tonic::{
    Status,
    transport::server::{Connected, TlsConnectInfo},
};

/// Room for 5,000 agents to open both of their connections at once, whatever their addresses.
const MOST_STRANGERS: u64 = 16_384;
/// The rest waits in the kernel until the connection is admitted.
const STRANGER_BYTES: usize = 64 << 10;
/// Connections never take these. A commit that cannot open a file ends the scheduler.
const SPARE_FILES: u64 = 256;
const MOST_PUBLIC_CALLS: usize = 16;

#[derive(Default)]
pub struct Peer {
    /// Its place in the order of arrival.
    number: u64,
    is_admitted: AtomicBool,
    is_closed: AtomicBool,
    task: AtomicWaker,
    node: OnceLock<Option<Arc<NodeIdentity>>>,
    /// Behind a proxy, one connection may serve several users.
    passes: Mutex<Vec<(Arc<Pass>, OwnedSemaphorePermit)>>,
    public_calls: OnceLock<Arc<Semaphore>>,
}

impl Peer {
    pub fn node(&self, tls: &TlsConnectInfo<Arc<Self>>) -> Option<Arc<NodeIdentity>> {
        self.node.get_or_init(|| NodeIdentity::of(tls.peer_certs()?.first()?).map(Arc::new)).clone()
    }

    pub fn admit(
        &self,
        pass: &Arc<Pass>,
        take_slot: impl FnOnce() -> Result<OwnedSemaphorePermit, Status>,
    ) -> Result<(), Status> {
        let mut passes = lock(&self.passes);
        if !passes.iter().any(|(held, _)| Arc::ptr_eq(held, pass)) {
            passes.reserve_exact(1);
            passes.push((pass.clone(), take_slot()?));
        }
        Ok(())
    }

    pub fn public_call(&self) -> Result<OwnedSemaphorePermit, Status> {
        let calls = self.public_calls.get_or_init(|| Arc::new(Semaphore::new(MOST_PUBLIC_CALLS)));
        calls.clone().try_acquire_owned().map_err(|_| {
            Status::resource_exhausted(format!(
                "a connection may have {MOST_PUBLIC_CALLS} health and reflection calls open; end some"
            ))
        })
    }

    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.task.wake();
    }
}

pub struct Strangers {
    /// By number, and so the oldest first.
    waiting: Mutex<BTreeMap<u64, (Instant, Arc<Peer>)>>,
    most: usize,
    /// The kernel gives out the lowest free descriptor, so one this high means that few are left.
    first_spare_file: u64,
}

impl Strangers {
    /// They get at most half of the process's files.
    pub fn new() -> Arc<Self> {
        let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        Arc::new(Self {
            waiting: Mutex::default(),
            most: MOST_STRANGERS.min(files / 2) as usize,
            first_spare_file: files - SPARE_FILES.min(files / 8),
        })
    }

    pub fn accept(
        self: Arc<Self>,
        listener: TcpListener,
    ) -> impl Stream<Item = Result<Socket, Infallible>> {
        // With the usual backlog, most of a returning fleet would have to send its SYN again.
        let _ = listen(&listener, Backlog::MAXCONN);
        stream::unfold((self, listener, 0), |(strangers, listener, number)| async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) if (stream.as_raw_fd() as u64) < strangers.first_spare_file => {
                        let socket = strangers.meet(stream, number);
                        return Some((Ok(socket), (strangers, listener, number + 1)));
                    }
                    // Out of files, most likely, which trying again at once does not mend.
                    refused => {
                        drop(refused);
                        tokio::time::sleep(Duration::from_millis(10)).await
                    }
                }
            }
        })
    }

    /// When there are too many the oldest goes, so that idle ones cannot keep a newcomer out.
    fn meet(self: &Arc<Self>, stream: TcpStream, number: u64) -> Socket {
        let _ = stream.set_nodelay(true);
        let peer = Arc::new(Peer { number, ..Peer::default() });
        let mut waiting = lock(&self.waiting);
        if waiting.len() >= self.most
            && let Some((_, (_, oldest))) = waiting.pop_first()
        {
            oldest.close();
        }
        waiting.insert(number, (Instant::now() + PATIENCE, peer.clone()));
        Socket { stream, peer, strangers: self.clone(), bytes_as_stranger: 0 }
    }

    /// For one that is admitted, or gone.
    pub fn forget(&self, peer: &Peer) {
        if !peer.is_admitted.swap(true, SeqCst) {
            lock(&self.waiting).remove(&peer.number);
            peer.task.wake();
        }
    }

    pub fn close_overdue(&self, now: Instant) {
        let mut waiting = lock(&self.waiting);
        while let Some(oldest) = waiting.first_entry().filter(|oldest| oldest.get().0 <= now) {
            oldest.remove().1.close();
        }
    }
}

/// A TCP stream that its `Peer` can close from any task.
pub struct Socket {
    stream: TcpStream,
    peer: Arc<Peer>,
    strangers: Arc<Strangers>,
    bytes_as_stranger: usize,
}

impl Socket {
    fn unless_closed(&mut self, cx: &Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        self.peer.task.register(cx.waker());
        if self.peer.is_closed.load(SeqCst) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.strangers.forget(&self.peer);
    }
}

impl Connected for Socket {
    type ConnectInfo = Arc<Peer>;

    fn connect_info(&self) -> Arc<Peer> {
        self.peer.clone()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.unless_closed(cx)?;
        let (is_stranger, before) = (!self.peer.is_admitted.load(SeqCst), buffer.filled().len());
        if is_stranger && self.bytes_as_stranger >= STRANGER_BYTES {
            return Poll::Pending;
        }
        let read = Pin::new(&mut self.stream).poll_read(cx, buffer);
        if is_stranger {
            self.bytes_as_stranger += buffer.filled().len() - before;
        }
        read
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.unless_closed(cx)?.poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.unless_closed(cx)?.poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.unless_closed(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::{FutureExt, StreamExt};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    /// Both ends of each connection.
    async fn connect(most: usize, count: usize) -> (Arc<Strangers>, Vec<(TcpStream, Socket)>) {
        let strangers =
            Arc::new(Strangers { waiting: Mutex::default(), most, first_spare_file: u64::MAX });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (mut sockets, mut ends) = (Box::pin(strangers.clone().accept(listener)), Vec::new());
        for _ in 0..count {
            let client = TcpStream::connect(address).await.unwrap();
            ends.push((client, sockets.next().await.unwrap().unwrap()));
        }
        (strangers, ends)
    }

    #[tokio::test]
    async fn the_oldest_stranger_makes_room_and_the_admitted_outstay_the_deadline() {
        let (strangers, mut ends) = connect(3, 4).await;
        let mut open = async || {
            let mut open = Vec::new();
            for (_, socket) in &mut ends {
                open.push(socket.write_all(b"x").await.is_ok());
            }
            (open, ends[2].1.peer.clone())
        };
        strangers.close_overdue(Instant::now());
        let (at_first, third) = open().await;
        assert_eq!(at_first, [false, true, true, true]);
        strangers.forget(&third);
        strangers.close_overdue(Instant::now() + PATIENCE);
        assert_eq!(open().await.0, [false, false, true, false]);
    }

    #[tokio::test]
    async fn a_connection_that_would_take_a_spare_file_is_closed() {
        let strangers = Strangers { waiting: Mutex::default(), most: 9, first_spare_file: 0 };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut sockets = Box::pin(Arc::new(strangers).accept(listener));
        tokio::select! {
            _ = sockets.next() => panic!("it was accepted"),
            read = client.read_u8() => assert!(read.is_err()),
        }
    }

    #[tokio::test]
    async fn a_stranger_is_read_only_so_far() {
        let (strangers, mut ends) = connect(1, 1).await;
        let (mut client, mut socket) = ends.remove(0);
        let data = vec![7; STRANGER_BYTES + 1];
        let mut start = vec![0; STRANGER_BYTES];
        tokio::try_join!(client.write_all(&data), socket.read_exact(&mut start)).unwrap();
        socket.stream.peek(&mut [0]).await.unwrap();
        assert!(socket.read_u8().now_or_never().is_none());
        strangers.forget(&socket.peer);
        assert_eq!(socket.read_u8().await.unwrap(), 7);
    }
}
