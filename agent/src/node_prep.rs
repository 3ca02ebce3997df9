//! Runs the pool's prep script: once per boot, and again when it changes or an admin asks.

use crate::{
    health::Prep,
    node::{Node, Shared},
    process::Process,
    shell::{KillGroup, argv, exit_of},
    state_dir::StateDir,
};
use anyhow::{Context, Result};
use prost::Message;
use ranq_proto::{
    sha256_hex,
    v1::{Command, NodePrep, PrepState, PrepStatus},
};
use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom, Write},
    time::Duration,
};
use tokio::sync::watch;

const LOG: &str = "log";
/// Holds the fingerprint of the run that last passed.
const PASSED: &str = "passed";
/// Holds the boot and the process of a run under way, for the next agent to end.
const RUNNING: &str = "running";
const LOG_TAIL_BYTES: u64 = 1 << 20;

pub async fn keep_prepared(node: &Node, name: &str, shared: &Shared) {
    let (mut wanted, mut attempts, status) =
        (shared.wanted_prep.subscribe(), shared.attempts.subscribe(), &shared.prep_status);
    drop(KillGroup(Process::recall(&node.state.prep().join(RUNNING)).map(|orphan| orphan.pid)));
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
        let Some(command) = &self.prep.command else {
            return self.say(PrepState::Passed, String::new());
        };
        let folder = self.node.state.prep();
        let fingerprint = format!(
            "{} {} {}",
            self.node.boot_id,
            self.prep.revision,
            sha256_hex(&command.encode_to_vec())
        );
        if fs::read_to_string(folder.join(PASSED)).is_ok_and(|passed| passed == fingerprint) {
            return self.say(PrepState::Passed, String::new());
        }
        // It may reload a driver or a mount, which a running job would not survive.
        if *attempts.borrow() > 0 {
            self.say(
                PrepState::Running,
                "the pool's prep waits for this node's jobs to end".into(),
            );
            let _ = attempts.wait_for(|&attempts| attempts == 0).await;
        }
        let _ = fs::remove_file(folder.join(LOG));
        let tries = self.prep.retries.saturating_add(1);
        let mut failure = String::new();
        for number in 1..=tries {
            let after = if number == 1 { String::new() } else { format!("; the last {failure}") };
            self.say(
                PrepState::Running,
                format!("running the pool's prep, try {number} of {tries}{after}"),
            );
            tokio::time::sleep(Duration::from_secs(u64::from(number - 1).pow(2).min(60))).await;
            self.node.health.prep.send_replace(Prep::Running);
            failure = match self.try_once(command, number).await {
                Ok(None) => {
                    tracing::info!("the pool's prep passed");
                    let _ = fs::write(folder.join(PASSED), fingerprint);
                    // It may have loaded a driver, or cut the GPUs into instances.
                    self.node.health.prep.send_replace(Prep::Pending);
                    self.node.health.refresh_cold().await;
                    return self.say(PrepState::Passed, String::new());
                }
                Ok(Some(failure)) => failure,
                Err(error) => format!("could not be started: {error:#}"),
            };
            tracing::warn!("the pool's prep {failure}");
        }
        let advice = format!("see `ranq node logs {}`", self.name);
        self.say(
            PrepState::Failed,
            format!("the pool's prep {failure} on try {tries} of {tries}; {advice}"),
        );
    }

    /// Returns how it failed, if it did.
    async fn try_once(&self, command: &Command, number: u32) -> Result<Option<String>> {
        let folder = self.node.state.prep();
        let mut log = File::options().create(true).append(true).open(folder.join(LOG))?;
        writeln!(log, "[ranq: try {number}]")?;
        let words = argv(command);
        let mut child = crate::tool::command(&words[0])
            .args(&words[1..])
            .env("RANQ_NODE", self.name)
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            .process_group(0)
            .spawn()
            .with_context(|| words[0].clone())?;
        let mut group = KillGroup(child.id().map(|pid| pid as i32));
        // Daemons that it starts must not end with the agent's own unit.
        if let Some((holder, pid)) = self.node.volumes.settings.home.as_ref().zip(group.0) {
            let _ = holder.admit(pid);
        }
        Process::remember(child.id().unwrap_or(0), &folder.join(RUNNING))?;
        let limit = self.prep.time_limit_ms;
        let failure = match tokio::time::timeout(Duration::from_millis(limit), child.wait()).await {
            Err(_) => format!("timed out at {}", ranq_spec::Duration::from_millis(limit)),
            Ok(status) => {
                // What it left running, such as a daemon, is its own business.
                group.0 = None;
                match exit_of(status?) {
                    exit if exit.code == 0 => return Ok(None),
                    exit => exit.to_string(),
                }
            }
        };
        writeln!(log, "[ranq: the script {failure}]")?;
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
