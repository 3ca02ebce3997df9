//! Puts the outputs of other jobs where `$RANQ_INPUT_NAME` says.

use super::{mounts, record::Record};
use crate::node::Node;
use cap_std::fs::{Dir, Permissions, PermissionsExt};
use ranq_files::{Folder, TransferError, walk};
use ranq_proto::v1::{Assignment, Blob};
use ranq_spec::{input_mount_variable, input_variable};
use std::{collections::BTreeSet, io, path::Path};

/// Within the job's folder.
pub const INPUTS: &str = "inputs";
pub const ARRIVING: &str = "inputs-arriving";

/// Their paths differ from node to node, so the scheduler cannot set these.
pub fn add_variables(record: &Record, assignment: &mut Assignment) {
    for input in &assignment.job_inputs {
        let mut path = match input.is_on_storage {
            true => mounts::view_of(record, &input_mount_variable(&input.name)),
            false => record.task_dir.join(INPUTS).join(&input.name),
        };
        path.extend(Path::new(&input.path));
        assignment.env.insert(input_variable(&input.name), path.to_string_lossy().into());
    }
}

fn has_downloads(assignment: &Assignment) -> bool {
    assignment.job_inputs.iter().any(|input| !input.is_on_storage)
}

/// The manifest of those that the scheduler keeps, unless they are here. They go beneath `ARRIVING`.
pub async fn manifest(
    node: &Node,
    record: &Record,
    assignment: &Assignment,
) -> Result<Option<Blob>, TransferError> {
    if !has_downloads(assignment) || record.folder()?.run(|dir| Ok(dir.exists(INPUTS))).await? {
        return Ok(None);
    }
    Ok(Some(node.data.agents().get_job_inputs(record.id).await?.into_inner()))
}

/// Once all have arrived. It is safe to repeat.
pub async fn put_in_place(folder: &Folder, assignment: &Assignment) -> io::Result<()> {
    let finish = |dir: &Dir| {
        if !dir.exists(INPUTS) {
            dir.rename(ARRIVING, dir, INPUTS)?;
        }
        make_read_only(dir)
    };
    if has_downloads(assignment) { folder.run(finish).await } else { Ok(()) }
}

/// They are the job's own copy, so this only keeps it from losing work by saving among them.
fn make_read_only(dir: &Dir) -> io::Result<()> {
    let mut folders = BTreeSet::new();
    for found in walk(dir, Path::new(INPUTS), &mut Vec::new()) {
        let path = Path::new(INPUTS).join(&found.path);
        if found.metadata.is_file() {
            let mode = found.metadata.permissions().mode() & 0o555;
            dir.set_permissions(&path, Permissions::from_mode(mode))?;
        }
        let above = path.ancestors().skip(usize::from(!found.metadata.is_dir()));
        folders.extend(above.filter(|it| it.starts_with(INPUTS)).map(Path::to_owned));
    }
    folders.iter().try_for_each(|path| dir.set_permissions(path, Permissions::from_mode(0o555)))
}
