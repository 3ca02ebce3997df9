//! `ranq nodes`.

use crate::{
    Client,
    terminal::{Format, remark, size},
};
use anyhow::Result;

pub async fn list(client: &Client, format: Format) -> Result<()> {
    let nodes = client.nodes("").await?;
    if nodes.is_empty() {
        remark("no node has joined; `ranq token create` prints a token for `ranq agent run`");
    }
    format.list(&nodes, "NAME POOL STATE CPUS GPUS MEMORY JOBS REASON", |node| {
        let hardware = node.hardware.clone().unwrap_or_default();
        vec![
            node.name.clone(),
            node.pool.clone(),
            node.state_and_drain(),
            format!("{}/{}", node.cpus_used, hardware.cpus),
            format!("{}/{}", node.gpus_used, hardware.offered_gpus().count()),
            size(hardware.memory_bytes),
            node.jobs.len().to_string(),
            node.notice(),
        ]
    })
}
