//! Processes as /proc shows them. Each is known by pid and start time, since pids are reused.

use crate::clock;
use nix::sys::signal::Signal;
use rustix::process::{Pid, PidfdFlags, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};
use std::{
    collections::{HashMap, HashSet},
    fs, io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::OnceLock,
};

/// As /proc names them, cut to 15 bytes.
const LAUNCHERS: &str = "mpirun mpiexec mpirun.openmpi mpiexec.openmpi mpirun.mpich mpiexec.mpich mpiexec.hydra \
                         orterun orted prterun prte prted hydra_pmi_proxy hydra_bstrap_pr ranq-ssh ranq-rank ranq-step ssh";

/// Whether a process of this name only starts ranks, or stands between them and their launcher.
pub fn is_launcher(name: &str) -> bool {
    LAUNCHERS.split_whitespace().any(|launcher| launcher == name)
}

pub fn is_shell(name: &str) -> bool {
    ["sh", "bash", "dash", "zsh", "fish", "ksh", "tcsh"].contains(&name)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    started: u64,
}

struct Stat {
    process: Process,
    parent: i32,
    name: String,
    ended: bool,
    stopped: bool,
    /// Its own, and those of the children that it has waited for.
    cpu_ticks: u64,
    resident_pages: u64,
    /// A bit for each signal that it has a handler for.
    handlers: u64,
}

static WHOLE_VIEW: OnceLock<(fs::File, String)> = OnceLock::new();

/// Call it before /proc is covered with one that hides processes. That one would also hide a job's
/// own setuid programs from its supervisor, and all that they start.
pub fn keep_whole_view() -> io::Result<()> {
    let _ = WHOLE_VIEW.set(socket_path("/proc".as_ref(), "")?);
    Ok(())
}

fn proc_dir() -> &'static str {
    WHOLE_VIEW.get().map_or("/proc/", |(_, path)| path)
}

fn stat(pid: i32) -> Option<Stat> {
    let text = fs::read(format!("{}{pid}/stat", proc_dir())).ok()?;
    let text = String::from_utf8_lossy(&text);
    let (head, rest) = text.rsplit_once(") ")?;
    let fields: Vec<_> = rest.split(' ').collect();
    Some(Stat {
        process: Process { pid, started: fields.get(19)?.parse().ok()? },
        parent: fields.get(1)?.parse().ok()?,
        name: head.split_once('(')?.1.to_owned(),
        // A main thread that has exited shows as a zombie while the other threads run on.
        ended: matches!(fields[0], "Z" | "X") && *fields.get(17)? == "1",
        stopped: fields[0] == "T",
        cpu_ticks: fields.get(11..15)?.iter().filter_map(|ticks| ticks.parse::<u64>().ok()).sum(),
        resident_pages: fields.get(21)?.parse().ok()?,
        handlers: fields.get(31)?.parse().ok()?,
    })
}

fn all() -> impl Iterator<Item = Stat> {
    let entries = fs::read_dir(proc_dir()).into_iter().flatten().flatten();
    entries.filter_map(|entry| stat(entry.file_name().to_str()?.parse().ok()?))
}

/// A socket's path may have only 107 bytes, so it is reached through its folder's descriptor.
pub fn socket_path(dir: &Path, name: &str) -> io::Result<(fs::File, String)> {
    let dir = fs::File::open(dir)?;
    let path = format!("/proc/self/fd/{}/{name}", dir.as_raw_fd());
    Ok((dir, path))
}

impl Process {
    /// The files that any process has open for writing beneath the first path of a pair, as beneath its second.
    pub(crate) fn files_open_in(views: &[(PathBuf, PathBuf)]) -> HashSet<PathBuf> {
        let descriptors =
            all().flat_map(|stat| fs::read_dir(format!("/proc/{}/fd", stat.process.pid))).flatten();
        // The link itself has the mode with which the file was opened.
        let for_writing = descriptors
            .flatten()
            .filter(|entry| entry.metadata().is_ok_and(|link| link.mode() & 0o200 != 0));
        let files = for_writing.filter_map(|entry| fs::read_link(entry.path()).ok());
        files
            .filter_map(|file| {
                views.iter().find_map(|(view, path)| Some(path.join(file.strip_prefix(view).ok()?)))
            })
            .collect()
    }

    pub(crate) fn any_is_named(name: &str) -> bool {
        all().any(|stat| stat.name == name && !stat.ended)
    }

    pub(crate) fn find(pid: i32) -> Option<Self> {
        stat(pid).map(|stat| stat.process)
    }

    /// Writes a pid file that cannot be mistaken after a reboot or the reuse of the pid.
    pub fn remember(pid: u32, file: &Path) -> io::Result<()> {
        fs::write(file, serde_json::to_vec(&(clock::boot_id()?, Self::find(pid as i32)))?)
    }

