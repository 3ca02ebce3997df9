//! The far end of a user's tunnel: moves bytes between the agent and a command or a port.

use super::{
    protocol,
    streams::{Streams, resize},
};
use ranq_proto::v1::{
    Exit, TunnelInput, TunnelOpened, TunnelReply, tunnel_input::Body as Input,
    tunnel_output::Body as Output,
};
use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream, UnixStream,
        unix::{OwnedReadHalf, pipe},
    },
    sync::{mpsc, watch},
    task::spawn_local,
    time::timeout,
};

const CHUNK_BYTES: usize = 64 << 10;
/// Enough to empty the largest pipe. What comes later is from something left in the background.
const CHUNKS_AFTER_EXIT: usize = 17;
/// While a command reads no input, only a write shows that the user has gone.
const PROBE_GAP: Duration = Duration::from_secs(2);
const CONNECT_LIMIT: Duration = Duration::from_secs(5);

/// A command for a user to talk to. `exit` closes with no value if the job's end killed it.
pub struct UserCommand {
    pub streams: Streams,
    pub exit: watch::Receiver<Option<Exit>>,
}

pub struct Tunnel {
    inputs: OwnedReadHalf,
    outbox: Outbox,
}

struct Outbox(mpsc::Sender<TunnelReply>);

impl Outbox {
    async fn send(&self, output: Output) -> io::Result<()> {
        let reply = TunnelReply { output: Some(output.into()), ..TunnelReply::default() };
        self.0.send(reply).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Tunnel {
    /// `work` may be dropped at any point. Its error is for the user.
    pub async fn serve(agent: UnixStream, work: impl AsyncFnOnce(&mut Self) -> io::Result<()>) {
        let ((inputs, mut writer), (sender, mut replies)) = (agent.into_split(), mpsc::channel(1));
        let work = async move {
            let mut tunnel = Self { inputs, outbox: Outbox(sender) };
            let error = work(&mut tunnel).await.err().map(|error| error.to_string());
            let last = TunnelReply {
                is_last: true,
                error: error.unwrap_or_default(),
                ..TunnelReply::default()
            };
            let _ = tunnel.outbox.0.send(last).await;
            drop(tunnel.outbox);
            // Closing with input unread would reset the connection, and lose the last of the output.
            let _ = tokio::io::copy(&mut tunnel.inputs, &mut tokio::io::sink()).await;
        };
        let write = async {
            let mut has_opened = false;
            loop {
                let reply = match timeout(PROBE_GAP, replies.recv()).await {
                    Ok(Some(reply)) => reply,
                    Ok(None) => return std::future::pending().await,
                    Err(_) if has_opened => TunnelReply::default(),
                    Err(_) => continue,
                };
                has_opened = true;
                if protocol::send(&mut writer, &reply).await.is_err() {
                    return;
                }
            }
        };
        tokio::select! {
            () = work => {}
            () = write => {}
        }
    }

    pub async fn talk_to(
        &mut self,
        process: &mut UserCommand,
        opened: TunnelOpened,
    ) -> io::Result<()> {
        let (Self { inputs, outbox }, is_terminal) = (self, process.streams.is_terminal());
        let UserCommand { streams: Streams { stdin, stdout, stderr }, exit } = process;
        outbox.send(Output::Opened(opened)).await?;
        let feed = async {
            loop {
                let input: TunnelInput = protocol::receive(inputs).await?;
                match (input.body, &mut *stdin) {
                    (Some(Input::Data(data)), Some(pipe)) => drop(pipe.write_all(&data).await),
                    // On a terminal, a user who goes must not end the shell.
                    (Some(Input::End(_)), _) if !is_terminal => *stdin = None,
                    (Some(Input::Resize(terminal)), Some(pipe)) => resize(pipe, &terminal),
                    _ => {}
                }
            }
        };
        let report = async {
            tokio::try_join!(
                pass_output(Some(stdout), Output::Stdout, exit.clone(), outbox),
                pass_output(stderr.as_mut(), Output::Stderr, exit.clone(), outbox)
            )?;
            let exit = exit.wait_for(Option::is_some).await.ok().and_then(|exit| *exit);
            let exit =
                exit.ok_or_else(|| io::Error::other("the job has ended, and the command with it"))?;
            outbox.send(Output::Exit(exit)).await
        };
        tokio::select! {
            failed = feed => failed,
            reported = report => reported,
        }
    }

    /// As a shell would tell of a command that it cannot start.
    pub async fn tell_of_failure(
        &self,
        opened: TunnelOpened,
        why: String,
        exit: Exit,
    ) -> io::Result<()> {
        for output in [Output::Opened(opened), Output::Stderr(why.into()), Output::Exit(exit)] {
            self.outbox.send(output).await?;
        }
        Ok(())
    }

    /// As the job's account, so that it reaches only what the job itself could.
    pub async fn forward(
        &mut self,
        own: IpAddr,
        port: u16,
        opened: TunnelOpened,
    ) -> io::Result<()> {
        let mut server = connect(own, port).await?;
        let (Self { inputs, outbox }, (mut reader, mut writer)) = (self, server.split());
        outbox.send(Output::Opened(opened)).await?;
        let feed = async {
            loop {
                // A server that takes no more may still have something to say.
                let _ = match protocol::receive::<TunnelInput>(inputs).await?.body {
                    Some(Input::Data(data)) => writer.write_all(&data).await,
                    Some(Input::End(_)) => writer.shutdown().await,
                    _ => Ok(()),
                };
            }
        };
        let report = async {
            let mut buffer = vec![0; CHUNK_BYTES];
            while let length @ 1.. = reader.read(&mut buffer).await? {
                outbox.send(Output::Stdout(buffer[..length].into())).await?;
            }
            Ok(())
        };
        tokio::select! {
            failed = feed => failed,
            reported = report => reported,
        }
    }
}

pub fn refuse(agent: UnixStream, why: impl Into<String>) {
    let why = why.into();
    spawn_local(Tunnel::serve(agent, async |_| Err(io::Error::other(why))));
}

async fn connect(own: IpAddr, port: u16) -> io::Result<TcpStream> {
    for address in [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), own] {
        if let Ok(Ok(server)) = timeout(CONNECT_LIMIT, TcpStream::connect((address, port))).await {
            return server.set_nodelay(true).map(|()| server);
        }
    }
    Err(io::Error::other(format!(
        "nothing listens on port {port}; is the server up yet, and on this rank's node?"
    )))
}

/// Until its end, or until it is empty after the command's exit.
async fn pass_output(
    pipe: Option<&mut pipe::Receiver>,
    wrap: fn(Vec<u8>) -> Output,
    mut exit: watch::Receiver<Option<Exit>>,
    outbox: &Outbox,
) -> io::Result<()> {
    let Some(pipe) = pipe else { return Ok(()) };
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let length = tokio::select! {
            biased;
            _ = exit.wait_for(Option::is_some) => break,
            // A terminal ends with an error.
            read = pipe.read(&mut buffer) => read.unwrap_or(0),
        };
        if length == 0 {
            return Ok(());
        }
        outbox.send(wrap(buffer[..length].into())).await?;
    }
    let mut left = CHUNKS_AFTER_EXIT * CHUNK_BYTES;
    while let Ok(length @ 1..) = nix::unistd::read(&*pipe, &mut buffer[..left.min(CHUNK_BYTES)]) {
        left -= length;
        outbox.send(wrap(buffer[..length].into())).await?;
    }
    Ok(())
}
