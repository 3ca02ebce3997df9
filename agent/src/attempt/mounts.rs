//! One attempt's mounts. They appear in `mounts/JOB.TASK`, a path that its retries have too, and
//! that lies outside every folder which is ever deleted with its contents.

use super::{
    Metrics,
    record::{Note, Record},
};
use crate::{
    account::RunAs,
    cause::Cause,
    node::Node,
    reconcile::Orders,
    storage::{
        Definition, Private, Unsent, Use, Volume, VolumeDir, Waiting, has_expired,
        worker::{Location, Task, unmount_all},
        write_lease,
    },
    supervisor::OUTPUT,
};
use anyhow::{Context, Result};
use futures_util::future::{join_all, select_all, try_join_all};
use nix::unistd::Uid;
use ranq_files::create_private_dir;
use ranq_proto::v1::{self, Assignment};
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
const METRICS_PATIENCE: Duration = Duration::from_secs(10);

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
    #[serde(rename = "spot")]
    pub location: Location,
    /// What others had left unsent there.
    earlier: Vec<Unsent>,
}

impl Attached {
    /// Where it is on the node.
    pub fn real(&self) -> PathBuf {
        self.location.root.join(&self.location.path)
    }
}

#[derive(Default)]
pub struct Mounts(Vec<(Attached, Use)>);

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
    ) -> Result<(Self, Vec<String>), Cause> {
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
                attach_one(node, record, assignment, variable, mount, run_as)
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
                None => {
                    let definition = record.output_volume.definition()?;
                    // Agent state 1 names the lease elsewhere, and a new daemon must find it too.
                    let _ = record.output_volume.add_writer(record.id, &record.path(Note::Lease));
                    private_volume(node, record, definition)
                }
            };
            volume.seen_at(&attached.seen_at, &attached.location.path);
            Some((attached, volume))
        };
        Self(recorded(record).into_iter().filter_map(adopt).collect())
    }

    /// A new mount does not reach a job that holds the old one. Completes "node NAME ...".
    pub fn loss(&self) -> Option<String> {
        let is_lost = |(attached, volume): &&(Attached, Use)| {
            volume.condition.borrow().generation.as_ref() != Some(&attached.generation)
        };
        let (_, volume) = self.0.iter().find(is_lost)?;
        Some(format!(
            "lost a mount: {}",
            volume.fault().unwrap_or_else(|| format!("{} died", volume.definition.label()))
        ))
    }

    pub async fn until_lost(&self) {
        let mut conditions: Vec<_> =
            self.0.iter().map(|(_, volume)| volume.condition.subscribe()).collect();
        while self.loss().is_none() {
            if conditions.is_empty() {
                std::future::pending().await
            }
            let _ =
                select_all(conditions.iter_mut().map(|condition| Box::pin(condition.changed())))
                    .await;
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

    /// Those in a `$RANQ_OUTPUT` on storage.
    pub async fn read_metrics(&self) -> Result<Metrics> {
        let output = self.0.iter().find(|(attached, _)| attached.variable == OUTPUT_VARIABLE);
        let Some((attached, _)) = output.filter(|_| self.loss().is_none()) else {
            return Ok(Metrics::default());
        };
        let printed = Task::ReadMetrics(attached.location.clone()).output(METRICS_PATIENCE).await?;
        Ok(serde_json::from_str(&printed)?)
    }

    /// Returns once the job's writes are on their servers.
    pub async fn flush(&self, waiting: &watch::Sender<Waiting>) -> Result<()> {
        for (attached, volume) in self.0.iter().filter(|(attached, _)| !attached.read_only) {
            volume.flush(&attached.location.path, &attached.earlier, waiting).await?;
            if attached.variable == OUTPUT_VARIABLE && !volume.definition.has_daemon() {
                let sync = Task::Sync(attached.location.clone());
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

fn name_of(variable: &str) -> String {
    let name = variable.strip_prefix("RANQ_").unwrap_or(variable).to_ascii_lowercase();
    name.strip_prefix("mount_").filter(|name| *name != OUTPUT).unwrap_or(&name).into()
}

/// Where a job finds a mount that is read-only.
pub fn view_of(record: &Record, variable: &str) -> PathBuf {
    record.views.join(name_of(variable))
}

async fn attach_one(
    node: &Node,
    record: &Record,
    assignment: &Assignment,
    variable: &str,
    mount: &v1::Mount,
    run_as: &RunAs,
) -> Result<(Attached, Use), Cause> {
    let (mut definition, is_output) = (Definition::of(mount)?, variable == OUTPUT_VARIABLE);
    definition.is_for_kept_jobs =
        assignment.keep_when_lost && definition.has_daemon() && !is_output;
    // The node's shared mount is the one that remembers whether the storage has ever worked here.
    let shared = node.volumes.acquire(definition.clone());
    let blame = |error: anyhow::Error, has_worked: bool| match has_worked {
        true => Cause::Node(format!("could not reach the job's data: {error:#}")),
        false => Cause::Storage(format!("{error:#}")),
    };
    shared
        .ensure(TRIES)
        .await
        .map_err(|error| blame(error, shared.condition.borrow().has_worked))?;
    let (id, mut volume, path) = if is_output && definition.has_daemon() {
        let private = Some(Private { folder: mount.path.clone() });
        (None, private_volume(node, record, Definition { private, ..definition }), String::new())
    } else {
        (Some(definition.id()), shared, mount.path.clone())
    };
    let ready = async {
        let generation = volume.ensure(TRIES).await?;
        volume.forget_listings().await.map(|()| generation)
    };
    let generation =
        ready.await.map_err(|error| blame(error, volume.condition.borrow().has_worked))?;

    let view = view_of(record, variable);
    let real: PathBuf = volume.root().join(&path).components().collect();
    // A folder of the node is best known by its own path. A runtime would follow links in that as root.
    let keeps_path = volume.definition.folder().is_some() && !mount.read_only;
    let binds = may_bind() && (!keeps_path || assignment.container.is_some());
    if binds { fs::create_dir(&view) } else { symlink(&real, &view) }?;
    let location = Location { root: volume.root(), path, account: run_as.clone() };
    let task = Task::Attach {
        location: location.clone(),
        make: is_output,
        view: binds.then(|| view.clone()),
        read_only: mount.read_only,
    };
    task.run(node.volumes.settings.mount_timeout)
        .await
        .with_context(|| volume.definition.label())?;
    let (seen_at, source) =
        (if keeps_path { real.clone() } else { view.clone() }, if binds { view } else { real });
    volume.seen_at(&seen_at, &location.path);
    if volume.definition.has_daemon() && !mount.read_only {
        volume.dir.add_writer(record.id, &record.path(Note::Lease))?;
    }
    Ok((
        Attached {
            variable: variable.into(),
            seen_at,
            source,
            read_only: mount.read_only,
            volume: id,
            generation,
            earlier: volume.unsent(&location.path).await?,
            location,
        },
        volume,
    ))
}

/// Stops the uploads of the attempt's `$RANQ_OUTPUT`. What had not gone is moved among the
/// outputs in its folder, to be collected from there. Returns how many files that is.
pub async fn set_output_aside(record: &Record) -> Result<usize> {
    record.output_volume.close(record.job_dir(), Path::new(OUTPUT).join(UNSENT)).await
}

/// A retry may have written the same files by now. So what an attempt without a lease has left in a
/// shared cache is never uploaded. It goes among the outputs in its folder if it can only be this
/// attempt's and `keeps_folder`, and otherwise to a folder of which the node warns.
pub async fn set_cached_writes_aside(record: &Record, keeps_folder: bool) -> Result<()> {
    // A node's attempts lose their leases together, and are released side by side.
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    if has_expired(&record.path(Note::Lease)) {
        let _turn = ONE_AT_A_TIME.lock().await;
        for dir in shared_caches(record) {
            dir.unmount().await?;
            let is_own = |it: &Attached| {
                it.location.root == dir.mount_point() && !it.read_only && it.earlier.is_empty()
            };
            for own in recorded(record)
                .into_iter()
                .filter(|it| keeps_folder && dir.writers() == 1 && is_own(it))
            {
                let place = Path::new(OUTPUT).join(format!("{UNSENT}-{}", name_of(&own.variable)));
                if let Err(error) = dir.set_aside(&own.location.path, record.job_dir(), place).await
                {
                    tracing::warn!(
                        "attempt {} cannot keep its unsent writes: {error:#}",
                        record.id
                    );
                }
            }
            dir.set_all_aside().await?;
            dir.remove_writer(record.id)?;
        }
    }
    lift_fences(record)
}

fn shared_caches(record: &Record) -> Vec<VolumeDir> {
    let others = record.output_volume.others();
    others.filter(|dir| dir.has_writer(record.id)).collect()
}

/// Call it when the attempt's lease is no longer renewed, or its expiry would pause other jobs' mounts.
pub fn lift_fences(record: &Record) -> Result<()> {
    if record.has(Note::Lease) {
        fs::remove_file(record.path(Note::Lease))?;
    }
    if record.has(Note::Mounts) {
        shared_caches(record).iter().try_for_each(|dir| dir.remove_writer(record.id))?;
    }
    Ok(())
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

/// Passes the lease on to the fences of its mounts, and watches its private one. Never returns.
pub async fn keep_up(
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
    if !assignment.mounts.is_empty() || assignment.output.is_some() || record.has(Note::Mounts) {
        tokio::join!(pass_on, watch);
    }
    std::future::pending().await
}
