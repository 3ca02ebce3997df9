//! What the agent keeps of an attempt, as a few small files in `records/ID`.

use crate::{
    cgroup::Cgroup,
    clock,
    process::{Process, socket_path},
    state_dir::StateDir,
    storage::VolumeDir,
};
use ranq_files::Folder;
use ranq_proto::v1::AttemptId;
use std::{
    fs, io,
    os::{unix::fs::MetadataExt, unix::net::UnixListener},
    path::{Path, PathBuf},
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
    /// Present while it has mounts, which it lists as JSON.
    Mounts,
    /// Present while it may have a container, which it names as JSON.
    Container,
    /// What its image would run by itself, as JSON.
    ImageVariables,
    /// The name of its `$RANQ_CACHE`, as JSON.
    Cache,
    /// What it sees as /etc/hosts.
    Hosts,
    /// The end of its lease, for the fences of its mounts.
    Lease,
    /// For the supervisor to report, as JSON.
    Warnings,
    /// The supervisor's process.
    Supervisor,
    /// Present while its folder may be the task's.
    InTaskDir,
    /// The manifest of the files that it started with.
    Restored,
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
    /// Where its folder is while it runs, and where it is afterwards. See `task_dir`.
    pub task_dir: PathBuf,
    pub own_dir: PathBuf,
    pub views: PathBuf,
    pub output_volume: VolumeDir,
}

impl Record {
    pub fn new(state: &StateDir, id: AttemptId) -> Self {
        Self {
            id,
            dir: state.record(id),
            task_dir: state.jobs().join(format!("{}.{}", id.job, id.task)),
            own_dir: state.jobs().join(id.to_string()),
            views: state.views(id),
            output_volume: VolumeDir(state.volumes().join(id.to_string())),
        }
    }

    pub fn path(&self, note: Note) -> PathBuf {
        self.dir.join(match note {
            Note::Cgroup => "cgroup",
            Note::Cpus => "cpus",
            Note::Mounts => "mounts",
            Note::ImageVariables => "image-variables",
            Note::Container => "container",
            Note::Cache => "cache",
            Note::Hosts => "hosts",
            Note::Lease => "lease",
            Note::Warnings => "warnings",
            Note::RunAs => "run-as",
            Note::Supervisor => "supervisor.pid",
            Note::InTaskDir => "in-task-dir",
            Note::Restored => "restored",
            Note::KeepFor => "keep-for",
            Note::OutputCollected => "output-collected",
            Note::WorkCollected => "work-collected",
            Note::KeptUntil => "kept-until",
        })
    }

    pub fn write(&self, note: Note, text: impl ToString) -> io::Result<()> {
        self.write_bytes(note, text.to_string().as_bytes())
    }

    /// A full disk or a crash leaves the note as it was, and never a part of it.
    pub fn write_bytes(&self, note: Note, bytes: &[u8]) -> io::Result<()> {
        let path = self.path(note);
        if bytes.is_empty() {
            return fs::write(path, bytes);
        }
        let new = path.with_extension("new");
        fs::write(&new, bytes).and_then(|()| fs::rename(new, path))
    }

    pub fn has(&self, note: Note) -> bool {
        self.path(note).exists()
    }

    pub fn job_dir(&self) -> &Path {
        let is_moved = !self.has(Note::InTaskDir) || self.own_dir.exists();
        if is_moved { &self.own_dir } else { &self.task_dir }
    }

    pub fn read(&self, note: Note) -> Option<String> {
        fs::read_to_string(self.path(note)).ok()
    }

    pub fn write_json(&self, note: Note, value: &impl serde::Serialize) -> io::Result<()> {
        self.write(note, serde_json::to_string(value)?)
    }

    pub fn read_json<T: serde::de::DeserializeOwned>(&self, note: Note) -> Option<T> {
        serde_json::from_str(&self.read(note)?).ok()
    }

    pub fn cgroup(&self) -> Option<Cgroup> {
        let note = self.read(Note::Cgroup)?;
        let (boot_id, path) = note.split_once(' ')?;
        (boot_id == clock::boot_id().ok()?).then(|| Cgroup(path.into()))
    }

    pub fn supervisor(&self) -> Option<Process> {
        Process::recall(&self.path(Note::Supervisor))
    }

    /// It shares the job's account, so a SIGSTOP from the job can reach it.
    pub fn wake_supervisor(&self) {
        if let Some(supervisor) = self.supervisor().filter(|supervisor| supervisor.is_stopped()) {
            supervisor.signal(nix::sys::signal::SIGCONT);
        }
    }

    /// The job's folder, with no more rights than its owner has.
    pub fn folder(&self) -> io::Result<Folder> {
        let path = self.job_dir();
        let owner = fs::symlink_metadata(path)?;
        Ok(Folder::open(path)?.as_account(owner.uid(), owner.gid()))
    }

    pub fn was_started(&self) -> bool {
        self.dir.join(SOCKET).exists()
    }

    pub fn listen(&self) -> io::Result<UnixListener> {
        let (_dir, path) = socket_path(&self.dir, SOCKET)?;
        UnixListener::bind(path)
    }

    pub async fn connect(&self) -> io::Result<UnixStream> {
        let (_dir, path) = socket_path(&self.dir, SOCKET)?;
        UnixStream::connect(path).await
    }
}
