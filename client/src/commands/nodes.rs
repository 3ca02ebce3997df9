use crate::{
    Client,
    terminal::{Format, print_bytes, print_facts, print_json, remark, size, time, warn},
};
use anyhow::{Context, Result};
use ranq_proto::{
    v1::{ChangeNodeRequest, Node, NodeChange, ReadNodeLogRequest},
    word,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// The same as `ranq nodes`
    List(Format),
    /// Show a node's state and hardware
    Show {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print the log of the pool's prep script
    Logs { name: String },
    /// Let its jobs finish, and give it no new ones
    Drain {
        name: String,
        /// Shown in `ranq nodes`
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Undo a drain
    Resume { name: String },
    /// Run the pool's prep script again
    Reprep { name: String },
    /// Take its hardware as it now is, and forget its past faults
    Reset { name: String },
    /// Lose the files that it keeps of ended jobs, and that were never collected
    Discard { name: String },
    /// Forget an idle or lost node; its certificate stops working
    Remove {
        name: String,
        /// Even if it has files that were never collected
        #[arg(short, long)]
        force: bool,
    },
}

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
            word(node.state()),
            format!("{}/{}", node.cpus_used, hardware.cpus),
            format!("{}/{}", node.gpus_used, hardware.offered_gpus().count()),
            size(hardware.memory_bytes),
            node.jobs.len().to_string(),
            node.storage_faults
                .first()
                .filter(|_| node.reason.is_empty())
                .map_or(&node.reason, |fault| &fault.detail)
                .clone(),
        ]
    })
}

impl Command {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let mut cluster = client.connection.cluster();
        let (name, change, reason) = match self {
            Self::List(format) => return list(client, format).await,
            Self::Show { name, format } => {
                let node =
                    client.nodes(&name).await?.pop().context("the scheduler sent no node")?;
                return if format.json { print_json(&node) } else { show(node) };
            }
            Self::Logs { name } => {
                let text =
                    cluster.read_node_log(ReadNodeLogRequest { name }).await?.into_inner().text;
                if text.is_empty() {
                    remark("no prep script has run on this node");
                }
                return print_bytes(&text);
            }
            Self::Drain { name, reason } => (name, NodeChange::Drain, reason),
            Self::Resume { name } => (name, NodeChange::Resume, None),
            Self::Reprep { name } => (name, NodeChange::Reprep, None),
            Self::Reset { name } => (name, NodeChange::Reset, None),
            Self::Discard { name } => (name, NodeChange::Discard, None),
            Self::Remove { name, force: false } => (name, NodeChange::Remove, None),
            Self::Remove { name, force: true } => (name, NodeChange::ForceRemove, None),
        };
        cluster
            .change_node(ChangeNodeRequest {
                name: name.clone(),
                change: change.into(),
                reason: reason.unwrap_or_default(),
            })
            .await?;
        if change == NodeChange::Resume {
            for node in client.nodes(&name).await?.iter().filter(|node| !node.reason.is_empty()) {
                warn(&format!("node {name} is still {}: {}", word(node.state()), node.reason));
            }
        }
        Ok(())
    }
}

fn show(node: Node) -> Result<()> {
    let mut facts = vec![
        ("node", node.name.clone()),
        ("state", word(node.state())),
        ("reason", node.reason),
        ("last heard", time(node.last_heard_at)),
        ("pool", node.pool),
        (
            "labels",
            Vec::from_iter(node.labels.iter().map(|(name, value)| format!("{name}={value}")))
                .join(" "),
        ),
        ("address", node.address),
        ("agent", node.agent_version),
        ("jobs", node.jobs.iter().map(u64::to_string).collect::<Vec<_>>().join(" ")),
    ];
    facts.extend(node.hardware.unwrap_or_default().facts());
    facts.extend(
        node.findings
            .iter()
            .map(|finding| ("failing", format!("{}: {}", finding.check, finding.detail))),
    );
    facts.extend(node.storage_faults.into_iter().map(|fault| ("storage", fault.detail)));
    facts.extend(node.warnings.into_iter().map(|warning| ("warning", warning)));
    print_facts(facts)
}
