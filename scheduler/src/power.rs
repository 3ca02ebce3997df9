//! Runs the pools' power commands, which the core has decided on and stored.

use crate::{
    core::{model::PowerCommand, reactor},
    engine::Engine,
};
use nix::{sys::signal, unistd::Pid};
use std::{os::unix::fs::FileExt, process::Stdio, sync::Arc, time::Duration};
use tokio::{
    process::Command,
    sync::{Semaphore, mpsc},
    task::JoinSet,
};

/// A cloud's command line tool takes a hundred megabytes.
const AT_ONCE: usize = 16;
const TAIL_BYTES: u64 = 4096;

/// The core has at most one command under way for each node, which bounds the tasks.
pub async fn run_commands(engine: &Engine, mut commands: mpsc::Receiver<PowerCommand>) {
    let (turns, mut running) = (Arc::new(Semaphore::new(AT_ONCE)), JoinSet::new());
    while let Some(command) = commands.recv().await {
        while running.try_join_next().is_some() {}
        let (engine, turns) = (engine.clone(), turns.clone());
        running.spawn(async move {
            let _turn = turns.acquire().await;
            let failure = run(&command)
                .await
                .unwrap_or_else(|error| Some(format!("could not be run: {error}")));
            engine
                .tell(move |state| {
                    reactor::on_power_result(&mut state.core, &command.node, command.verb, failure)
                })
                .await;
        });
    }
    std::future::pending().await
}

/// Returns how it failed, if it did.
async fn run(order: &PowerCommand) -> std::io::Result<Option<String>> {
    let (program, arguments) = order.words.split_first().ok_or(std::io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    command.args(arguments);
    run_to_end(command, order.time_limit).await
}

/// Returns how it failed, if it did, with its last line.
pub async fn run_to_end(
    mut command: Command,
    time_limit: ranq_spec::Duration,
) -> std::io::Result<Option<String>> {
    // A file, since what the command leaves running would hold a pipe open.
    let output = tempfile::tempfile()?;
    command.env_remove("NOTIFY_SOCKET").stdin(Stdio::null()).process_group(0).kill_on_drop(true);
    let mut child = command.stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;
    let how = match tokio::time::timeout(Duration::from_millis(time_limit.millis()), child.wait())
        .await
    {
        Ok(status) => match status? {
            status if status.success() => return Ok(None),
            status => {
                status.code().map_or("was killed".into(), |code| format!("exited with code {code}"))
            }
        },
        Err(_) => {
            child.id().map(|pid| signal::killpg(Pid::from_raw(pid as i32), signal::SIGKILL));
            format!("timed out at {time_limit}")
        }
    };
    let length = output.metadata()?.len();
    let mut tail = vec![0; length.min(TAIL_BYTES) as usize];
    output.read_exact_at(&mut tail, length.saturating_sub(TAIL_BYTES))?;
    let last_line = String::from_utf8_lossy(&tail)
        .lines()
        .rfind(|line| !line.trim().is_empty())
        .map(|line| format!(": {:.300}", line.trim()));
    Ok(Some(how + &last_line.unwrap_or_default()))
}
