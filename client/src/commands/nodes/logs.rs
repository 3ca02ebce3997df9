//! `ranq node logs`.

use super::Selection;
use crate::{
    Client,
    terminal::{print, print_bytes, remark},
};
use anyhow::Result;
use ranq_proto::v1::ReadNodeLogRequest;

#[derive(clap::Args)]
pub struct Logs {
    #[command(flatten)]
    nodes: Selection,
}

impl Logs {
    /// Returns the exit code. A node that is out of reach does not hide the others' logs.
    pub async fn execute(self, client: &Client) -> Result<u8> {
        let mut exit_code = 0;
        for node in self.nodes.resolve(client).await? {
            let request = ReadNodeLogRequest { name: node.name.clone() };
            let text = match client.connection.cluster().read_node_log(request).await {
                Ok(response) => response.into_inner().text,
                Err(status) => {
                    exit_code = crate::report(&status.into());
                    continue;
                }
            };
            if text.is_empty() {
                remark(&format!("no prep script has run on node {}", node.name));
            } else if self.nodes.is_one_name() {
                print_bytes(&text)?;
            } else {
                for line in String::from_utf8_lossy(&text).lines() {
                    print(&format!("{}: {}", node.name, ranq_proto::printable(line)))?;
                }
            }
        }
        Ok(exit_code)
    }
}
