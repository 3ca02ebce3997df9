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

/// A chain loads each link only once, but each node adds a delay. A larger gang forms a binary tree.
const LONGEST_CHAIN: usize = 16;
/// How many nodes upstream are tried before the scheduler.
const MOST_SOURCES: usize = 3;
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
    pub fn of(assignment: &Assignment) -> Option<Self> {
        let (nodes, own) = (assignment.node_count(), assignment.node_rank as usize);
        if nodes < 2 {
            return None;
        }
        let digest = sha256_hex(format!("ports {}", assignment.gang_secret).as_bytes());
        let first = usize::from_str_radix(&digest[..6], 16).ok()?;
        let address = |node: usize| {
            let port = FIRST_PORT + (first + node) % PORTS;
            Some(SocketAddr::new(
                assignment.members().nth(node)?.address.parse().ok()?,
                port as u16,
            ))
        };
        Some(Self {
            own: address(own)?,
            sources: upstream(own, nodes).take(MOST_SOURCES).filter_map(address).collect(),
            nodes,
            secret: format!("files {}", assignment.gang_secret),
            tls: Arc::default(),
        })
    }

    /// It is made at its first use, which a small send never comes to.
    pub fn tls(&self) -> io::Result<&GangTls> {
        let tls = self.tls.get_or_init(|| GangTls::new(&self.secret).ok());
        tls.as_ref().ok_or_else(|| io::Error::other("cannot make the gang's key"))
    }
}

fn upstream(node: usize, nodes: usize) -> impl Iterator<Item = usize> {
    let branches = if nodes <= LONGEST_CHAIN { 1 } else { 2 };
    let parent = move |node: &usize| Some(node.checked_sub(1)? / branches);
    std::iter::successors(parent(&node), parent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_gang_is_a_chain_and_a_large_one_is_shallow() {
        assert!(upstream(7, 8).eq((0..7).rev()));
        assert_eq!(upstream(0, 8).next(), None);
        let mut fed = vec![0; 5000];
        for node in 1..5000 {
            assert!(upstream(node, 5000).count() <= 12);
            fed[upstream(node, 5000).next().unwrap()] += 1;
        }
        assert_eq!(fed.into_iter().max(), Some(2));
    }
}
