//! Keeps a removal from deleting files that a backup has yet to copy.
//!
//! A backup holds the lock from before it copies the database until it has copied the files. A removal
//! commits its mark and then only checks that the lock is free: any later backup will have the mark.

use std::{
    fs::{File, Permissions, TryLockError},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

const NAME: &str = "backup.lock";

/// It is held until the file is dropped. Where nothing can be deleted, none is needed.
pub fn hold_for_backup(data: &Path) -> io::Result<Option<File>> {
    use io::ErrorKind::{NotFound, ReadOnlyFilesystem};
    let file = match File::options().create(true).append(true).open(data.join(NAME)) {
        Err(error) if matches!(error.kind(), NotFound | ReadOnlyFilesystem) => return Ok(None),
        file => file?,
    };
    // Root may make the backup, and the scheduler must then still be able to open the file.
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.lock().map(|()| Some(file))
}

pub fn is_backup_running(data: &Path) -> io::Result<bool> {
    let file = super::absent_is_empty(File::open(data.join(NAME)).map(Some))?;
    match file.map_or(Ok(()), |file| file.try_lock_shared()) {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
