use super::{Rollout, Window, Work};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pool {
    pub spec: ranq_spec::Pool,
    /// Release 0.1.0 counted changes of the prep here. Nodes would run it again if this changed.
    pub prep_revision: u64,
    /// The admin whose secrets its logins name.
    #[serde(default)]
    pub applied_by: String,
    /// What `ranq pool resize` has set.
    #[serde(default)]
    pub size: Option<u32>,
    /// The maintenance windows of all its nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<Window>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rollouts: BTreeMap<Work, Rollout>,
    /// During a rollout, the files that nodes still follow. The first is the last that reached all.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub earlier: BTreeMap<u64, ranq_spec::Pool>,
}

impl Pool {
    /// The least and the most of its VMs that are on, if it switches them.
    pub fn size_range(&self) -> Option<(u32, u32)> {
        let power = self.spec.power.as_ref()?;
        Some(self.size.map_or_else(|| (power.min, power.most()), |size| (size, size)))
    }

    pub fn mounts(&self, storage: &str) -> bool {
        let mut mounts =
            self.earlier.values().chain([&self.spec]).flat_map(|it| it.mounts.values());
        mounts.any(|mount| mount.place.storage == storage)
    }

    pub fn uses(&self, storage: &str) -> bool {
        self.mounts(storage) || self.spec.output_to.as_ref().is_some_and(|it| it.storage == storage)
    }
}
