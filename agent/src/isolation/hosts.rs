//! A job's /etc/hosts, in which its nodes' names lead to the addresses that they reach each other by.

use crate::network;
use ranq_proto::v1::Assignment;
use std::{collections::HashSet, fmt::Write, fs};

pub const FILE: &str = "/etc/hosts";

pub fn of(assignment: &Assignment) -> String {
    let gang = Vec::from_iter(assignment.members().map(|member| (member.name, member.address)));
    let nodes = String::from_utf8_lossy(&fs::read(FILE).unwrap_or_default()).into_owned();
    merge(&nodes, &gang, assignment.node_rank as usize, &network::host_name())
}

/// A resolver gives all the addresses that the file has for a name, so the node's own lines lose these names.
fn merge(nodes: &str, gang: &[(String, String)], own_rank: usize, host_name: &str) -> String {
    let lines = nodes.lines().map(|line| line.split('#').next().unwrap_or_default());
    let lines = Vec::from_iter(lines.map(|line| Vec::from_iter(line.split_whitespace())));
    // It goes first, where `hostname --fqdn` looks.
    let is_full = |it: &&str| it.strip_prefix(host_name).is_some_and(|it| it.starts_with('.'));
    let full_name = lines.iter().flat_map(|words| words.iter().skip(1).copied()).find(is_full);
    let mut taken = HashSet::from(["localhost".to_owned()]);
    let mut text = String::new();
    for (rank, (name, address)) in gang.iter().enumerate() {
        let own = (rank == own_rank).then_some(host_name);
        let full = full_name.filter(|_| own.is_some());
        let is_others = |it: &&str| gang.iter().any(|(other, _)| other == it && other != name);
        let names = full.into_iter().chain(own.filter(|it| !is_others(it))).chain([&**name]);
        let names = Vec::from_iter(names.filter(|name| taken.insert(name.to_lowercase())));
        if !names.is_empty() {
            let _ = writeln!(text, "{address} {}", names.join(" "));
        }
    }
    taken.remove("localhost");
    for (address, names) in lines.iter().filter_map(|words| words.split_first()) {
        let names =
            Vec::from_iter(names.iter().copied().filter(|it| !taken.contains(&it.to_lowercase())));
        if !names.is_empty() {
            let _ = writeln!(text, "{address} {}", names.join(" "));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gangs_names_replace_the_nodes_and_all_else_stays() {
        let gang = [("a", "10.0.0.1"), ("b", "10.0.0.2")].map(|(n, ip)| (n.into(), ip.into()));
        let nodes = "127.0.0.1\tlocalhost vm\r\n127.0.1.1 vm.lab vm # ours\n\n10.9.9.9 files A\n";
        assert_eq!(
            merge(nodes, &gang, 1, "vm"),
            "10.0.0.1 a\n10.0.0.2 vm.lab vm b\n127.0.0.1 localhost\n10.9.9.9 files\n"
        );
        assert_eq!(
            merge("::1 localhost", &gang, 0, "localhost"),
            "10.0.0.1 a\n10.0.0.2 b\n::1 localhost\n"
        );
        assert_eq!(merge("", &gang, 0, "b"), "10.0.0.1 a\n10.0.0.2 b\n");
    }
}
