//! How a path of a storage is mounted, and through which nodes a transfer goes.

use super::{admission, provisions::unseal};
use crate::core::{
    model::{Caller, Machine, Node, Refusal, Work},
    tables::Tables,
};
use ranq_proto::v1::{self, FolderAccess, FolderRule, NodeState};
use ranq_spec::{Source, StoragePath, TEMPORARY_FOLDERS};
use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

/// How many nodes are tried for a transfer.
const GATEWAYS: usize = 3;

/// It holds the storage's key, so it is for nodes alone.
pub fn mount(t: &Tables, place: &StoragePath, caller: &Caller) -> Result<v1::Mount, Refusal> {
    let (name, storage) = (&place.storage, t.storage(&place.storage, caller)?);
    let (source, path) = storage.spec.source.locate(&place.path);
    if let Some(part) = source.missing_part() {
        let why =
            format!("storage {name} is a whole account; name a {part} in it, as in {name}/data");
        return Err(Refusal::Invalid(why));
    }
    let key = storage.key.as_ref().map(|key| unseal(t, key, &format!("the key of storage {name}")));
    let narrowed = ranq_spec::Storage { source, users: None, ..storage.spec.clone() };
    let volume = Some(v1::Volume {
        storage: serde_json::json!(narrowed).to_string(),
        revision: storage.revision.clone(),
        key: key.transpose()?,
        folder: String::new(),
    });
    Ok(v1::Mount { name: String::new(), volume, path: path.into(), read_only: narrowed.read_only })
}

pub fn writable_mount(
    t: &Tables,
    place: &StoragePath,
    caller: &Caller,
) -> Result<v1::Mount, Refusal> {
    Some(mount(t, place, caller)?).filter(|mount| !mount.read_only).ok_or_else(|| {
        let name = &place.storage;
        Refusal::Forbidden(format!(
            "storage {name} is read-only; `ranq storage list` shows the others"
        ))
    })
}

/// Where a job's rights to the node's own folders change, from the outside in. A folder allows the
/// most that any storage around it does, since transfers reach it through that one.
pub fn folder_rules(t: &Tables, caller: &Caller) -> Vec<FolderRule> {
    let mut folders = BTreeMap::new();
    for storage in t.storage.values() {
        let Source::Folder(path) = &storage.spec.source else { continue };
        let access = match (storage.admits(caller), storage.spec.read_only) {
            (false, _) => FolderAccess::Hidden,
            (true, true) => FolderAccess::ReadOnly,
            (true, false) => FolderAccess::Writable,
        };
        let most = folders.entry(Path::new(path)).or_insert(access);
        *most = access.max(*most);
    }
    // No job could run with its whole node hidden or read-only.
    folders.remove(Path::new("/"));
    let rule = |(path, &access): (&&Path, &FolderAccess)| {
        let around = path.ancestors().skip(1).filter_map(|above| folders.get(above)).max();
        let is_change = around.map_or(access != FolderAccess::Writable, |around| access > *around);
        // The job's own /tmp would cover such a storage.
        let is_temporary = TEMPORARY_FOLDERS.iter().any(|folder| path.starts_with(folder));
        (is_change || (is_temporary && around.is_none()))
            .then(|| FolderRule { path: path.display().to_string(), access: access.into() })
    };
    folders.iter().filter_map(rule).collect()
}

/// The nodes to try for a transfer, best first. Those in `known_good` have had it mounted.
/// With a `user`, they are of the pools that admit that user.
pub fn gateways(
    t: &Tables,
    storage: &str,
    pool: &str,
    user: Option<&str>,
    known_good: &[String],
) -> Result<Vec<String>, Refusal> {
    if !pool.is_empty() {
        t.pool(pool)?;
        user.map_or(Ok(()), |user| admission::check_user(t, pool, user))?;
    }
    let is_up = |node: &&Node| {
        matches!(node.own_state(), NodeState::Ready | NodeState::Unhealthy)
            && node.power.as_ref().is_none_or(Machine::is_serving)
            && !node.rollout.is_reboot_overdue
            // A transfer would hold its reboot up, or be broken off. Its jobs may take days, though.
            && (node.turn_at(Work::Reboot).is_none() || !node.live.held.is_empty())
    };
    let members = t.nodes.iter().filter(|node| pool.is_empty() || node.pool == pool);
    let members = members.filter(|it| user.is_none_or(|user| admission::admits(t, &it.pool, user)));
    let (mut nodes, known_good) =
        (Vec::from_iter(members.filter(is_up)), BTreeSet::from_iter(known_good));
    nodes.sort_by_cached_key(|node| {
        (
            node.live.storage_faults.iter().any(|fault| fault.storage == storage),
            node.turn_at(Work::Reboot).is_some(),
            !known_good.contains(&node.name),
            !t.pools.get(&node.pool).is_some_and(|pool| pool.mounts(storage)),
            node.state() == NodeState::Unhealthy,
        )
    });
    // Nodes of one pool are alike, so a second of them would most likely fail alike.
    let mut pools = BTreeSet::new();
    nodes.retain(|node| pools.insert(&node.pool));
    Ok(nodes.iter().take(GATEWAYS).map(|node| node.name.clone()).collect())
}
