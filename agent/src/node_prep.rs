//! Runs the pool's prep script: once per boot, and again when it changes or an admin asks.

use crate::{
    clock,
    health::Prep,
    node::{Node, Shared},
    process::Process,
    shell::{KillGroup, argv},
    state_dir::StateDir,
};
use anyhow::{Context, Result};
use prost::Message;
use ranq_proto::{
    sha256_hex,
    v1::{Command, Exit, NodePrep, PrepState, PrepStatus},
};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom, Write},
    process::Stdio,
    time::Duration,
};
use tokio::{io::AsyncWriteExt, sync::watch};

const LOG: &str = "log";
/// Holds the fingerprint of the run that last passed.
const PASSED: &str = "passed";
/// Holds the boot and the process of a run under way, for the next agent to find.
const RUNNING: &str = "running";
/// Holds a `Try`, until an agent has taken its result.
const TRY: &str = "try";
const EXIT: &str = "exit";
/// It waits until the agent has recorded it, and keeps the exit code for whichever agent is there then.
const WRAPPER: &str =
    r#"read -r go || exit; file=$1; shift; (exec "$@") </dev/null; echo $? >"$file""#;
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
const LOG_TAIL_BYTES: u64 = 1 << 20;

/// A try that has been started. The script outlives the agent, which may be half way through a driver.
#[derive(Serialize, Deserialize)]
struct Try {
    fingerprint: String,
    number: u32,
    /// By `clock::awake_ms`.
    deadline_ms: u64,
}

impl Try {
    fn recall(state: &StateDir) -> Option<Self> {
        serde_json::from_slice(&fs::read(state.prep().join(TRY)).ok()?).ok()
    }
}

fn script(state: &StateDir) -> Option<Process> {
    Process::recall(&state.prep().join(RUNNING))
}

/// Kills the script if it runs, with all that it has started.
pub fn end_script(state: &StateDir) {
    drop(KillGroup(script(state).map(|script| script.pid)));
    let _ = fs::remove_file(state.prep().join(TRY));
}

pub async fn keep_prepared(node: &Node, name: &str, shared: &Shared) {
    let (mut wanted, mut attempts, status) =
        (shared.wanted_prep.subscribe(), shared.attempts.subscribe(), &shared.prep_status);
    if script(&node.state).is_some() {
        node.health.prep.send_replace(Prep::Running);
    }
    let mut next = wanted.wait_for(Option::is_some).await.ok().and_then(|prep| prep.clone());
    while let Some(prep) = next {
        let run = Run { node, name, prep: &prep, status };
        let finish = async {
            run.prepare(&mut attempts).await;
            std::future::pending().await
        };
        next = tokio::select! {
            changed = wanted.wait_for(|now| now.as_ref() != Some(&prep)) => changed.ok().and_then(|prep| prep.clone()),
            never = finish => never,
        };
    }
}

struct Run<'a> {
    node: &'a Node,
    name: &'a str,
    prep: &'a NodePrep,
    status: &'a watch::Sender<Option<PrepStatus>>,
}

