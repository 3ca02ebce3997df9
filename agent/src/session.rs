//! Keeps the control stream to the scheduler open, for ever.

use crate::{attempt, identity::Identity, network, node::Node};
use anyhow::{Result, anyhow};
use ranq_proto::{
    Backoff, describe,
    v1::{FromAgent, Hello, ToAgent, from_agent::Body},
};
use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

/// Each heartbeat is answered, so this much silence means a dead connection.
const SILENCE: Duration = Duration::from_secs(10);
const BACKLOG: usize = 4096;

pub enum Event {
    /// Dropping the sender ends the session, and a new one follows.
    Connected(mpsc::Sender<FromAgent>),
    Heard(ToAgent),
    Disconnected,
}

/// Returns only if the scheduler no longer knows this node.
pub async fn keep_open(
    node: &Node,
    hello: Hello,
    address: Option<IpAddr>,
    events: mpsc::Sender<Event>,
) -> Result<Status> {
    let (mut backoff, mut last_complaint) = (Backoff::default(), String::new());
    loop {
        let mut heard = 0;
        let hello = Hello { attempts: attempt::unretired(&node.state), ..hello.clone() };
        let ended =
            match hold_one_session(&node.identity, hello, address, &events, &mut heard).await {
                Ok(()) => anyhow!("the scheduler closed the connection"),
                Err(error) => error,
            };
        let complaint = match ended.downcast::<Status>() {
            Ok(status) if status.code() == Code::Unauthenticated => return Ok(status),
            Ok(status) => describe(&status),
            Err(error) => format!("{error:#}"),
        };
        events.send(Event::Disconnected).await.map_err(|_| anyhow!("the agent has stopped"))?;
        // More than a snapshot's worth shows that the session was sound.
        if heard > 6 {
            (backoff, last_complaint) = (Backoff::default(), String::new());
        }
        if complaint != last_complaint {
            tracing::warn!("{complaint}; trying again");
            last_complaint = complaint;
        }
        backoff.wait().await;
    }
}

async fn hold_one_session(
    identity: &Identity,
    mut hello: Hello,
    address: Option<IpAddr>,
    events: &mpsc::Sender<Event>,
    heard: &mut u64,
) -> Result<()> {
    let silent = |_| anyhow!("the scheduler has been silent for {SILENCE:?}");
    let own = match address {
        Some(address) => address,
        None => network::address_towards(&identity.addresses).await?,
    };
    hello.address = own.to_string();
    if own.is_loopback() {
        hello.outer_addresses = network::outer_addresses().map(|ip| ip.to_string()).collect();
    } else if let Ok(http) = hello.http_address.parse::<SocketAddr>()
        && http.ip().is_unspecified()
    {
        // Whoever scrapes it needs an address, not "any".
        hello.http_address = SocketAddr::new(own, http.port()).to_string();
    }
    let (sender, outbound) = mpsc::channel(BACKLOG);
    sender.try_send(FromAgent { body: Some(Body::Hello(hello.into())) })?;
    // A connection of its own, and a new one each time, since the last may be half dead.
    let mut client = identity.connect()?.agents();
    let opening = client.attend(ReceiverStream::new(outbound));
    let mut inbound = timeout(SILENCE * 3, opening).await.map_err(silent)??.into_inner();
    tracing::info!("connected to the scheduler");
    let mut event = Event::Connected(sender);
    while events.send(event).await.is_ok() {
        let Some(message) = timeout(SILENCE, inbound.message()).await.map_err(silent)?? else {
            break;
        };
        *heard += 1;
        event = Event::Heard(message);
    }
    Ok(())
}
