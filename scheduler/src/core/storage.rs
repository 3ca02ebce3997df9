//! Named storage: who may use it, and which nodes can reach it.

use super::{Caller, Core, Node, Refusal, RowKey};
use crate::vault::Sealed;
use ranq_proto::v1::{self, NodeState, StorageFault};
use ranq_spec::{StoragePath, did_you_mean};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// How many nodes are tried for a transfer.
const GATEWAYS: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Storage {
    pub spec: ranq_spec::Storage,
    pub key: Option<Sealed>,
    /// Nodes mount it anew when this changes.
    pub revision: String,
}

impl Storage {
    fn admits(&self, caller: &Caller) -> bool {
        caller.admin || self.spec.users.as_ref().is_none_or(|users| users.contains(&caller.name))
    }

    fn view(&self, caller: &Caller) -> v1::NamedStorage {
        v1::NamedStorage {
            name: self.spec.name.clone(),
            read_only: self.spec.read_only,
            has_key: self.key.is_some(),
            spec: if caller.admin {
                serde_json::json!(self.spec).to_string()
            } else {
                String::new()
            },
        }
    }
}

impl Core {
    fn storage(&self, name: &str, caller: &Caller) -> Result<&Storage, Refusal> {
        match self.state.storage.get(name) {
            Some(storage) if storage.admits(caller) => Ok(storage),
            Some(_) => Err(Refusal::Forbidden(format!(
                "{} may not use storage {name}; an admin says who may with `ranq storage add --users`",
                caller.name
            ))),
            None => {
                let known = self.state.storage.iter().filter(|(_, storage)| storage.admits(caller));
                let hint = did_you_mean(name, known.map(|(name, _)| name.as_str()));
                Err(Refusal::NotFound(format!(
                    "there is no storage {name}; an admin adds it with `ranq storage add {name} SOURCE`{hint}"
                )))
            }
        }
    }

    pub fn storage_views(&self, caller: &Caller) -> Vec<v1::NamedStorage> {
        let usable = self.state.storage.values().filter(|storage| storage.admits(caller));
        usable.map(|storage| storage.view(caller)).collect()
    }

    pub fn add_storage(
        &mut self,
        mut new: Storage,
        by: &Caller,
    ) -> Result<v1::NamedStorage, Refusal> {
        new.spec.users.iter().flatten().try_for_each(|user| self.user(user).map(drop))?;
        let name = new.spec.name.clone();
        let mounted = |storage: &Storage| {
            let key = storage.key.as_ref().map(|key| self.settings.vault.open(key));
            (ranq_spec::Storage { users: None, ..storage.spec.clone() }, key)
        };
        if let Some(old) = self.state.storage.get(&name).filter(|old| mounted(old) == mounted(&new))
        {
            new.revision.clone_from(&old.revision);
        }
        let view = new.view(by);
        self.state.storage.insert(name.clone(), new);
        self.storage_changed(&name);
        Ok(view)
    }

    pub fn remove_storage(&mut self, name: &str, by: &Caller) -> Result<(), Refusal> {
        self.storage(name, by)?;
        let mut live = self.live_jobs().filter(|job| job.outcome.is_none());
        if let Some(pool) = self.state.pools.values().find(|pool| pool_mounts(&pool.spec, name)) {
            let pool = &pool.spec.name;
            return Err(Refusal::NotNow(format!(
                "pool {pool} mounts {name}; first take it out of the pool's file"
            )));
        } else if let Some(job) = live.find(|job| job.spec.storage_names().contains(name)) {
            return Err(Refusal::NotNow(format!(
                "job {} uses {name}; wait for it, or cancel it",
                job.id
            )));
        }
        drop(live);
        self.state.storage.remove(name);
        self.storage_changed(name);
        Ok(())
    }

    fn storage_changed(&mut self, name: &str) {
        self.changed.insert(RowKey::Storage(name.to_owned()));
        let revision = self.state.storage.get(name).map(|storage| &storage.revision);
        for node in self.state.nodes.values_mut() {
            let is_current =
                |fault: &StorageFault| fault.storage != name || Some(&fault.revision) == revision;
            node.live.storage_faults.retain(is_current);
        }
        self.resend_pool_settings(|pool| pool_mounts(pool, name));
        self.queue.wake();
    }

    /// A fault under an earlier definition says nothing of the present one.
    pub(super) fn current_faults(&self, mut faults: Vec<StorageFault>) -> Vec<StorageFault> {
        faults.retain(|fault| {
            self.state.storage.get(&fault.storage).is_some_and(|now| now.revision == fault.revision)
        });
        faults
    }

    /// It holds the storage's key, so it is for nodes alone.
    pub fn mount_of(&self, place: &StoragePath, caller: &Caller) -> Result<v1::Mount, Refusal> {
        let (name, storage) = (&place.storage, self.storage(&place.storage, caller)?);
        let (source, path) = storage.spec.source.locate(&place.path);
        if let Some(part) = source.missing_part() {
            let why = format!(
                "storage {name} is a whole account; name a {part} in it, as in {name}/data"
            );
            return Err(Refusal::Invalid(why));
        }
        let key =
            storage.key.as_ref().map(|key| self.unseal(key, &format!("the key of storage {name}")));
        let narrowed = ranq_spec::Storage { source, users: None, ..storage.spec.clone() };
        let volume = v1::Volume {
            storage: serde_json::json!(narrowed).to_string(),
            revision: storage.revision.clone(),
            key: key.transpose()?,
        };
        Ok(v1::Mount {
            name: String::new(),
            volume: Some(volume),
            path: path.into(),
            read_only: narrowed.read_only,
        })
    }

    pub fn writable_mount_of(
        &self,
        place: &StoragePath,
        caller: &Caller,
    ) -> Result<v1::Mount, Refusal> {
        let mount = self.mount_of(place, caller)?;
        if mount.read_only {
            let why = format!(
                "storage {} is read-only; `ranq storage list` shows the others",
                place.storage
            );
            return Err(Refusal::Forbidden(why));
        }
        Ok(mount)
    }

    /// The nodes to try for a transfer, best first. Those in `known_good` have had it mounted.
    pub fn gateways(
        &self,
        storage: &str,
        pool: &str,
        known_good: &[String],
    ) -> Result<Vec<String>, Refusal> {
        if !pool.is_empty() {
            self.pool(pool)?;
        }
        let is_up = |node: &&Node| {
            matches!(node.own_state(), NodeState::Ready | NodeState::Drained | NodeState::Unhealthy)
                && node.power.as_ref().is_none_or(super::power::Machine::is_serving)
        };
        let mut nodes: Vec<_> = self
            .nodes()
            .filter(|node| pool.is_empty() || node.pool == pool)
            .filter(is_up)
            .collect();
        nodes.sort_by_key(|node| {
            (
                node.live.storage_faults.iter().any(|fault| fault.storage == storage),
                !known_good.contains(&node.name),
                !self.pool(&node.pool).is_ok_and(|pool| pool_mounts(&pool.spec, storage)),
                node.state() == NodeState::Unhealthy,
            )
        });
        // Nodes of one pool are alike, so a second of them would most likely fail alike.
        let mut pools = BTreeSet::new();
        nodes.retain(|node| pools.insert(&node.pool));

        Ok(nodes.iter().take(GATEWAYS).map(|node| node.name.clone()).collect())
    }
}

fn pool_mounts(pool: &ranq_spec::Pool, storage: &str) -> bool {
    pool.mounts.values().any(|mount| mount.place.storage == storage)
}
