//! Compares what nodes have: hardware, drivers and firmware.

use ranq_proto::v1::Node;
use std::collections::BTreeMap;

/// Clouds mix these within one VM size, and updates change them, so they fail no node.
pub const ONLY_NOTED: [&str; 4] = ["agent", "BIOS", "CPU model", "kernel"];

/// What the scheduler knows of a node.
pub fn of_node(node: &Node) -> BTreeMap<String, String> {
    let hardware = node.hardware.clone().unwrap_or_default();
    let gpus = hardware.gpus.iter().map(|gpu| gpu.name.clone().unwrap_or("GPU".into()));
    let ports = hardware.active_fabric_ports().map(|port| match port.rate_gbps {
        Some(rate) => format!("{rate} Gb/s"),
        None => port.link_layer.clone(),
    });
    BTreeMap::from([
        ("agent".into(), node.agent_version.clone()),
        ("CPUs".into(), hardware.cpus.to_string()),
        ("GPUs".into(), tally(gpus)),
        ("GPU driver".into(), hardware.gpu_driver.clone().unwrap_or("none".into())),
        ("fabric ports".into(), tally(ports)),
    ])
}

fn counts<T: Ord>(items: impl Iterator<Item = T>) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    items.for_each(|item| *counts.entry(item).or_default() += 1);
    counts
}

fn tally(items: impl Iterator<Item = String>) -> String {
    let parts = Vec::from_iter(counts(items).iter().map(|(item, n)| format!("{n} x {item}")));
    if parts.is_empty() { "none".into() } else { parts.join(" and ") }
}

/// The value that more nodes have than any other. Nodes that are in service already decide if they
/// can, so that a batch of new nodes cannot outvote them.
pub fn usual<'a>(judged: &[&'a str], peers: &[&'a str]) -> Option<&'a str> {
    let most_common = |values: &[&'a str]| {
        let counts = counts(values.iter().copied());
        let most = counts.values().max()?;
        let mut winners = counts.iter().filter(|(_, count)| *count == most);
        winners.next().filter(|_| winners.next().is_none()).map(|(value, _)| *value)
    };
    most_common(peers).or_else(|| most_common(&[judged, peers].concat()))
}

#[cfg(test)]
mod tests {
    use super::usual;

    #[test]
    fn the_most_common_version_is_the_usual_one_and_peers_decide_first() {
        assert_eq!(usual(&["550", "535", "550", "570"], &[]), Some("550"));
        assert_eq!(usual(&["550", "535"], &[]), None);
        assert_eq!(usual(&["535", "535", "535"], &["550", "550"]), Some("550"));
        assert_eq!(usual(&["535"], &["550", "535"]), Some("535"));
        assert_eq!(usual(&[], &[]), None);
    }
}
