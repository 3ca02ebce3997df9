//! Folders that no path or link can lead out of, and files that appear whole or not at all.

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt as _},
    path::Path,
    sync::Arc,
};

#[derive(Clone)]
pub struct Folder {
    dir: Arc<Dir>,
    account: Option<(u32, u32)>,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        let dir = Dir::open_ambient_dir(path, cap_std::ambient_authority())?;
        Ok(Self { dir: Arc::new(dir), account: None })
    }

    /// Files beneath it are then opened with that account's rights, not ours.
    #[cfg(target_os = "linux")]
    pub fn as_account(self, uid: u32, gid: u32) -> Self {
        Self { account: Some((uid, gid)), ..self }
    }

    /// Blocks; see `run`.
    pub fn enter<R>(&self, work: impl FnOnce(&Dir) -> R) -> R {
        #[cfg(target_os = "linux")]
        let _restore = self.account.map(ThreadAccount::assume);
        work(&self.dir)
    }

    /// Does file work off the async threads.
    pub async fn run<R: Send + 'static>(
        &self,
        work: impl FnOnce(&Dir) -> io::Result<R> + Send + 'static,
    ) -> io::Result<R> {
        let folder = self.clone();
        tokio::task::spawn_blocking(move || folder.enter(work)).await?
    }
}

/// The file-system ids belong to a thread, so the rest of the process keeps its rights.
#[cfg(target_os = "linux")]
struct ThreadAccount(nix::unistd::Uid, nix::unistd::Gid);

#[cfg(target_os = "linux")]
impl ThreadAccount {
    fn assume((uid, gid): (u32, u32)) -> Self {
        let gid = nix::unistd::setfsgid(gid.into());
        Self(nix::unistd::setfsuid(uid.into()), gid)
    }
}

#[cfg(target_os = "linux")]
impl Drop for ThreadAccount {
    fn drop(&mut self) {
        nix::unistd::setfsuid(self.0);
        nix::unistd::setfsgid(self.1);
    }
}

/// Opens a file for reading without hanging on a FIFO that has taken its place.
pub fn open_regular(dir: &Dir, path: impl AsRef<Path>) -> io::Result<File> {
    let no_wait = nix::fcntl::OFlag::O_NONBLOCK.bits();
    let file = dir.open_with(path, OpenOptions::new().read(true).custom_flags(no_wait))?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    Ok(file.into_std())
}

pub(crate) fn sync_dir(dir: &Dir, path: impl AsRef<Path>) -> io::Result<()> {
    dir.open(path)?.sync_all()
}

/// Makes a folder that only its owner can enter. Missing parents get the usual mode.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Takes a daemon's lock on its state folder. `None` means that another process has it.
pub fn lock_dir(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().create(true).append(true).mode(0o600).open(path.join("lock"))?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(fs::TryLockError::WouldBlock) => Ok(None),
        Err(fs::TryLockError::Error(error)) => Err(error),
    }
}

/// Replaces a file durably. Only its owner can read it.
pub fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace(path, contents, 0o600)
}

/// Replaces a file durably. Anyone can read it.
pub fn write_readable(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace(path, contents, 0o644)
}

fn replace(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let temporary = path.with_extension(format!("{:x}.tmp", fastrand::u64(..)));
    let mut file = File::options().write(true).create_new(true).mode(mode).open(&temporary)?;
    let written = file.write_all(contents).and_then(|()| file.sync_all());
    if let Err(error) = written.and_then(|()| fs::rename(&temporary, &path)) {
        let _ = fs::remove_file(&temporary);
        return Err(error);
    }
    File::open(path.parent().unwrap_or(&path))?.sync_all()
}
