//! Whether the folders that the pool mounts are there. Without one, every job would fail its setup.

use super::{Volume, worker::Task};
use futures_util::future::join_all;
use std::{collections::BTreeMap, sync::Arc};
use tokio::time::timeout;

/// A volume of the pool's, and the path within it.
pub type PoolMount = (Arc<Volume>, String);

/// By volume id and path: what is wrong with each folder that has been looked for.
#[derive(Default)]
pub struct Folders(BTreeMap<(String, String), Option<String>>);

fn key((volume, path): &PoolMount) -> (String, String) {
    (volume.definition.id(), path.clone())
}

impl Folders {
    /// A missing folder is looked for each time, and one that was found is not.
    pub async fn look(&mut self, mounts: &[PoolMount]) {
        let is_due = |mount: &&PoolMount| {
            let condition = mount.0.condition.borrow();
            let works = condition.generation.is_some() && condition.fault.is_none();
            works && self.0.get(&key(mount)).is_none_or(Option::is_some)
        };
        let due = Vec::from_iter(mounts.iter().filter(is_due));
        let faults = join_all(due.iter().map(|mount| look_for(mount))).await;
        self.0.extend(due.into_iter().map(key).zip(faults));
    }

    pub fn is_judged(&self, mount: &PoolMount) -> bool {
        mount.0.fault().is_some() || self.0.contains_key(&key(mount))
    }

    pub fn fault(&self, mount: &PoolMount) -> Option<String> {
        mount.0.fault().or_else(|| self.0.get(&key(mount))?.clone())
    }
}

/// A look that fails says nothing of the folder. The volume's own probe judges the server.
async fn look_for((volume, path): &PoolMount) -> Option<String> {
    if path.is_empty() {
        return None;
    }
    let limit = volume.settings.probe_timeout;
    let _ = timeout(limit, volume.forget_listings()).await;
    let why = Task::Find { root: volume.root(), path: path.clone() }.output(limit).await.ok()?;
    (!why.is_empty()).then(|| format!("{}: {why}", volume.definition.label()))
}
