//! What the agent keeps of an attempt, as a few small files in `records/ID`.

use crate::{cgroup::Cgroup, clock, process::Process, state_dir::StateDir};
use ranq_files::Folder;
use ranq_proto::v1::AttemptId;
use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt, unix::net::UnixListener},
    path::PathBuf,
};
use tokio::net::UnixStream;

/// The supervisor holds the listening end, so a connection proves that it lives, and is ours.
const SOCKET: &str = "supervisor.sock";

#[derive(Clone, Copy)]
pub enum Note {
    /// The boot id and the path of the attempt's cgroup.
    Cgroup,
    /// The account that runs it, as JSON.
    RunAs,
    /// The CPUs that it is confined to, with commas between.
    Cpus,
    /// The supervisor's process.
    Supervisor,
    /// For how many milliseconds uncollected files are to be kept.
    KeepFor,
    /// Present once the scheduler has everything under `output`.
    OutputCollected,
    /// Present once it has everything new under `work`.
    WorkCollected,
    /// The processes are gone, and the folder is kept until this Unix time in milliseconds.
    KeptUntil,
}

#[derive(Clone)]
pub struct Record {
    pub id: AttemptId,
    pub dir: PathBuf,
    pub job_dir: PathBuf,
}

impl Record {
    pub fn new(state: &StateDir, id: AttemptId) -> Self {
        Self { id, dir: state.record(id), job_dir: state.job(id) }
    }

    pub fn path(&self, note: Note) -> PathBuf {
        self.dir.join(match note {
            Note::Cgroup => "cgroup",
            Note::Cpus => "cpus",
            Note::RunAs => "run-as",
            Note::Supervisor => "supervisor.pid",
            Note::KeepFor => "keep-for",
            Note::OutputCollected => "output-collected",
            Note::WorkCollected => "work-collected",
            Note::KeptUntil => "kept-until",
        })
    }

    pub fn write(&self, note: Note, text: impl ToString) -> io::Result<()> {
        fs::write(self.path(note), text.to_string())
    }

    pub fn read(&self, note: Note) -> Option<String> {
        fs::read_to_string(self.path(note)).ok()
    }

    pub fn cgroup(&self) -> Option<Cgroup> {
        let note = self.read(Note::Cgroup)?;
        let (boot_id, path) = note.split_once(' ')?;
        (boot_id == clock::boot_id().ok()?).then(|| Cgroup(path.into()))
    }

    pub fn supervisor(&self) -> Option<Process> {
        Process::recall(&self.path(Note::Supervisor))
    }

    /// It shares the job's account, so a stray SIGSTOP from the job can reach it.
    pub fn wake_supervisor(&self) {
        if let Some(supervisor) = self.supervisor().filter(|supervisor| supervisor.is_stopped()) {
            supervisor.signal(nix::sys::signal::SIGCONT);
        }
    }

    /// The job's folder, with no more rights than its owner has.
    pub fn folder(&self) -> io::Result<Folder> {
        let owner = fs::symlink_metadata(&self.job_dir)?;
        Ok(Folder::open(&self.job_dir)?.as_account(owner.uid(), owner.gid()))
    }

    pub fn was_started(&self) -> bool {
        self.dir.join(SOCKET).exists()
    }

    /// A socket's path may have only 107 bytes, so it is reached through a descriptor.
    fn socket(&self) -> io::Result<(File, String)> {
        let dir = File::open(&self.dir)?;
        let path = format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd());
        Ok((dir, path))
    }

    pub fn listen(&self) -> io::Result<UnixListener> {
        let (_dir, path) = self.socket()?;
        UnixListener::bind(path)
    }

    pub async fn connect(&self) -> io::Result<UnixStream> {
        let (_dir, path) = self.socket()?;
        UnixStream::connect(path).await
    }
}
