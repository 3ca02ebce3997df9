//! One process for each attempt on each node, or for an array's tasks in turn. It runs as the job's account, owns the job's
//! processes as their subreaper, writes their logs, and keeps their exits until the agent lets
//! it go. It has one thread and never calls the scheduler, so no daemon's restart touches it.
//!
//! `lifecycle` makes the decisions, and `life` carries them out. The other modules are tasks that send it events, or its tools.

pub mod baseline;
pub mod confinement;
mod connections;
mod control;
mod diagnose;
mod environment;
mod fabric;
pub mod gang_tls;
mod gpus;
mod job;
mod launch;
mod launch_socket;
mod life;
pub mod lifecycle;
mod login;
mod logs;
mod mpi;
mod open_mpi_conf;
mod pause;
mod ports;
mod programs;
pub mod protocol;
mod python;
mod remote;
mod session;
pub mod short_path;
mod signals;
mod step;
mod stop;
mod streams;
mod tunnel;

pub use step::pmix::host_pmix;

use crate::{container::handover, helper::wire, oom};
use anyhow::{Context, Result};
use nix::{
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
    },
    unistd,
};
use std::time::Duration;
use tokio::{net::UnixListener, task::LocalSet};

// The folders within a job's folder that the agent also uses.
pub const WORK: &str = "work";
pub const OUTPUT: &str = "output";
/// An earlier attempt's working files wait here until prep is over.
pub const RESTORED: &str = "restored";
pub const LOGS: &str = "logs";
pub const TMP: &str = "tmp";
/// Within `run`.
pub const PROGRESS: &str = "progress";

/// An agent that died between starting us and sending the plan has this long to come back.
const PLAN_DEADLINE: Duration = Duration::from_secs(3600);

/// The whole of a supervisor process. It waits for its log and for the socket that the agent connects
/// to on its standard input, unless it is in a container and must fetch the socket from its job's folder.
pub fn supervise(job_dir_in_container: Option<&std::path::Path>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let socket = match job_dir_in_container {
        Some(job_dir) => handover::take(job_dir).context("cannot reach the agent")?,
        None => {
            unistd::setsid().context("a supervisor is started by the agent")?;
            prctl::set_name(c"ranq-warm")?;
            unistd::dup2_stderr(handover::receive(std::io::stdin())?)?;
            handover::receive(std::io::stdin())?
        }
    };
    prctl::set_child_subreaper(true)?;
    prctl::set_name(c"ranq-supervisor")?;
    let listener = std::os::unix::net::UnixListener::from(socket);
    listener.set_nonblocking(true)?;
    LocalSet::new().block_on(&runtime, async {
        let mut control = control::Control::start(UnixListener::from_std(listener)?);
        let Ok(Some((plan, first))) =
            tokio::time::timeout(PLAN_DEADLINE, control.wait_for_plan()).await
        else {
            return Ok(());
        };
        let confinement = confinement::Confinement::set_up(&plan);
        raise_limits(plan.stack_bytes);
        oom::rank_job(plan.assignment.iter().any(|it| it.memory_limit_bytes.is_some()));
        // After a failure it only reports, and a change of account would wait for a thread that hangs.
        if !plan.in_container && confinement.failure.is_none() {
            plan.run_as.clone().unwrap_or_default().assume()?;
        }
        life::live(plan, first, confinement, control).await
    })
}

/// Each rank costs four descriptors here, and RDMA pins memory.
fn raise_limits(stack_bytes: Option<u64>) {
    for (resource, enough) in [
        (Resource::RLIMIT_NOFILE, 1 << 17),
        (Resource::RLIMIT_MEMLOCK, u64::MAX),
        (Resource::RLIMIT_STACK, stack_bytes.unwrap_or(0)),
    ] {
        if let Ok((soft, hard)) = getrlimit(resource) {
            let _ = setrlimit(resource, soft.max(hard.min(enough)), hard);
        }
    }
}
