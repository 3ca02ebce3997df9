mod apply;
mod changes;
mod rollout;
mod verify;

pub use apply::{apply_sized, apply_translated};
pub use rollout::Work;
pub use verify::check_flags;

use crate::{
    Client,
    terminal::{Format, print, print_bytes, print_json, remark},
};
use anyhow::Result;
use ranq_proto::v1::{Pool, RemovePoolRequest, ResumeRolloutRequest};
use ranq_spec::to_yaml;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Create a pool from a file, or change it, and print what changes
    Apply(apply::Apply),
    /// The same as `ranq pools`
    List(Format),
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
    /// Go on with a rollout or a reboot that has stopped, without the nodes that failed
    Resume {
        name: String,
        /// Wait for its end; exit with 1 if it stops again
        #[arg(long)]
        wait: bool,
    },
    /// Test a pool's nodes and the network between them, and name the outliers
    Verify(verify::Verify),
    /// Remove a pool that has no jobs, and no nodes that are on
    Remove { name: String },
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

/// Its heading, its cell, and what stands for a value that is not set.
type Column = (&'static str, fn(&Pool) -> Option<String>, &'static str);

/// The columns of `ranq pools` that are left out unless some pool has them.
const OPTIONAL: [Column; 5] = [
    ("DEFAULT-TIME", |pool| length(pool.default_time_limit_ms.or(pool.max_time_limit_ms)), "none"),
    ("MAX-TIME", |pool| length(pool.max_time_limit_ms), "none"),
    ("MEMORY/CPU", |pool| Some(ranq_spec::Size(pool.default_memory_bytes?).to_string()), "none"),
    ("USERS", users, "all"),
    ("PROGRESS", rollout::cell, ""),
];

fn length(millis: Option<u64>) -> Option<String> {
    Some(ranq_spec::Duration::from_millis(millis?).to_string())
}

fn users(pool: &Pool) -> Option<String> {
    let names = ["admins"].into_iter().chain(pool.users.iter().map(String::as_str));
    pool.is_restricted.then(|| Vec::from_iter(names).join(", "))
}

pub async fn list(client: &Client, format: Format) -> Result<()> {
    let (pools, mut more) = (client.pools().await?, OPTIONAL.to_vec());
    more.retain(|(_, cell, _)| pools.iter().any(|pool| cell(pool).is_some()));
    let row = |pool: &Pool| {
        let usual = [
            pool.name.clone(),
            pool.node_count.to_string(),
            pool.nodes_ready.to_string(),
            pool.size.map(|size| format!("held at {size}")).unwrap_or_default(),
        ];
        let set = more.iter().map(|(_, cell, unset)| cell(pool).unwrap_or((*unset).into()));
        usual.into_iter().chain(set).collect()
    };
    let header = ["NAME NODES READY SIZE"].into_iter().chain(more.iter().map(|column| column.0));
    format.list(&pools, &Vec::from_iter(header).join(" "), row)?;
    if !format.json {
        rollout::explain_all(&pools);
    }
    Ok(())
}

impl Command {
    /// Returns the exit code.
    pub async fn execute(self) -> Result<u8> {
        match self {
            Self::Apply(apply) => return apply.execute().await,
            Self::Resume { name, wait } => {
                return resume(&Client::from_profile()?, name, wait).await;
            }
            Self::List(format) => list(&Client::from_profile()?, format).await?,
            Self::Resize { name, size: Size(size) } => {
                resize(&Client::from_profile()?, &name, size).await?;
                remark("`ranq nodes` shows how that goes");
            }
            Self::Show { name, format } => {
                show(&Client::from_profile()?.pool(&name).await?, format)?
            }
            Self::Verify(verify) => return verify.execute(&Client::from_profile()?).await,
            Self::Remove { name } => drop(
                Client::from_profile()?
                    .connection
                    .cluster()
                    .remove_pool(RemovePoolRequest { name })
                    .await?,
            ),
        }
        Ok(0)
    }
}

fn show(pool: &Pool, format: Format) -> Result<()> {
    if format.json {
        return print_json(pool);
    }
    let file = to_yaml(&spec_of(pool)?)?;
    // As comments, so that the output can still be applied.
    rollout::lines(pool).try_for_each(|line| print(&format!("# {line}")))?;
    print_bytes(file.as_bytes())
}

async fn resume(client: &Client, pool: String, waits: bool) -> Result<u8> {
    let request = ResumeRolloutRequest { pool };
    let pool = client.connection.cluster().resume_rollout(request).await?.into_inner();
    let mut exit_code = 0;
    for work in Work::ALL {
        exit_code |= work.follow(client, pool.clone(), waits).await?;
    }
    Ok(exit_code)
}

pub fn spec_of(pool: &Pool) -> Result<ranq_spec::Pool> {
    anyhow::ensure!(
        !pool.spec.is_empty(),
        "only an admin can see or change a pool's file; `ranq pools` and `ranq nodes` show the rest"
    );
    Ok(serde_json::from_str(&pool.spec)?)
}

pub async fn resize(client: &Client, name: &str, size: Option<u32>) -> Result<()> {
    let request = ranq_proto::v1::ResizePoolRequest { name: name.into(), size };
    Ok(client.connection.cluster().resize_pool(request).await.map(drop)?)
}
