//! Runs a pool's check scripts: now and then, or just before a job.

use super::{Health, Prep};
use crate::shell::{KillGroup, argv, exit_of};
use ranq_proto::v1::{Assignment, CheckScript};
use std::{io, time::Duration};
use tokio::{io::AsyncReadExt, net::unix::pipe, time::sleep};

const TAIL_BYTES: usize = 4096;
const REASON_CHARACTERS: usize = 300;

impl Health {
    pub(super) async fn run_scripts(&self) {
        let mut rules = self.rules.subscribe();
        loop {
            let scripts = rules
                .borrow_and_update()
                .iter()
                .flat_map(|rules| rules.scripts.clone())
                .collect::<Vec<_>>();
            tokio::select! {
                biased;
                _ = rules.changed() => {}
                _ = futures_util::future::join_all(scripts.iter().map(|script| self.repeat(script))), if !scripts.is_empty() => {}
            }
        }
    }

    /// One that runs only before jobs is repeated while it fails, so that the node can come back.
    async fn repeat(&self, script: &CheckScript) {
        let check = format!("script:{}", script.name);
        loop {
            if script.every_ms.is_none() {
                let _ = self
                    .view
                    .subscribe()
                    .wait_for(|view| view.findings.iter().any(|finding| finding.check == check))
                    .await;
                sleep(self.settings.interval * 2).await;
            }
            let _ = self.prep.subscribe().wait_for(|prep| *prep == Prep::Passed).await;
            self.run(script, None).await;
            sleep(Duration::from_millis(script.every_ms.unwrap_or(0))).await;
        }
    }

    /// Returns what went wrong, if anything did. The node is then unhealthy already.
    pub async fn check_before(&self, job: &Assignment) -> Option<String> {
        let scripts: Vec<_> =
            self.rules.borrow().iter().flat_map(|rules| rules.scripts.clone()).collect();
        for script in scripts.iter().filter(|script| script.before_job) {
            if let Some(how) = self.run(script, Some(job)).await {
                return Some(format!("check {} {how}", script.name));
            }
        }
        None
    }

    async fn run(&self, script: &CheckScript, job: Option<&Assignment>) -> Option<String> {
        let failure = self
            .try_run(script, job)
            .await
            .unwrap_or_else(|error| Some(format!("could not be started: {error}")));
        if self.rules.borrow().as_ref().is_some_and(|rules| rules.scripts.contains(script)) {
            self.update(|inputs| {
                inputs.scripts.insert(script.name.clone(), failure.clone());
                match (&failure, job) {
                    (None, _) => inputs.suspect_gpus.remove(&script.name),
                    (Some(_), job) => job.and_then(|job| {
                        inputs.suspect_gpus.insert(script.name.clone(), job.gpus.join(","))
                    }),
                }
            });
        }
        failure
    }

    fn all_gpus(&self) -> String {
        let view = self.latest();
        let gpus = view.hardware.iter().flat_map(|hardware| hardware.offered_gpus());
        Vec::from_iter(gpus.map(|gpu| &**gpu.uuid)).join(",")
    }

    async fn try_run(
        &self,
        script: &CheckScript,
        job: Option<&Assignment>,
    ) -> io::Result<Option<String>> {
        let (words, (output, writer)) =
            (argv(&script.command.clone().unwrap_or_default()), io::pipe()?);
        let mut command = crate::tool::command(&words[0]);
        command.args(&words[1..]).env("RANQ_NODE", &self.settings.node_name).process_group(0);
        // A repeat tests the GPUs that failed, and keeps off those that other jobs are using.
        let suspects = self.read(|inputs| inputs.suspect_gpus.get(&script.name).cloned());
        if let Some(gpus) = suspects.or_else(|| script.is_on_trial.then(|| self.all_gpus())) {
            command.env("RANQ_GPUS", &gpus).env("CUDA_VISIBLE_DEVICES", gpus);
        }
        if let Some(job) = job {
            command
                .env("RANQ_JOB_ID", job.id.unwrap_or_default().job.to_string())
                .env("RANQ_GPUS", job.gpus.join(","))
                .env("CUDA_VISIBLE_DEVICES", job.gpus.join(","));
        }
        let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
        drop(command);
        let _group = KillGroup(child.id().map(|pid| pid as i32));
        let (mut output, mut tail) = (pipe::Receiver::from_owned_fd(output.into())?, Vec::new());
        let mut limit = std::pin::pin!(sleep(Duration::from_millis(script.time_limit_ms)));
        let how = loop {
            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            tail.reserve(TAIL_BYTES);
            tokio::select! {
                Ok(1..) = output.read_buf(&mut tail) => {}
                () = &mut limit => break format!("timed out at {}", ranq_spec::Duration::from_millis(script.time_limit_ms)),
                status = child.wait() => match exit_of(status?) {
                    exit if exit.code == 0 => return Ok(None),
                    exit => break exit.to_string(),
                },
            }
        };
        let mut rest = vec![0; 1 << 16];
        let length = nix::unistd::read(&output, &mut rest).unwrap_or(0);
        tail.extend(&rest[..length]);
        let tail = String::from_utf8_lossy(&tail);
        let last_line = tail.lines().rfind(|line| !line.trim().is_empty());
        Ok(Some(
            last_line
                .map_or(how.clone(), |line| format!("{how}: {:.REASON_CHARACTERS$}", line.trim())),
        ))
    }
}
