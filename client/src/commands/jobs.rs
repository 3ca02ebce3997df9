//! `jobs`, `wait`, `cancel` and `rm`.

use super::filters::Filters;
use crate::{
    Client,
    terminal::{Format, Indicator, elapsed, remark, say, size, time, warn},
};
use anyhow::Result;
use ranq_proto::{
    printable,
    v1::{
        EndCause, Job, JobState, ListJobsRequest, RemoveJobRequest, SecretName, secret_name::Owner,
    },
    word,
};
use std::collections::HashSet;

const USUAL_ROWS: usize = 50;
pub const HEADER: &str = "ID NAME USER STATE NODES GPUS SUBMITTED TIME REASON";

#[derive(clap::Args)]
pub struct List {
    /// Only jobs that have not ended
    #[arg(long)]
    active: bool,
    /// Only the newest N [default: 50 in a table, all in JSON]
    #[arg(long, value_name = "N")]
    last: Option<usize>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    filters: Filters,
}

/// Before its first start, a job shows the GPUs that it asks for.
pub fn row(job: &Job) -> Vec<String> {
    let wanted = job.requested_nodes.zip(job.requested_gpus_per_node);
    let wanted = wanted.map(|(nodes, each)| nodes.saturating_mul(each));
    let gpus = if job.started_at.is_some() { Some(job.gpus) } else { wanted };
    vec![
        job.id.to_string(),
        job.name.clone(),
        job.user.clone(),
        word(job.state()),
        job.node_count.map(|nodes| nodes.to_string()).unwrap_or_default(),
        gpus.filter(|gpus| *gpus > 0).map(|gpus| gpus.to_string()).unwrap_or_default(),
        time(job.submitted_at),
        elapsed(job.started_at, job.ended_at),
        if job.state() == JobState::Succeeded { String::new() } else { job.reason.clone() },
    ]
}

impl List {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let most = self.last.unwrap_or(if self.format.json { usize::MAX } else { USUAL_ROWS });
        let filters = ListJobsRequest { only_active: self.active, ..self.filters.request() };
        let (mut jobs, has_more) = client.jobs_matching(filters, most).await?;
        jobs.reverse();
        self.format.list(&jobs, HEADER, row)?;
        if has_more && self.last.is_none() {
            say(&format!("these are the newest {most}; --last N shows more"));
        }
        Ok(())
    }
}

pub async fn watch(client: &Client, id: u64) -> Result<Job> {
    Narrator::default().watch_until(client, id, None, |_| false).await
}

/// Tells each of a job's warnings and retries once.
#[derive(Default)]
pub struct Narrator {
    warned: HashSet<String>,
    failures_told: usize,
}

impl Narrator {
    /// Or until its end. There is a status line while the job has no logs to show for itself.
    pub async fn watch_until(
        &mut self,
        client: &Client,
        id: u64,
        task: Option<u32>,
        is_enough: impl Fn(&Job) -> bool,
    ) -> Result<Job> {
        let mut status = None;
        let on_change = |job: &Job| {
            let (state, reason) = (job.state(), &job.reason);
            if is_enough(job)
                || state.has_ended()
                || (state == JobState::Running && reason.is_empty())
            {
                status = None;
            } else {
                let line = format!("job {id} {}: {reason}", word(state));
                status.get_or_insert_with(Indicator::status).set(&line);
            }
            self.tell(job);
            is_enough(job)
        };
        client.watch(id, task, on_change).await
    }

    fn tell(&mut self, job: &Job) {
        let fresh = job.warnings.iter().filter(|&warning| self.warned.insert(warning.clone()));
        fresh.for_each(|warning| warn(warning));
        let retried =
            job.attempts.len().saturating_sub(usize::from(job.state() != JobState::Queued));
        for attempt in job.attempts.iter().take(retried).skip(self.failures_told) {
            let (number, reason) = (attempt.number, printable(&attempt.reason));
            say(&match attempt.end_cause() {
                EndCause::Requeued => format!("attempt {number} of job {} was {reason}", job.id),
                EndCause::TimeLimit => {
                    format!("attempt {number} of job {} {reason}; another follows", job.id)
                }
                _ if attempt.state() == JobState::Succeeded => format!("job {} runs again", job.id),
                _ => format!("attempt {number} of job {} failed, and is retried: {reason}", job.id),
            });
            self.failures_told += 1;
        }
    }
}

