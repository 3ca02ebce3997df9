//! Keeps a removal from deleting files that a backup has yet to copy.
//!
//! A backup holds the lock from before it copies the database until it has copied the files. A removal
//! commits its mark and then only checks that the lock is free: any later backup will have the mark.

use std::{
    fs::{File, TryLockError},
    io,
    path::Path,
};

const NAME: &str = "backup.lock";

/// The scheduler makes the file, so that it stays its own when root makes a backup.
pub fn create(data: &Path) -> io::Result<()> {
    File::options().create(true).append(true).open(data.join(NAME)).map(drop)
}

/// It is held until the file is dropped. Where nothing can be deleted, none is needed.
pub fn hold_for_backup(data: &Path) -> io::Result<Option<File>> {
    use io::ErrorKind::{NotFound, ReadOnlyFilesystem};
    match File::options().append(true).open(data.join(NAME)) {
        Err(error) if matches!(error.kind(), NotFound | ReadOnlyFilesystem) => Ok(None),
        file => file.and_then(|file| file.lock().map(|()| Some(file))),
    }
}

pub fn is_backup_running(data: &Path) -> io::Result<bool> {
    let file = super::absent_is_empty(File::open(data.join(NAME)).map(Some))?;
    match file.map_or(Ok(()), |file| file.try_lock_shared()) {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
