//! Runs a child process within a time limit.

use nix::{sys::signal, unistd::Pid};
use std::{os::unix::fs::FileExt, process::Stdio, time::Duration};
use tokio::process::Command;

const TAIL_BYTES: u64 = 4096;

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
