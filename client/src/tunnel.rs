//! A two-way stream of bytes to a command or a port in a running job.

use crate::Client;
use anyhow::{Result, bail};
use ranq_proto::v1::{
    TunnelInput, TunnelOpened, TunnelOutput, TunnelTarget, tunnel_input::Body as Input,
    tunnel_output::Body as Output,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

pub const CHUNK_BYTES: usize = 64 << 10;

pub struct Tunnel {
    pub opened: TunnelOpened,
    pub inputs: mpsc::Sender<TunnelInput>,
    pub outputs: Streaming<TunnelOutput>,
}

impl Tunnel {
    /// Never tried twice, since a command must not run twice.
    pub async fn open(client: &Client, target: TunnelTarget) -> Result<Self> {
        let (inputs, outbound) = mpsc::channel(1);
        inputs.try_send(Input::Target(target).into())?;
        let opening = client.connection.tunnels().open_tunnel(ReceiverStream::new(outbound)).await;
        let mut outputs = opening?.into_inner();
        match outputs.message().await?.and_then(|output| output.body) {
            Some(Output::Opened(opened)) => Ok(Self { opened, inputs, outputs }),
            _ => bail!("the node did not say that it is ready"),
        }
    }
}
