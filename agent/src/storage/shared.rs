//! The volumes that this node's jobs share: the pool's for good, the others while in use.

use super::{
    Definition, Settings, Use, Volume, VolumeDir,
    cache::Cache,
    folders::{Folders, PoolMount},
    volume::Condition,
    volume_dir::UNSENT_PREFIX,
};
use crate::{
    clock,
    health::{Health, Prep},
    state_dir::StateDir,
};
use ranq_proto::v1::{self, Finding, StorageFault};
use std::{
    collections::BTreeMap,
    fs,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};
use tokio::{task::JoinSet, time::sleep};

const IDLE_LIFE: Duration = Duration::from_secs(300);
/// Jobs keep off the node for this long. Then one may try, and fail with the helper's words.
const FAULTY_LIFE: Duration = Duration::from_secs(3600);

pub struct Volumes {
    state: StateDir,
    pub settings: Arc<Settings>,
    all: Mutex<BTreeMap<String, Arc<Volume>>>,
}

fn shared_dirs(state: &StateDir) -> impl Iterator<Item = (VolumeDir, Definition)> + use<> {
    let dirs = fs::read_dir(state.volumes()).into_iter().flatten().flatten();
    let dirs = dirs.map(|entry| VolumeDir(entry.path()));
    dirs.filter_map(|dir| {
        Some((dir.clone(), dir.definition().filter(|found| found.private.is_none())?))
    })
}

fn has_unsent(volume: &Volume) -> bool {
    Cache::of(&volume.dir)
        .is_some_and(|cache| !cache.unsent("").is_ok_and(|files| files.is_empty()))
}

async fn close(state: &StateDir, dir: &VolumeDir) {
    if let Err(error) = dir.close(&state.volumes(), dir.unsent_place()).await {
        tracing::warn!("{error:#}");
    }
}

/// For a node that no job runs on any more.
pub async fn close_all(state: &StateDir) {
    for (dir, _) in shared_dirs(state) {
        close(state, &dir).await;
    }
}

impl Volumes {
    /// What was cached before a reboot is set aside, since others may have written there since.
    pub async fn restore(state: StateDir, settings: Settings) -> Self {
        let (settings, mut all) = (Arc::new(settings), BTreeMap::new());
        for (dir, definition) in shared_dirs(&state) {
            match dir.generation(&settings.boot_id) {
                Some(_) => drop(
                    all.insert(definition.id(), Volume::new(definition, dir, settings.clone())),
                ),
                None => close(&state, &dir).await,
            }
        }
        Self { state, settings, all: all.into() }
    }

