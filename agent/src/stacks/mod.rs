//! Takes the stacks of a job's ranks. It reads what the job controls and may hang on it, so it runs
//! in a short-lived process of its own, under the job's account.

mod kernel;
mod native;
mod python;

use crate::{
    account::RunAs,
    process::{Family, Process},
    ranks, tool,
};
use anyhow::{Context, Result, anyhow};
use futures_util::{StreamExt, stream};
use prost::Message;
use ranq_proto::{
    group_stacks,
    v1::{ProcessStack, StackGroup, Stacks, ThreadStack},
};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    time::Duration,
};
use tokio::time::{Instant, timeout_at};

/// A process that has no frames by then gets only its threads' states.
const FRAMES_LIMIT: Duration = Duration::from_secs(14);
const LIMIT: Duration = Duration::from_secs(22);
const AT_ONCE: usize = 4;
const MOST_FRAMES: usize = 48;
const LONGEST_TEXT: usize = 200;
/// Of each rank, this many workers are looked at.
const MOST_WORKERS: usize = 64;
/// These count the different places of a rank's workers, and of a process's threads.
const MOST_PLACES_OF_WORKERS: usize = 4;
const MOST_PLACES_OF_THREADS: usize = 12;
const MOST_BYTES: usize = 1 << 20;

/// The frames of each thread, by the thread's id as the node sees it.
type Frames = BTreeMap<u32, Vec<ranq_proto::v1::StackFrame>>;

/// Of the ranks beneath this supervisor.
pub async fn take(supervisor: Process, run_as: &RunAs) -> Result<Stacks> {
    let (mut command, output) = (tool::ranq_agent("stacks"), tool::scratch()?);
    // Without the agent's variables a debugger asks no server for symbols.
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).current_dir("/");
    command.env("HOME", "/nonexistent").arg(serde_json::to_string(&(supervisor, run_as))?);
    let ran = tool::run_logged(command, &output, LIMIT).await;
    ran.map_err(|failed| anyhow!(failed.describe("taking the stacks".as_ref())))?;
    Ok(Stacks::decode(&tool::read_all(&output)?[..])?)
}

/// The whole of that process.
pub fn print_stacks(request: &str) -> Result<()> {
    let (supervisor, run_as): (Process, RunAs) = serde_json::from_str(request)?;
    drop_rights(&run_as, supervisor).context("cannot take the job's account")?;
    // What py-spy makes of a process that changes under it must not get into the output.
    std::panic::set_hook(Box::new(|_| {}));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let stacks = runtime.block_on(of_all_ranks(supervisor));
    runtime.shutdown_background();
    let mut output = io::stdout();
    Ok(output.write_all(&stacks.encode_to_vec()).and_then(|()| output.flush())?)
}

/// Under Yama only an ancestor may trace a process, so there it keeps the one right that lifts that.
fn drop_rights(run_as: &RunAs, supervisor: Process) -> Result<()> {
    let ptrace = CapabilitySet::SYS_PTRACE;
    let keeps_ptrace = kernel::restricts_ptrace()
        && run_as.uid != 0
        && thread::capabilities(None)?.permitted.contains(ptrace);
    thread::set_keep_capabilities(keeps_ptrace)?;
    run_as.assume()?;
    // Apptainer's FUSE mounts open only within its user namespace. This fails if we are in that already.
    if let Ok(namespace) = fs::File::open(format!("/proc/{}/ns/user", supervisor.pid)) {
        let _ = nix::sched::setns(namespace, nix::sched::CloneFlags::CLONE_NEWUSER);
    }
    if keeps_ptrace {
        let sets = CapabilitySets { effective: ptrace, permitted: ptrace, inheritable: ptrace };
        thread::set_capabilities(None, sets)?;
        thread::configure_capability_in_ambient_set(ptrace, true)?;
    }
    Ok(())
}

