//! Compares what nodes have: hardware, drivers and firmware.

use super::subject::Subject;
use crate::terminal::size;
use ranq_proto::v1::Node;
use std::collections::{BTreeMap, BTreeSet};

/// Clouds mix these within one VM size, and updates change them, so they fail no node.
const ONLY_NOTED: [&str; 4] = ["agent", "BIOS", "CPU model", "kernel"];

/// Kernels and firmware keep slightly different amounts of it for themselves.
const LEAST_SHARE_OF_MEMORY: f64 = 0.95;

pub fn compare(subjects: &mut [Subject], busy_peers: &[Node]) {
    let of_busy = Vec::from_iter(busy_peers.iter().map(of_node));
    let names = subjects.iter().flat_map(|it| it.report.versions.keys().cloned());
    for name in BTreeSet::from_iter(names) {
        let values = |of_standard| {
            let subjects = subjects.iter().filter(|it| it.sets_standard == of_standard);
            Vec::from_iter(subjects.filter_map(|it| Some(&**it.report.versions.get(&name)?)))
        };
        let mut standard = values(true);
        standard.extend(of_busy.iter().filter_map(|versions| Some(&**versions.get(&name)?)));
        let usual = usual(&values(false), &standard).map(String::from);
        let is_only_noted = ONLY_NOTED.contains(&&*name);
        for Subject { report, .. } in subjects.iter_mut().filter(|it| it.has_run_a_job) {
            let Some(own) = report.versions.get(&name) else {
                report.untested.insert(name.clone(), "the node does not show it".into());
                continue;
            };
            let (list, text) = match &usual {
                Some(usual) if usual == own => continue,
                Some(usual) => (&mut report.failures, format!("its peers have {usual}")),
                None => (&mut report.inconclusive, "no value is the most common".into()),
            };
            let list = if is_only_noted { &mut report.notes } else { list };
            list.push(format!("{name}: {own}, and {text}"));
        }
    }
    compare_memory(subjects, busy_peers);
}

fn compare_memory(subjects: &mut [Subject], busy_peers: &[Node]) {
    let tested = Vec::from_iter(subjects.iter_mut().filter(|it| it.has_run_a_job));
    let all =
        tested.iter().map(|it| &it.hardware).chain(busy_peers.iter().flat_map(|it| &it.hardware));
    let mut sizes = Vec::from_iter(all.map(|hardware| hardware.memory_bytes));
    sizes.sort_unstable();
    let usual = sizes.get(sizes.len() / 2).copied().unwrap_or(0);
    for Subject { hardware, report, .. } in tested {
        if (hardware.memory_bytes as f64) < usual as f64 * LEAST_SHARE_OF_MEMORY {
            let (own, usual) = (size(hardware.memory_bytes), size(usual));
            report.failures.push(format!("memory: {own}, and its peers have {usual}"));
        }
    }
}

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
fn usual<'a>(judged: &[&'a str], peers: &[&'a str]) -> Option<&'a str> {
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
