//! Brings a port of a job's node to our own loopback.

use super::{exec::Spot, jobs};
use crate::{
    Client, Usage,
    error::{describe, status_in},
    terminal::{print, remark, say, warn},
    tunnel::{CHUNK_BYTES, Tunnel},
};
use anyhow::{Result, bail};
use futures_util::{StreamExt, stream::FuturesUnordered};
use ranq_proto::v1::{
    EndOfInput, Job, JobState, tunnel_input::Body as Input, tunnel_output::Body as Output,
    tunnel_target::To,
};
use std::{convert::Infallible, net::Ipv4Addr, time::Duration};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

#[derive(clap::Args)]
pub struct Forward {
    #[command(flatten)]
    spot: Spot,
    /// The port on the job's node
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The port to listen on here [default: the same, or else a free one]
    #[arg(long, value_name = "PORT")]
    local_port: Option<u16>,
}

impl Forward {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let (Spot { job: id, task, .. }, mut narrator) = (self.spot, jobs::Narrator::default());
        self.spot.look(client).await?;
        let is_placed = |job: &Job| job.state() != JobState::Queued;
        let job = narrator.watch_until(client, id, task, is_placed).await?;
        if job.state().has_ended() {
            bail!("job {id} has ended; `ranq logs {id}` and `ranq get {id}` have what it left");
        }
        let listener = self.listen(client, &job).await?;
        print(&format!("http://{}", listener.local_addr()?))?;
        remark(&format!("that leads to port {} of job {id}, until Ctrl-C or its end", self.port));
        tokio::select! {
            ended = narrator.watch_until(client, id, task, |_| false) => drop(ended?),
            never = self.serve(client, listener) => match never {},
        }
        say(&format!("job {id} has ended"));
        Ok(())
    }

    async fn listen(&self, client: &Client, job: &Job) -> Result<TcpListener> {
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let ranks = job.attempts.last().into_iter().flat_map(|attempt| &attempt.ranks);
        let node = ranks.clone().find(|it| it.rank == self.spot.rank).or(ranks.clone().next());
        let nodes = client.nodes(node.map_or("", |rank| &rank.node)).await?;
        // There the same port would be the job's own, and lead back to us.
        let is_this_machine =
            nodes.iter().any(|node| std::net::TcpListener::bind((&*node.address, 0)).is_ok());
        Ok(match self.local_port {
            Some(port) if port == self.port && is_this_machine => Err(Usage(format!(
                "the job runs on this machine, so port {port} is its own; give another --local-port"
            )))?,
            Some(port) => bind(port).await.map_err(|error| {
                Usage(format!("cannot listen on port {port}: {error}; give another --local-port"))
            })?,
            None if !is_this_machine && let Ok(listener) = bind(self.port).await => listener,
            None => bind(0).await?,
        })
    }

    async fn serve(&self, client: &Client, listener: TcpListener) -> Infallible {
        let (mut open, mut complaint) = (FuturesUnordered::new(), None);
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => open.push(self.relay(client, stream)),
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
                // A browser hangs up as it likes, and tries each thing many times.
                Some(relayed) = open.next() => {
                    let why = relayed.err().filter(|error| status_in(error).is_some());
                    let why = why.as_ref().map(describe);
                    if std::mem::replace(&mut complaint, why.clone()) != why {
                        why.inspect(|why| warn(why));
                    }
                }
            }
        }
    }

    async fn relay(&self, client: &Client, mut stream: TcpStream) -> Result<()> {
        stream.set_nodelay(true)?;
        let target = self.spot.target(To::Port(self.port.into()));
        let Tunnel { inputs, mut outputs, .. } = Tunnel::open(client, target).await?;
        let (mut reader, mut writer) = stream.split();
        let feed = async {
            let mut buffer = vec![0; CHUNK_BYTES];
            while let length @ 1.. = reader.read(&mut buffer).await? {
                let _ = inputs.send(Input::Data(buffer[..length].into()).into()).await;
            }
            let _ = inputs.send(Input::End(EndOfInput {}).into()).await;
            anyhow::Ok(())
        };
        let deliver = async {
            while let Some(output) = outputs.message().await? {
                if let Some(Output::Stdout(data)) = output.body {
                    writer.write_all(&data).await?;
                }
            }
            anyhow::Ok(())
        };
        let relayed = tokio::select! {
            Err(error) = feed => Err(error),
            delivered = deliver => delivered,
        };
        // A reset, so that half an answer is not taken for a whole one.
        if relayed.is_err() {
            stream.set_zero_linger()?;
        }
        relayed
    }
}
