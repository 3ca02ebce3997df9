//! `node reboot`. The scheduler does the work, so it goes on without this command.

use super::Selection;
use crate::{Client, commands::pools::Work, terminal::warn};
use anyhow::Result;
use ranq_proto::v1::RebootNodesRequest;
use ranq_spec::foreign::slurm::hostlist::fold_sorted;
use std::collections::BTreeSet;

#[derive(clap::Args)]
pub struct Reboot {
    #[command(flatten)]
    nodes: Selection,
    /// Wait until all are back; exit with 1 if that stops
    #[arg(long)]
    wait: bool,
    /// Call off their reboot
    #[arg(long, conflicts_with = "wait")]
    cancel: bool,
}

impl Reboot {
    /// Returns the exit code.
    pub async fn execute(self, client: &Client) -> Result<u8> {
        let nodes = self.nodes.resolve(client).await?;
        let names = nodes.iter().map(|node| node.name.clone()).collect();
        let request = RebootNodesRequest { names, cancel: self.cancel };
        let left_out =
            client.connection.cluster().reboot_nodes(request).await?.into_inner().left_out;
        if !left_out.is_empty() {
            let why = if self.cancel { "rebooting already" } else { "not connected, and left out" };
            warn(&format!("{why}: {}", fold_sorted(left_out)));
        }
        let mut exit_code = 0;
        for pool in BTreeSet::from_iter(nodes.iter().map(|node| &node.pool)) {
            let pool = client.retry(async || client.pool(pool).await).await?;
            exit_code |= Work::Reboot.follow(client, pool, self.wait).await?;
        }
        Ok(exit_code)
    }
}
