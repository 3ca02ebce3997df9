//! `top`: what a job uses now, by node or by rank.

use crate::{
    Client,
    terminal::{Format, duration, percent, print, print_bytes, print_json, size, table},
};
use anyhow::Result;
use ranq_proto::{
    count,
    v1::{GetResourceUseRequest, JobState, NodeUse, RankUse, Readings, ResourceUse},
    word,
};
use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};
use tokio::time::sleep;

const REDRAW: Duration = Duration::from_secs(1);
/// For a job that has only just started to be sampled twice, which a rate needs.
const PATIENCE: Duration = Duration::from_secs(8);
/// More GPUs than this on a node are shown as their mean.
const GPUS_SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Top {
    job: u64,
    /// Of a job with many tasks, only this one [default: all that run]
    #[arg(long, value_name = "N")]
    task: Option<u32>,
    /// A row for each rank, with the time since it last logged
    #[arg(long)]
    ranks: bool,
    #[command(flatten)]
    format: Format,
}

impl Top {
    pub async fn execute(self, client: &Client) -> Result<()> {
        if io::stdout().is_terminal() && !self.format.json {
            return self.redraw(client).await;
        }
        let (started, mut now) = (Instant::now(), self.ask(client).await?);
        while self.is_warming_up(&now) && started.elapsed() < PATIENCE {
            sleep(REDRAW / 4).await;
            now = self.ask(client).await?;
        }
        if self.format.json { print_json(&now) } else { print(&self.draw(&now, usize::MAX)) }
    }

    async fn ask(&self, client: &Client) -> Result<ResourceUse> {
        let request = GetResourceUseRequest { job: self.job, task: self.task, attempt: 0 };
        let ask = async || Ok(client.connection.jobs().get_resource_use(request).await?);
        Ok(client.retry(ask).await?.into_inner())
    }

    /// Of many tasks, some have always just started.
    fn is_warming_up(&self, now: &ResourceUse) -> bool {
        let has_rates = |node: &NodeUse| {
            node.readings.is_some_and(|it| it.cpus.is_some())
                && (!self.ranks || node.ranks.iter().all(|rank| rank.cpus.is_some()))
        };
        match now.attempt {
            _ if now.state() == JobState::Queued || now.nodes.is_empty() => false,
            Some(_) => !now.nodes.iter().all(has_rates),
            None => !now.nodes.iter().any(has_rates),
        }
    }

    /// It sets no mode of the terminal, so Ctrl-C leaves nothing to undo.
    async fn redraw(&self, client: &Client) -> Result<()> {
        let mut start = "\x1b[2J";
        loop {
            let now = self.ask(client).await?;
            let (height, width) = console::Term::stdout().size();
            // Less the title, the header, the total, a remark and the cursor's line.
            let frame = self.draw(&now, usize::from(height).saturating_sub(5).max(1));
            let cut = |line| format!("\x1b[2K{}\n", console::truncate_str(line, width.into(), ""));
            let lines: String = frame.lines().map(cut).collect();
            print_bytes(format!("{}\x1b[H{lines}\x1b[J", std::mem::take(&mut start)).as_bytes())?;
            if now.state().has_ended() {
                return Ok(());
            }
            sleep(REDRAW).await;
        }
    }

    fn draw(&self, now: &ResourceUse, most_rows: usize) -> String {
        let (job, state) = (self.job, word(now.state()));
        let task = self.task.map(|task| format!(", task {task}")).unwrap_or_default();
        let title = format!("job {job}{task}: {state}");
        if now.state().has_ended() {
            let flag = self.task.map(|task| format!(" --task {task}")).unwrap_or_default();
            return format!("{title}; `ranq show {job}{flag}` tells what it used");
        } else if now.nodes.is_empty() {
            return format!("{title}, with no process on any node");
        }
        let name = |node: &NodeUse| match now.attempt {
            Some(_) => node.node.clone(),
            None => format!("{} (task {})", node.node, node.task),
        };
        let (header, mut rows): (_, Vec<_>) = if self.ranks {
            let ranks = now.nodes.iter().flat_map(|it| it.ranks.iter().map(move |rank| (it, rank)));
            let rows = ranks.map(|(node, rank)| rank_row(name(node), rank));
            ("RANK NODE CPUS MEMORY GPU LAST-LOG", rows.collect())
        } else {
            let rows = now.nodes.iter().map(|it| row(name(it), it));
            ("NODE CPUS MEMORY PEAK GPUS GPU-MEMORY FABRIC-OUT FABRIC-IN", rows.collect())
        };
        if rows.is_empty() {
            return format!("{title}; its ranks are too new to have been measured");
        }
        let more = rows.split_off(most_rows.min(rows.len())).len();
        if !self.ranks && now.nodes.len() > 1 {
            rows.push(row("all".into(), &total(&now.nodes)));
        }
        let frame = format!("{title}\n{}", table(header, rows));
        match more {
            0 => frame,
            more => format!("{frame}\n{}; add `| less` to see all", count(more, "more row")),
        }
    }
}

fn rank_row(node: String, rank: &RankUse) -> Vec<String> {
    let cells = [
        Some(rank.rank.to_string()),
        Some(node),
        rank.cpus.map(|cpus| format!("{cpus:.1}")),
        Some(size(rank.memory_bytes)),
        rank.gpu_utilization_ratio.map(percent),
        rank.quiet_ms.map(|quiet| format!("{} ago", duration(quiet))),
    ];
    cells.map(|cell| cell.unwrap_or_else(|| "-".into())).into()
}

fn total(nodes: &[NodeUse]) -> NodeUse {
    let readings: Vec<_> = nodes.iter().filter_map(|node| node.readings).collect();
    NodeUse {
        readings: Readings::total(&readings),
        cpus_granted: nodes.iter().map(|node| node.cpus_granted).fold(0, u32::saturating_add),
        ..NodeUse::default()
    }
}

fn row(name: String, node: &NodeUse) -> Vec<String> {
    let now = node.readings.unwrap_or_default();
    let out_of = |used: Option<u64>, all: Option<u64>| match (used.map(size), all.map(size)) {
        (Some(used), Some(all)) => Some(format!("{used} / {all}")),
        (used, _) => used,
    };
    let each_gpu = node.gpus.iter().map(|gpu| gpu.utilization_ratio.map_or("-".into(), percent));
    let gpus = match node.gpus.len() {
        1..=GPUS_SHOWN => Some(each_gpu.collect::<Vec<_>>().join(" ")),
        _ => now.gpu_utilization_ratio.map(percent),
    };
    let gpu_memory =
        node.gpus.iter().filter_map(|gpu| gpu.memory_bytes).reduce(u64::saturating_add);
    let rate = |bytes: f64| format!("{}/s", size(bytes as u64));
    let cells = [
        Some(name),
        now.cpus.map(|cpus| format!("{cpus:.1} / {}", node.cpus_granted)),
        out_of(now.memory_bytes, node.memory_limit_bytes),
        node.peak_memory_bytes.map(size),
        gpus,
        out_of(now.gpu_memory_bytes, gpu_memory),
        now.fabric_sent_bytes_per_second.map(rate),
        now.fabric_received_bytes_per_second.map(rate),
    ];
    cells.map(|cell| cell.unwrap_or_else(|| "-".into())).into()
}
