//! Makes an attempt's folder, brings its files, and starts its supervisor.

use super::{
    Node,
    record::{Note, Record},
};
use crate::{
    account::{self, RunAs},
    process::Process,
    supervisor::{OUTPUT, WORK},
};
use anyhow::{Context, anyhow};
use ranq_files::{Remote, TransferError, create_private_dir};
use ranq_proto::{
    Backoff,
    v1::{Assignment, FailureKind, File},
};
use std::{fs, io, os::fd::OwnedFd, process::Stdio};

/// All that jobs get of the agent's own environment.
const INHERITED: &str = "PATH LD_LIBRARY_PATH LANG LC_ALL TZ http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY";

/// Whose fault it is, and what happened.
pub struct SetupError(pub FailureKind, pub String);

impl From<io::Error> for SetupError {
    fn from(error: io::Error) -> Self {
        Self(FailureKind::Node, format!("could not set the job up: {error}"))
    }
}

impl From<anyhow::Error> for SetupError {
    fn from(error: anyhow::Error) -> Self {
        Self(FailureKind::Setup, format!("{error:#}"))
    }
}

pub async fn account(node: &Node, assignment: &Assignment) -> Result<RunAs, SetupError> {
    if let Some(run_as) = &node.run_as {
        return Ok(run_as.clone());
    }
    let wanted = assignment.account.clone().unwrap_or_default();
    Ok(tokio::task::spawn_blocking(move || account::of_user(&wanted))
        .await
        .map_err(io::Error::from)??)
}

/// Safe to repeat: files that have arrived are not fetched again.
pub async fn lay_out(
    node: &Node,
    record: &Record,
    assignment: &Assignment,
    run_as: &RunAs,
) -> Result<(), SetupError> {
    create_private_dir(&record.dir)?;
    record.write(Note::KeepFor, assignment.keep_on_node_ms)?;
    record.write(Note::RunAs, serde_json::json!(run_as))?;
    create_private_dir(&record.job_dir)?;
    std::os::unix::fs::chown(&record.job_dir, Some(run_as.uid), Some(run_as.gid))?;
    record
        .folder()?
        .run(|dir| [WORK, OUTPUT].into_iter().try_for_each(|name| dir.create_dir_all(name)))
        .await?;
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
        skipped.extend(
            remote.download_tree(earlier_outputs(node, assignment).await?, &folder, OUTPUT).await?,
        );
    }
    Ok(skipped.into_iter().next())
}

pub async fn earlier_outputs(
    node: &Node,
    assignment: &Assignment,
) -> Result<Vec<File>, TransferError> {
    let Some(id) = assignment.id.filter(|_| assignment.restore_outputs) else {
        return Ok(Vec::new());
    };
    let manifest = node.data.agents().get_earlier_outputs(id).await?.into_inner();
    Ok(Remote::new(node.data.clone(), id.job).download_manifest(&manifest).await?.files)
}

pub fn start_supervisor(node: &Node, record: &Record) -> Result<(), SetupError> {
    if let Some(parent) = &node.cgroup {
        let cgroup = parent.child_for(record.id)?.0;
        record.write(Note::Cgroup, format!("{} {}", node.boot_id, cgroup.display()))?;
    }
    let inherited = INHERITED.split(' ').filter_map(|name| Some((name, std::env::var_os(name)?)));
    // By this path it is the same version even after an upgrade has replaced the file.
    let started = tokio::process::Command::new("/proc/self/exe")
        .arg0("ranq")
        .args(["agent", "supervise", &record.id.to_string()])
        .env_clear()
        .envs(inherited)
        .current_dir("/")
        .stdout(Stdio::null())
        .stderr(fs::File::create(record.dir.join("supervisor.log"))?)
        .stdin(OwnedFd::from(record.listen()?))
        .spawn();
    let mut child = started
        .context("cannot start a supervisor")
        .map_err(|error| io::Error::other(format!("{error:#}")))?;
    if let Some((unit, pid)) = node.legacy_unit.as_ref().zip(child.id()) {
        unit.admit(pid as i32)?;
    }
    Process::remember(child.id().unwrap_or(0), &record.path(Note::Supervisor))?;
    tokio::spawn(async move { child.wait().await });
    Ok(())
}