async fn of_all_ranks(supervisor: Process) -> Stacks {
    let (deadline, ranks) =
        (Instant::now() + FRAMES_LIMIT, ranks::find(&Family::now(), supervisor));
    let mut wanted = Vec::new();
    for rank in &ranks {
        let processes = rank.processes.iter().take(1 + MOST_WORKERS).enumerate();
        wanted.extend(processes.map(|(at, &process)| (at, rank.number, process)));
    }
    // The main processes go first, in case the time runs out.
    wanted.sort_by_key(|&(at, ..)| at);
    let take = async |(_, rank, process)| (rank, of_process(process, deadline).await, process);
    let mut taken = stream::iter(wanted).map(take).buffered(AT_ONCE);
    let mut by_rank = BTreeMap::<u32, Vec<ProcessStack>>::new();
    while let Some((rank, stack, process)) = taken.next().await {
        if !process.is_alive() {
            continue;
        }
        let (processes, place) = (by_rank.entry(rank).or_default(), |it: &ProcessStack| {
            it.threads.first().map(ThreadStack::place)
        });
        match processes.iter().skip(1).position(|other| place(other) == place(&stack)) {
            Some(at) => processes[at + 1].more_alike += 1,
            None if processes.len() <= MOST_PLACES_OF_WORKERS => processes.push(stack),
            None => {}
        }
    }
    let part = |(rank, processes)| StackGroup {
        ranks: vec![rank],
        nodes: vec![String::new()],
        is_odd: false,
        processes,
    };
    let mut stacks = Stacks {
        groups: group_stacks(by_rank.into_iter().map(part).collect()),
        ..Stacks::default()
    };
    if stacks.encoded_len() > MOST_BYTES {
        stacks.groups.iter_mut().for_each(StackGroup::keep_only_main_thread);
    }
    stacks
}

async fn of_process(process: Process, deadline: Instant) -> ProcessStack {
    let (pid, mut threads) = (process.pid as u32, kernel::threads(process));
    let frames = match Instant::now() < deadline {
        true => timeout_at(deadline, frames_of(process, &threads)).await.ok(),
        false => None,
    };
    let (mut frames, problem) = match frames.unwrap_or_else(|| Err(anyhow!("the time ran out"))) {
        Ok(frames) => (frames, String::new()),
        Err(error) => (Frames::new(), shorten(&format!("{error:#}"))),
    };
    // Of a Python process's threads, those that run no Python come last.
    threads.sort_by_key(|thread| (thread.id != pid, !frames.contains_key(&thread.id)));
    let mut stacks = Vec::<ThreadStack>::new();
    for kernel::Thread { id, name, state, .. } in threads {
        let mut frames = frames.remove(&id).unwrap_or_default();
        frames.truncate(MOST_FRAMES);
        for frame in &mut frames {
            (frame.function, frame.location) = (shorten(&frame.function), shorten(&frame.location));
        }
        let stack = ThreadStack { name, state, frames, more_alike: 0 };
        match stacks.iter().skip(1).position(|other| other.place() == stack.place()) {
            Some(at) => stacks[at + 1].more_alike += 1,
            None if stacks.len() < MOST_PLACES_OF_THREADS => stacks.push(stack),
            None => {}
        }
    }
    let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let command = shorten(String::from_utf8_lossy(&command).replace(['\0', '\n'], " ").trim());
    ProcessStack { pid, command, threads: stacks, more_alike: 0, problem }
}

async fn frames_of(process: Process, threads: &[kernel::Thread]) -> Result<Frames> {
    let of_python = match python::frames(process, threads).await {
        Ok(Some(frames)) => return Ok(frames),
        other => other.err(),
    };
    let of_native = native::frames(process, threads).await;
    of_native.map_err(|error| match kernel::restricts_ptrace() && !kernel::may_trace(process) {
        true => {
            anyhow!("kernel.yama.ptrace_scope forbids it; set that to 0, or run the agent as root")
        }
        false => of_python.unwrap_or(error),
    })
}

fn shorten(text: &str) -> String {
    text.chars().take(LONGEST_TEXT).collect()
}
