//! What was found of each node, as a table or as JSON.

use crate::terminal::{Format, print, print_json, print_table};
use anyhow::Result;
use ranq_proto::{count, printable};
use ranq_spec::foreign::slurm::hostlist::fold_sorted;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Default, Serialize)]
pub struct NodeReport {
    pub name: String,
    /// What is wrong with the node itself.
    pub failures: Vec<String>,
    /// What keeps it from passing, although it may be sound.
    pub inconclusive: Vec<String>,
    /// The reason, by test, for each one that this node lacks the means for.
    pub untested: BTreeMap<String, String>,
    /// Differences that fail no node.
    pub notes: Vec<String>,
    /// The best that it reached, by metric.
    pub rates: BTreeMap<String, Rate>,
    pub versions: BTreeMap<String, String>,
    pub drained: bool,
    /// It was new, and this run has let it in.
    pub admitted: bool,
    /// Why a new node stays out.
    pub not_admitted: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Rate {
    pub value: f64,
    pub unit: &'static str,
}

impl std::fmt::Display for Rate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let decimals = [100.0, 10.0, 0.1].iter().filter(|&&limit| self.value < limit).count();
        write!(f, "{:.decimals$} {}", self.value, self.unit)
    }
}

impl NodeReport {
    pub fn has_failed(&self) -> bool {
        !self.failures.is_empty()
    }

    pub fn has_passed(&self) -> bool {
        !self.has_failed() && self.inconclusive.is_empty()
    }

    fn result(&self) -> &'static str {
        match (self.has_passed(), self.has_failed()) {
            (true, _) => "passed",
            (_, true) => "failed",
            _ => "inconclusive",
        }
    }

    /// The lowest of the rates that belong in this column, such as those of several ports.
    fn cell(&self, column: &str) -> Option<Rate> {
        let rates = self.rates.iter().filter(|(name, _)| name.split(' ').next() == Some(column));
        rates.map(|(_, rate)| *rate).min_by(|a, b| a.value.total_cmp(&b.value))
    }
}

pub fn print_all(format: Format, pool: &str, nodes: &[NodeReport], peers: &[String]) -> Result<()> {
    if format.json {
        #[derive(Serialize)]
        struct Entry<'a> {
            passed: bool,
            result: &'static str,
            #[serde(flatten)]
            node: &'a NodeReport,
        }
        let entry = |node| Entry { node, passed: node.has_passed(), result: node.result() };
        let nodes = Vec::from_iter(nodes.iter().map(entry));
        return print_json(&serde_json::json!({ "pool": pool, "nodes": nodes, "peers": peers }));
    }
    let mut columns = vec!["cpu", "memory", "disk", "mount", "nccl", "tcp", "rdma", "nccl-pair"];
    columns.retain(|column| nodes.iter().any(|node| node.cell(column).is_some()));
    let row = |node: &NodeReport| {
        let result = format!("{}{}", node.result(), if node.drained { ", drained" } else { "" });
        let cell = |column: &&str| node.cell(column).map_or("-".into(), |rate| rate.to_string());
        let details = [&node.failures[..], &node.inconclusive, &node.notes].concat().join("; ");
        let cells = [node.name.clone(), result].into_iter().chain(columns.iter().map(cell));
        cells.chain([details]).collect()
    };
    let header = [&["node", "result"], &columns[..], &["details"]].concat().join(" ");
    print_table(&header.to_uppercase(), nodes.iter().map(row))?;
    summary(nodes, peers).iter().try_for_each(|line| print(&printable(line)))
}

fn summary(nodes: &[NodeReport], peers: &[String]) -> Vec<String> {
    let mut nodes_of = BTreeMap::<_, Vec<&str>>::new();
    for node in nodes {
        node.untested.iter().for_each(|it| nodes_of.entry(it).or_default().push(&node.name));
    }
    let mut tests_of = BTreeMap::<_, Vec<&str>>::new();
    for ((test, why), names) in nodes_of {
        tests_of.entry((why, names)).or_default().push(test);
    }
    let mut lines = vec![String::new()];
    for ((why, names), tests) in tests_of {
        let is_all = names.len() == nodes.len();
        let place = if is_all { String::new() } else { format!(" on {}", names.join(", ")) };
        lines.push(format!("not tested{place}: {} ({why})", tests.join(", ")));
    }
    lines.extend((!peers.is_empty()).then(|| format!("compared with {}", peers.join(", "))));
    lines.extend(admissions(nodes));
    let passed = nodes.iter().filter(|node| node.has_passed()).count();
    lines.push(format!("{passed} of {} passed", count(nodes.len() as u32, "node")));
    lines
}

fn admissions(nodes: &[NodeReport]) -> Vec<String> {
    let admitted = fold_sorted(nodes.iter().filter(|node| node.admitted).map(|node| &node.name));
    let mut lines = Vec::from_iter((!admitted.is_empty()).then(|| format!("admitted: {admitted}")));
    let mut kept_out = BTreeMap::<_, Vec<_>>::new();
    for node in nodes {
        node.not_admitted.iter().for_each(|why| kept_out.entry(why).or_default().push(&node.name));
    }
    for (why, names) in kept_out {
        let names = fold_sorted(names);
        lines.push(format!(
            "not admitted: {names} ({why}); `ranq node admit '{names}'` overrides that"
        ));
    }
    lines
}
