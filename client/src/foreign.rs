//! What a file of another tool needs beside its translation: storage, secrets and a pool that fits.

use crate::{Client, Usage, terminal::warn};
use anyhow::Result;
use ranq_proto::{random_hex, v1};
use ranq_spec::{
    Document, Job, Mount,
    foreign::{
        Notes, SizedPool, Translated,
        batchai::{self, Context, Kind},
        shipyard,
    },
};
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

#[derive(clap::Args, Default)]
pub struct Placeholders {
    /// For <AZURE_BATCHAI_STORAGE_ACCOUNT> in a Batch AI file [default: the variable of that name]
    #[arg(long, value_name = "STORAGE")]
    storage_account_name: Option<String>,
    /// Accepted for old scripts; the storage's own key is used
    #[arg(long, value_name = "KEY", hide = true)]
    storage_account_key: Option<String>,
}

impl Placeholders {
    pub fn context(&self, name: &str) -> Result<Context> {
        if self.storage_account_key.is_some() {
            warn("--storage-account-key is ignored: an admin gives keys with `ranq storage add`");
        }
        let from_variable =
            || std::env::var("AZURE_BATCHAI_STORAGE_ACCOUNT").ok().filter(|name| !name.is_empty());
        Ok(Context {
            name: name.into(),
            scope: ["default"; 3].map(String::from),
            storage_account: self.storage_account_name.clone().or_else(from_variable),
            unique: random_hex(10)?,
            ..Context::default()
        })
    }
}

#[derive(clap::Args)]
pub struct ForeignArgs {
    #[command(flatten)]
    placeholders: Placeholders,
    /// Of a Shipyard folder, this jobs file
    #[arg(long, value_name = "FILE")]
    jobs: Option<PathBuf>,
}

impl ForeignArgs {
    fn batchai(path: &Path, kind: Kind) -> Option<Document> {
        // A pipe can be read only once.
        let document = path.is_file().then(|| Document::open(path).ok()).flatten();
        document.filter(|document| batchai::recognise(document) == Some(kind))
    }

    /// `None` for a file of ranq's own.
    pub fn read_jobs(&self, path: &Path) -> Result<Option<Translated<Vec<Job>>>> {
        if let Some(document) = Self::batchai(path, Kind::Job) {
            let Translated { spec, notes } =
                batchai::read_job(&document, &self.placeholders.context(&name_from(path))?)?;
            return Ok(Some(Translated { spec: vec![spec], notes }));
        } else if Self::batchai(path, Kind::Cluster).is_some() {
            Err(Usage("this is a cluster's file; give it to `ranq pool apply`".into()))?;
        }
        let config = shipyard::Config::open(path, self.jobs.as_deref())?;
        if config.is_none() && self.jobs.is_some() {
            Err(Usage("--jobs goes with a Shipyard folder".into()))?;
        }
        config.map(|config| Ok(shipyard::read_jobs(config, &random_hex(10)?)?)).transpose()
    }

    pub fn read_cluster(
        &self,
        path: &Path,
        name: Option<&str>,
    ) -> Result<Option<Translated<SizedPool>>> {
        let context = || self.placeholders.context(name.unwrap_or(&name_from(path)));
        Self::batchai(path, Kind::Cluster)
            .map(|document| Ok(batchai::read_cluster(&document, &context()?)?))
            .transpose()
    }

    /// `None` for a file of ranq's own.
    pub fn read_pool(
        &self,
        path: &Path,
        name: Option<&str>,
    ) -> Result<Option<Translated<SizedPool>>> {
        let Some(config) = shipyard::Config::open(path, None)? else {
            return self.read_cluster(path, name);
        };
        let mut pool = shipyard::read_pool(config)?;
        pool.spec.0.name = name.map_or(pool.spec.0.name, String::from);
        Ok(Some(pool))
    }
}

/// A name for what a file holds, since Batch AI's have none.
fn name_from(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let name: String =
        stem.chars().take(60).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("unnamed").into()
}

/// For `check`, which has no cluster to ask.
pub fn warn_of_needs(notes: &Notes) {
    notes.refusals.iter().for_each(|refusal| warn(&format!("it would be refused: {refusal}")));
    for (mount, purpose) in &notes.pool_mounts {
        warn(&format!("{purpose} needs a mount named `{mount}` in the pool's file"));
    }
    if notes.sources.values().any(|source| source.starts_with("azblob")) {
        warn(
            "if a storage ACCOUNT-blob holds the Blob containers, put that name in the mounts that are printed here",
        );
    }
    if !notes.secrets.is_empty() {
        warn(
            "secrets that are written in the file are stored only at submit; to use what is printed here, `ranq secret set` each",
        );
    }
}

pub fn refuse(notes: &Notes) -> Result<(), Usage> {
    if notes.refusals.is_empty() { Ok(()) } else { Err(Usage(notes.refusals.join("\n"))) }
}

/// One storage cannot be both an account's shares and its containers, so `ACCOUNT-blob` wins for those.
pub async fn find_storage(
    client: &Client,
    mounts: &mut BTreeMap<String, Mount>,
    notes: &Notes,
) -> Result<()> {
    let known = client
        .connection
        .storage()
        .list_storage(v1::ListStorageRequest {})
        .await?
        .into_inner()
        .storage;
    let is_known = |name: &str| known.iter().any(|storage| storage.name == name);
    for (mount, source) in
        mounts.iter_mut().filter_map(|(name, mount)| Some((mount, notes.sources.get(name)?)))
    {
        let (storage, of_blobs) =
            (mount.place.storage.clone(), format!("{}-blob", mount.place.storage));
        if source.starts_with("azblob") && is_known(&of_blobs) {
            mount.place.storage = of_blobs;
        } else if !is_known(&storage) {
            Err(Usage(format!(
                "there is no storage {storage} that you may use. An admin adds it with one of:\n  \
                 ranq storage add {storage} {source}\n  ranq storage add {storage} /FOLDER/ON/EVERY/NODE"
            )))?;
        }
    }
    Ok(())
}

/// To be called just before translated jobs are submitted.
pub async fn admit(client: &Client, jobs: &mut [Job], notes: &Notes) -> Result<()> {
    refuse(notes)?;
    for job in jobs.iter_mut().filter(|job| !job.mounts.is_empty()) {
        find_storage(client, &mut job.mounts, notes).await?;
    }
    let pool = client.pool(jobs.first().map_or("", |job| &job.pool)).await?;
    if let Some((mount, purpose)) =
        notes.pool_mounts.iter().find(|(mount, _)| !pool.mounts.contains_key(*mount))
    {
        Err(Usage(format!(
            "{purpose} needs storage that all nodes share; an admin adds `mounts: {{{mount}: STORAGE}}` to pool {}",
            pool.name
        )))?;
    }
    for mount in notes.mentioned_mounts.iter().filter(|mount| !pool.mounts.contains_key(*mount)) {
        warn(&format!(
            "pool {} has no mount `{mount}`; outputs beneath it come back with `ranq get`, but inputs will be missing",
            pool.name
        ));
    }
    for (name, value) in &notes.secrets {
        let secret = Some(v1::SecretName { name: name.clone(), owner: None });
        client
            .connection
            .cluster()
            .set_secret(v1::SetSecretRequest { secret, value: value.clone() })
            .await?;
    }
    Ok(())
}
