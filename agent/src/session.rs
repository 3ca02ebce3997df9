//! Keeps the control stream to the scheduler open, for ever.

use crate::{attempt, member::Member, network, node::Node};
use anyhow::{Result, anyhow};
use futures_util::TryFutureExt;
use ranq_proto::{
    Backoff, describe,
    v1::{FromAgent, Hello, ToAgent, from_agent::Body, to_agent},
};
use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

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
    let mut outgoing = None;
    loop {
        let mut heard = 0;
        let hello = Hello { attempts: attempt::unretired(&node.state), ..hello.clone() };
        let session =
            hold_one_session(&node.identity, hello, address, &events, &mut heard, outgoing.take());
        let ended = match session.await {
            Ok(None) => anyhow!("the scheduler closed the connection"),
            Ok(still_open) => {
                outgoing = still_open;
                continue;
            }
            Err(error) => error,
        };
        let complaint = match ended.downcast::<Status>() {
            Ok(status) if status.code() == Code::Unauthenticated => return Ok(status),
            Ok(status) => describe(&status),
            Err(error) => format!("{error:#}"),
        };
        events.send(Event::Disconnected).await.map_err(|_| anyhow!("the agent has stopped"))?;
        // More than a snapshot's worth shows that the session was sound.
        if heard > 7 {
            (backoff, last_complaint) = (Backoff::default(), String::new());
        }
        if complaint != last_complaint {
            tracing::warn!("{complaint}; trying again");
            last_complaint = complaint;
        }
        backoff.wait().await;
    }
}

/// If the node gets a new certificate, this returns its stream, which the next call is given as
/// `outgoing`. That stays open until the new one is, so that the node is never lost in between.
async fn hold_one_session(
    member: &Member,
    mut hello: Hello,
    address: Option<IpAddr>,
    events: &mpsc::Sender<Event>,
    heard: &mut u64,
    outgoing: Option<Streaming<ToAgent>>,
) -> Result<Option<Streaming<ToAgent>>> {
    let (mut route, directions) = (member.route.watch(), member.route.directions());
    hello.ca_fingerprint.clone_from(&directions.ca_fingerprint);
    let silent = |_| anyhow!("the scheduler has been silent for {SILENCE:?}");
    let own = match address {
        Some(address) => address,
        None => network::address_towards(&directions.addresses).await?,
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
    let mut client = member.connect().agents();
    let opening = client.attend(ReceiverStream::new(outbound));
    let mut inbound = timeout(SILENCE * 3, opening).await.map_err(silent)??.into_inner();
    drop(outgoing);
    tracing::info!("connected to the scheduler");
    let mut event = Event::Connected(sender);
    while events.send(event).await.is_ok() {
        let message = tokio::select! {
            message = timeout(SILENCE, inbound.message()) => message.map_err(silent)??,
            Ok(()) = route.wait_for(|now| now.ca_fingerprint != directions.ca_fingerprint).map_ok(drop) => {
                return Ok(Some(inbound));
            }
        };
        let Some(message) = message else { break };
        if let Some(to_agent::Body::Membership(membership)) = &message.body {
            member.heard.send_replace(membership.clone());
        }
        *heard += 1;
        event = Event::Heard(message);
    }
    Ok(None)
}
