//! Chooses the address by which one machine reaches a node.
//!
//! A node's address is the one from which it reaches the scheduler. On the scheduler's own machine,
//! or behind a tunnel, that may be loopback, which another machine must never be given.

use crate::core::model::{Node, Refusal, Share};
use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

fn is_loopback(address: &str) -> bool {
    address.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn shared_leading_bits(a: IpAddr, b: IpAddr) -> u32 {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => 1 + (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => 1 + (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => 0,
    }
}

/// The node's outer address that is most like one of `others`. One that another machine has too,
/// such as that of Docker's bridge, leads nowhere.
fn outer_address(node: &Node, others: &[IpAddr]) -> Option<IpAddr> {
    let own = node.live.outer_addresses.iter().copied().filter(|ip| !others.contains(ip));
    let likeness = |ip| others.iter().map(|&other| shared_leading_bits(ip, other)).max();
    own.rev().max_by_key(|&ip| likeness(ip))
}

/// Where `scraper` finds the node's metrics, if it can reach them.
pub fn of_metrics(node: &Node, scraper: IpAddr) -> Option<SocketAddr> {
    let served: SocketAddr = node.http_address.parse().ok()?;
    let is_local = scraper.is_loopback() && is_loopback(&node.address);
    let ip = match served.ip() {
        ip if ip.is_loopback() => is_local.then_some(ip)?,
        ip if ip.is_unspecified() && is_local => node.address.parse().ok()?,
        ip if ip.is_unspecified() => outer_address(node, &[scraper])?,
        ip => ip,
    };
    Some(SocketAddr::new(ip, served.port()))
}

/// The address by which the gang's other machines reach the machine of this loopback node, if
/// there are any.
fn seen_from_outside(node: &Node, gang: &[&Node]) -> Option<IpAddr> {
    let ours = &node.live.outer_addresses;
    let (mut elsewhere, mut given) = (Vec::new(), None);
    for other in gang {
        let theirs = &other.live.outer_addresses;
        match other.address.parse::<IpAddr>() {
            Ok(ip) if ours.contains(&ip) => given = Some(ip),
            Ok(ip) if !ip.is_loopback() => elsewhere.push(ip),
            _ if ours != theirs && !ours.is_empty() => elsewhere.extend(theirs),
            _ => {}
        }
    }
    // An address of this machine's that another agent was given with `--address` is known to work.
    let likeliest = || outer_address(node, &elsewhere).or(ours.first().copied());
    given.or_else(|| likeliest().filter(|_| !elsewhere.is_empty()))
}

/// In the gang's order. Nodes on one machine keep their loopback addresses, which tell them apart.
pub fn of_gang(gang: &[&Node]) -> Vec<String> {
    let mut machines = BTreeMap::new();
    let mut addresses = Vec::new();
    for node in gang {
        let outer = is_loopback(&node.address).then(|| {
            *machines
                .entry(&node.live.outer_addresses)
                .or_insert_with(|| seen_from_outside(node, gang))
        });
        addresses.push(outer.flatten().map_or_else(|| node.address.clone(), |ip| ip.to_string()));
    }
    addresses
}

pub fn check(shares: &[Share]) -> Result<(), Refusal> {
    let is_inward = |share: &&Share| is_loopback(&share.address);
    match shares.iter().find(is_inward).filter(|_| !shares.iter().all(|it| is_inward(&it))) {
        Some(Share { node, address, .. }) => Err(Refusal::Invalid(format!(
            "node {node} has only the address {address}, which the job's other nodes cannot reach; \
             an admin must upgrade its agent, or give that an --address"
        ))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(address: &str, outer: &str) -> Node {
        let mut node = Node { address: address.into(), ..Node::default() };
        node.live.outer_addresses =
            outer.split_whitespace().map(|ip| ip.parse().unwrap()).collect();
        node
    }

    #[test]
    fn loopback_is_replaced_only_for_another_machine() {
        let outer = "172.17.0.1 52.1.1.1 10.0.0.4";
        let (head, twin) = (node("127.0.0.1", outer), node("127.0.0.2", outer));
        let (worker, tunnelled) = (node("10.0.0.9", ""), node("127.0.0.1", "172.17.0.1 10.0.0.7"));
        assert_eq!(of_gang(&[&head, &twin]), ["127.0.0.1", "127.0.0.2"]);
        assert_eq!(of_gang(&[&head, &worker]), ["10.0.0.4", "10.0.0.9"]);
        assert_eq!(of_gang(&[&head, &tunnelled]), ["10.0.0.4", "10.0.0.7"]);
        let given = node("10.0.0.4", "");
        assert_eq!(of_gang(&[&head, &given]), ["10.0.0.4", "10.0.0.4"]);
    }

    #[test]
    fn a_scraper_is_never_sent_to_another_machines_loopback() {
        let target = |node: &Node, served: &str, scraper: &str| {
            let node = Node { http_address: served.into(), ..node.clone() };
            of_metrics(&node, scraper.parse().unwrap()).map(|it| it.to_string())
        };
        let (head, worker) = (node("127.0.0.1", "172.17.0.1 10.0.0.4"), node("10.0.0.9", ""));
        assert_eq!(target(&head, "0.0.0.0:9", "10.0.0.2").unwrap(), "10.0.0.4:9");
        assert_eq!(target(&head, "0.0.0.0:9", "127.0.0.1").unwrap(), "127.0.0.1:9");
        assert_eq!(target(&head, "127.0.0.1:9", "127.0.0.1").unwrap(), "127.0.0.1:9");
        assert_eq!(target(&head, "127.0.0.1:9", "10.0.0.2"), None);
        assert_eq!(target(&worker, "127.0.0.1:9", "127.0.0.1"), None);
    }
}
