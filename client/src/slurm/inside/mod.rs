//! What runs on a job's nodes. Each part ends by `exec`, so that signals and exit codes need no relay.

pub mod batch;
mod mirror;
pub mod step;
pub mod task;

use super::environment::PRELOAD;
use anyhow::{Context, Result};
use nix::unistd::{User, getuid};
use ranq_spec::{
    Slurm,
    foreign::slurm::{JobId, layout::Node, pattern::Subject},
};
use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    str::FromStr,
};

pub const TOKEN: &str = "RANQ_JOB_TOKEN";

/// The job that this process belongs to.
pub struct Inside {
    dir: PathBuf,
    pub slurm: Slurm,
    nodes: Vec<Node>,
}

fn job_dir() -> Option<PathBuf> {
    env::var_os("RANQ_JOB_DIR").map(PathBuf::from).filter(|dir| dir.join("run/slurm.json").exists())
}

/// A link of the user's may come before the job's own commands on PATH. Only those get its login.
pub fn hand_over_for_login(name: &str, words: &[OsString]) -> Result<()> {
    match job_dir().filter(|_| env::var_os(TOKEN).is_none()) {
        Some(dir) => Err(Command::new(dir.join("bin").join(name)).args(words).exec().into()),
        None => Ok(()),
    }
}

impl Inside {
    /// `None` outside a job, and in one that is no Slurm script.
    pub fn find() -> Result<Option<Self>> {
        let Some(dir) = job_dir() else { return Ok(None) };
        let read = |name: &str| {
            let path = dir.join("run").join(name);
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let node = |line: &str| {
            let mut words = line.split(' ');
            let name = words.next()?.into();
            let mut number = || words.next()?.parse().ok();
            Some(Node { name, tasks: number()?, cpus: number()?, gpus: number()? })
        };
        let nodes = read("grant")?.lines().map(node).collect::<Option<Vec<_>>>();
        let nodes = nodes
            .filter(|nodes| !nodes.is_empty())
            .context("cannot understand the job's list of nodes")?;
        let slurm = serde_json::from_str(&read("slurm.json")?)
            .context("cannot understand the job's `slurm` section")?;
        Ok(Some(Self { dir, slurm, nodes }))
    }

    fn get() -> Result<Self> {
        Self::find()?.context("this command is ranq's own, for within a Slurm job")
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.slurm.variables.get(name).map(String::as_str)
    }

    fn id(&self) -> Result<JobId> {
        let is_array = self.variable("SLURM_ARRAY_TASK_COUNT").is_some();
        Ok(JobId {
            job: number("RANQ_JOB_ID")?,
            task: is_array.then(|| number("RANQ_TASK_INDEX")).transpose()?,
        })
    }

    fn this_node(&self) -> Result<&Node> {
        let name = env::var("RANQ_NODE").context("RANQ_NODE is not set")?;
        self.nodes
            .iter()
            .find(|node| node.name == name)
            .with_context(|| format!("the job has no node {name}"))
    }

    /// The script, for the names of files.
    fn subject(&self) -> Result<Subject> {
        let id = self.id()?;
        Ok(Subject {
            job: id.number(),
            array: id.task.map(|task| (id.job, task)),
            name: self.variable("SLURM_JOB_NAME").unwrap_or("sbatch").into(),
            user: account(),
            host: self.this_node()?.name.clone(),
            ..Subject::default()
        })
    }

    /// Sets the variables that differ between a job's nodes and processes.
    fn describe_process(&self, command: &mut Command, [task, local, node]: [u32; 3]) -> Result<()> {
        let here = self.this_node()?;
        command.envs([("SLURMD_NODENAME", &here.name), ("SLURM_TOPOLOGY_ADDR", &here.name)]);
        let numbers = [
            ("PROCID", task),
            ("LOCALID", local),
            ("NODEID", node),
            ("CPUS_ON_NODE", here.cpus),
            ("TASK_PID", std::process::id()),
        ];
        let gpus = (here.gpus > 0).then_some(("GPUS_ON_NODE", here.gpus));
        command.envs(
            numbers
                .into_iter()
                .chain(gpus)
                .map(|(name, it)| (format!("SLURM_{name}"), it.to_string())),
        );
        Ok(())
    }
}

fn number<T: FromStr>(variable: &str) -> Result<T> {
    let value = env::var(variable).ok().and_then(|value| value.parse().ok());
    value.with_context(|| format!("{variable} is not set to a number, as ranq sets it in a job"))
}

/// The name of the account that this process runs as.
pub fn account() -> String {
    let known = User::from_uid(getuid()).ok().flatten().map(|user| user.name);
    known.or_else(|| env::var("USER").ok()).unwrap_or_else(|| getuid().to_string())
}

/// A program of the job's, which gets its LD_PRELOAD back.
fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    if let Some(preload) = env::var_os(PRELOAD) {
        command.env("LD_PRELOAD", preload).env_remove(PRELOAD);
    }
    command
}

/// Every writer appends, so that several can share the file.
fn open_output(path: &Path, truncates: bool) -> Result<File> {
    let open = || -> io::Result<File> {
        let path = if path == Path::new("none") { Path::new("/dev/null") } else { path };
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::options().create(true).append(true).open(path)?;
        if truncates && file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        Ok(file)
    };
    open().with_context(|| format!("cannot write to {} as {}", path.display(), account()))
}

fn open_input(path: &str) -> Result<File> {
    File::open(if path == "none" { "/dev/null" } else { path })
        .with_context(|| format!("cannot read --input={path}"))
}
