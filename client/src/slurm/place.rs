//! Whether a script runs in place, in the submitter's folder, or in a copy that is sent.

use super::{inside::Inside, text, usage};
use crate::{
    Client, send,
    terminal::{say, size, warn},
};
use anyhow::{Context, Result};
use ranq_proto::v1;
use ranq_spec::{Job, Mount, Slurm, TEMPORARY_FOLDERS};
use std::path::{Path, PathBuf};

/// Nobody has asked for the folder to be sent, so a large one needs their word.
const MOST_BYTES_UNASKED: u64 = 1 << 30;

/// A folder that the job's nodes have at the same path as the submitter.
pub struct Shared {
    pub path: PathBuf,
    pub read_only: bool,
}

pub async fn shared_folders(client: &Client, job: &Job, pool: &v1::Pool) -> Result<Vec<Shared>> {
    let of_pool = pool.mounts.values().flat_map(|mount| mount.parse::<Mount>());
    let mounts = Vec::from_iter(of_pool.chain(job.mounts.values().cloned()));
    if mounts.is_empty() {
        return Ok(Vec::new());
    }
    let list =
        async || Ok(client.connection.storage().list_storage(v1::ListStorageRequest {}).await?);
    let known = client.retry(list).await?.into_inner().storage;
    let shared = |mount: &Mount| {
        let storage = known.iter().find(|storage| storage.name == mount.place.storage)?;
        let path = Path::new(storage.folder.as_ref()?).join(&mount.place.path);
        Some(Shared {
            path: path.components().collect(),
            read_only: mount.read_only || storage.read_only,
        })
    };
    Ok(mounts.iter().filter_map(shared).collect())
}

pub fn submit_folder(base: &Path) -> Result<PathBuf> {
    base.canonicalize().context("cannot find the current folder")
}

fn working_folder(slurm: &Slurm, base: &Path) -> Result<PathBuf> {
    let folder = submit_folder(base)?.join(slurm.chdir.as_deref().unwrap_or_default());
    Ok(folder.canonicalize().unwrap_or(folder))
}

/// The nodes of `ranq run --local` share all of this machine's folders.
pub fn keep_on_this_machine(job: &mut Job, base: &Path) -> Result<()> {
    if let Some(slurm) = job.slurm.as_mut().filter(|_| job.send.is_empty() && job.image.is_none()) {
        slurm.other_pools.clear();
        slurm.folder = Some(text(working_folder(slurm, base)?.as_os_str())?);
        say(&in_place(job));
    }
    Ok(())
}

/// Has the job run in place if it can, and says whether it does.
pub fn try_in_place(job: &mut Job, base: &Path, shared: &[Shared]) -> Result<bool> {
    let Some(slurm) = job.slurm.as_mut().filter(|_| job.send.is_empty()) else { return Ok(false) };
    let folder = working_folder(slurm, base)?;
    // The submitter may reach the storage through a link.
    let on_nodes = shared.iter().filter(|it| !it.read_only).find_map(|shared| {
        let real = shared.path.canonicalize().ok()?;
        Some(shared.path.join(folder.strip_prefix(real).ok()?))
    });
    let like_its_parent = || {
        let parent = Inside::find().ok().flatten()?.slurm;
        let is_same_pool = parent.variables.get("SLURM_JOB_PARTITION") == Some(&job.pool);
        (is_same_pool && folder.starts_with(parent.folder?)).then(|| folder.clone())
    };
    let folder = on_nodes.or_else(like_its_parent).map(|it| PathBuf::from_iter(it.components()));
    slurm.folder = folder.map(|folder| text(folder.as_os_str())).transpose()?;
    Ok(slurm.folder.is_some())
}

pub fn in_place(job: &Job) -> String {
    let slurm = job.slurm.clone().unwrap_or_default();
    let usual = if job.has_many_tasks() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
    let output = slurm.output.as_deref().unwrap_or(usual);
    format!(
        "the script runs in place, in {}, with --output={output}",
        slurm.folder.unwrap_or_default()
    )
}

pub fn send_folder(job: &mut Job, base: &Path) -> Result<()> {
    let Some(slurm) = &mut job.slurm else { return Ok(()) };
    let folder = submit_folder(base)?;
    // The script of `--chdir=$PWD/run` finds that folder in the copy.
    if let Ok(within) = working_folder(slurm, base)?.strip_prefix(&folder) {
        slurm.chdir = Some(text(within.as_os_str())?).filter(|within| !within.is_empty());
    }
    let returns = match slurm.attached {
        true => "`ranq get` fetches the files that it writes",
        false => "`ranq logs` has its output, and `ranq get` the files that it writes",
    };
    let sent = if !job.send.is_empty() {
        "the script runs among the files that are sent".into()
    } else if holds_more_than_a_project(&folder) {
        warn(&format!(
            "{} is not sent, since it may hold keys or other people's files; submit from the project's folder",
            folder.display()
        ));
        "the script runs in an empty folder".into()
    } else {
        let bytes =
            send::size_of(&folder).with_context(|| format!("cannot read {}", folder.display()))?;
        if bytes > MOST_BYTES_UNASKED {
            return Err(usage(format!(
                "{} is on no storage that pool {} mounts, and has {} to send; list what the job does \
                 not need in .ranqignore, or use `ranq submit --send . SCRIPT`",
                folder.display(),
                job.pool,
                size(bytes)
            )));
        }
        job.send = vec![".".into()];
        format!(
            "pool {} does not share {}, so the script runs in a copy",
            job.pool,
            folder.display()
        )
    };
    say(&format!("{sent}, with only the variables that --export names; {returns}"));
    Ok(())
}

/// A home folder has keys in it, and a temporary one has other people's files.
fn holds_more_than_a_project(folder: &Path) -> bool {
    let account = nix::unistd::User::from_uid(nix::unistd::getuid()).ok().flatten();
    let homes = std::env::home_dir().into_iter().chain(account.map(|account| account.dir));
    let temporary = TEMPORARY_FOLDERS.map(PathBuf::from).into_iter().chain([std::env::temp_dir()]);
    folder.join(".ssh").exists()
        || homes.chain(temporary).flat_map(|it| it.canonicalize()).any(|it| it.starts_with(folder))
}
