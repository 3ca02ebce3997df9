//! Picks `MASTER_PORT`.

use std::{
    io,
    net::Ipv4Addr,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};
use tokio::net::TcpSocket;

/// Below the range from which the kernel gives ports to outgoing connections.
const FIRST: u64 = 20_000;
const COUNT: u64 = 10_000;

/// The port itself must be left free for the job. What is held instead is an abstract socket
/// named after it, which every supervisor on this network stack sees, of whichever agent.
pub struct ReservedPort {
    pub number: u16,
    _claim: UnixListener,
}

impl ReservedPort {
    /// With no SO_REUSEADDR, which the job may not set either: an earlier job's closed connections would stop it.
    pub fn is_free(&self) -> bool {
        let address = (Ipv4Addr::UNSPECIFIED, self.number).into();
        TcpSocket::new_v4().and_then(|socket| socket.bind(address)).is_ok()
    }
}

pub fn reserve(job: u64) -> io::Result<ReservedPort> {
    let claim = |number: u16| {
        let _claim = UnixListener::bind_addr(
            &SocketAddr::from_abstract_name(format!("ranq-port-{number}")).ok()?,
        )
        .ok()?;
        Some(ReservedPort { number, _claim }).filter(ReservedPort::is_free)
    };
    let mut numbers = (0..COUNT).map(|step| (FIRST + (job % COUNT + step) % COUNT) as u16);
    numbers.find_map(claim).ok_or_else(|| io::Error::other("no port from 20000 to 29999 is free"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_reserved_port_is_free_for_its_job_and_given_to_no_other() {
        let (first, second) = (super::reserve(7777).unwrap(), super::reserve(7777).unwrap());
        assert_ne!(first.number, second.number);
        std::net::TcpListener::bind(("127.0.0.1", first.number)).unwrap();
    }

    #[test]
    fn a_port_with_lingering_connections_is_passed_over() {
        let port = super::reserve(8888).unwrap().number;
        let server = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
        let _client = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
        drop((server.accept().unwrap(), server));
        assert_ne!(super::reserve(8888).unwrap().number, port);
    }
}
