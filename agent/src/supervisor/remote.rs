//! Runs a command for another of the job's nodes, as sshd would.
//!
//! Supervisors connect to each other directly. MPI needs that path anyway, and this way a
//! restart of an agent or the scheduler cannot break a session.

use super::{environment::Variables, gang_tls::GangTls, life::Request, streams::Streams, wire};
use ranq_proto::v1::Exit;
use std::{ffi::OsStr, io, os::unix::ffi::OsStrExt, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, unix::pipe},
    sync::{Mutex, mpsc, oneshot},
    task::spawn_local,
};

pub struct Session {
    pub streams: Streams,
    pub exit: oneshot::Receiver<Exit>,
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

pub async fn serve_peers(listener: TcpListener, tls: GangTls, requests: mpsc::Sender<Request>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (tls, requests) = (tls.clone(), requests.clone());
        spawn_local(async move {
            let mut stream = tls.accept(stream).await?;
            match receive(&mut stream).await? {
                (wire::EXEC, exec) => run(stream, &exec, &requests).await,
                _ => {
                    send(&mut stream, wire::REFUSED, b"that node's ranq is too old for this").await
                }
            }
        });
    }
}

/// If the caller goes away the command loses its pipes but lives on, until the job ends:
/// Open MPI's daemons count on that.
pub async fn run(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    exec: &[u8],
    requests: &mpsc::Sender<Request>,
) -> io::Result<()> {
    let mut items = wire::split(exec).skip(1);
    let command = OsStr::from_bytes(items.next().unwrap_or_default()).to_owned();
    let variables = Variables::parse(items);
    let started =
        Request::ask(requests, |reply| Request::Exec { command, variables, reply }).await?;
    let Session { streams: Streams { stdin, stdout, stderr }, exit } = match started {
        Ok(session) => session,
        Err(error) => {
            return send(
                &mut stream,
                wire::REFUSED,
                format!("cannot start a shell: {error}").as_bytes(),
            )
            .await;
        }
    };
    send(&mut stream, wire::ACCEPTED, &[]).await?;
    let (reader, writer) = tokio::io::split(stream);
    let writer = Mutex::new(writer);
    let output = async {
        tokio::try_join!(
            forward(Some(stdout), wire::STDOUT, &writer),
            forward(stderr, wire::STDERR, &writer)
        )?;
        let exit = exit.await.map_err(io::Error::other)?;
        send(&mut *writer.lock().await, wire::EXITED, &[exit.code as u8]).await
    };
    tokio::try_join!(feed(reader, stdin), output).map(drop)
}

async fn forward(
    pipe: Option<pipe::Receiver>,
    tag: u8,
    writer: &Mutex<impl AsyncWrite + Unpin>,
) -> io::Result<()> {
    let Some(mut pipe) = pipe else { return Ok(()) };
    let mut buffer = vec![0; 16 << 10];
    while let length @ 1.. = pipe.read(&mut buffer).await? {
        send(&mut *writer.lock().await, tag, &buffer[..length]).await?;
    }
    Ok(())
}

/// Reads on until the caller hangs up. Closing with input unread would reset the
/// connection, and could lose the last of the output.
async fn feed(
    mut reader: impl AsyncRead + Unpin,
    mut stdin: Option<pipe::Sender>,
) -> io::Result<()> {
    loop {
        let (tag, data) = receive(&mut reader).await?;
        if let Some(pipe) = stdin.as_mut().filter(|_| tag == wire::STDIN)
            && (data.is_empty() || pipe.write_all(&data).await.is_err())
        {
            stdin = None;
        }
    }
}
