use crate::{
    Client, Usage,
    terminal::{Format, print_bytes, print_json, remark},
};
use anyhow::Result;
use ranq_proto::{
    count,
    v1::{ApplyPoolRequest, DeletePoolRequest, ListPoolsRequest, Pool},
};
use ranq_spec::{Document, did_you_mean, to_yaml};
use std::path::PathBuf;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a pool from a file, or change it
    Apply { file: PathBuf },
    /// Print a pool as a file
    Show {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a pool that has no nodes and no jobs
    Delete { name: String },
}

async fn all(client: &Client) -> Result<Vec<Pool>> {
    Ok(client.connection.cluster().list_pools(ListPoolsRequest {}).await?.into_inner().pools)
}

pub async fn list(client: &Client, format: Format) -> Result<()> {
    let row =
        |pool: &Pool| vec![pool.name.clone(), pool.nodes.to_string(), pool.nodes_ready.to_string()];
    format.list(&all(client).await?, "NAME NODES READY", row)
}

impl Command {
    pub async fn execute(self) -> Result<()> {
        match self {
            Self::Apply { file } => {
                let spec = Document::open(&file)?.parse_checked(ranq_spec::Pool::check)?;
                let request = ApplyPoolRequest { pool_file: serde_json::to_string(&spec)? };
                let pool = Client::from_profile()?
                    .connection
                    .cluster()
                    .apply_pool(request)
                    .await?
                    .into_inner();
                remark(&format!(
                    "pool {} is saved, and has {}",
                    pool.name,
                    count(pool.nodes, "node")
                ));
            }
            Self::Show { name, format } => {
                show(&all(&Client::from_profile()?).await?, &name, format)?
            }
            Self::Delete { name } => drop(
                Client::from_profile()?
                    .connection
                    .cluster()
                    .delete_pool(DeletePoolRequest { name })
                    .await?,
            ),
        }
        Ok(())
    }
}

fn show(pools: &[Pool], name: &str, format: Format) -> Result<()> {
    let pool = pools.iter().find(|pool| pool.name == name).ok_or_else(|| {
        Usage(format!(
            "there is no pool {name:?} in `ranq pools`{}",
            did_you_mean(name, pools.iter().map(|pool| &*pool.name))
        ))
    })?;
    if format.json {
        return print_json(pool);
    }
    anyhow::ensure!(
        !pool.spec.is_empty(),
        "only an admin can see a pool's file; `ranq pools` and `ranq nodes` show the rest"
    );
    print_bytes(to_yaml(&serde_json::from_str::<serde_json::Value>(&pool.spec)?)?.as_bytes())
}
