//! Works out what an attempt is to see of its node.

use super::{
    mounts::{self, Attached},
    record::{Note, Record},
    setup,
};
use crate::{
    account::RunAs,
    isolation::{Folder, Isolation, hosts},
    node::Node,
};
use ranq_proto::v1::{Assignment, FolderAccess};
use ranq_spec::TEMPORARY_FOLDERS;
use std::{fs, io, os::unix::fs::PermissionsExt, path::Path};

pub fn write_hosts(record: &Record, assignment: &Assignment) -> io::Result<()> {
    let file = record.path(Note::Hosts);
    fs::write(&file, hosts::of(assignment))?;
    fs::set_permissions(file, fs::Permissions::from_mode(0o644))
}

/// For a supervisor that runs on the host.
pub fn of(
    node: &Node,
    record: &Record,
    assignment: &Assignment,
    run_as: &RunAs,
) -> Option<Isolation> {
    let abilities = node.isolation.filter(|it| it.has_namespaces)?;
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let mut of_node = mounts::recorded(record);
    of_node.retain(|mount| !mount.location.root.starts_with(node.state.volumes()));
    let own = [text(node.state.path()), run_as.home.clone()];
    let searched = setup::inherited().filter(|(name, _)| name.ends_with("PATH"));
    let searched = searched.flat_map(|(_, list)| Vec::from_iter(list.split(':').map(String::from)));
    let mounted = of_node.iter().map(|mount| text(&mount.real()));
    let allowed = assignment.folders.iter().filter(|rule| rule.access() != FolderAccess::Hidden);
    let allowed =
        allowed.map(|rule| rule.path.clone()).filter(|path| !TEMPORARY_FOLDERS.contains(&&**path));
    let restricted =
        assignment.folders.iter().filter(|rule| rule.access() != FolderAccess::Writable);
    let restricted = restricted.filter(|_| abilities.guards_folders);
    node.health.watch_folders(restricted.map(|rule| rule.path.clone()).collect());
    Some(Isolation {
        has_private_tmp: !assignment.shares_tmp,
        needed: own.iter().cloned().chain(searched).chain(allowed).collect(),
        mounted: mounted.chain([run_as.home.clone()]).collect(),
        hides_processes: abilities.hides_processes,
        hosts_file: record.has(Note::Hosts).then(|| text(&record.path(Note::Hosts))),
        folders: if abilities.guards_folders {
            folders(assignment, &of_node, &own)
        } else {
            Vec::new()
        },
    })
}

fn folders(assignment: &Assignment, mounts: &[Attached], own: &[String]) -> Vec<Folder> {
    let of_storage = assignment.folders.iter().map(|rule| Folder {
        root: rule.path.clone(),
        access: rule.access,
        ..Folder::default()
    });
    let jobs_own = |root: String, path: String, read_only| {
        let access = if read_only { FolderAccess::ReadOnly } else { FolderAccess::Writable };
        Folder { root, path, access: access.into(), is_jobs_own: true }
    };
    let is_within_writable = |inner: &Attached| {
        mounts.iter().any(|outer| !outer.read_only && inner.real().starts_with(outer.real()))
    };
    let of_mount = mounts.iter().filter(|it| !it.read_only || !is_within_writable(it)).map(|it| {
        jobs_own(it.location.root.to_string_lossy().into(), it.location.path.clone(), it.read_only)
    });
    let own = own.iter().map(|root| jobs_own(root.clone(), String::new(), false));
    of_storage.chain(of_mount).chain(own).collect()
}
