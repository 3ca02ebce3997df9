//! Makes an attempt's folder, brings its files, and starts its supervisor.

use super::{
    cache, job_inputs,
    prefetch::Prefetches,
    record::{Note, Record},
    restored::Restored,
    task_dir, view,
};
use crate::{
    account::RunAs,
    cause::Cause,
    cgroup::Cgroup,
    node::Node,
    process::Process,
    supervisor::{OUTPUT, RESTORED, WORK},
    tool,
};
use anyhow::{Context, anyhow};
use ranq_files::{Remote, STAGING, TransferError, create_private_dir};
use ranq_proto::{Backoff, v1::Assignment};
use std::{fs, io, os::fd::OwnedFd, process::Stdio};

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
    record
        .folder()?
        .run(|dir| [WORK, OUTPUT].into_iter().try_for_each(|name| dir.create_dir_all(name)))
        .await?;
    prefetches.hand_to(record).await;
    let (mut backoff, mut bad_checksums) = (Backoff::default(), 0);
    loop {
        match download(node, record, assignment).await {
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

async fn download(
    node: &Node,
    record: &Record,
    assignment: &Assignment,
) -> Result<Option<ranq_files::Skipped>, TransferError> {
    let (remote, folder) = (Remote::new(node.data.clone(), record.id.job), record.folder()?);
    let mut skipped = Vec::new();
    if let Some(inputs) = &assignment.inputs {
        skipped.extend(
            remote
                .download_tree(remote.download_manifest(inputs).await?.files, &folder, WORK)
                .await?,
        );
    }
    if assignment.restore_outputs {
        let restored = Restored::load(node, record, assignment).await?;
        for (from_work, root) in [(false, OUTPUT), (true, RESTORED)] {
            skipped.extend(remote.download_tree(restored.files(from_work), &folder, root).await?);
        }
    }
    skipped.extend(job_inputs::download(node, record, assignment).await?);
    // Some of what was fetched ahead may have been replaced since.
    let _ = folder.run(|dir| dir.remove_dir_all(STAGING)).await;
    Ok(skipped.into_iter().next())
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
    let started = tool::ranq_agent("supervise")
        .arg(record.id.to_string())
        .env_clear()
        .envs(inherited())
        .current_dir("/")
        .stdout(Stdio::null())
        .stderr(fs::File::create(record.dir.join("supervisor.log"))?)
        .stdin(OwnedFd::from(record.listen()?))
        .spawn();
    let mut child = started
        .context("cannot start a supervisor")
        .map_err(|error| io::Error::other(format!("{error:#}")))?;
    let pid = child.id().unwrap_or(0);
    tokio::spawn(async move { child.wait().await });
    Process::remember(pid, &record.path(Note::Supervisor))?;
    if let Some(Err(error)) = node.legacy_unit.as_ref().map(|unit| unit.admit(pid as i32)) {
        let id = record.id;
        tracing::warn!("attempt {id} will end with the agent's unit: cannot use --cgroup: {error}");
    }
    Ok(())
}
