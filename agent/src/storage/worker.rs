//! A short-lived process that touches a mount for the agent, with a user's rights where the
//! path is a user's. No link on a share can lead it out of that share.

use super::file_access::serve_requests;
use crate::{account::RunAs, attempt::Metrics, mount_table, tool};
use anyhow::{Context, Result, anyhow, bail};
use cap_std::fs::Dir;
use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, mount, umount2},
    unistd::{self, AccessFlags, Gid, Uid},
};
use serde::{Deserialize, Serialize};
use std::{
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    time::Duration,
};
use tokio::process::Command;

/// The exit code for a mount that will never answer again.
pub const DEAD: u8 = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct Location {
    /// The top of the mount.
    pub root: PathBuf,
    pub path: String,
    pub account: RunAs,
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Prints the mount point that holds the folder.
    Probe(PathBuf),
    /// Prints why no account could attach the folder, if that is so.
    Find { root: PathBuf, path: String },
    /// Checks the folder, or makes it, and binds it to `view`.
    Attach { location: Location, make: bool, view: Option<PathBuf>, read_only: bool },
    /// Returns once the kernel has written its file system out.
    Sync(Location),
    /// Prints the metrics in the folder, as JSON.
    ReadMetrics(Location),
    /// Everything at or beneath this path.
    Unmount(PathBuf),
    /// From stdin, with replies to stdout.
    Transfer { location: Location, follows_no_link: bool },
}

impl Task {
    pub fn command(&self) -> Command {
        let mut command = tool::ranq_agent("storage-worker");
        command.arg(serde_json::json!(self).to_string()).current_dir("/");
        command
    }

    pub async fn run(&self, limit: Duration) -> Result<()> {
        self.output(limit).await.map(drop)
    }

    pub async fn output(&self, limit: Duration) -> Result<String> {
        tool::run(self.command(), limit).await.map_err(|failed| anyhow!(describe(&failed)))
    }
}

pub fn describe(failed: &tool::Failed) -> String {
    match failed.exit {
        Some(_) if !failed.output.is_empty() => tool::words(&failed.output),
        _ => format!("it {}", failed.how),
    }
}

/// The whole of a worker's process. Returns its exit code.
pub fn run_worker(task: &str) -> u8 {
    let Err(error) = serde_json::from_str(task).map_err(Into::into).and_then(perform) else {
        return 0;
    };
    let _ = io::Write::write_all(&mut io::stderr(), format!("{error:#}\n").as_bytes());
    let number =
        error.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error).map(Errno::from_raw);
    if matches!(number, Some(Errno::ENOTCONN | Errno::ESTALE | Errno::ENOENT)) { DEAD } else { 1 }
}

fn perform(task: Task) -> Result<()> {
    match task {
        Task::Probe(folder) => probe(&folder),
        Task::Find { root, path } => {
            let root = Dir::open_ambient_dir(root, cap_std::ambient_authority())?;
            let why = match root.open_dir(Path::new(".").join(&path)) {
                Ok(_) => return Ok(()),
                Err(error) => match error.raw_os_error().map(Errno::from_raw) {
                    Some(Errno::ENOENT) => no_folder(&path),
                    // A link that leads out of the share has no number.
                    None | Some(Errno::ENOTDIR | Errno::ELOOP) => {
                        format!("its folder {path:?} cannot be opened: {error}")
                    }
                    // A server may refuse root what it allows a user.
                    Some(_) => return Err(error.into()),
                },
            };
            Ok(io::Write::write_all(&mut io::stdout(), why.as_bytes())?)
        }
        Task::Attach { location, make, view, read_only } => {
            let dir = location.open(make)?;
            unistd::seteuid(Uid::current())?;
            view.map_or(Ok(()), |view| bind(&dir, &view, read_only))
        }
        Task::Sync(location) => {
            Ok(unistd::syncfs(location.open(false)?.open(".")?).map_err(io::Error::from)?)
        }
        Task::ReadMetrics(location) => {
            let metrics = Metrics::in_folder(&location.open(false)?, ".".as_ref());
            Ok(serde_json::to_writer(io::stdout(), &metrics)?)
        }
        Task::Unmount(folder) => unmount(&folder),
        Task::Transfer { location, follows_no_link } => {
            serve_requests(&location.enter()?, &location, follows_no_link)
        }
    }
}

