mod verify;

use crate::{
    Client,
    foreign::{self, ForeignArgs},
    terminal::{Format, print_bytes, print_json, remark, warn},
};
use anyhow::Result;
use ranq_proto::{
    count,
    v1::{ApplyPoolRequest, Pool, RemovePoolRequest},
};
use ranq_spec::{
    Document,
    foreign::{SizedPool, Translated},
    to_yaml,
};
use std::path::PathBuf;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a pool from a file, or change it
    Apply {
        /// A pool file, a Batch AI cluster.json, or a Shipyard folder
        file: PathBuf,
        /// [default: the file's]
        #[arg(long)]
        name: Option<String>,
        #[command(flatten)]
        foreign: ForeignArgs,
    },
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

/// The columns of `ranq pools` that are left out unless some pool sets them.
const POLICY: [Column; 4] = [
    ("DEFAULT-TIME", |pool| length(pool.default_time_limit_ms.or(pool.max_time_limit_ms)), "none"),
    ("MAX-TIME", |pool| length(pool.max_time_limit_ms), "none"),
    ("MEMORY/CPU", |pool| Some(ranq_spec::Size(pool.default_memory_bytes?).to_string()), "none"),
    ("USERS", users, "all"),
];

fn length(millis: Option<u64>) -> Option<String> {
    Some(ranq_spec::Duration::from_millis(millis?).to_string())
}

fn users(pool: &Pool) -> Option<String> {
    let names = ["admins"].into_iter().chain(pool.users.iter().map(String::as_str));
    pool.is_restricted.then(|| Vec::from_iter(names).join(", "))
}

pub async fn list(client: &Client, format: Format) -> Result<()> {
    let (pools, mut policy) = (client.pools().await?, POLICY.to_vec());
    policy.retain(|(_, cell, _)| pools.iter().any(|pool| cell(pool).is_some()));
    let row = |pool: &Pool| {
        let usual = [
            pool.name.clone(),
            pool.node_count.to_string(),
            pool.nodes_ready.to_string(),
            pool.size.map(|size| format!("held at {size}")).unwrap_or_default(),
        ];
        let set = policy.iter().map(|(_, cell, unset)| cell(pool).unwrap_or((*unset).into()));
        usual.into_iter().chain(set).collect()
    };
    let header = ["NAME NODES READY SIZE"].into_iter().chain(policy.iter().map(|column| column.0));
    format.list(&pools, &Vec::from_iter(header).join(" "), row)
}

impl Command {
    /// Returns the exit code.
    pub async fn execute(self) -> Result<u8> {
        match self {
            Self::Apply { file, name, foreign } => {
                if let Some(pool) = foreign.read_pool(&file, name.as_deref())? {
                    return apply_translated(&Client::from_profile()?, pool).await.map(|()| 0);
                }
                let document = Document::open(&file)?;
                let mut spec: ranq_spec::Pool = document.parse()?;
                spec.name = name.unwrap_or(spec.name);
                spec.check().map_err(|invalid| document.blame(&invalid))?;
                verify::check_flags(&spec)?;
                apply_sized(&Client::from_profile()?, spec, None).await?;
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
    if format.json { print_json(pool) } else { print_bytes(to_yaml(&spec_of(pool)?)?.as_bytes()) }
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

/// Another tool's file cannot say the rest of a pool's file, so that is kept.
pub async fn apply_translated(client: &Client, cluster: Translated<SizedPool>) -> Result<()> {
    let Translated { spec: (mut spec, size), notes } = cluster;
    notes.warnings.iter().for_each(|warning| warn(warning));
    foreign::refuse(&notes)?;
    foreign::find_storage(client, &mut spec.mounts, &notes).await?;
    if let Some(old) = client.pools().await?.iter().find(|pool| pool.name == spec.name) {
        let new = std::mem::replace(&mut spec, spec_of(old)?);
        spec.mounts.extend(new.mounts);
        spec.containers.images.retain(|image| !new.containers.images.contains(image));
        spec.containers.images.extend(new.containers.images);
        (spec.prep, spec.containers.allow_root) =
            (new.prep.or(spec.prep), new.containers.allow_root);
    }
    apply_sized(client, spec, size).await
}

/// `size` replaces the `min` and `max` of its `power`.
pub async fn apply_sized(
    client: &Client,
    mut spec: ranq_spec::Pool,
    size: Option<(u32, u32)>,
) -> Result<()> {
    match (size, &mut spec.power) {
        (Some((min, max)), Some(power)) => (power.min, power.max) = (min, Some(max)),
        (Some(_), None) => warn(&format!(
            "the size is ignored, since pool {0} has no `power`; VMs join it with `ranq token create --pool {0}`",
            spec.name
        )),
        (None, _) => {}
    }
    let request = ApplyPoolRequest { pool_file: serde_json::to_string(&spec)? };
    let pool = client.connection.cluster().apply_pool(request).await?.into_inner();
    if size.is_some() && pool.size.is_some() {
        resize(client, &pool.name, None).await?;
    }
    remark(&format!("pool {} is saved, and has {}", pool.name, count(pool.node_count, "node")));
    Ok(())
}