impl Run<'_> {
    fn say(&self, state: PrepState, detail: String) {
        self.node.health.prep.send_replace(if state == PrepState::Passed {
            Prep::Passed
        } else {
            Prep::Pending
        });
        self.status.send_replace(Some(PrepStatus {
            revision: self.prep.revision.clone(),
            state: state.into(),
            detail,
        }));
    }

    async fn prepare(&self, attempts: &mut watch::Receiver<usize>) {
        let (state, folder) = (&self.node.state, self.node.state.prep());
        let Some(command) = &self.prep.command else {
            end_script(state);
            return self.say(PrepState::Passed, String::new());
        };
        let fingerprint = format!(
            "{} {} {}",
            self.node.boot_id,
            self.prep.revision,
            sha256_hex(&command.encode_to_vec())
        );
        let mut started = Try::recall(state).filter(|it| it.fingerprint == fingerprint);
        if started.is_none() {
            end_script(state);
        }
        if fs::read_to_string(folder.join(PASSED)).is_ok_and(|passed| passed == fingerprint) {
            return self.say(PrepState::Passed, String::new());
        }
        // It may reload a driver or a mount, which a running job would not survive.
        if *attempts.borrow() > 0 && started.is_none() {
            self.say(
                PrepState::Running,
                "the pool's prep waits for this node's jobs to end".into(),
            );
            let _ = attempts.wait_for(|&attempts| attempts == 0).await;
        }
        if started.is_none() {
            let _ = fs::remove_file(folder.join(LOG));
        }
        let first = started.as_ref().map_or(1, |started| started.number);
        let tries = self.prep.retries.saturating_add(1).max(first);
        let mut failure = String::new();
        for number in first..=tries {
            let after =
                if number == first { String::new() } else { format!("; the last {failure}") };
            self.say(
                PrepState::Running,
                format!("running the pool's prep, try {number} of {tries}{after}"),
            );
            if started.is_none() {
                tokio::time::sleep(Duration::from_secs(u64::from(number - 1).pow(2).min(60))).await;
            }
            self.node.health.prep.send_replace(Prep::Running);
            let this = match started.take() {
                Some(started) => Ok(started),
                None => self.start(command, &fingerprint, number).await,
            };
            let ending = async { self.wait(this?).await };
            failure = match ending.await {
                Ok(None) => {
                    tracing::info!("the pool's prep passed");
                    let _ = fs::write(folder.join(PASSED), fingerprint);
                    end_script(state);
                    // It may have loaded a driver, or cut the GPUs into instances.
                    self.node.health.prep.send_replace(Prep::Pending);
                    self.node.health.refresh_cold().await;
                    self.node.health.run_scripts_afresh();
                    return self.say(PrepState::Passed, String::new());
                }
                Ok(Some(failure)) => failure,
                Err(error) => format!("could not be started: {error:#}"),
            };
            end_script(state);
            tracing::warn!("the pool's prep {failure}");
        }
        let advice = format!("see `ranq node logs {}`", self.name);
        self.say(
            PrepState::Failed,
            format!("the pool's prep {failure} on try {tries} of {tries}; {advice}"),
        );
    }

    fn log(&self) -> std::io::Result<File> {
        File::options().create(true).append(true).open(self.node.state.prep().join(LOG))
    }

    async fn start(&self, command: &Command, fingerprint: &str, number: u32) -> Result<Try> {
        let (folder, mut log) = (self.node.state.prep(), self.log()?);
        writeln!(log, "[ranq: try {number}]")?;
        let _ = fs::remove_file(folder.join(EXIT));
        let mut child = crate::tool::command("/bin/sh")
            .args(["-c", WRAPPER, "prep"])
            .arg(folder.join(EXIT))
            .args(argv(command))
            .env("RANQ_NODE", self.name)
            .stdin(Stdio::piped())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0)
            .spawn()
            .context("/bin/sh")?;
        let pid = child.id().unwrap_or(0);
        // Neither it nor the daemons that it starts must end with the agent's own unit.
        if let Some(holder) = &self.node.volumes.settings.home {
            let _ = holder.admit(pid as i32);
        }
        Process::remember(pid, &folder.join(RUNNING))?;
        let deadline_ms = clock::awake_ms().saturating_add(self.prep.time_limit_ms);
        let this = Try { fingerprint: fingerprint.into(), number, deadline_ms };
        fs::write(folder.join(TRY), serde_json::to_vec(&this)?)?;
        child.stdin.take().context("no pipe")?.write_all(b"\n").await?;
        tokio::spawn(async move { child.wait().await });
        Ok(this)
    }

    /// Returns how it failed, if it did. The script may be an earlier agent's child.
    async fn wait(&self, this: Try) -> Result<Option<String>> {
        let (state, mut pause) = (&self.node.state, Duration::from_millis(2));
        let script = script(state);
        let is_running = || script.is_some_and(Process::is_alive);
        while is_running() && clock::awake_ms() < this.deadline_ms {
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        let code = || fs::read_to_string(state.prep().join(EXIT)).ok()?.trim().parse().ok();
        // What it left running, such as a daemon, is its own business.
        let failure = match (is_running(), code()) {
            (_, Some(0)) => return Ok(None),
            (_, Some(code)) => Exit::with_code(code).to_string(),
            (true, None) => {
                format!(
                    "timed out at {}",
                    ranq_spec::Duration::from_millis(self.prep.time_limit_ms)
                )
            }
            (false, None) => "was killed, or could not record its result".into(),
        };
        writeln!(self.log()?, "[ranq: the script {failure}]")?;
        Ok(Some(failure))
    }
}

pub async fn read_log(state: &StateDir) -> Result<Vec<u8>> {
    let path = state.prep().join(LOG);
    let read = tokio::task::spawn_blocking(move || {
        let Ok(mut file) = File::open(path) else { return Ok(Vec::new()) };
        let cut = file.metadata()?.len().saturating_sub(LOG_TAIL_BYTES);
        let mut text =
            if cut > 0 { format!("[ranq: {cut} bytes cut]\n").into_bytes() } else { Vec::new() };
        file.seek(SeekFrom::Start(cut))?;
        file.take(LOG_TAIL_BYTES).read_to_end(&mut text)?;
        Ok(text)
    });
    read.await?
}
