//! `ranq node exec`.

use super::Selection;
use crate::{
    Client,
    error::describe,
    stops::{EXIT_CANCELLED, Stops},
    terminal::{Format, Indicator, plain_lines, print, print_json, say},
};
use anyhow::Result;
use ranq_proto::{
    count, printable,
    v1::{Command, NodeRun, RunOnNodesRequest},
};
use ranq_spec::foreign::slurm::hostlist::fold_sorted;
use ranq_spec::{Duration, foreign::slurm::hostlist};
use std::{
    collections::{BTreeSet, HashMap},
    io::Write,
};

#[derive(clap::Args)]
pub struct Exec {
    #[command(flatten)]
    nodes: Selection,
    /// End the command after this long, with all that it has started
    #[arg(long, value_name = "TIME", default_value = "10m")]
    time_limit: Duration,
    #[command(flatten)]
    format: Format,
    /// A program and its arguments, or one argument of shell text
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

/// The nodes that have had each result.
type Folded = HashMap<NodeRun, Vec<String>>;

impl Exec {
    /// Returns the exit code. It is never tried twice, since a command must not run twice.
    pub async fn execute(self, client: &Client) -> Result<u8> {
        let nodes = Vec::from_iter(self.nodes.resolve(client).await?.into_iter().map(|it| it.name));
        let command = Some(match &self.command[..] {
            [script] => Command { script: script.clone(), ..Command::default() },
            argv => Command { argv: argv.into(), ..Command::default() },
        });
        let (mut left, mut folded) = (BTreeSet::from_iter(nodes.clone()), Folded::new());
        let request = RunOnNodesRequest { nodes, command, time_limit_ms: self.time_limit.millis() };
        let mut runs = client.connection.cluster().run_on_nodes(request).await?.into_inner();
        let (mut stops, status) = (Stops::catch(true)?, Indicator::status());
        let (why_left, is_cancelled) = loop {
            let some = fold_sorted(left.iter().take(20));
            status.set(&format!("waiting for {}: {some}", count(left.len(), "node")));
            let message = tokio::select! {
                message = runs.message() => message,
                () = stops.next() => break ("stopped before its end".into(), true),
            };
            match message {
                Ok(Some(mut run)) => {
                    let node = std::mem::take(&mut run.node);
                    left.remove(&node);
                    folded.entry(run).or_default().push(node);
                }
                Ok(None) => break ("no result came".into(), false),
                Err(status) => break (format!("no result: {}", describe(&status.into())), false),
            }
        };
        drop((runs, status));
        if !left.is_empty() {
            let run = NodeRun { error: why_left, ..NodeRun::default() };
            folded.entry(run).or_default().extend(left);
        }
        let has_failed = folded.keys().any(|run| failure(run).is_some());
        self.print_all(folded)?;
        Ok(if is_cancelled { EXIT_CANCELLED } else { has_failed.into() })
    }

    /// The odd ones come last, where they stay in sight.
    fn print_all(&self, folded: Folded) -> Result<()> {
        let mut groups = Vec::from_iter(folded);
        for (_, nodes) in &mut groups {
            nodes.sort_by_cached_key(|name| hostlist::order(name));
        }
        groups.sort_by_cached_key(|(run, nodes)| {
            (failure(run).is_some(), usize::MAX - nodes.len(), hostlist::order(&nodes[0]))
        });
        if self.format.json {
            return print_json(&Vec::from_iter(groups.iter().map(|(run, nodes)| json(run, nodes))));
        }
        for (run, nodes) in &groups {
            let (names, failure) = (fold_sorted(nodes), failure(run).map(|why| printable(&why)));
            if self.nodes.is_one_name() {
                print_output(run, "")?;
                failure.inspect(|why| say(&format!("{names}: {why}")));
            } else {
                let is_silent = run.stdout.is_empty() && run.stderr.is_empty();
                let remark = failure.or(is_silent.then(|| "no output".into()));
                print(format!("{names}: {}", remark.unwrap_or_default()).trim_end())?;
                // With the indent, no node's output can pass for the heading of another's.
                print_output(run, "  ")?;
            }
        }
        Ok(())
    }
}

fn failure(run: &NodeRun) -> Option<String> {
    match run.exit {
        Some(exit) => (exit.code != 0).then(|| exit.to_string()),
        None => Some(run.error.clone()),
    }
}

fn print_output(run: &NodeRun, indent: &str) -> Result<()> {
    let lines = |cut_bytes: u64, output: &[u8]| {
        let mark = (cut_bytes > 0).then(|| format!("[ranq: {cut_bytes} bytes cut]"));
        let lines = mark.into_iter().chain(plain_lines(output));
        String::from_iter(lines.map(|line| format!("{indent}{line}\n")))
    };
    crate::print_bytes(lines(run.stdout_cut_bytes, &run.stdout).as_bytes())?;
    let _ = std::io::stderr().write_all(lines(run.stderr_cut_bytes, &run.stderr).as_bytes());
    Ok(())
}

fn json(run: &NodeRun, nodes: &[String]) -> serde_json::Value {
    serde_json::json!({
        "nodes": nodes,
        "passed": failure(run).is_none(),
        "exit_code": run.exit.map(|exit| exit.code),
        "error": failure(run),
        "stdout": String::from_utf8_lossy(&run.stdout),
        "stderr": String::from_utf8_lossy(&run.stderr),
        "cut_bytes": run.stdout_cut_bytes.saturating_add(run.stderr_cut_bytes),
    })
}
