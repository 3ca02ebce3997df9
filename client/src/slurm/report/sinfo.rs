//! `sinfo`.

use super::{
    columns::{Columns, Field},
    date_line,
};
use crate::{
    slurm::{admit::feature, parse, usage, with_client},
    terminal::print_bytes,
};
use anyhow::Result;
use ranq_proto::v1::{Hardware, Node, NodeState, Pool};
use ranq_spec::{
    DEFAULT_POOL,
    foreign::slurm::{hostlist, units},
};

const OPTIONS: &str =
    "a|all M|clusters= e|exact o|format= O|Format= R|list-reasons local l|long N|Node noconvert
    n|nodes= h|noheader p|partition= r|responding t|states= s|summarize";

const FIELDS: [Field; 21] = [
    ('P', "Partition", "PARTITION"),
    ('R', "PartitionName", "PARTITION"),
    ('a', "Available", "AVAIL"),
    ('l', "Time", "TIMELIMIT"),
    ('L', "DefaultTime", "DEFAULTTIME"),
    ('D', "Nodes", "NODES"),
    ('t', "StateCompact", "STATE"),
    ('T', "StateLong", "STATE"),
    ('N', "NodeList", "NODELIST"),
    ('n', "NodeHost", "HOSTNAMES"),
    ('o', "NodeAddr", "NODE_ADDR"),
    ('c', "CPUs", "CPUS"),
    ('X', "Sockets", "SOCKETS"),
    ('m', "Memory", "MEMORY"),
    ('G', "Gres", "GRES"),
    ('f', "Features", "AVAIL_FEATURES"),
    ('E', "Reason", "REASON"),
    ('C', "CPUsState", "CPUS(A/I/O/T)"),
    ('A', "NodeAI", "NODES(A/I)"),
    ('F', "NodeAIOT", "NODES(A/I/O/T)"),
    ('V', "Cluster", "CLUSTER"),
];

/// The fields that sum over a line's nodes. Nodes that differ in any other get lines of their own.
const SUMS: [&str; 5] = ["Nodes", "NodeList", "CPUsState", "NodeAI", "NodeAIOT"];

pub fn run(words: &[String]) -> Result<()> {
    let Some((options, rest)) = parse("sinfo [OPTIONS]", OPTIONS, words)? else { return Ok(()) };
    if let Some(stray) = rest.first() {
        return Err(usage(format!("`{stray}` is no option")));
    }
    let format = match ["list-reasons", "summarize", "Node", "long"].map(|name| options.has(name)) {
        [true, ..] => "%20E %N",
        [_, true, ..] => "%P %.5a %.10l %.16F %N",
        [_, _, true, true] => "%N %.6D %P %.11T %.4c %.6m %.8f %20E",
        [_, _, true, _] => "%N %.6D %P %6t",
        [.., true] => "%P %.5a %.10l %.6D %.11T %N",
        _ => "%P %.5a %.10l %.6D %.6t %N",
    };
    let mut columns = Columns::chosen(&FIELDS, &options, format).map_err(usage)?;
    let names = options.read("nodes", hostlist::expand).map_err(usage)?;
    let (mut pools, mut nodes) =
        with_client(async |client| Ok((client.pools().await?, client.nodes("").await?)))?;
    let (wanted, states) = (options.list("partition"), options.list("states"));
    // As Slurm does, it hides the partitions that the user may not use.
    pools.retain(|pool| match wanted.is_empty() {
        true => options.has("all") || !pool.refuses_caller,
        false => wanted.contains(&&*pool.name),
    });
    nodes.retain(|node| {
        let (long, short) = state(node);
        let down = if node.state() == NodeState::Lost { "down" } else { long };
        let is_named =
            |word: &&str| [long, short, down].iter().any(|it| it.starts_with(&word.to_lowercase()));
        names.as_ref().is_none_or(|names| names.contains(&node.name))
            && (states.is_empty() || states.iter().any(is_named))
            && (!options.has("responding") || node.state() != NodeState::Lost)
            && (!options.has("list-reasons") || !is_in_service(node))
    });
    sort(&mut nodes);
    if !options.has("format") && !options.has("Format") {
        columns
            .widen("Partition", pools.iter().map(|pool| pool.name.len() + 1).fold(9, usize::max));
        if options.has("Node") {
            columns.widen("NodeList", nodes.iter().map(|node| node.name.len()).fold(9, usize::max));
        }
    }
    let mut text = String::new();
    if !options.has("noheader") {
        text.extend(options.has("long").then(date_line).into_iter().chain([columns.heading()]));
    }
    let mut lines: Vec<(Vec<String>, &Pool, Vec<&Node>)> = Vec::new();
    for pool in &pools {
        let of_pool = Vec::from_iter(nodes.iter().filter(|node| node.pool == pool.name));
        if pool.node_count == 0
            && columns.names().any(|name| name.starts_with("Partition"))
            && !options.has("Node")
        {
            lines.push((Vec::new(), pool, Vec::new()));
        }
        for node in of_pool {
            let differing = columns.names().filter(|name| !SUMS.contains(name));
            let key = Vec::from_iter(differing.map(|name| pool_cell(name, pool, &[node])));
            match lines
                .iter_mut()
                .find(|line| line.0 == key && !line.2.is_empty())
                .filter(|_| !options.has("Node"))
            {
                Some(line) => line.2.push(node),
                None => lines.push((key, pool, vec![node])),
            }
        }
    }
    text.extend(
        lines.iter().map(|(_, pool, nodes)| columns.row(|name| pool_cell(name, pool, nodes))),
    );
    print_bytes(text.as_bytes())
}

