//! `tasks`, `retry`, `why`, `priority` and `usage`.

use crate::{
    Client,
    terminal::{Format, print, print_json, print_table, remark, time, warn},
};
use anyhow::Result;
use ranq_proto::{
    printable,
    v1::{self, JobState, ListTasksRequest, Task},
    word,
};
use ranq_spec::{Duration, Priority};

const HEADER: &str = "TASK STATE ATTEMPTS VARIABLES REASON";

#[derive(clap::Args)]
pub struct List {
    job: u64,
    /// Only those that failed
    #[arg(long)]
    failed: bool,
    #[command(flatten)]
    format: Format,
}

fn row(task: &Task) -> Vec<String> {
    let variables: Vec<_> =
        task.variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let reason =
        if task.state() == JobState::Succeeded { String::new() } else { task.reason.clone() };
    vec![
        task.index.to_string(),
        word(task.state()),
        task.attempt_count.to_string(),
        variables.join(" "),
        reason,
    ]
}

pub fn print_tasks(tasks: &[Task]) -> Result<()> {
    print_table(HEADER, tasks.iter().map(row))
}

pub async fn all(client: &Client, mut request: ListTasksRequest) -> Result<Vec<Task>> {
    let mut tasks = Vec::new();
    loop {
        let page = client
            .retry(async || {
                Ok(client.connection.jobs().list_tasks(request.clone()).await?.into_inner())
            })
            .await?;
        tasks.extend(page.tasks);
        let Some(from) = page.next_from else { return Ok(tasks) };
        request.from = from;
    }
}

impl List {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let tasks = all(
            client,
            ListTasksRequest { job: self.job, only_failed: self.failed, ..Default::default() },
        )
        .await?;
        self.format.list(&tasks, HEADER, row)
    }
}

pub async fn retry(client: &Client, job: u64) -> Result<()> {
    let job = client.connection.jobs().retry_job(v1::RetryJobRequest { job }).await?.into_inner();
    job.warnings.iter().for_each(|warning| warn(warning));
    if job.state().has_ended() {
        anyhow::bail!("job {} was {}; retry that one first", job.id, job.reason);
    }
    remark(&format!("job {0} is queued again; `ranq wait {0}` waits for it", job.id));
    Ok(())
}

pub async fn set_priority(client: &Client, job: u64, Priority(priority): Priority) -> Result<()> {
    Ok(client
        .connection
        .jobs()
        .set_priority(v1::SetPriorityRequest { job, priority })
        .await
        .map(drop)?)
}

pub async fn why(client: &Client, job: u64, format: Format) -> Result<()> {
    let why = client
        .connection
        .jobs()
        .explain_job(v1::GetJobRequest { job, task: None })
        .await?
        .into_inner();
    if format.json {
        return print_json(&why);
    }
    let colon = if why.reason.is_empty() { "" } else { ": " };
    let verb = if why.state().has_ended() { "has ended as" } else { "is" };
    let start = why.estimated_start_at.map(|at| format!("It should start by {}.", time(Some(at))));
    let mut lines = [format!("Job {job} {verb} {}{colon}{}", word(why.state()), why.reason)]
        .into_iter()
        .chain(why.details)
        .chain(start);
    lines.try_for_each(|line| print(&printable(&line)))
}

pub async fn usage(client: &Client, since: Duration, format: Format) -> Result<()> {
    let usage = client
        .connection
        .cluster()
        .get_usage(v1::GetUsageRequest { since_ms: since.millis() })
        .await?
        .into_inner()
        .usage;
    format.list(&usage, "POOL USER GPU-HOURS CPU-HOURS NODE-HOURS", |used| {
        let hours =
            [used.gpu_hours, used.cpu_hours, used.node_hours].map(|hours| format!("{hours:.2}"));
        [used.pool.clone(), used.user.clone().unwrap_or("(idle)".into())]
            .into_iter()
            .chain(hours)
            .collect()
    })
}
