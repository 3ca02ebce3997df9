//! `pool apply`: says what a file changes, and hands it to the scheduler.

use super::{changes, resize, rollout::Work, spec_of, verify};
use crate::{
    Client,
    foreign::{self, ForeignArgs},
    terminal::{print, remark, warn},
};
use anyhow::Result;
use ranq_proto::{
    count, printable,
    v1::{ApplyPoolRequest, Pool},
};
use ranq_spec::{
    Document,
    foreign::{SizedPool, Translated},
};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Apply {
    /// A pool file, a Batch AI cluster.json, or a Shipyard folder
    file: PathBuf,
    /// [default: the file's]
    #[arg(long)]
    name: Option<String>,
    /// Print what would change, and change nothing
    #[arg(long, conflicts_with_all = ["wait", "all_at_once"])]
    dry_run: bool,
    /// Wait until all nodes have a new prep, check or mount; exit with 1 if that stops
    #[arg(long)]
    wait: bool,
    /// Give those to all nodes now, and not to one node first
    #[arg(long)]
    all_at_once: bool,
    #[command(flatten)]
    foreign: ForeignArgs,
}

impl Apply {
    /// Returns the exit code.
    pub async fn execute(self) -> Result<u8> {
        let (client, pool) = match self.foreign.read_pool(&self.file, self.name.as_deref())? {
            Some(translated) => {
                let client = Client::from_profile()?;
                let pool = complete(&client, translated).await?;
                (client, pool)
            }
            None => {
                let document = Document::open(&self.file)?;
                let mut spec: ranq_spec::Pool = document.parse()?;
                spec.name = self.name.unwrap_or(spec.name);
                spec.check().map_err(|invalid| document.blame(&invalid))?;
                verify::check_flags(&spec)?;
                (Client::from_profile()?, (spec, None))
            }
        };
        let (spec, is_sized) = with_size(pool);
        // A user is sent no files, and is refused below.
        let pools = client.pools().await?.into_iter().filter(|pool| !pool.spec.is_empty());
        let pools = pools.map(|pool| spec_of(&pool)).collect::<Result<Vec<_>>>()?;
        let changes = changes::describe(&pools, &spec);
        let print_changes = || changes.iter().try_for_each(|line| print(&printable(line)));
        if !self.dry_run {
            let pool = save(&client, &spec, is_sized, self.all_at_once).await?;
            print_changes()?;
            return Work::Settings.follow(&client, pool, self.wait).await;
        }
        client.connection.cluster().check_pool(request(&spec, false)?).await?;
        print_changes()?;
        if pools.iter().any(|old| old.name == spec.name && !old.has_node_settings_of(&spec)) {
            print("this would go to one node first, and then to the others in batches")?;
        }
        print("nothing was applied, since this is a dry run").map(|()| 0)
    }
}

pub async fn apply_translated(client: &Client, cluster: Translated<SizedPool>) -> Result<()> {
    let (spec, size) = complete(client, cluster).await?;
    apply_sized(client, spec, size).await
}

pub async fn apply_sized(
    client: &Client,
    spec: ranq_spec::Pool,
    size: Option<(u32, u32)>,
) -> Result<()> {
    let (spec, is_sized) = with_size((spec, size));
    save(client, &spec, is_sized, false).await.map(drop)
}

/// Another tool's file cannot say the rest of a pool's file, so that is kept.
async fn complete(client: &Client, cluster: Translated<SizedPool>) -> Result<SizedPool> {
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
    Ok((spec, size))
}

/// The size replaces the `min` and `max` of its `power`. Also returns whether there was one.
fn with_size((mut spec, size): SizedPool) -> (ranq_spec::Pool, bool) {
    match (size, &mut spec.power) {
        (Some((min, max)), Some(power)) => (power.min, power.max) = (min, Some(max)),
        (Some(_), None) => warn(&format!(
            "the size is ignored, since pool {0} has no `power`; VMs join it with `ranq token create --pool {0}`",
            spec.name
        )),
        (None, _) => {}
    }
    (spec, size.is_some())
}

fn request(spec: &ranq_spec::Pool, all_at_once: bool) -> Result<ApplyPoolRequest> {
    Ok(ApplyPoolRequest { pool_file: serde_json::to_string(spec)?, all_at_once })
}

async fn save(
    client: &Client,
    spec: &ranq_spec::Pool,
    is_sized: bool,
    all_at_once: bool,
) -> Result<Pool> {
    let request = request(spec, all_at_once)?;
    let pool = client.connection.cluster().apply_pool(request).await?.into_inner();
    if is_sized && pool.size.is_some() {
        resize(client, &pool.name, None).await?;
    }
    remark(&format!("pool {} is saved, and has {}", pool.name, count(pool.node_count, "node")));
    Ok(pool)
}
