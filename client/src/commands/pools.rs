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
    /// Keep this many of a pool's VMs on, until `auto` hands that back to its queue
    Resize {
        name: String,
        #[arg(value_name = "N|auto", value_parser = size)]
        size: Size,
    },
    /// Delete a pool that has no jobs, and no nodes that are on
    Delete { name: String },
}

/// clap would take a bare `Option` for an optional argument.
#[derive(Clone)]
pub struct Size(Option<u32>);

fn size(text: &str) -> Result<Size, String> {
    match text {
        "auto" => Ok(Size(None)),
        number => number
            .parse()
            .map(|number| Size(Some(number)))
            .map_err(|_| "give a number of nodes, or `auto`".into()),
    }
}

async fn all(client: &Client) -> Result<Vec<Pool>> {
    Ok(client.connection.cluster().list_pools(ListPoolsRequest {}).await?.into_inner().pools)
}

pub async fn list(client: &Client, format: Format) -> Result<()> {
    let row = |pool: &Pool| {
        vec![
            pool.name.clone(),
            pool.nodes.to_string(),
            pool.nodes_ready.to_string(),
            pool.size.map(|size| format!("held at {size}")).unwrap_or_default(),
        ]
    };
    format.list(&all(client).await?, "NAME NODES READY SIZE", row)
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
            Self::Resize { name, size: Size(size) } => {
                Client::from_profile()?
                    .connection
                    .cluster()
                    .resize_pool(ranq_proto::v1::ResizePoolRequest { name, size })
                    .await?;
                remark("`ranq nodes` shows how that goes");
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
