//! `tasks`, `retry`, `why`, `priority` and `usage`.

use crate::{
    Client,
    terminal::{Format, print, print_json, print_table, remark, say, time, warn},
};
use anyhow::Result;
use ranq_proto::{
    printable,
    v1::{self, JobState, ListTasksRequest, Task},
    word,
};
use ranq_spec::Priority;
use std::{collections::BTreeSet, fmt::Display};

/// A table has a column for at most this many metrics.
const METRIC_COLUMNS: usize = 8;

#[derive(clap::Args)]
pub struct List {
    job: u64,
    /// Only those that failed
    #[arg(long)]
    failed: bool,
    /// By this number of their $RANQ_OUTPUT/metrics.json, the lowest first
    #[arg(long, value_name = "METRIC", alias = "sort-by")]
    sort: Option<String>,
    /// The highest first
    #[arg(long, requires = "sort")]
    descending: bool,
    /// Only the first N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    #[command(flatten)]
    format: Format,
}

/// Such as `LR=0.1 NET=a`.
pub fn pairs(values: impl IntoIterator<Item = (impl Display, impl Display)>) -> String {
    Vec::from_iter(values.into_iter().map(|(name, value)| format!("{name}={value}"))).join(" ")
}

/// Whole numbers stay as they are, and others get six digits.
pub fn metric(value: f64) -> String {
    let rounded = format!("{value:.5e}").parse().unwrap_or(value);
    match value.abs() {
        ..1e15 if value.fract() == 0.0 => value.to_string(),
        1e-4..1e15 => rounded.to_string(),
        _ => format!("{rounded:e}"),
    }
}

/// The metric that they are sorted by gets the first column.
pub fn print_tasks(tasks: &[Task], sorted_by: Option<&String>) -> Result<()> {
    let all = BTreeSet::from_iter(tasks.iter().flat_map(|task| task.metrics.keys()));
    let others = all.iter().copied().filter(|name| Some(*name) != sorted_by);
    let shown = Vec::from_iter(sorted_by.into_iter().chain(others).take(METRIC_COLUMNS));
    let columns = String::from_iter(shown.iter().map(|name| name.replace(' ', "_") + " "));
    let row = |task: &Task| {
        let (index, attempts) = (task.index.to_string(), task.attempt_count.to_string());
        let reason = Some(task.reason.clone()).filter(|_| task.state() != JobState::Succeeded);
        let numbers = shown.iter().map(|name| task.metrics.get(*name).copied().map(metric));
        let first = [index, word(task.state()), attempts, pairs(&task.variables)];
        first.into_iter().chain(numbers.chain([reason]).map(Option::unwrap_or_default)).collect()
    };
    print_table(&format!("TASK STATE ATTEMPTS VARIABLES {columns}REASON"), tasks.iter().map(row))?;
    if all.len() > shown.len() {
        say(&format!("these are {} of {} metrics; --json has all", shown.len(), all.len()));
    }
    Ok(())
}

/// A `limit` in the request counts for all pages together.
pub async fn all(client: &Client, mut request: ListTasksRequest) -> Result<Vec<Task>> {
    let (mut tasks, most) = (Vec::new(), Some(request.limit as usize).filter(|most| *most > 0));
    loop {
        let list = async || Ok(client.connection.jobs().list_tasks(request.clone()).await?);
        let page = client.retry(list).await?.into_inner();
        tasks.extend(page.tasks);
        match page.next_from.filter(|_| most.is_none_or(|most| tasks.len() < most)) {
            Some(from) => request.from = from,
            None => return Ok(tasks.into_iter().take(most.unwrap_or(usize::MAX)).collect()),
        }
    }
}

impl List {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let request = ListTasksRequest {
            job: self.job,
            only_failed: self.failed,
            sort_by: self.sort.clone().unwrap_or_default(),
            descending: self.descending,
            limit: self.limit.unwrap_or(0),
            ..Default::default()
        };
        let tasks = all(client, request).await?;
        if self.sort.is_some() && tasks.iter().all(|task| task.metrics.is_empty()) {
            warn(
                "no task has metrics yet; each saves them in $RANQ_OUTPUT/metrics.json before it ends",
            );
        }
        if self.format.json { print_json(&tasks) } else { print_tasks(&tasks, self.sort.as_ref()) }
    }
}

pub async fn retry(client: &Client, job: u64) -> Result<()> {
    let job = client.connection.jobs().retry_job(v1::RetryJobRequest { job }).await?.into_inner();
    job.warnings.iter().for_each(|warning| warn(warning));
    if job.end_cause() == v1::EndCause::Dependency {
        anyhow::bail!("job {} was {}; retry that one first", job.id, job.reason);
    }
    remark(&format!("job {0} is queued again; `ranq wait {0}` waits for it", job.id));
    tell_of_revived(&job);
    Ok(())
}

pub fn tell_of_revived(job: &v1::Job) {
    let (named, more) = job.revived.split_at(job.revived.len().min(20));
    let ids = Vec::from_iter(named.iter().map(u64::to_string)).join(", ");
    let more = if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
    if !named.is_empty() {
        say(&format!("the jobs that its end had cancelled are queued again too: {ids}{more}"));
    }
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
