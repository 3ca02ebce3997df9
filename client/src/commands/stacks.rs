//! `stacks`: where a job's ranks are.

use crate::{
    Client,
    terminal::{Format, print, print_json, time, warn},
};
use anyhow::{Result, ensure};
use ranq_proto::{
    count, number_ranges, printable,
    v1::{GetStacksRequest, ProcessStack, StackGroup},
};

const NODES_NAMED: usize = 4;

#[derive(clap::Args)]
pub struct Command {
    job: u64,
    /// Of a job with many tasks, this one
    #[arg(long, value_name = "N")]
    task: Option<u32>,
    /// Those from just before this attempt's stall or time limit [default: the latest]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let (job, attempt) = (self.job, self.attempt.unwrap_or(0));
        let request = GetStacksRequest { job, task: self.task, attempt };
        let ask = async || Ok(client.connection.jobs().get_stacks(request).await?);
        let stacks = client.retry(ask).await?.into_inner();
        stacks.problems.iter().for_each(|problem| warn(problem));
        ensure!(!stacks.groups.is_empty(), "no rank of job {job} gave its stack");
        if self.format.json {
            return print_json(&stacks);
        }
        let ranks: usize = stacks.groups.iter().map(|group| group.ranks.len()).sum();
        let task = self.task.map(|task| format!(", task {task}")).unwrap_or_default();
        let mut title = format!(
            "job {job}{task}, attempt {}: {} in {}",
            stacks.attempt,
            count(ranks, "rank"),
            count(stacks.groups.len(), "place")
        );
        if stacks.is_past {
            title += &format!(" at {}, before it was stopped", time(stacks.taken_at));
        }
        print(&title)?;
        for group in &stacks.groups {
            print(&format!("\n{}", printable(&heading(group))))?;
            let lines = group.processes.iter().enumerate().flat_map(|(at, it)| lines(it, at > 0));
            lines.into_iter().try_for_each(|line| print(&printable(&line)))?;
        }
        Ok(())
    }
}

fn heading(group: &StackGroup) -> String {
    let mut nodes = Vec::from_iter(group.nodes.iter().map(String::as_str));
    nodes.dedup();
    let rest = nodes.split_off(nodes.len().min(NODES_NAMED));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    let noun = if group.ranks.len() == 1 { "rank" } else { "ranks" };
    let odd = if group.is_odd { " (odd)" } else { "" };
    format!("{noun} {} on {}{more}{odd}", number_ranges(&group.ranks), nodes.join(" "))
}

fn lines(process: &ProcessStack, is_worker: bool) -> Vec<String> {
    let alike = |more| if more == 0 { String::new() } else { format!(" and {more} more alike") };
    let (kind, more) = (if is_worker { "worker" } else { "process" }, alike(process.more_alike));
    let mut lines = vec![format!("  {kind} {}{more}: {}", process.pid, process.command)];
    if !process.problem.is_empty() {
        lines.push(format!("    no frames: {}", process.problem));
    }
    for thread in &process.threads {
        let more = alike(thread.more_alike);
        lines.push(format!("    thread {}{more}: {}", thread.name, thread.state));
        lines.extend(thread.frames.iter().map(|frame| format!("      {frame}")));
    }
    lines
}
