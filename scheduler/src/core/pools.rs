use super::{
    Caller, Core, Node, Refusal, RowKey, TokenGrant,
    power::{Machine, Step},
};
use ranq_proto::{
    count,
    v1::{self, NodeState},
};
use ranq_spec::{DEFAULT_POOL, did_you_mean};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pool {
    pub spec: ranq_spec::Pool,
    /// Counts changes of the prep script.
    pub prep_revision: u64,
    /// The admin whose secrets its logins name.
    #[serde(default)]
    pub applied_by: String,
    /// From `ranq pool resize`.
    #[serde(default)]
    pub size: Option<u32>,
}

impl Pool {
    /// The least and the most of its VMs that are on, if it switches them.
    pub(super) fn size_range(&self) -> Option<(u32, u32)> {
        let power = self.spec.power.as_ref()?;
        Some(self.size.map_or_else(|| (power.min, power.most()), |size| (size, size)))
    }
}

impl Core {
    pub(super) fn ensure_default_pool(&mut self) {
        if !self.state.pools.contains_key(DEFAULT_POOL) {
            self.save_pool(
                ranq_spec::Pool { name: DEFAULT_POOL.into(), ..Default::default() },
                String::new(),
            );
        }
    }

    pub(super) fn pool(&self, name: &str) -> Result<&Pool, Refusal> {
        self.state.pools.get(name).ok_or_else(|| {
            let hint = did_you_mean(name, self.state.pools.keys().map(String::as_str));
            Refusal::NotFound(format!("there is no pool {name:?} in `ranq pools`{hint}"))
        })
    }

    pub fn apply_pool(&mut self, spec: ranq_spec::Pool, by: &Caller) -> Result<(), Refusal> {
        spec.mounts.values().try_for_each(|mount| self.mount_of(&mount.place, by).map(drop))?;
        spec.containers
            .logins
            .values()
            .try_for_each(|secret| self.login(&by.name, secret).map(drop))?;
        for name in spec.power.iter().flat_map(ranq_spec::Power::names) {
            if let Some(other) = self
                .state
                .nodes
                .get(&name)
                .map(|node| &node.pool)
                .filter(|pool| **pool != spec.name)
            {
                return Err(Refusal::Invalid(format!(
                    "`power` names node {name}, which is in pool {other}; remove it there first"
                )));
            }
        }
        let kept = spec.power.as_ref().map(ranq_spec::Power::names).unwrap_or_default();
        let is_stranded = |(node, machine): &(&Node, &Machine)| {
            machine.step != Step::Off && node.live.session.is_none() && !kept.contains(&node.name)
        };
        if let Some((node, _)) = self.machines(&spec.name).find(is_stranded) {
            return Err(Refusal::NotNow(format!(
                "`power` no longer names {}, whose VM may be on; first `ranq pool resize {} 0`, or \
                 switch it off yourself and `ranq node remove` it",
                node.name, spec.name
            )));
        }
        spec.user_limits.keys().try_for_each(|user| self.user_view(user).map(drop))?;
        self.save_pool(spec, by.name.clone());
        Ok(())
    }

    fn save_pool(&mut self, spec: ranq_spec::Pool, applied_by: String) {
        let name = spec.name.clone();
        let old = self.state.pools.get(&name);
        let prep_revision =
            old.map_or(0, |old| old.prep_revision + u64::from(old.spec.prep != spec.prep));
        let size = old.and_then(|old| old.size).filter(|_| spec.power.is_some());
        self.state.pools.insert(name.clone(), Pool { spec, prep_revision, applied_by, size });
        self.list_machines(&name);
        self.label_nodes();
        self.queue.wake();
        self.resend_pool_settings(|pool| pool.name == name);
        self.changed.insert(RowKey::Pool(name));
    }

    pub fn remove_pool(&mut self, name: &str) -> Result<(), Refusal> {
        let nodes = self.pool(name).map(|_| {
            self.nodes().filter(|node| node.pool == name && node.state() != NodeState::Off).count()
        })?;
        let jobs = self
            .state
            .jobs
            .values()
            .filter(|job| job.spec.pool == name && job.outcome.is_none())
            .count();
        let obstacle = if name == DEFAULT_POOL {
            "always exists; apply a file to change it".to_owned()
        } else if nodes > 0 {
            format!(
                "has {}; first `ranq pool resize` it to 0, or `ranq node remove` each",
                count(nodes, "node")
            )
        } else if let Some(node) =
            self.nodes().find(|node| node.pool == name && node.holds_files(self.now))
        {
            format!(
                "has files on {0} that were never collected; `ranq get` them, or `ranq node remove {0}`",
                node.name
            )
        } else if jobs > 0 {
            format!("has {} waiting; first `ranq cancel` each", count(jobs, "job"))
        } else {
            self.revoke_grant(&TokenGrant::Join { pool: name.to_owned() });
            let off = self.state.nodes.extract_if(.., |_, node| node.pool == name);
            self.changed.extend(off.map(|(node, _)| RowKey::Node(node)));
            self.state.pools.remove(name);
            self.changed.insert(RowKey::Pool(name.to_owned()));
            return Ok(());
        };
        Err(Refusal::Invalid(format!("pool {name} {obstacle}")))
    }

    pub fn pool_view(&self, name: &str, with_spec: bool) -> Result<v1::Pool, Refusal> {
        let pool = self.pool(name)?;
        let members = || self.state.nodes.values().filter(|node| node.pool == name);
        Ok(v1::Pool {
            name: name.to_owned(),
            node_count: members().count() as u32,
            nodes_ready: members().filter(|node| node.state() == NodeState::Ready).count() as u32,
            size: pool.size,
            mounts: pool
                .spec
                .mounts
                .iter()
                .map(|(name, mount)| (name.clone(), mount.to_string()))
                .collect(),
            spec: if with_spec { serde_json::json!(pool.spec).to_string() } else { String::new() },
        })
    }

    pub fn pool_views(&self, with_spec: bool) -> Vec<v1::Pool> {
        self.state.pools.keys().filter_map(|name| self.pool_view(name, with_spec).ok()).collect()
    }
}
