//! Which nodes a command is for.

use crate::{Client, Usage};
use anyhow::Result;
use ranq_proto::v1::Node;
use ranq_spec::{did_you_mean, foreign::slurm::hostlist};
use std::collections::BTreeSet;

// A doc comment would replace the help of the commands that take it.
#[derive(clap::Args)]
#[group(required = true, multiple = true)]
pub struct Selection {
    /// Names, or lists such as 'gpu[01-04,07],head'
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// All nodes of this pool; nodes that are named must be in it
    #[arg(long)]
    pool: Option<String>,
}

impl Selection {
    /// At least one node. An unknown name is an error, so that a slip changes nothing.
    pub async fn resolve(&self, client: &Client) -> Result<Vec<Node>> {
        let nodes = select(client, &self.nodes, self.pool.as_deref()).await?;
        if let (Some(pool), []) = (&self.pool, &nodes[..]) {
            let way_out = format!("`ranq token create --pool {pool}` lets some join");
            Err(Usage(format!("pool {pool} has no nodes; {way_out}")))?;
        }
        Ok(nodes)
    }

    /// The pool, if no node is named.
    pub fn whole_pool(&self) -> Option<&str> {
        self.pool.as_deref().filter(|_| self.nodes.is_empty())
    }

    /// The form of the output follows from what was typed, and not from how many nodes match.
    pub fn is_one_name(&self) -> bool {
        matches!(&self.nodes[..], [only] if !only.contains(['[', ',', ' ']))
    }
}

/// The nodes in these lists, or all if there is no list, each once and in the scheduler's order.
pub async fn select(client: &Client, lists: &[String], pool: Option<&str>) -> Result<Vec<Node>> {
    let names = expand(lists)?;
    if let Some(pool) = pool {
        client.pool(pool).await?;
    }
    let only = names.first().filter(|_| names.len() == 1 && pool.is_none());
    let mut nodes = client.nodes(only.map_or("", String::as_str)).await?;
    nodes.retain(|node| pool.is_none_or(|pool| node.pool == pool));
    let known = BTreeSet::from_iter(nodes.iter().map(|node| &*node.name));
    let unknown = Vec::from_iter(names.iter().filter(|name| !known.contains(name.as_str())));
    if let Some(first) = unknown.first() {
        let what = match unknown.len() {
            1 => format!("node {first:?} in `ranq nodes`{}", did_you_mean(first, known)),
            _ => format!("nodes {:.200} in `ranq nodes`", hostlist::fold_sorted(unknown)),
        };
        let place = pool.map_or("the cluster".into(), |pool| format!("pool {pool}"));
        Err(Usage(format!("{place} has no {what}")))?;
    }
    nodes.retain(|node| names.is_empty() || names.contains(&node.name));
    Ok(nodes)
}

fn expand(lists: &[String]) -> Result<BTreeSet<String>, Usage> {
    let mut names = BTreeSet::new();
    for list in lists {
        let more = hostlist::expand(list).map_err(Usage)?;
        // An unset shell variable must not stand for a whole pool.
        if more.is_empty() {
            return Err(Usage(format!("{list:?} names no node; `ranq nodes` lists them")));
        }
        names.extend(more);
    }
    Ok(names)
}
