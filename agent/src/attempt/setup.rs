//! Makes an attempt's folder, brings its files, and starts its supervisor.

use super::{
    cache,
    fetched::Shelf,
    job_inputs,
    prefetch::Prefetches,
    record::{Note, Record},
    restored::Restored,
    supply::{Stock, Supply, blobs_of},
    task_dir, view,
};
use crate::{
    account::RunAs,
    cause::Cause,
    cgroup::Cgroup,
    node::Node,
    process::Process,
    supervisor::{OUTPUT, RESTORED, WORK},
};
use anyhow::anyhow;
use cap_std::fs::Dir;
use ranq_files::{
    BlobStore, Remote, STAGING, Skipped, TransferError, create_private_dir, is_in_place, is_within,
    path_of,
};
use ranq_proto::{
    Backoff,
    v1::{Assignment, File},
};
use std::io;

/// All that jobs get of the agent's own environment.
const INHERITED: &str = "PATH LD_LIBRARY_PATH LANG LC_ALL TZ http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY";

pub async fn account(node: &Node, assignment: &Assignment) -> anyhow::Result<RunAs> {
    // What it writes is then root's, and so its folder must be.
    if assignment.container.as_ref().is_some_and(|container| container.as_root)
        && nix::unistd::geteuid().is_root()
    {
        return Ok(RunAs::root());
    }
    node.account(assignment.account.clone().unwrap_or_default()).await
}

pub fn inherited() -> impl Iterator<Item = (String, String)> {
    INHERITED.split(' ').filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)))
}

/// Safe to repeat: files that have arrived are not fetched again.
pub async fn lay_out(
    node: &Node,
    record: &Record,
    assignment: &Assignment,
    run_as: &RunAs,
    prefetches: &Prefetches,
    mut supply: Supply,
) -> Result<(), Cause> {
    create_private_dir(&record.dir)?;
    record.write(Note::KeepFor, assignment.keep_on_node_ms)?;
    record.write_json(Note::RunAs, run_as)?;
    cache::open(record, &cache::folder(&node.state, assignment, run_as), run_as)?;
    if node.isolation.is_some_and(|it| it.has_namespaces) || assignment.container.is_some() {
        view::write_hosts(record, assignment)?;
    }
    task_dir::move_in(&node.state, record).await?;
    std::os::unix::fs::chown(record.job_dir(), Some(run_as.uid), Some(run_as.gid))?;
    let make = |dir: &Dir| [WORK, OUTPUT].into_iter().try_for_each(|name| dir.create_dir_all(name));
    record.folder()?.enter(make)?;
    prefetches.hand_to(record).await;
    let shelf = node.fetched.shelf(assignment, run_as);
    let (mut backoff, mut bad_checksums) = (Backoff::default(), 0);
    loop {
        match download(node, record, assignment, &shelf, &mut supply).await {
            Ok(skipped) => {
                return skipped.map_or(Ok(()), |file| Err(anyhow!("cannot write {file}").into()));
            }
            Err(error) if error.is_transient() => backoff.wait().await,
            Err(error) if error.is_bad_checksum() && bad_checksums < 2 => bad_checksums += 1,
            Err(TransferError::Local(error)) if error.kind() != io::ErrorKind::InvalidData => {
                return Err(error.into());
            }
            Err(error) => return Err(anyhow!("cannot fetch the job's files: {error}").into()),
        }
    }
}

/// All files come in one go, so that the gang's nodes take those that they share in the same order.
async fn download(
    node: &Node,
    record: &Record,
    assignment: &Assignment,
    shelf: &Shelf,
    supply: &mut Supply,
) -> Result<Option<Skipped>, TransferError> {
    let (remote, folder) = (Remote::new(node.data.clone(), record.id.job), record.folder()?);
    let mut files = Vec::new();
    let of_jobs = job_inputs::manifest(node, record, assignment).await?;
    for (root, name) in [(WORK, &assignment.inputs), (job_inputs::ARRIVING, &of_jobs)] {
        if let Some(name) = name {
            files.extend(beneath(root, shelf.manifest(&remote, name).await?.files));
        }
    }
    // No other attempt is likely to start from the same checkpoint.
    let reusable = blobs_of(&files);
    if assignment.restore_outputs {
        let restored = Restored::load(node, record, assignment).await?;
        for (from_work, root) in [(false, OUTPUT), (true, RESTORED)] {
            files.extend(beneath(root, restored.files(from_work)));
        }
    }
    if !files.is_empty() {
        let staging = BlobStore::staging(folder.clone(), STAGING);
        supply.offer(|| Stock::new(staging.clone(), &[]).with_files(folder.clone(), &files));
        let lacking = move |dir: &Dir| {
            files.retain(|file| !is_in_place(dir, "", file));
            Ok(files)
        };
        let files = folder.run(lacking).await?;
        // A node that waited here while others wait for it could close a circle. And no task
        // should wait for another's checkpoint.
        let takes_turns = !supply.has_sources() && !assignment.restore_outputs;
        let turn = if takes_turns { shelf.wait_for_turn(&reusable).await } else { None };
        supply.stage(&remote, shelf, blobs_of(&files), &staging).await?;
        shelf.keep(reusable, &staging).await;
        drop(turn);
        let place = move |dir: &Dir| Ok(ranq_files::lay_out(dir, "", &staging, &files));
        if let Some(skipped) = folder.run(place).await?.into_iter().next() {
            return Ok(Some(skipped));
        }
    }
    job_inputs::put_in_place(&folder, assignment).await?;
    // Some of what was fetched ahead may have been replaced since.
    if folder.enter(|dir| dir.symlink_metadata(STAGING).is_ok()) {
        let _ = folder.run(|dir| dir.remove_dir_all(STAGING)).await;
    }
    Ok(None)
}

/// A path that leads out stays as it is, to be refused.
fn beneath(root: &str, files: Vec<File>) -> impl Iterator<Item = File> {
    files.into_iter().map(move |file| match is_within(path_of(&file.path)) {
        true => File { path: [root.as_bytes(), b"/", &file.path].concat(), ..file },
        false => file,
    })
}

/// Only names the cgroup. The supervisor or its container makes it.
pub fn choose_cgroup(node: &Node, record: &Record) -> io::Result<Option<Cgroup>> {
    let Some(parent) = &node.cgroup else { return Ok(None) };
    let cgroup = parent.child_for(record.id)?;
    record.write(Note::Cgroup, format!("{} {}", node.boot_id, cgroup.0.display()))?;
    Ok(Some(cgroup))
}

pub fn start_supervisor(node: &Node, record: &Record) -> Result<(), Cause> {
    choose_cgroup(node, record)?;
    let pid = node.warm.assign(record)?;
    Process::remember(pid, &record.path(Note::Supervisor))?;
    if let Some(Err(error)) = node.legacy_unit.as_ref().map(|unit| unit.admit(pid as i32)) {
        let id = record.id;
        tracing::warn!("attempt {id} will end with the agent's unit: cannot use --cgroup: {error}");
    }
    Ok(())
}