    fn all(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Volume>>> {
        self.all.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get_or_add(&self, definition: Definition) -> Arc<Volume> {
        let mut all = self.all();
        let volume = all.entry(definition.id()).or_insert_with_key(|id| {
            // A folder of its own, since the last volume of this id may still be closing.
            let dir = VolumeDir(self.state.volumes().join(format!("{id}-{:x}", clock::boot_ms())));
            Volume::new(definition, dir, self.settings.clone())
        });
        volume.clone()
    }

    /// It may not be mounted yet.
    pub fn acquire(&self, definition: Definition) -> Use {
        Use::new(self.get_or_add(definition))
    }

    pub fn adopt(&self, id: &str) -> Option<Use> {
        self.all().get(id).cloned().map(Use::new)
    }

    /// Of those that have worked. One that never has is more likely defined wrongly.
    pub fn faults(&self) -> Vec<StorageFault> {
        let fault = |volume: &Arc<Volume>| {
            let (condition, definition) = (volume.condition.borrow(), &volume.definition);
            let detail = condition.fault.clone().filter(|_| condition.has_worked)?;
            Some(StorageFault {
                storage: definition.storage.name.clone(),
                revision: definition.revision.clone(),
                detail,
            })
        };
        self.all().values().filter_map(fault).collect()
    }

    pub fn holds_files(&self) -> bool {
        !self.warnings().is_empty()
            || self.all().values().any(|volume| volume.idle_for().is_some() && has_unsent(volume))
    }

    pub fn warnings(&self) -> Vec<String> {
        let entries = fs::read_dir(self.state.volumes()).into_iter().flatten().flatten();
        let unsent = entries.filter(|entry| {
            entry.file_name().to_string_lossy().starts_with(UNSENT_PREFIX)
                && !VolumeDir(entry.path()).definition_file().exists()
        });
        unsent
            .map(|entry| {
                format!(
                    "writes that never reached their storage are in {}; save or delete them",
                    entry.path().display()
                )
            })
            .collect()
    }

    /// Never returns.
    pub async fn keep_watch(&self, health: &Health) {
        let (mut rules, mut prep) = (health.rules.subscribe(), health.prep.subscribe());
        // By then the attempts that an earlier agent left have claimed their volumes.
        let _ = rules.wait_for(Option::is_some).await;
        let (mut watchers, mut first_mounts) = (Watchers::default(), JoinSet::new());
        let (mut may_try, mut judged_by) = (true, String::new());
        let (mut folders, mut looked_by) = (Folders::default(), String::new());
        loop {
            let rules_now = rules.borrow_and_update().clone().unwrap_or_default();
            let mount = |volume: &v1::Volume| {
                Some((self.get_or_add(Definition::of_volume(volume).ok()?), volume.folder.clone()))
            };
            let mounts = Vec::from_iter(rules_now.volumes.iter().filter_map(mount));
            let pools = Vec::from_iter(mounts.iter().map(|(volume, _)| volume.clone()));
            // Prep may install the helpers.
            if *prep.borrow_and_update() == Prep::Passed && may_try && first_mounts.is_empty() {
                for volume in pools.iter().filter(|volume| !volume.condition.borrow().has_worked) {
                    let volume = volume.clone();
                    first_mounts.spawn(async move { drop(volume.ensure(1).await) });
                }
            }
            // A new prep may have mended an old fault, so new rules wait for the tries under way.
            if first_mounts.is_empty() {
                judged_by.clone_from(&rules_now.revision);
            }
            if looked_by != rules_now.revision {
                (folders, looked_by) = (Folders::default(), rules_now.revision.clone());
            }
            folders.look(&mounts).await;
            report(health, &judged_by, &mounts, &folders);
            self.close_idle(&pools, &mut watchers).await;
            watchers.cover(&self.all());
            may_try = tokio::select! {
                () = sleep(self.settings.interval) => true,
                _ = rules.changed() => true,
                _ = prep.changed() => true,
                Some(_) = first_mounts.join_next() => false,
            };
        }
    }

    async fn close_idle(&self, pools: &[Arc<Volume>], watchers: &mut Watchers) {
        let is_over = |volume: &Arc<Volume>| {
            let condition = volume.condition.borrow().clone();
            let is_unfenced = volume.dir.daemon().is_some() && !volume.dir.fence_mark().exists();
            if is_unfenced && volume.idle_for().is_some() && !has_unsent(volume) {
                return true;
            }
            let idle =
                volume.idle_for().filter(|_| !pools.iter().any(|kept| Arc::ptr_eq(kept, volume)));
            idle.is_some_and(|idle| match condition {
                Condition { has_worked: false, .. } => true,
                Condition { fault: None, .. } if idle > IDLE_LIFE && !has_unsent(volume) => true,
                _ => idle > FAULTY_LIFE,
            })
        };
        let over: Vec<_> = self.all().extract_if(.., |_, volume| is_over(volume)).collect();
        for (id, volume) in over {
            watchers.end(&id).await;
            close(&self.state, &volume.dir).await;
        }
    }
}

/// The node has been judged once each of the pool's mounts has been found or has failed.
fn report(health: &Health, revision: &str, mounts: &[PoolMount], folders: &Folders) {
    let finding = |mount: &PoolMount| {
        let check = format!("storage:{}", mount.0.definition.storage.name);
        Some(Finding { check, detail: folders.fault(mount)?, ..Finding::default() })
    };
    let is_judged = mounts.iter().all(|mount| folders.is_judged(mount));
    health.set_storage(
        is_judged.then(|| revision.to_owned()),
        mounts.iter().filter_map(finding).collect(),
    );
}

/// A task for each volume, so that one which hangs holds up no other.
#[derive(Default)]
struct Watchers {
    tasks: BTreeMap<String, JoinSet<()>>,
}

impl Watchers {
    fn cover(&mut self, all: &BTreeMap<String, Arc<Volume>>) {
        for (id, volume) in all {
            let (tasks, volume) = (self.tasks.entry(id.clone()).or_default(), volume.clone());
            if tasks.is_empty() {
                tasks.spawn(async move { volume.keep_up().await });
            }
        }
    }

    async fn end(&mut self, id: &str) {
        self.tasks.remove(id).unwrap_or_default().shutdown().await;
    }
}
