//! `ranq maintenance`.

use super::nodes::Selection;
use crate::{
    Client,
    terminal::{Format, print, print_json, remark, time, warn},
    when,
};
use anyhow::Result;
use ranq_proto::{
    count,
    v1::{AddWindowRequest, ListWindowsRequest, Node, RemoveWindowRequest, Window},
};
use ranq_spec::Duration;
use ranq_spec::foreign::slurm::hostlist::fold_sorted;

const JOBS_LISTED: usize = 20;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Plan a window, and print its id. Jobs that would not end before it keep off its nodes
    Add {
        #[command(flatten)]
        nodes: Selection,
        /// In local time, such as '2026-11-07 08:00', 'tomorrow 02:00', 'in 2h' or now
        #[arg(long, value_name = "TIME", value_parser = read_start)]
        at: Start,
        /// How long its nodes stay drained, such as 4h
        #[arg(long = "for", value_name = "DURATION")]
        length: Duration,
        /// Shown to every user
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List the windows that have not ended, with the running jobs in their way
    List(Format),
    /// Call a window off, or end it early
    Remove { id: u64 },
}

/// `None` is now by the scheduler's clock, from which this machine's may differ.
#[derive(Clone)]
pub struct Start(Option<jiff::Timestamp>);

fn read_start(text: &str) -> Result<Start, String> {
    (!text.eq_ignore_ascii_case("now")).then(|| when::read(text)).transpose().map(Start)
}

impl Command {
    pub async fn execute(self, client: &Client) -> Result<()> {
        let mut cluster = client.connection.cluster();
        match self {
            Self::Add { nodes, at, length, reason, format } => {
                let pool = nodes.whole_pool().map(String::from);
                let named = if pool.is_some() { Vec::new() } else { nodes.resolve(client).await? };
                let request = AddWindowRequest {
                    pool,
                    nodes: named.into_iter().map(|node| node.name).collect(),
                    starts_at: at.0.map(when::to_wire),
                    length_ms: length.millis(),
                    reason: reason.unwrap_or_default(),
                };
                let window = cluster.add_window(request).await?.into_inner();
                remark(&format!("{} will be drained {}", covered(&window), period(&window)));
                if !window.jobs.is_empty() {
                    warn(&format!(
                        "{} may still run then: {}; a window stops no job, but `ranq requeue JOB` \
                         does, and lets it go on later",
                        count(window.jobs.len(), "job"),
                        jobs(&window)
                    ));
                }
                if format.json { print_json(&window) } else { print(&window.id.to_string()) }
            }
            Self::List(format) => {
                format.list(&list(client).await?, "ID FROM UNTIL NODES JOBS REASON", |it| {
                    let [from, until] = [it.starts_at, it.ends_at].map(time);
                    vec![it.id.to_string(), from, until, covered(it), jobs(it), it.reason.clone()]
                })
            }
            Self::Remove { id } => {
                Ok(cluster.remove_window(RemoveWindowRequest { id }).await.map(drop)?)
            }
        }
    }
}

pub async fn list(client: &Client) -> Result<Vec<Window>> {
    Ok(client.connection.cluster().list_windows(ListWindowsRequest {}).await?.into_inner().windows)
}

/// A line of `ranq node show` for each of the node's windows.
pub fn facts_of(node: &Node, windows: &[Window]) -> Vec<(&'static str, String)> {
    let covers = |it: &&Window| {
        it.pool.as_ref() == Some(&node.pool) || it.nodes.binary_search(&node.name).is_ok()
    };
    let line = |window: &Window| {
        let colon = if window.reason.is_empty() { "" } else { ": " };
        ("maintenance", format!("window {}, {}{colon}{}", window.id, period(window), window.reason))
    };
    windows.iter().filter(covers).map(line).collect()
}

fn period(window: &Window) -> String {
    format!("from {} until {}", time(window.starts_at), time(window.ends_at))
}

fn covered(window: &Window) -> String {
    window.pool.as_ref().map_or_else(|| fold_sorted(&window.nodes), |pool| format!("pool {pool}"))
}

fn jobs(window: &Window) -> String {
    let listed = window.jobs.iter().take(JOBS_LISTED).map(u64::to_string);
    let more = window.jobs.len().saturating_sub(JOBS_LISTED);
    Vec::from_iter(listed.chain((more > 0).then(|| format!("and {more} more")))).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_for_now_leaves_its_start_to_the_scheduler() {
        let has_time = ["now", "NOW", "now+1h"].map(|text| read_start(text).unwrap().0.is_some());
        assert_eq!(has_time, [false, false, true]);
    }
}
