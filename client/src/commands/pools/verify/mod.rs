//! `ranq pool verify`: tests a pool's nodes, and compares each with its peers.

mod report;
mod versions;

use crate::{Client, terminal::Format};
use anyhow::Result;
use report::NodeReport;

#[derive(clap::Args)]
pub struct Verify {
    pool: String,
    /// Judge only these [default: all]
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// Drain the nodes that fail
    #[arg(long)]
    drain: bool,
    #[command(flatten)]
    format: Format,
}

impl Verify {
    /// Returns the process's exit code.
    pub async fn execute(self, client: &Client) -> Result<u8> {
        client.pool(&self.pool).await?;
        let mut nodes = client.nodes("").await?;
        nodes.retain(|node| node.pool == self.pool);
        let all = Vec::from_iter(nodes.iter().map(versions::of_node));
        let mut reports = Vec::new();
        for (node, own) in nodes.iter().zip(&all) {
            if !self.nodes.is_empty() && !self.nodes.contains(&node.name) {
                continue;
            }
            let mut report = NodeReport { name: node.name.clone(), ..NodeReport::default() };
            report.inconclusive.push("only its versions were compared".into());
            for (name, value) in own.iter().filter(|it| !versions::ONLY_NOTED.contains(&&**it.0)) {
                let values = Vec::from_iter(all.iter().filter_map(|it| Some(&**it.get(name)?)));
                let usual = versions::usual(&values, &[]).filter(|usual| usual != value);
                report.failures.extend(usual.map(|it| format!("{name}: {value}, not {it}")));
            }
            if self.drain && report.has_failed() {
                let request = ranq_proto::v1::ChangeNodeRequest {
                    name: node.name.clone(),
                    change: ranq_proto::v1::NodeChange::Drain.into(),
                    reason: report.failures.join("; "),
                };
                client.connection.cluster().change_node(request).await?;
                report.drained = true;
            }
            reports.push(report);
        }
        report::print_all(self.format, &self.pool, &reports, &[])?;
        Ok(u8::from(!reports.iter().all(NodeReport::has_passed)))
    }
}
