//! Merges the manifests of an attempt's nodes into the one tree that users see.

use crate::core::policy::resume::Restoring;
use ranq_files::{blob_of, path_of, top_of};
use ranq_proto::v1::{Blob, File, FileKind};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Bound,
    path::{Path, PathBuf},
};

/// One node's files, with their paths as the node had them.
pub struct NodeFiles {
    pub node_rank: usize,
    pub files: Vec<File>,
}

/// A file in the merged tree, and where it came from.
pub struct Merged {
    pub file: File,
    pub node_rank: usize,
    pub path_on_node: Vec<u8>,
}

/// The first node keeps a path that several wrote; different files from the others go under `.nodes/N/`.
pub fn merge(nodes: Vec<NodeFiles>) -> Vec<Merged> {
    let mut files = current_files(nodes);
    files.sort_by_key(|(node_rank, file)| (file.from_work, *node_rank));
    let mut tree = BTreeMap::<PathBuf, Merged>::new();
    for (node_rank, mut file) in files {
        let usual = Path::new(if file.from_work { "work" } else { "" }).join(path_of(&file.path));
        let aside = |tries: usize| {
            Path::new(&format!(".nodes{}/{node_rank}", "~".repeat(tries))).join(&usual)
        };
        let mut places = std::iter::once(usual.clone()).chain((0..).map(aside));
        let place = places.find_map(|path| match claim(&tree, &path, &file) {
            Claim::Free => Some(Some(path)),
            Claim::Same => Some(None),
            Claim::Taken => None,
        });
        if let Some(path) = place.flatten() {
            let path_on_node =
                std::mem::replace(&mut file.path, path.as_os_str().as_encoded_bytes().to_vec());
            tree.insert(path, Merged { file, node_rank, path_on_node });
        }
    }
    tree.into_values().collect()
}

/// What one node starts with in a retry: everyone's files, as on a shared disk, with its own winning.
/// If the working files of all nodes are past `work_limit` together, it gets only its own of those.
pub fn for_retry(
    nodes: Vec<NodeFiles>,
    own_rank: usize,
    restoring: Restoring,
    work_limit: u64,
) -> Vec<File> {
    let (work, outputs): (Vec<_>, Vec<_>) =
        current_files(nodes).into_iter().partition(|(_, file)| file.from_work);
    let mut files = Vec::new();
    if restoring.outputs {
        files.extend(one_tree(outputs, own_rank));
    }
    if restoring.working_files {
        // A part of a folder could pass for the whole.
        let partial = work.iter().filter(|(_, file)| file.on_node);
        let partial = HashSet::<_>::from_iter(partial.map(|(_, file)| top_of(file).to_owned()));
        let mut work =
            Vec::from_iter(work.into_iter().filter(|(_, it)| !partial.contains(top_of(it))));
        let sizes = HashMap::<_, _>::from_iter(work.iter().map(|(_, it)| (&it.path, blob_of(it))));
        let bytes = sizes.into_values().flatten().map(|it| it.size).fold(0, u64::saturating_add);
        if bytes > work_limit {
            work.retain(|(node_rank, _)| *node_rank == own_rank);
            files.extend(work.into_iter().map(|(_, file)| File { is_own: true, ..file }));
        } else {
            files.extend(one_tree(work, own_rank));
        }
    }
    files
}

/// A path that several nodes have written is each one's own, so that none of them outdates another's.
fn one_tree(mut files: Vec<(usize, File)>, own_rank: usize) -> impl Iterator<Item = File> {
    let mut writers = HashMap::<Vec<u8>, usize>::new();
    for (_, file) in files.iter().filter(|(_, file)| !file.inherited) {
        *writers.entry(file.path.clone()).or_default() += 1;
    }
    files.sort_by_key(|(node_rank, _)| (*node_rank != own_rank, *node_rank));
    let mut tree = BTreeMap::new();
    for (node_rank, mut file) in files {
        let path = path_of(&file.path).to_owned();
        file.is_own = node_rank == own_rank && writers.get(&file.path) > Some(&1);
        if claim(&tree, &path, &file) == Claim::Free {
            tree.insert(path, Merged { file, node_rank, path_on_node: Vec::new() });
        }
    }
    tree.into_values().map(|merged| merged.file)
}

/// Those that a retry or a user could ask for, each once.
pub fn blobs_in_use(nodes: Vec<NodeFiles>) -> Vec<Blob> {
    let blobs = current_files(nodes).into_iter().filter_map(|(_, file)| blob_of(&file));
    HashSet::<_>::from_iter(blobs).into_iter().collect()
}

