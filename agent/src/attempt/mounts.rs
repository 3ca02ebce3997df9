//! One attempt's mounts. They appear in `mounts/JOB.TASK`, a path that its retries have too, and
//! that lies outside every folder which is ever deleted with its contents.

use super::{
    Node,
    record::{Note, Record},
    setup::SetupError,
};
use crate::{
    account::RunAs,
    reconcile::Orders,
    storage::{
        Definition, Private, Unsent, Use, Volume, Waiting,
        clerk::{Spot, Task, unmount_all},
        write_lease,
    },
    supervisor::OUTPUT,
};
use anyhow::{Context, Result};
use futures_util::future::{join_all, select_all, try_join_all};
use nix::unistd::Uid;
use ranq_files::create_private_dir;
use ranq_proto::v1::{self, Assignment, FailureKind};
use serde::{Deserialize, Serialize};
use std::{
    fs,
    os::unix::fs::{PermissionsExt, chown, symlink},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use tokio::sync::watch;

const OUTPUT_VARIABLE: &str = "RANQ_OUTPUT";
/// Within the attempt's outputs.
const UNSENT: &str = ".unsent";
const TRIES: u32 = 3;

/// Stored in the attempt's record.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attached {
    pub variable: String,
    /// What that variable holds.
    pub seen_at: PathBuf,
    /// What a container binds there.
    pub source: PathBuf,
    pub read_only: bool,
    /// `None` for the attempt's private one.
    volume: Option<String>,
    generation: String,
    spot: Spot,
    /// What others had left unsent there.
    earlier: Vec<Unsent>,
}

#[derive(Default)]
pub struct Mounts(Vec<(Attached, Use)>);

/// Whether the attempt's `$RANQ_OUTPUT` gets a mount of its own.
fn has_private_output(assignment: &Assignment) -> bool {
    assignment
        .output
        .as_ref()
        .is_some_and(|mount| Definition::of(mount).is_ok_and(|found| found.has_daemon()))
}

pub fn recorded(record: &Record) -> Vec<Attached> {
    record.read_json(Note::Mounts).unwrap_or_default()
}

impl Mounts {
    /// Returns warnings too.
    pub async fn attach(
        node: &Node,
        record: &Record,
        assignment: &Assignment,
        run_as: &RunAs,
    ) -> Result<(Self, Vec<String>), SetupError> {
        let output = assignment.output.iter().map(|mount| (OUTPUT_VARIABLE, mount));
        let wanted = assignment
            .mounts
            .iter()
            .map(|(variable, mount)| (variable.as_str(), mount))
            .chain(output);
        detach(record).await?;
        record.write_json(Note::Mounts, &[(); 0])?;
        create_private_dir(&record.views)?;
        let in_container = assignment.container.is_some();
        let mounts = Self(
            try_join_all(wanted.map(|(variable, mount)| {
                attach_one(node, record, variable, mount, run_as, in_container)
            }))
            .await?,
        );
        // Only now, or another job of that account could swap a mount point for a link.
        fs::set_permissions(&record.views, fs::Permissions::from_mode(0o500))?;
        chown(&record.views, Some(run_as.uid), None)?;
        record.write_json(
            Note::Mounts,
            &mounts.0.iter().map(|(attached, _)| attached).collect::<Vec<_>>(),
        )?;
        let unenforced = mounts
            .0
            .iter()
            .filter(|(attached, _)| attached.read_only && !in_container && !may_bind());
        let warning = |(attached, _): &(Attached, Use)| {
            format!(
                "${} can be written to: only an agent that is root makes a mount read-only",
                attached.variable
            )
        };
        let warnings = unenforced.map(warning).collect();
        Ok((mounts, warnings))
    }

    /// Those that an earlier agent attached.
    pub fn adopt(node: &Node, record: &Record) -> Self {
        let adopt = |attached: Attached| {
            let mut volume = match &attached.volume {
                Some(id) => node.volumes.adopt(id)?,
                None => private_volume(node, record, record.output_volume.definition()?),
            };
            volume.seen_at(&attached.seen_at, &attached.spot.path);
            Some((attached, volume))
        };
        Self(recorded(record).into_iter().filter_map(adopt).collect())
    }