    /// The process in such a file, if it still runs.
    pub fn recall(file: &Path) -> Option<Self> {
        let (boot_id, process): (String, Self) =
            serde_json::from_slice(&fs::read(file).ok()?).ok()?;
        (boot_id == clock::boot_id().ok()? && process.is_alive()).then_some(process)
    }

    fn stat(self) -> Option<Stat> {
        stat(self.pid).filter(|stat| stat.process == self)
    }

    pub fn is_alive(self) -> bool {
        self.stat().is_some_and(|stat| !stat.ended)
    }

    pub(crate) fn is_stopped(self) -> bool {
        self.stat().is_some_and(|stat| stat.stopped)
    }

    /// /proc counts in hundredths of a second, whatever the kernel's own tick.
    pub(crate) fn cpu_micros(self) -> u64 {
        self.stat().map_or(0, |stat| stat.cpu_ticks * 10_000)
    }

    pub(crate) fn resident_bytes(self) -> u64 {
        self.stat().map_or(0, |stat| stat.resident_pages * rustix::param::page_size() as u64)
    }

    pub(crate) fn catches(self, signal: Signal) -> bool {
        self.stat().is_some_and(|stat| stat.handlers >> (signal as i32 - 1) & 1 == 1)
    }

    pub(crate) fn name(self) -> String {
        self.stat().map(|stat| stat.name).unwrap_or_default()
    }

    /// Does nothing if it has ended.
    pub fn signal(self, signal: Signal) {
        // The descriptor is taken first, so that the check is of the process that it names.
        let descriptor =
            Pid::from_raw(self.pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        if self.stat().is_some() {
            match descriptor.zip(rustix::process::Signal::from_named_raw(signal as i32)) {
                Some((descriptor, signal)) => drop(pidfd_send_signal(descriptor, signal)),
                None => drop(nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.pid), signal)),
            }
        }
    }

    /// Those whose environment says that they belong to this job folder, and their descendants,
    /// which may have cleared theirs. In another mount namespace the same path is another job's,
    /// so the folder itself is compared. Reading a process that is stuck in a driver hangs, so
    /// `may_read` is asked before each.
    pub(crate) fn of_job(job_dir: &Path, may_read: impl Fn(Self) -> bool) -> Vec<Self> {
        let mark = [b"RANQ_JOB_DIR=", job_dir.as_os_str().as_encoded_bytes()].concat();
        let identity =
            |path: &Path| fs::metadata(path).ok().map(|folder| (folder.dev(), folder.ino()));
        let belongs = |Self { pid, .. }: &Self| {
            let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment.split(|&byte| byte == 0).any(|item| item == mark)
                && identity(format!("/proc/{pid}/root{}", job_dir.display()).as_ref())
                    == identity(job_dir)
        };
        let family = Family::now();
        let mut marked: Vec<_> = family
            .0
            .values()
            .flatten()
            .copied()
            .filter(|it| may_read(*it) && belongs(it))
            .collect();
        // Mostly parents first, lest a shell go on to its next command when its child is killed.
        marked.sort_by_key(|process| process.pid);
        family.with_descendants(marked)
    }
}

/// From a file of /proc or of a cgroup, whose lines each start with a key.
pub fn keyed_number(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines
        .find_map(|mut words| words.next().filter(|first| *first == key).and(words.next()))?
        .parse()
        .ok()
}

/// Who was whose child at one moment.
pub struct Family(HashMap<i32, Vec<Process>>);

impl Family {
    pub fn now() -> Self {
        let mut children = HashMap::<_, Vec<_>>::new();
        all().for_each(|stat| children.entry(stat.parent).or_default().push(stat.process));
        Self(children)
    }

    /// Each process is handed out once.
    pub fn take_children(&mut self, pid: i32) -> Vec<Process> {
        self.0.remove(&pid).unwrap_or_default()
    }

    /// Parents come before their children.
    pub fn descendants(&self, pid: i32) -> Vec<Process> {
        self.with_descendants(self.children(pid).collect())
    }

    pub fn children(&self, pid: i32) -> impl Iterator<Item = Process> {
        self.0.get(&pid).into_iter().flatten().copied()
    }

    pub fn with_descendants(&self, mut found: Vec<Process>) -> Vec<Process> {
        // One may descend from another, and a pid that was reused while we listed them can make a loop.
        let mut seen: HashSet<_> = found.iter().copied().collect();
        let mut next = 0;
        while let Some(&Process { pid, .. }) = found.get(next) {
            found.extend(self.children(pid).filter(|&child| seen.insert(child)));
            next += 1;
        }
        found
    }
}