pub fn has_got_past_prep(job: &Job) -> bool {
    use ranq_proto::v1::RankState::{NotStarted, Waiting};
    job.tasks.is_some_and(|tasks| tasks.started > 0)
        || job
            .attempts
            .iter()
            .flat_map(|attempt| &attempt.ranks)
            .any(|rank| ![Waiting, NotStarted].contains(&rank.state()))
}

/// The earlier attempts whose working files a plain `get` would miss, each with a warning.
pub fn earlier_work(job: &Job) -> impl Iterator<Item = (u32, String)> {
    let earlier = job.attempts.split_last().map_or(&[][..], |(_, earlier)| earlier);
    earlier.iter().filter(|attempt| attempt.working_files > 0).map(|attempt| {
        let (number, files) =
            (attempt.number, ranq_proto::count(attempt.working_files, "working file"));
        (
            number,
            format!("attempt {number} left {files}; see `ranq get {} --attempt {number}`", job.id),
        )
    })
}

/// Returns the job's exit code.
pub fn announce_end(job: &Job) -> u8 {
    let (id, reason) = (job.id, printable(&job.reason));
    match job.state() {
        JobState::Succeeded => {
            remark(&format!("job {id} succeeded in {}", elapsed(job.started_at, job.ended_at)))
        }
        JobState::Cancelled => say(&format!("job {id} was {reason}")),
        _ => say(&format!("job {id} failed: {reason}")),
    }
    job.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(1)
}

pub async fn wait(client: &Client, ids: &[u64]) -> Result<u8> {
    // A mistyped id is better heard of now than after the others have ended.
    for &id in ids.iter().skip(1) {
        client.job(id).await?;
    }
    let mut first_failure = 0;
    for &id in ids {
        let code = announce_end(&watch(client, id).await?);
        if first_failure == 0 {
            first_failure = code;
        }
    }
    Ok(first_failure)
}

/// One bad id does not spare the other jobs.
pub async fn cancel(client: &Client, ids: &[u64]) -> Result<u8> {
    let mut exit_code = 0;
    for (id, state) in ids.iter().zip(client.cancel_each(ids).await?) {
        match state {
            Ok(JobState::Cancelled) => remark(&format!("job {id} is cancelled")),
            Ok(state) if state.has_ended() => say(&format!("job {id} had already {}", word(state))),
            Ok(_) => remark(&format!("job {id} is stopping; `ranq wait {id}` waits for its end")),
            Err(error) => exit_code = crate::report(&error),
        }
    }
    Ok(exit_code)
}

pub async fn remove(client: &Client, ids: &[u64], force: bool) -> Result<u8> {
    Ok(super::control::for_each(ids, async |job| remove_one(client, job, force).await).await)
}

/// With the secrets that were made for it from its file.
pub async fn remove_one(client: &Client, job: u64, force: bool) -> Result<()> {
    let Job { user, spec, .. } = client.job(job).await?;
    let removed =
        client.connection.jobs().remove_job(RemoveJobRequest { job, force }).await?.into_inner();
    match removed.waits_for_backup {
        true => {
            say(&format!("job {job} is removed; its files go once the running backup has ended"))
        }
        false => {
            remark(&format!("job {job} is removed, which freed {}", size(removed.freed_bytes)))
        }
    }
    removed
        .output_folder
        .inspect(|folder| say(&format!("the outputs of job {job} stay in {}", printable(folder))));
    for name in ranq_spec::foreign::own_secrets(&serde_json::from_str(&spec)?) {
        let secret = SecretName { name: name.clone(), owner: Some(Owner::User(user.clone())) };
        match client.connection.cluster().remove_secret(secret).await {
            Err(status) if status.code() != tonic::Code::NotFound => {
                warn(&format!("the secret {name} stays: {}", status.message()))
            }
            _ => {}
        }
    }
    Ok(())
}
