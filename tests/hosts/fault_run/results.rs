//! Compares what ranq gives back for a job with what the ledger says that it did.

use super::{
    Breach, Verdict,
    fault::{self, Fault},
    ledger::{Attempt, Ledger},
    load::{Job, Kind},
};
use crate::support::*;
use std::{collections::BTreeMap, fs};

/// Lines by the words that start them: the job, task, attempt and rank.
type Logs = BTreeMap<String, Vec<String>>;

pub fn check(
    cluster: &Cluster,
    job: Job,
    ledger: &Ledger,
    faults: &[Fault],
    verdict: &mut Verdict,
) {
    let id = job.id.to_string();
    let listed = cluster.ranq(&["tasks", &id, "--json"]);
    let tasks: serde_json::Value = serde_json::from_str(&listed.stdout).unwrap_or_default();
    let printed = cluster.ranq(&["logs", &id]);
    let logs = [&printed.stdout, &printed.stderr].map(|text| by_writer(text));
    // The files of a job that fetched its own are left as that client left them.
    if job.kind != Kind::Files {
        cluster.ranq(&["get", &id]);
    }
    for index in 0..job.tasks {
        verdict.count(&format!("tasks: {:?}", job.kind));
        let task = &tasks[index as usize];
        let last = ledger.tasks.get(&(job.id, index)).and_then(BTreeMap::last_key_value);
        let Some((number, attempt)) = last.filter(|&(&number, attempt)| {
            task["state"] == "succeeded"
                && task["attempt_count"] == number
                && attempt.has_finished()
        }) else {
            let what = format!("job {id}: ranq has {task}{}, the ledger {last:?}", listed.stderr);
            verdict.breach(Breach::Lost, what);
            continue;
        };
        let folder = match job.kind {
            Kind::Array => cluster.path(&format!("ranq-out/{id}/task-{index}")),
            _ => cluster.path(&format!("ranq-out/{id}")),
        };
        for (rank, record) in &attempt.ranks {
            let who = format!("{id} {index} {number} {rank}");
            let steps = (1..=record.steps).map(|step| format!("step {step}"));
            let stdout = steps.chain((1..=300).map(|line| format!("line {line}"))).collect();
            let whole = match job.kind {
                Kind::Burst => [Some(vec!["done".to_owned()]), None],
                _ => [Some(stdout), Some(vec!["last words".to_owned()])],
            };
            if logs.iter().zip(&whole).any(|(logs, whole)| logs.get(&who) != whole.as_ref()) {
                if owns_up_to_a_full_disk(cluster, (job, index), attempt, *rank, faults) {
                    verdict.count("logs cut by a node's full disk, with a warning");
                } else {
                    let lines = logs.each_ref().map(|logs| logs.get(&who).map_or(0, Vec::len));
                    verdict.breach(Breach::LogNotWhole, format!("{who} has {lines:?} lines"));
                }
            }
            if job.kind == Kind::Burst {
                continue;
            }
            let saved: String = (1..=3000).map(|line| format!("{line}\n")).collect();
            let mut files = vec![(format!("rank-{rank}"), format!("{who}\n{saved}").into_bytes())];
            files.extend((job.kind == Kind::Files).then(|| ("twice".into(), job.data().repeat(2))));
            for (name, contents) in files {
                let got = fs::read(folder.join(&name));
                if got.as_ref().ok() != Some(&contents) {
                    let start = got.map(|got| format!("{:.20}", String::from_utf8_lossy(&got)));
                    verdict.breach(Breach::OutputNotWhole, format!("{name} of {who}: {start:?}"));
                }
            }
        }
    }
}

fn by_writer(printed: &str) -> Logs {
    let mut logs = Logs::new();
    for line in printed.lines() {
        let words: Vec<_> = line.rsplit("] ").next().unwrap().splitn(5, ' ').collect();
        if let Some((text, who)) = words.split_last() {
            logs.entry(who.join(" ")).or_default().push(text.to_string());
        }
    }
    logs
}

fn owns_up_to_a_full_disk(
    cluster: &Cluster,
    (job, index): (Job, u32),
    attempt: &Attempt,
    rank: usize,
    faults: &[Fault],
) -> bool {
    let node = attempt.nodes[rank];
    // A frozen supervisor writes the log later than its rank did.
    let mut near = faults.iter().filter(|it| it.was_on(node, attempt.first_at, f64::INFINITY));
    near.any(|fault| fault.kind == fault::Kind::NodeDiskFull) && {
        let shown = cluster.ranq(&["show", &job.id.to_string(), &format!("--task={index}")]);
        (shown.stdout + &shown.stderr).contains(&format!("log data was lost on n{node}: No space"))
    }
}
