//! `exec` and `attach`.

use super::{jobs, logs};
use crate::{
    Client, Usage,
    console::{Console, own_terminal},
    error::{describe, status_in},
    log_printer::Subject,
    terminal::say,
    tunnel::Tunnel,
};
use anyhow::{Context, Result, bail};
use ranq_proto::{
    Backoff, is_transient,
    v1::{self, Job, JobState, LogSource, ReadLogsRequest, TunnelTarget, tunnel_target::To},
};
use tokio::signal::unix::{SignalKind, signal};
use tonic::Code;

const EXIT_TERMINATED: u8 = 128 + 15;

// Where in a job to go. A doc comment would replace the help of its commands.
#[derive(clap::Args, Clone, Copy)]
pub struct Spot {
    pub job: u64,
    /// On this rank's node
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub rank: u32,
    /// Of a job with many tasks, in this one
    #[arg(long, value_name = "N")]
    pub task: Option<u32>,
}

impl Spot {
    /// The job, or its one task as if that were the job.
    pub async fn look(self, client: &Client) -> Result<Job> {
        let job = client.job_or_task(self.job, self.task).await?;
        if job.tasks.is_some() {
            let id = self.job;
            Err(Usage(format!("job {id} has many tasks; give --task N, from `ranq tasks {id}`")))?;
        }
        Ok(job)
    }

    pub fn target(self, to: To) -> TunnelTarget {
        let (task, terminal) = (self.task.unwrap_or(0), own_terminal());
        TunnelTarget { job: self.job, task, rank: self.rank, terminal, to: Some(to) }
    }
}

#[derive(clap::Args)]
pub struct Exec {
    #[command(flatten)]
    spot: Spot,
    /// The command to run, as it is, with no shell [default: a shell]
    #[arg(value_name = "COMMAND", trailing_var_arg = true)]
    argv: Vec<String>,
    // Other tools need these two. We always pass input on, and a terminal if there is one.
    #[arg(short = 'i', hide = true)]
    _interactive: bool,
    #[arg(short = 't', hide = true)]
    _terminal: bool,
}

impl Exec {
    pub async fn execute(self, client: &Client) -> Result<u8> {
        self.spot.look(client).await?;
        let command = To::Command(v1::Command { argv: self.argv, script: String::new() });
        let tunnel = Tunnel::open(client, self.spot.target(command)).await?;
        until_terminated(async { Ok(Console::default().talk(tunnel).await?.code as u8) }).await
    }
}

/// Lets the terminal be put back, which dying of the signal would not.
async fn until_terminated(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        code = work => code,
        _ = terminate.recv() => Ok(EXIT_TERMINATED),
    }
}

pub async fn attach(client: &Client, id: u64) -> Result<u8> {
    let job = client.job(id).await?;
    if !is_interactive(&job) {
        Err(Usage(format!(
            "job {id} is not interactive; `ranq exec {id}` opens a shell in it, and `ranq logs -f {id}` follows it"
        )))?;
    }
    until_terminated(async { Ok(jobs::announce_end(&attend(client, &job).await?)) }).await
}

pub fn is_interactive(job: &Job) -> bool {
    serde_json::from_str::<serde_json::Value>(&job.spec)
        .is_ok_and(|spec| spec["interactive"] == true)
}

/// Is an interactive job's console until the job ends. A terminal outlasts a broken connection.
pub async fn attend(client: &Client, job: &Job) -> Result<Job> {
    let prep = ReadLogsRequest {
        job: job.id,
        sources: vec![LogSource::Prep.into()],
        follow: true,
        later_attempts: true,
        ..Default::default()
    };
    let printing = logs::print(client, job, prep, Subject::Job);
    Ok(tokio::try_join!(keep_attached(client, job.id), printing)?.0)
}

async fn keep_attached(client: &Client, id: u64) -> Result<Job> {
    let (mut console, mut narrator) = (Console::default(), jobs::Narrator::default());
    let (mut backoff, mut attempts_over, mut complaint) = (Backoff::default(), 0, String::new());
    loop {
        let is_ready =
            |job: &Job| job.state() == JobState::Running && job.attempts.len() > attempts_over;
        let job = narrator.watch_until(client, id, None, is_ready).await?;
        if job.state().has_ended() {
            return Ok(job);
        }
        let target = Spot { job: id, rank: 0, task: None }.target(To::Console(v1::Console {}));
        let has_terminal = target.terminal.is_some();
        if attempts_over > 0 && !has_terminal {
            client.cancel(id).await?;
            bail!(
                "job {id} was to be retried, but its input has been used; it is cancelled, so run it anew"
            );
        }
        let (was_open, error) = match Tunnel::open(client, target).await {
            Err(error) => (false, error),
            Ok(tunnel) => {
                let attempt = tunnel.opened.attempt as usize;
                (backoff, complaint) = (Backoff::default(), String::new());
                match console.talk(tunnel).await {
                    Ok(_) => {
                        attempts_over = attempt;
                        continue;
                    }
                    Err(error) => (true, error),
                }
            }
        };
        match status_in(&error).map(|status| (is_transient(status), status.code())) {
            Some((true, _)) if was_open && !has_terminal => {
                return Err(error)
                    .context("the command has lost its input and output, and is ended");
            }
            Some((true, _)) => {}
            // Its node is away, or it has just ended.
            Some((_, Code::FailedPrecondition)) if !was_open => {}
            _ => return Err(error),
        }
        backoff.wait().await;
        if client.job(id).await.is_ok_and(|job| job.state() != JobState::Running) {
            continue;
        }
        let why = describe(&error);
        if std::mem::replace(&mut complaint, why.clone()) != why {
            say(&format!("{}; attaching again", ranq_proto::printable(&why)));
        }
    }
}