    /// A new mount does not reach a job that holds the old one. Completes "node NAME ...".
    pub fn loss(&self) -> Option<String> {
        let is_lost = |(attached, volume): &&(Attached, Use)| {
            volume.standing.borrow().generation.as_ref() != Some(&attached.generation)
        };
        let (_, volume) = self.0.iter().find(is_lost)?;
        Some(format!(
            "lost a mount: {}",
            volume.fault().unwrap_or_else(|| format!("{} died", volume.definition.label()))
        ))
    }

    pub async fn until_lost(&self) {
        let mut standings: Vec<_> =
            self.0.iter().map(|(_, volume)| volume.standing.subscribe()).collect();
        while self.loss().is_none() {
            if standings.is_empty() {
                std::future::pending().await
            }
            let _ =
                select_all(standings.iter_mut().map(|standing| Box::pin(standing.changed()))).await;
        }
    }

    /// What may explain a failure that has already happened.
    pub async fn excuse(&self) -> Option<String> {
        join_all(self.0.iter().map(|(_, volume)| volume.check())).await;
        let fault = self.0.iter().find_map(|(_, volume)| volume.fault());
        self.loss().or(fault.map(|fault| format!("could not reach the job's data: {fault}")))
    }

    /// Watches the private volume, as `Volumes` does the others. Never returns.
    async fn keep_up(&self) {
        let private = self.0.iter().filter(|(attached, _)| attached.volume.is_none());
        join_all(private.map(|(_, volume)| volume.keep_up())).await;
        std::future::pending().await
    }

    /// Returns once the job's writes are on their servers.
    pub async fn flush(&self, waiting: &watch::Sender<Waiting>) -> Result<()> {
        for (attached, volume) in self.0.iter().filter(|(attached, _)| !attached.read_only) {
            volume.flush(&attached.spot.path, &attached.earlier, waiting).await?;
            if attached.variable == OUTPUT_VARIABLE && !volume.definition.has_daemon() {
                let sync = Task::Sync(attached.spot.clone());
                let mut syncing = std::pin::pin!(sync.run(Duration::MAX));
                loop {
                    match tokio::time::timeout(Duration::from_secs(1), &mut syncing).await {
                        Ok(synced) => break synced.with_context(|| volume.definition.label())?,
                        Err(_) => drop(
                            waiting.send_replace(volume.waiting_for("its outputs".into(), None)),
                        ),
                    }
                }
            }
        }
        Ok(())
    }
}

