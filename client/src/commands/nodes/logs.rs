//! `ranq node logs`.

use super::Selection;
use crate::{
    Client,
    terminal::{plain_lines, print, print_bytes, remark, say},
};
use anyhow::Result;
use ranq_proto::v1::{NodeState, ReadNodeLogRequest};
use std::io::IsTerminal;

#[derive(clap::Args)]
pub struct Logs {
    #[command(flatten)]
    nodes: Selection,
    /// The agent's own log, with what came before its last start
    #[arg(long)]
    agent: bool,
    /// Only the last N lines of each
    #[arg(long, value_name = "N")]
    tail: Option<usize>,
}

impl Logs {
    /// Returns the exit code. A node that is out of reach does not hide the others' logs.
    pub async fn execute(self, client: &Client) -> Result<u8> {
        let mut exit_code = 0;
        for node in self.nodes.resolve(client).await? {
            // Asking would switch it on.
            if node.state() == NodeState::Off && !self.nodes.is_one_name() {
                say(&format!("node {} is off, and is left out", node.name));
                continue;
            }
            let request = ReadNodeLogRequest { name: node.name.clone(), agent: self.agent };
            match client.connection.cluster().read_node_log(request).await {
                Ok(response) => self.print(&node.name, &response.into_inner().text)?,
                Err(status) if super::concerns_all(&status) => return Err(status.into()),
                Err(status) => exit_code = crate::report(&status.into()),
            }
        }
        Ok(exit_code)
    }

    fn print(&self, node: &str, text: &[u8]) -> Result<()> {
        if text.is_empty() && !self.agent {
            remark(&format!("no prep script has run on node {node}"));
        }
        let lines = Vec::from_iter(text.split_inclusive(|&byte| byte == b'\n'));
        let text = lines[lines.len().saturating_sub(self.tail.unwrap_or(usize::MAX))..].concat();
        let label = if self.nodes.is_one_name() { String::new() } else { format!("{node}: ") };
        if label.is_empty() && !std::io::stdout().is_terminal() {
            return print_bytes(&text);
        }
        plain_lines(&text).iter().try_for_each(|line| print(&format!("{label}{line}")))
    }
}
