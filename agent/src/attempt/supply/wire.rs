//! How the nodes of a gang find each other to pass files on, and what they say.
//!
//! Once the other is ready, a node names the blobs that it wants, in pages, and hears which of each
//! page the other has or will have. Those then come in the order in which they were named.

use crate::supervisor::{gang_tls::GangTls, protocol};
use bytes::Bytes;
use prost::Message;
use ranq_proto::{
    sha256_hex,
    v1::{Assignment, BlobRange},
};
use std::{
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::{io::AsyncWriteExt, net::TcpStream, time::timeout};

/// Above the ports that the kernel gives out, and those that jobs are given.
const FIRST_PORT: usize = 61_000;
const PORTS: usize = 4_500;
/// A node that has nothing to send says so this often.
pub const BEAT: Duration = Duration::from_secs(1);
pub const SILENCE: Duration = Duration::from_secs(5);

pub type Link = tokio_rustls::TlsStream<TcpStream>;

#[derive(Clone, PartialEq, Message)]
pub struct Want {
    #[prost(message, repeated, tag = "1")]
    pub ranges: Vec<BlobRange>,
    #[prost(bool, tag = "2")]
    pub is_last: bool,
}

/// An empty one only shows that the node lives.
#[derive(Clone, PartialEq, Message)]
pub struct Reply {
    /// For each range of a `Want`.
    #[prost(bool, repeated, tag = "1")]
    pub will_send: Vec<bool>,
    /// The next bytes. Each part is of one blob.
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub parts: Vec<Bytes>,
    /// The node has all its files, so a delay is not due to its own source.
    #[prost(bool, tag = "3")]
    pub has_all: bool,
    /// It now knows which files it needs itself.
    #[prost(bool, tag = "4")]
    pub is_ready: bool,
}

pub async fn send(link: &mut Link, message: &impl Message) -> io::Result<()> {
    protocol::send(link, message).await?;
    link.flush().await
}

pub async fn receive<T: Message + Default>(link: &mut Link) -> io::Result<T> {
    timeout(SILENCE, protocol::receive(link)).await?
}

/// What an agent serves to the nodes below it. Each has a port and a key of its own.
#[derive(Clone, Copy, Debug)]
pub enum Service {
    Files,
    Roster,
}

/// One node's place in its gang.
#[derive(Clone)]
pub struct Route {
    pub own: SocketAddr,
    /// The nearest first.
    pub sources: Vec<SocketAddr>,
    pub nodes: usize,
    secret: String,
    tls: Arc<OnceLock<Option<GangTls>>>,
}

impl Route {
    /// The ports follow from the secret, so no node waits to hear of another's, and a restart changes none.
    pub fn of(assignment: &Assignment, service: Service) -> Option<Self> {
        let tree = assignment.tree.as_ref()?;
        let digest = sha256_hex(format!("ports {}", tree.secret).as_bytes());
        let first = usize::from_str_radix(&digest[..6], 16).ok()? + service as usize * PORTS / 2;
        let mut path = tree.path(assignment.node_rank as usize).map(|(node, address)| {
            let port = FIRST_PORT + (first + node) % PORTS;
            Some(SocketAddr::new(address.parse().ok()?, port as u16))
        });
        Some(Self {
            own: path.next()??,
            sources: path.flatten().collect(),
            nodes: tree.nodes as usize,
            secret: format!("{service:?} {}", tree.secret),
            tls: Arc::default(),
        })
    }

    /// It is made at its first use, which a small send never comes to.
    pub fn tls(&self) -> io::Result<&GangTls> {
        let tls = self.tls.get_or_init(|| GangTls::new(&self.secret).ok());
        tls.as_ref().ok_or_else(|| io::Error::other("cannot make the gang's key"))
    }
}
