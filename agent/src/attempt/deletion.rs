//! Deletes what a job has left, however deep or locked it is.

use crate::mount_table;
use cap_std::fs::{Dir, Permissions, PermissionsExt};
use std::{
    io,
    path::{Path, PathBuf},
};

/// Deletes the chosen entries of a folder that a job could write to. It follows no link, and touches nothing
/// while anything is mounted there, since that may be a share.
pub fn empty_out(folder: &Path, chosen: impl Fn(&Path) -> bool) -> io::Result<()> {
    if !mount_table::beneath(folder)?.is_empty() {
        return Err(io::Error::other("something is mounted beneath it"));
    }
    let dir = Dir::open_ambient_dir(folder, cap_std::ambient_authority())?;
    let names: io::Result<Vec<_>> =
        dir.entries()?.map(|entry| Ok(PathBuf::from(entry?.file_name()))).collect();
    let mut pending: Vec<_> = names?.into_iter().filter(|name| chosen(name)).collect();
    // Each subfolder is moved to the top before its turn, so no depth is too great.
    while let Some(name) = pending.pop() {
        if !unlock_folder(&dir, &name)? {
            dir.remove_file(&name)?;
            continue;
        }
        for entry in dir.read_dir(&name)? {
            let path = name.join(entry?.file_name());
            if unlock_folder(&dir, &path)? {
                let moved = PathBuf::from(ranq_proto::random_hex(16)?);
                dir.rename(&path, &dir, &moved)?;
                pending.push(moved);
            } else {
                dir.remove_file(&path)?;
            }
        }
        dir.remove_dir(&name)?;
    }
    Ok(())
}

/// False if it is no folder. Package caches leave read-only ones, which stop an agent that is not root.
fn unlock_folder(dir: &Dir, path: &Path) -> io::Result<bool> {
    let metadata = dir.symlink_metadata(path)?;
    if metadata.is_dir() && metadata.permissions().mode() & 0o700 != 0o700 {
        dir.set_permissions(path, Permissions::from_mode(0o700))?;
    }
    Ok(metadata.is_dir())
}
