//! Connections between the supervisors of a job, for `ssh` and for steps.
//!
//! Supervisors connect to each other directly. MPI needs that path anyway, and this way a
//! restart of an agent or the scheduler cannot break a session.

use super::{
    gang_tls::GangTls,
    life::Request,
    session,
    step::{Call, Share, Steps, share},
    wire,
};
use prost::Message;
use std::{cell::Cell, io, rc::Rc, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf},
    net::TcpListener,
    sync::{Mutex, mpsc},
    task::spawn_local,
};

const FENCE_PIECE_BYTES: usize = 1 << 20;
const LOCAL_BUFFER_BYTES: usize = 128 << 10;

pub trait Duplex: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}
pub type Stream = Box<dyn Duplex>;

/// The sending half of a connection, which several tasks share.
pub struct Link(Mutex<WriteHalf<Stream>>);

impl Link {
    pub fn split(stream: Stream) -> (ReadHalf<Stream>, Self) {
        let (reader, writer) = tokio::io::split(stream);
        (reader, Self(writer.into()))
    }

    pub async fn send(&self, tag: u8, payload: &[u8]) -> io::Result<()> {
        send(&mut *self.0.lock().await, tag, payload).await
    }
}

pub async fn send(
    writer: &mut (impl AsyncWrite + Unpin),
    tag: u8,
    payload: &[u8],
) -> io::Result<()> {
    writer.write_all(&wire::frame(tag, payload)).await?;
    writer.flush().await
}

pub async fn receive(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<(u8, Vec<u8>)> {
    let mut header = [0; wire::HEADER_BYTES];
    reader.read_exact(&mut header).await?;
    let (tag, mut payload) = wire::open(header)?;
    reader.read_exact(&mut payload).await?;
    Ok((tag, payload))
}

/// The data of a large gang's fence is more than one frame may hold.
pub fn fence_frames(data: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let (pieces, last) = data.as_chunks::<FENCE_PIECE_BYTES>();
    pieces.iter().map(|piece| (wire::FENCE_DATA, &piece[..])).chain([(wire::FENCE, last)])
}

/// Puts a fence's frames together again, though others may come between them.
#[derive(Default)]
pub struct FencePieces(Vec<u8>);

impl FencePieces {
    pub fn add(&mut self, (tag, payload): (u8, Vec<u8>)) -> Option<(u8, Vec<u8>)> {
        if ![wire::FENCE_DATA, wire::FENCE].contains(&tag) {
            return Some((tag, payload));
        }
        self.0.extend(payload);
        (tag == wire::FENCE).then(|| (tag, std::mem::take(&mut self.0)))
    }

    pub async fn receive(
        &mut self,
        reader: &mut (impl AsyncRead + Unpin),
    ) -> io::Result<(u8, Vec<u8>)> {
        loop {
            if let Some(frame) = self.add(receive(reader).await?) {
                return Ok(frame);
            }
        }
    }
}

#[derive(Clone)]
pub struct Dialer {
    pub tls: Option<GangTls>,
    pub requests: mpsc::Sender<Request>,
    /// The job has had its stop signal on this node.
    pub is_stopping: Rc<Cell<bool>>,
}

impl Dialer {
    /// Sends a request to one of the job's nodes, which may be this one.
    pub async fn open(&self, node: usize, tag: u8, payload: &[u8]) -> io::Result<Stream> {
        let found = Request::ask(&self.requests, |reply| Request::Address { node, reply });
        let (Some((name, address)), Some(tls)) = (found.await?, &self.tls) else {
            let (ours, theirs) = tokio::io::duplex(LOCAL_BUFFER_BYTES);
            spawn_local(run(Box::new(theirs), tag, payload.to_vec(), self.clone()));
            return Ok(Box::new(ours));
        };
        let mut stream = tls.connect(address).await.map_err(|error| {
            io::Error::other(format!(
                "cannot reach {name} at {address}: {error}; may nodes connect to each other?"
            ))
        })?;
        send(&mut stream, tag, payload).await?;
        Ok(Box::new(stream))
    }
}

pub async fn serve_peers(listener: TcpListener, tls: GangTls, steps: Rc<Steps>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (tls, steps) = (tls.clone(), steps.clone());
        spawn_local(async move {
            let mut stream: Stream = Box::new(tls.accept(stream).await?);
            match receive(&mut stream).await? {
                (wire::CALL, call) => steps.serve(stream, Call::decode(&call[..])?).await,
                (tag, payload) => run(stream, tag, payload, steps.dialer.clone()).await,
            }
        });
    }
}

async fn run(mut stream: Stream, tag: u8, payload: Vec<u8>, supervisor: Dialer) -> io::Result<()> {
    match tag {
        wire::EXEC => session::run_shell(stream, &payload, &supervisor.requests).await,
        wire::SHARE => share::run(stream, Share::decode(&payload[..])?, &supervisor).await,
        _ => send(&mut stream, wire::REFUSED, b"that node's ranq is too old for this").await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fence_arrives_whole_whatever_its_size() {
        for length in [0, 5, FENCE_PIECE_BYTES, 9 * FENCE_PIECE_BYTES + 1] {
            let (data, mut pieces) = (vec![7; length], FencePieces::default());
            let frames = fence_frames(&data).flat_map(|frame| [(wire::STDOUT, &[][..]), frame]);
            let frames = frames.filter_map(|(tag, payload)| pieces.add((tag, payload.to_vec())));
            assert!(
                frames.filter(|(tag, _)| *tag != wire::STDOUT).eq([(wire::FENCE, data.clone())])
            );
        }
    }
}
