//! `ranq up` and `ranq down`. Each daemon is a process of its own, with `NAME.log` and `NAME.pid`.

use super::local::{LocalCluster, wait_until};
use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;
use ranq_agent::Process;
use ranq_client::{Client, Usage, local_cluster_dir, say};
use std::{
    ffi::OsString,
    fs::{self, File, TryLockError},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};
use tokio::time::timeout;

const SCHEDULER: &str = "scheduler";
/// For jobs to stop in their own way, and their outputs to be collected.
const CANCEL_PATIENCE: Duration = Duration::from_secs(120);
const STOP_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Place {
    /// The cluster's folder [default: ~/.local/state/ranq/local]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Up {
    /// How many nodes; each offers all the CPUs and a share of the GPUs [default: 1, or as before]
    #[arg(short = 'N', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=250))]
    nodes: Option<u16>,
    #[command(flatten)]
    place: Place,
}

impl Place {
    fn dir(self) -> Result<PathBuf> {
        Ok(std::path::absolute(self.dir.map_or_else(local_cluster_dir, Ok)?)?)
    }
}

/// Waits for any other `up` or `down` there, and returns the cluster as that one left it. Without
/// the lock, two would each start a scheduler, and the pid file would name only one.
fn lock_cluster(dir: &Path) -> Result<(LocalCluster, File)> {
    let cannot_lock = || format!("cannot lock {}", dir.display());
    let lock = File::open(dir).with_context(cannot_lock)?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        say(&format!("waiting for another `ranq up` or `ranq down` in {}", dir.display()));
    }
    lock.lock().with_context(cannot_lock)?;
    // An agent that has only just started has a pid file, but no folder yet.
    let was_started = |name: &String| pid_file(dir, name).exists() || dir.join(name).is_dir();
    let nodes = (0..250).map(|index| format!("node{index}")).take_while(was_started).count() as u16;
    Ok((LocalCluster { dir: dir.into(), nodes }, lock))
}

pub async fn up(Up { nodes, place }: Up) -> Result<()> {
    let dir = place.dir()?;
    ranq_files::create_private_dir(&dir)
        .with_context(|| format!("cannot make {}", dir.display()))?;
    let (mut cluster, _lock) = lock_cluster(&dir)?;
    let wanted = nodes.unwrap_or(cluster.nodes.max(1));
    let is_up = running(&dir, SCHEDULER).is_some();
    if is_up && wanted != cluster.nodes {
        Err(Usage(format!(
            "a cluster of {} is up in {}; `ranq down` it first",
            cluster.nodes,
            dir.display()
        )))?;
    }
    cluster.nodes = wanted;
    if let Err(error) = start(&cluster).await {
        if !is_up {
            stop_daemons(&cluster).await?;
        }
        return Err(error);
    }
    let (nodes, profile) = (
        if wanted == 1 { "1 node is" } else { &format!("{wanted} nodes are") },
        dir.join("admin.yaml"),
    );
    match ranq_client::profile_in_use().is_ok_and(|in_use| in_use == profile) {
        true => say(&format!("{nodes} up; try `ranq run -- hostname`, and end with `ranq down`")),
        false => say(&format!(
            "{nodes} up; to use the cluster:\n  export RANQ_CONFIG={}",
            profile.display()
        )),
    }
    Ok(())
}

/// Starts whichever daemons are not running.
async fn start(cluster: &LocalCluster) -> Result<()> {
    let (dir, names) = (&cluster.dir, cluster.names());
    if running(dir, SCHEDULER).is_none() {
        // The new scheduler has a new port, which agents that are still running would not know.
        for name in &names {
            stop(dir, name).await;
        }
        spawn(dir, SCHEDULER, "scheduler", cluster.scheduler_flags())?;
    }
    let answers = async || {
        check_alive(dir, SCHEDULER)?;
        let Ok(client) = Client::from_file(&cluster.scheduler_profile()) else { return Ok(false) };
        Ok(cluster.write_join_token(&client).await.is_ok())
    };
    wait_until("the scheduler to start", answers).await?;
    let profile = ranq_spec::input::read_file(&cluster.scheduler_profile())?;
    ranq_files::write_private(&dir.join("admin.yaml"), &profile)?;
    for (index, name) in (0..).zip(&names).filter(|(_, name)| running(dir, name).is_none()) {
        spawn(dir, name, "agent", cluster.agent_flags(index))?;
    }
    let client = Client::from_file(&cluster.scheduler_profile())?;
    let are_ready = async || {
        names.iter().try_for_each(|name| check_alive(dir, name))?;
        client.are_ready(&names).await
    };
    wait_until("the nodes to start", are_ready).await
}

pub async fn down(place: Place) -> Result<()> {
    let dir = place.dir()?;
    let no_cluster = || {
        Usage(format!(
            "there is no cluster in {}; give the --dir that `ranq up` had",
            dir.display()
        ))
    };
    if !dir.is_dir() {
        Err(no_cluster())?;
    }
    let (cluster, _lock) = lock_cluster(&dir)?;
    // An `up` that was interrupted may have left a scheduler that has no profile yet.
    if !pid_file(&dir, SCHEDULER).exists() {
        Err(no_cluster())?;
    }
    if running(&dir, SCHEDULER).is_some() {
        let cancel = async { Client::from_file(&cluster.scheduler_profile())?.cancel_all().await };
        if !matches!(timeout(CANCEL_PATIENCE, cancel).await, Ok(Ok(()))) {
            say("not every job could be cancelled in good order; their processes are killed");
        }
    }
    stop_daemons(&cluster).await
}

async fn stop_daemons(cluster: &LocalCluster) -> Result<()> {
    for name in cluster.names() {
        stop(&cluster.dir, &name).await;
    }
    stop(&cluster.dir, SCHEDULER).await;
    for state in
        cluster.names().iter().map(|name| cluster.dir.join(name)).filter(|state| state.exists())
    {
        ranq_agent::end_all_jobs(&state).await?;
    }
    Ok(())
}

fn pid_file(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{name}.pid"))
}

fn running(dir: &Path, name: &str) -> Option<Process> {
    Process::recall(&pid_file(dir, name))
}

fn check_alive(dir: &Path, name: &str) -> Result<()> {
    if running(dir, name).is_none() {
        let path = dir.join(format!("{name}.log"));
        let log = fs::read_to_string(&path).unwrap_or_default();
        bail!(
            "{name} has stopped, and {} ends: {}",
            path.display(),
            log.lines().last().unwrap_or_default()
        );
    }
    Ok(())
}

fn spawn(dir: &Path, name: &str, daemon: &str, flags: Vec<OsString>) -> Result<()> {
    let log = File::options().create(true).append(true).open(dir.join(format!("{name}.log")))?;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args([daemon, "run"])
        .args(flags)
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log);
    // SAFETY: setsid is async-signal-safe. It keeps the terminal's signals from the daemon.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
    Ok(Process::remember(child.id(), &pid_file(dir, name))?)
}

async fn stop(dir: &Path, name: &str) {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        if let Some(process) = running(dir, name) {
            process.signal(signal);
            let _ =
                timeout(STOP_PATIENCE, wait_until(name, async || Ok(!process.is_alive()))).await;
        }
    }
}