impl Location {
    /// Opens the top with our own rights, and takes the account's from then on.
    fn enter(&self) -> Result<Dir> {
        let root = Dir::open_ambient_dir(&self.root, cap_std::ambient_authority())?;
        let (uid, gid) = (Uid::from_raw(self.account.uid), Gid::from_raw(self.account.gid));
        if uid != Uid::effective() {
            unistd::setgroups(&self.account.groups())?;
            unistd::setegid(gid).and_then(|()| unistd::seteuid(uid))?;
        }
        Ok(root)
    }

    fn open(&self, make: bool) -> Result<Dir> {
        let (root, path, account) =
            (self.enter()?, Path::new(".").join(&self.path), &self.account.name);
        if make {
            let unwritable = || format!("account {account} cannot write to {}", self.path);
            root.create_dir_all(&path).with_context(unwritable)?;
            let dir = root.open_dir(&path).with_context(unwritable)?;
            unistd::faccessat(&dir, ".", AccessFlags::W_OK, nix::fcntl::AtFlags::AT_EACCESS)
                .with_context(unwritable)?;
            return Ok(dir);
        }
        match root.open_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => bail!(no_folder(&self.path)),
            dir => dir.with_context(|| {
                format!("account {account} cannot open its folder {:?}", self.path)
            }),
        }
    }
}

fn no_folder(path: &str) -> String {
    format!("it has no folder {path}; see `ranq storage ls`, or mount the folder above")
}

fn through(dir: &Dir) -> PathBuf {
    format!("/proc/self/fd/{}", dir.as_raw_fd()).into()
}

/// statfs goes to the server, where stat would answer from a cache.
fn probe(folder: &Path) -> Result<()> {
    let dir = Dir::open_ambient_dir(folder, cap_std::ambient_authority())?;
    nix::sys::statfs::fstatfs(&dir).map_err(io::Error::from)?;
    let real = std::fs::read_link(through(&dir))?;
    let holder = mount_table::holder_of(&real)?;
    if let Some(promised) =
        mount_table::promised_holder_of(&real).filter(|promised| *promised > holder)
    {
        let why = format!("{} is in /etc/fstab, but is not mounted", promised.display());
        return Err(io::Error::from(Errno::ENOENT)).context(why);
    }
    Ok(io::Write::write_all(&mut io::stdout(), holder.as_os_str().as_encoded_bytes())?)
}

fn bind(dir: &Dir, view: &Path, read_only: bool) -> Result<()> {
    let change =
        |point: &Path, flags| mount(None::<&str>, point, None::<&str>, flags, None::<&str>);
    let cannot = || format!("cannot bind it to {}", view.display());
    mount(
        Some(&through(dir)),
        view,
        None::<&str>,
        MsFlags::MS_BIND | MsFlags::MS_REC,
        None::<&str>,
    )
    .with_context(cannot)?;
    // Or unmounting the copy of a mount beneath it would unmount the original too.
    change(view, MsFlags::MS_PRIVATE | MsFlags::MS_REC).with_context(cannot)?;
    for mounted in mount_table::beneath(view)?.iter().filter(|_| read_only) {
        let mut flags = MsFlags::MS_BIND
            | MsFlags::MS_REMOUNT
            | MsFlags::MS_RDONLY
            | MsFlags::MS_NOSUID
            | MsFlags::MS_NODEV;
        flags.set(MsFlags::MS_NOEXEC, mounted.is_noexec);
        change(&mounted.point, flags).with_context(cannot)?;
    }
    Ok(())
}

fn unmount(folder: &Path) -> Result<()> {
    for mounted in mount_table::beneath(folder)? {
        if Uid::effective().is_root() {
            // It has gone already if it lay beneath an earlier one.
            let _ = umount2(&mounted.point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
        } else if let Some(program) = tool::find("fusermount3").or_else(|| tool::find("fusermount"))
        {
            std::process::Command::new(program).arg("-uz").arg(&mounted.point).status()?;
        }
    }
    Ok(())
}

/// Fails if anything is still mounted there.
pub async fn unmount_all(folder: &Path) -> Result<()> {
    if !mount_table::beneath(folder)?.is_empty() {
        let _ = Task::Unmount(folder.into()).run(Duration::from_secs(10)).await;
        anyhow::ensure!(
            mount_table::beneath(folder)?.is_empty(),
            "cannot unmount {}",
            folder.display()
        );
    }
    Ok(())
}