/// Every node of a retry starts with a copy of each earlier file. If one node then rewrites
/// or deletes it, the untouched copies on the others are stale.
fn current_files(nodes: Vec<NodeFiles>) -> Vec<(usize, File)> {
    let mut untouched = HashMap::<(bool, &[u8]), usize>::new();
    for file in nodes.iter().flat_map(|node| &node.files).filter(|file| file.inherited) {
        *untouched.entry((file.from_work, &file.path)).or_default() += 1;
    }
    let kept = untouched.into_iter().filter(|(_, copies)| *copies == nodes.len());
    let kept: HashSet<_> = kept.map(|((from_work, path), _)| (from_work, path.to_vec())).collect();
    let files = nodes
        .into_iter()
        .flat_map(|node| node.files.into_iter().map(move |file| (node.node_rank, file)));
    files
        .filter(|(_, file)| {
            ranq_files::is_within(path_of(&file.path))
                && (!file.inherited || kept.contains(&(file.from_work, file.path.clone())))
        })
        .collect()
}

#[derive(PartialEq)]
enum Claim {
    Free,
    Same,
    Taken,
}

fn claim(tree: &BTreeMap<PathBuf, Merged>, path: &Path, file: &File) -> Claim {
    let is_folder = |file: &File| file.kind() == FileKind::Folder;
    let same = |there: &File| {
        (there.kind, there.size, &there.sha256, &there.extents, &there.link_target)
            == (file.kind, file.size, &file.sha256, &file.extents, &file.link_target)
            && !file.on_node
            && !there.on_storage
    };
    let next = tree.range::<Path, _>((Bound::Included(path), Bound::Unbounded)).next();
    match next {
        Some((there, merged)) if there == path && same(&merged.file) => Claim::Same,
        Some((there, _)) if there != path && there.starts_with(path) && is_folder(file) => {
            Claim::Same
        }
        Some((there, _)) if there.starts_with(path) => Claim::Taken,
        _ if path
            .ancestors()
            .any(|above| tree.get(above).is_some_and(|above| !is_folder(&above.file))) =>
        {
            Claim::Taken
        }
        _ => Claim::Free,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `path=contents`; a leading `w:` is a working file, and `i:` an inherited one.
    fn nodes(nodes: &[&str]) -> Vec<NodeFiles> {
        let file = |text: &str| {
            let (mark, entry) = text.split_once(':').unwrap_or(("", text));
            let (path, contents) = entry.split_once('=').unwrap();
            let (from_work, inherited) = (mark == "w", mark == "i");
            File {
                path: path.into(),
                sha256: contents.into(),
                from_work,
                inherited,
                ..File::default()
            }
        };
        let node = |(node_rank, text): (usize, &&str)| NodeFiles {
            node_rank,
            files: text.split(' ').map(file).collect(),
        };
        nodes.iter().enumerate().map(node).collect()
    }

    fn show(files: impl IntoIterator<Item = File>) -> String {
        let entry = |file: File| format!("{}={}", path_of(&file.path).display(), file.sha256);
        files.into_iter().map(entry).collect::<Vec<_>>().join(" ")
    }

    fn merged(texts: &[&str]) -> String {
        show(merge(nodes(texts)).into_iter().map(|merged| merged.file))
    }

    #[test]
    fn the_first_node_keeps_a_disputed_path() {
        assert_eq!(merged(&["a=0 b=x", "a=1 b=x c=1"]), ".nodes/1/a=1 a=0 b=x c=1");
    }

    #[test]
    fn no_clash_of_names_loses_a_file() {
        assert_eq!(merged(&["a=0 d/e=0", "a/b=1 d=1"]), ".nodes/1/a/b=1 .nodes/1/d=1 a=0 d/e=0");
        assert_eq!(merged(&["work/m=out w:m=work"]), ".nodes/0/work/m=work work/m=out");
        assert_eq!(merged(&[".nodes=0 a=0", "a=1"]), ".nodes=0 .nodes~/1/a=1 a=0");
    }

    #[test]
    fn stale_copies_from_an_earlier_attempt_give_way() {
        assert_eq!(
            merged(&["i:model=old i:kept=k", "model=new i:kept=k i:deleted=d"]),
            "kept=k model=new"
        );
    }

    fn retry(nodes: Vec<NodeFiles>, own_rank: usize, work_limit: u64) -> Vec<File> {
        for_retry(nodes, own_rank, Restoring { outputs: true, working_files: true }, work_limit)
    }

    #[test]
    fn a_retry_gets_all_files_and_its_own_version() {
        let files = retry(nodes(&["model=0 state=0 w:last=0", "state=1"]), 1, 9);
        assert_eq!(Vec::from_iter(files.iter().map(|file| file.is_own)), [false, true, false]);
        assert_eq!(show(files), "model=0 state=1 last=0");
    }

    #[test]
    fn a_retry_gets_no_part_of_a_folder_and_past_the_limit_only_its_own_working_files() {
        let gang = || {
            let mut gang = nodes(&["w:d/a=0 w:d/b=0 w:first=0", "w:d/c=1 w:second=1"]);
            gang[0].files[0].on_node = true;
            gang.iter_mut().flat_map(|node| &mut node.files).for_each(|file| file.size = 1);
            gang
        };
        assert_eq!(show(retry(gang(), 1, 2)), "first=0 second=1");
        assert_eq!(show(retry(gang(), 1, 1)), "second=1");
    }
}
