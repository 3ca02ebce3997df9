use super::{Doomed, MountFlags, Named, Scope};
use crate::{
    Client, Usage,
    commands::pools,
    terminal::{Indicator, warn},
};
use anyhow::Result;
use ranq_proto::v1::{self, NodeState};
use ranq_spec::{DEFAULT_POOL, Document, foreign::batchai};
use serde_json::{Value, json};
use std::{path::PathBuf, time::Duration};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a pool, or set the mounts and prep of one that exists
    Create(Box<Create>),
    /// Print a pool
    Show(Named),
    /// List the pools
    List,
    /// Hold this many of its VMs on
    Resize {
        #[command(flatten)]
        named: Named,
        #[arg(short, long)]
        target: u32,
    },
    /// Let its queue decide, within these bounds
    AutoScale {
        #[command(flatten)]
        named: Named,
        #[arg(long)]
        min: u32,
        #[arg(long)]
        max: u32,
    },
    /// Switch its VMs off if it has `power`, remove its other nodes, and delete the pool
    Delete(Doomed),
}

#[derive(clap::Args)]
pub struct Create {
    #[command(flatten)]
    named: Named,
    #[arg(short = 'f', long, value_name = "FILE")]
    config_file: Option<PathBuf>,
    #[arg(short, long, conflicts_with = "max")]
    target: Option<u32>,
    #[arg(long, requires = "max")]
    min: Option<u32>,
    #[arg(long)]
    max: Option<u32>,
    /// The pool's prep
    #[arg(long, value_name = "TEXT")]
    setup_task: Option<String>,
    /// Mount the storage account's batchaishare at autoafs, and batchaicontainer at autobfs
    #[arg(long)]
    use_auto_storage: bool,
    #[command(flatten)]
    mounts: MountFlags,
    #[command(flatten)]
    of_vms: OfVms,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Ignored, since the pool has the VMs that join it")]
struct OfVms {
    #[arg(short = 's', long)]
    vm_size: Option<String>,
    #[arg(long)]
    vm_priority: Option<String>,
    #[arg(short, long)]
    image: Option<String>,
    #[arg(long)]
    custom_image: Option<String>,
    #[arg(short, long)]
    user_name: Option<String>,
    #[arg(short, long)]
    password: Option<String>,
    #[arg(short = 'k', long)]
    ssh_key: Option<String>,
    #[arg(long)]
    generate_ssh_keys: bool,
    #[arg(long)]
    subnet: Option<String>,
    #[arg(long)]
    setup_task_output: Option<String>,
}

async fn view(client: &Client, name: &str) -> Result<Value> {
    let (pool, mut nodes) = (client.pool(name).await?, client.nodes("").await?);
    nodes.retain(|node| node.pool == name && node.state() != NodeState::Off);
    let standing = |node: &v1::Node| match node.state() {
        _ if !node.jobs.is_empty() => "running",
        NodeState::Ready => "idle",
        NodeState::Starting | NodeState::Preparing if node.drained => "leaving",
        NodeState::Starting | NodeState::Preparing | NodeState::Unverified => "preparing",
        NodeState::Drained => "leaving",
        _ => "unusable",
    };
    let count = |kind| nodes.iter().filter(|node| standing(node) == kind).count();
    let kinds = ["idle", "running", "preparing", "leaving", "unusable"];
    let is_resizing =
        count("preparing") > 0 || pool.size.is_some_and(|size| size as usize != nodes.len());
    Ok(json!({
        "name": name,
        "allocationState": if is_resizing { "resizing" } else { "steady" },
        "currentNodeCount": nodes.len(),
        "nodeStateCounts": Value::from_iter(kinds.map(|kind| (format!("{kind}NodeCount"), count(kind)))),
        "provisioningState": "succeeded",
    }))
}

impl Create {
    async fn execute(self, client: &Client, scope: &Scope) -> Result<Value> {
        let mut context = self.mounts.context(scope, &self.named.name)?;
        context.setup_task = self.setup_task;
        if self.use_auto_storage {
            context.add_share("batchaishare", "autoafs");
            context.add_container("batchaicontainer", "autobfs");
        }
        let document = self
            .config_file
            .as_deref()
            .map_or_else(|| Document::from_bytes("cluster", b"{}"), Document::open)?;
        let mut cluster = batchai::read_cluster(&document, &context)?;
        let (_, size) = &mut cluster.spec;
        *size = self
            .target
            .map(|target| (target, target))
            .or(self.max.map(|max| (self.min.unwrap_or(0), max)))
            .or(*size);
        if self.of_vms != OfVms::default() {
            warn(
                "the flags for the VMs' size, image, account and network are ignored: the pool has the VMs that join it",
            );
        }
        pools::apply_translated(client, cluster).await?;
        view(client, &self.named.name).await
    }
}

async fn delete(client: &Client, name: String) -> Result<()> {
    let (active, _) = client.jobs(true, usize::MAX).await?;
    if let Some(job) = active.iter().find(|job| job.pool == name) {
        Err(Usage(format!(
            "job {} has not ended on {name}; wait for it, or `ranq cancel {0}`",
            job.id
        )))?;
    } else if name == DEFAULT_POOL {
        Err(Usage(format!("pool {name} always exists")))?;
    }
    let powered = pools::spec_of(&client.pool(&name).await?)?
        .power
        .map(|power| power.names())
        .unwrap_or_default();
    if !powered.is_empty() {
        pools::resize(client, &name, Some(0)).await?;
    }
    let status = Indicator::status();
    while let Some(node) = client
        .nodes("")
        .await?
        .into_iter()
        .find(|node| node.pool == name && node.state() != NodeState::Off)
    {
        if powered.contains(&node.name) {
            status.set(&format!("waiting for {} to be off: {}", node.name, node.reason));
            tokio::time::sleep(Duration::from_secs(1)).await;
        } else {
            let change = v1::NodeChange::Remove.into();
            client
                .connection
                .cluster()
                .change_node(v1::ChangeNodeRequest {
                    name: node.name.clone(),
                    change,
                    reason: String::new(),
                })
                .await?;
            warn(&format!("node {} is removed, but ranq cannot switch its VM off", node.name));
        }
    }
    Ok(client.connection.cluster().remove_pool(v1::RemovePoolRequest { name }).await.map(drop)?)
}

impl Command {
    pub async fn execute(self, client: &Client, scope: &Scope) -> Result<Value> {
        match self {
            Self::Create(create) => create.execute(client, scope).await,
            Self::Show(named) => view(client, &named.name).await,
            Self::List => {
                let mut views = Vec::new();
                for pool in client.pools().await? {
                    views.push(view(client, &pool.name).await?);
                }
                Ok(views.into())
            }
            Self::Resize { named, target } => {
                pools::resize(client, &named.name, Some(target)).await?;
                view(client, &named.name).await
            }
            Self::AutoScale { named, min, max } => {
                let spec = pools::spec_of(&client.pool(&named.name).await?)?;
                pools::apply_sized(client, spec, Some((min, max))).await?;
                view(client, &named.name).await
            }
            Self::Delete(doomed) => {
                doomed.confirm("delete")?;
                delete(client, doomed.name).await.map(|()| Value::Null)
            }
        }
    }
}
