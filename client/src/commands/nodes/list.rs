//! `ranq nodes`.

use super::select;
use crate::{
    Client,
    commands::filters::state,
    job_flags::pair,
    terminal::{Format, remark, size},
};
use anyhow::Result;
use ranq_proto::v1::{Node, NodeState};
use std::collections::BTreeSet;

#[derive(clap::Args)]
pub struct List {
    /// Only these: names, or lists such as 'gpu[01-04,07],head'
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// Only this pool's
    #[arg(long)]
    pool: Option<String>,
    /// Only those that are starting, preparing, unverified, ready, drained, unhealthy, lost or off
    #[arg(long, value_name = "STATE,...", value_delimiter = ',', value_parser = state::<NodeState>)]
    state: Vec<NodeState>,
    /// Only those with this label; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
    /// Show the versions of the agent, the kernel, the GPU driver and the fabric's firmware
    #[arg(long)]
    versions: bool,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let mut nodes = select(client, &self.nodes, self.pool.as_deref()).await?;
        if nodes.is_empty() {
            let flag = self.pool.iter().map(|pool| format!(" --pool {pool}")).collect::<String>();
            remark(&format!(
                "no node has joined; `ranq token create{flag}` prints a token for `ranq agent run`"
            ));
        }
        nodes.retain(|node| self.admits(node));
        if self.versions {
            let header = "NAME POOL STATE AGENT KERNEL GPU-DRIVER FABRIC-FIRMWARE";
            self.format.list(&nodes, header, |node| row(node, versions(node)))
        } else {
            let header = "NAME POOL STATE CPUS GPUS MEMORY JOBS REASON";
            self.format.list(&nodes, header, |node| row(node, load(node)))
        }
    }

    fn admits(&self, node: &Node) -> bool {
        let is_in = |&state: &NodeState| {
            node.state() == state || (state == NodeState::Drained && node.drained)
        };
        (self.state.is_empty() || self.state.iter().any(is_in))
            && self.label.iter().all(|(name, value)| node.labels.get(name) == Some(value))
    }
}

fn row(node: &Node, rest: Vec<String>) -> Vec<String> {
    [vec![node.name.clone(), node.pool.clone(), node.state_and_drain()], rest].concat()
}

fn load(node: &Node) -> Vec<String> {
    let hardware = node.hardware.clone().unwrap_or_default();
    vec![
        format!("{}/{}", node.cpus_used, hardware.cpus),
        format!("{}/{}", node.gpus_used, hardware.offered_gpus().count()),
        size(hardware.memory_bytes),
        node.jobs.len().to_string(),
        node.notice(),
    ]
}

fn versions(node: &Node) -> Vec<String> {
    let hardware = node.hardware.clone().unwrap_or_default();
    let fabric = hardware.infiniband.into_iter().filter(|port| port.is_fabric);
    let firmware = BTreeSet::from_iter(fabric.filter_map(|port| port.firmware));
    let versions = [
        node.agent_version.clone(),
        hardware.kernel.unwrap_or_default(),
        hardware.gpu_driver.unwrap_or_default(),
        Vec::from_iter(firmware).join(","),
    ];
    versions.map(|version| if version.is_empty() { "-".into() } else { version }).into()
}