pub(super) fn sort(nodes: &mut [Node]) {
    nodes.sort_by_cached_key(|node| hostlist::order(&node.name));
}

fn is_in_service(node: &Node) -> bool {
    !node.drained
        && !matches!(
            node.state(),
            NodeState::Drained | NodeState::Unhealthy | NodeState::Lost | NodeState::Unverified
        )
}

/// Its long and short forms.
pub(super) fn state(node: &Node) -> (&'static str, &'static str) {
    let cpus = node.hardware.as_ref().map_or(0, |hardware| hardware.cpus);
    match node.state() {
        NodeState::Ready if node.cpus_used == 0 => ("idle", "idle"),
        NodeState::Ready if node.cpus_used < cpus => ("mixed", "mix"),
        NodeState::Ready => ("allocated", "alloc"),
        NodeState::Drained | NodeState::Unhealthy if node.cpus_used > 0 => ("draining", "drng"),
        NodeState::Drained | NodeState::Unhealthy => ("drained", "drain"),
        NodeState::Unverified => ("drained", "drain"),
        NodeState::Lost if node.drained && node.cpus_used > 0 => ("draining*", "drng*"),
        NodeState::Lost if node.drained => ("drained*", "drain*"),
        NodeState::Off if node.drained => ("drained~", "drain~"),
        _ if node.drained && node.cpus_used > 0 => ("draining#", "drng#"),
        _ if node.drained => ("drained#", "drain#"),
        NodeState::Lost | NodeState::Unspecified => ("down*", "down*"),
        NodeState::Off => ("idle~", "idle~"),
        NodeState::Starting | NodeState::Preparing => ("idle#", "idle#"),
    }
}

/// The cells that a pool's policy decides, and then the rest.
fn pool_cell(name: &str, pool: &Pool, nodes: &[&Node]) -> String {
    let time = |millis: Option<u64>, unset: &str| {
        millis.map_or(unset.into(), |millis| units::short_clock(millis.div_ceil(1000)))
    };
    match name {
        "Time" => time(pool.max_time_limit_ms, "infinite"),
        "DefaultTime" => time(pool.default_time_limit_ms, "n/a"),
        _ => cell(name, &pool.name, nodes),
    }
}

pub(super) fn cell(name: &str, pool: &str, nodes: &[&Node]) -> String {
    let of_hardware =
        |node: &Node, read: fn(&Hardware) -> u64| node.hardware.as_ref().map_or(0, read);
    let first =
        |read: &dyn Fn(&Node) -> String| nodes.first().map_or("n/a".into(), |node| read(node));
    let number = |read| nodes.first().map_or(0, |node| of_hardware(node, read)).to_string();
    // How many are in use, idle and out of service.
    let shares = |sizes: &dyn Fn(&Node) -> (u64, u64)| {
        nodes.iter().fold([0; 3], |[used, idle, other], node| match sizes(node) {
            (taken, all) if is_in_service(node) => {
                [used + taken, idle + all.saturating_sub(taken), other]
            }
            (taken, all) => [used + taken, idle, other + all.saturating_sub(taken)],
        })
    };
    let all_four =
        |[used, idle, other]: [u64; 3]| format!("{used}/{idle}/{other}/{}", used + idle + other);
    let by_node = shares(&|node| ((node.cpus_used > 0).into(), 1));
    let or_null = |text: String| if text.is_empty() { "(null)".into() } else { text };
    match name {
        "Partition" if pool == DEFAULT_POOL => format!("{pool}*"),
        "Partition" | "PartitionName" => pool.into(),
        "Available" => "up".into(),
        "Cluster" => "ranq".into(),
        "Nodes" => nodes.len().to_string(),
        "NodeList" => hostlist::fold(&Vec::from_iter(nodes.iter().map(|node| &node.name))),
        "StateCompact" => first(&|node| state(node).1.into()),
        "StateLong" => first(&|node| state(node).0.into()),
        "NodeHost" => first(&|node| node.name.clone()),
        "NodeAddr" => first(&|node| node.address.clone()),
        "CPUs" => number(|hardware| hardware.cpus.into()),
        "Sockets" => number(|hardware| hardware.sockets.into()),
        "Memory" => number(|hardware| hardware.memory_bytes >> 20),
        "Gres" => match &*number(|hardware| hardware.offered_gpus().count() as u64) {
            "0" => "(null)".into(),
            gpus => format!("gpu:{gpus}"),
        },
        "Features" => or_null(
            Vec::from_iter(nodes.iter().take(1).flat_map(|it| &it.labels).map(feature)).join(","),
        ),
        "Reason" => first(&|node| if is_in_service(node) { "none".into() } else { node.reasons() }),
        "CPUsState" => all_four(shares(&|node| {
            (node.cpus_used.into(), of_hardware(node, |it| it.cpus.into()))
        })),
        "NodeAI" => format!("{}/{}", by_node[0], by_node[1]),
        "NodeAIOT" => all_four(by_node),
        _ => "n/a".into(),
    }
}