/// Root in a container of its own may lack the right.
fn may_bind() -> bool {
    use rustix::thread::{CapabilitySet, capabilities};
    Uid::effective().is_root()
        && capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

fn private_volume(node: &Node, record: &Record, definition: Definition) -> Use {
    Use::new(Volume::new(definition, record.output_volume.clone(), node.volumes.settings.clone()))
}

async fn attach_one(
    node: &Node,
    record: &Record,
    variable: &str,
    mount: &v1::Mount,
    run_as: &RunAs,
    in_container: bool,
) -> Result<(Attached, Use), SetupError> {
    let (definition, is_output) = (Definition::of(mount)?, variable == OUTPUT_VARIABLE);
    // The node's shared mount is the one that remembers whether the storage has ever worked here.
    let shared = node.volumes.acquire(definition.clone());
    let blame = |error: anyhow::Error, has_worked: bool| match has_worked {
        true => SetupError(FailureKind::Node, format!("could not reach the job's data: {error:#}")),
        false => SetupError(FailureKind::Storage, format!("{error:#}")),
    };
    shared
        .ensure(TRIES)
        .await
        .map_err(|error| blame(error, shared.standing.borrow().has_worked))?;
    let (id, mut volume, path) = if is_output && definition.has_daemon() {
        let private =
            Some(Private { folder: mount.path.clone(), lease_file: record.path(Note::Lease) });
        (None, private_volume(node, record, Definition { private, ..definition }), String::new())
    } else {
        (Some(definition.id()), shared, mount.path.clone())
    };
    let ready = async {
        let generation = volume.ensure(TRIES).await?;
        volume.forget_listings().await.map(|()| generation)
    };
    let generation =
        ready.await.map_err(|error| blame(error, volume.standing.borrow().has_worked))?;

    let name = variable.strip_prefix("RANQ_").unwrap_or(variable).to_ascii_lowercase();
    let view = record
        .views
        .join(name.strip_prefix("mount_").filter(|name| *name != OUTPUT).unwrap_or(&name));
    let real: PathBuf = volume.root().join(&path).components().collect();
    // A folder of the node is best known by its own path. A runtime would follow links in that as root.
    let keeps_path = volume.definition.folder().is_some() && !mount.read_only;
    let binds = may_bind() && (!keeps_path || in_container);
    if binds { fs::create_dir(&view) } else { symlink(&real, &view) }?;
    let spot = Spot { root: volume.root(), path, account: run_as.clone() };
    let task = Task::Attach {
        spot: spot.clone(),
        make: is_output,
        view: binds.then(|| view.clone()),
        read_only: mount.read_only,
    };
    task.run(node.volumes.settings.mount_timeout)
        .await
        .with_context(|| volume.definition.label())?;
    let (seen_at, source) =
        (if keeps_path { real.clone() } else { view.clone() }, if binds { view } else { real });
    volume.seen_at(&seen_at, &spot.path);
    Ok((
        Attached {
            variable: variable.into(),
            seen_at,
            source,
            read_only: mount.read_only,
            volume: id,
            generation,
            earlier: volume.unsent(&spot.path).await?,
            spot,
        },
        volume,
    ))
}

/// Stops the uploads of the attempt's `$RANQ_OUTPUT`. What had not gone is moved among the
/// outputs in its folder, to be collected from there. Returns how many files that is.
pub async fn set_output_aside(record: &Record) -> Result<usize> {
    record.output_volume.close(record.job_dir(), Path::new(OUTPUT).join(UNSENT)).await
}

/// It removes only empty folders and links, so it cannot delete a share's files.
pub async fn detach(record: &Record) -> Result<()> {
    // Without the note, what is there belongs to a later attempt.
    if record.read(Note::Mounts).is_none() {
        return Ok(());
    } else if record.views.exists() {
        chown(&record.views, Some(Uid::effective().as_raw()), None)?;
        fs::set_permissions(&record.views, fs::Permissions::from_mode(0o700))?;
        unmount_all(&record.views).await?;
        for entry in fs::read_dir(&record.views)? {
            let path = entry?.path();
            fs::remove_file(&path).or_else(|_| fs::remove_dir(&path))?;
        }
        fs::remove_dir(&record.views)?;
    }
    Ok(fs::remove_file(record.path(Note::Mounts))?)
}

/// Passes the lease on to the keeper of a private output mount, and watches that mount. Never returns.
pub async fn keep_output_up(
    record: Record,
    assignment: Assignment,
    mut orders: watch::Receiver<Orders>,
    mut mounts: watch::Receiver<Arc<Mounts>>,
) {
    let pass_on = async {
        let _ = ranq_files::create_private_dir(&record.dir);
        loop {
            let until_ms = if assignment.keep_when_lost {
                u64::MAX
            } else {
                orders.borrow_and_update().lease_until_ms
            };
            if until_ms > 0 {
                let _ = write_lease(&record.path(Note::Lease), until_ms);
            }
            if orders.changed().await.is_err() {
                break;
            }
        }
    };
    let watch = async {
        loop {
            let current = mounts.borrow_and_update().clone();
            tokio::select! {
            biased;
            changed = mounts.changed() => if changed.is_err() { break },
            () = current.keep_up() => {}
            }
        }
    };
    // A job may have lost the right to its storage since it started, and then only its record knows.
    if has_private_output(&assignment) || record.output_volume.definition().is_some() {
        tokio::join!(pass_on, watch);
    }
    std::future::pending().await
}
