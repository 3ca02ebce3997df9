//! Pools and nodes.

use super::{
    PageRequest,
    answer::{self, Answer},
};
use futures_util::TryStreamExt;
use ranq_proto::{
    Offered,
    v1::{ListNodesRequest, ListPoolsRequest, Node, NodeState, cluster_server::Cluster},
};
use serde::Serialize;
use serde_json::json;
use tonic::Status;

/// A node on the map, which may have thousands.
#[derive(Serialize)]
struct Tile {
    name: String,
    pool: String,
    state: NodeState,
    drained: bool,
    reason: String,
    cpus: u32,
    cpus_used: u32,
    gpus: usize,
    gpus_used: u32,
    gpus_broken: usize,
    gpu_name: Option<String>,
}

impl From<Node> for Tile {
    fn from(mut node: Node) -> Self {
        let hardware = node.hardware.take().unwrap_or_default();
        let is_broken = |gpu: &Offered| {
            let mut named = node.findings.iter().flat_map(|finding| &finding.broken);
            gpu.parent.fault.is_some()
                || named.any(|uuid| uuid == gpu.uuid || *uuid == gpu.parent.uuid)
        };
        Self {
            state: node.state(),
            drained: node.drained,
            cpus: hardware.cpus,
            cpus_used: node.cpus_used,
            gpus: hardware.offered_gpus().count(),
            gpus_used: node.gpus_used,
            gpus_broken: hardware.offered_gpus().filter(is_broken).count(),
            gpu_name: hardware.gpus.first().and_then(|gpu| gpu.name.clone()),
            reason: node.notice(),
            name: node.name,
            pool: node.pool,
        }
    }
}

#[derive(Serialize)]
struct Map {
    pools: Vec<String>,
    nodes: Vec<Tile>,
}

impl PageRequest<'_> {
    pub(super) async fn map(&self) -> Answer {
        let pools = self.services.list_pools(self.ask(ListPoolsRequest {})).await?.into_inner();
        let nodes = self.services.list_nodes(self.ask(ListNodesRequest::default())).await?;
        let nodes = nodes.into_inner().map_ok(Tile::from).try_collect().await?;
        answer::json(&Map { pools: pools.pools.into_iter().map(|pool| pool.name).collect(), nodes })
    }

    pub(super) async fn node(&self) -> Answer {
        let request = ListNodesRequest { name: self.query.required("name")? };
        let mut nodes = self.services.list_nodes(self.ask(request)).await?.into_inner();
        let node =
            nodes.try_next().await?.ok_or_else(|| Status::not_found("no node has joined"))?;
        let facts = node.hardware.as_ref().map(|hardware| hardware.facts()).unwrap_or_default();
        answer::json(&json!({"tile": Tile::from(node.clone()), "node": node, "facts": facts}))
    }
}
