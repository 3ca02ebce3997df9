//! `squeue`.

use super::{
    MIN_JOB_AGE_SECONDS, Selection,
    columns::{Columns, Field},
    date_line,
    entry::{Entry, FROM_SPEC, STATES},
    ids_in, now,
};
use crate::{
    Client,
    slurm::{parse, usage, with_client},
    terminal::print_bytes,
};
use anyhow::Result;
use ranq_proto::v1;
use ranq_spec::foreign::slurm::getopt::Options;

const OPTIONS: &str = "A|account= a|all r|array M|clusters= o|format= O|Format= j|jobs[=] local l|long me
    n|name= noconvert w|nodelist= h|noheader only-job-state p|partition= S|sort= start t|states= u|user=|users";

const FIELDS: [Field; 39] = [
    ('i', "JobArrayID", "JOBID"),
    ('A', "JobID", "JOBID"),
    ('F', "ArrayJobID", "ARRAY_JOB_ID"),
    ('K', "ArrayTaskID", "ARRAY_TASK_ID"),
    ('j', "Name", "NAME"),
    ('u', "UserName", "USER"),
    ('P', "Partition", "PARTITION"),
    ('T', "State", "STATE"),
    ('t', "StateCompact", "ST"),
    ('r', "Reason", "REASON"),
    ('R', "ReasonList", "NODELIST(REASON)"),
    ('N', "NodeList", "NODELIST"),
    ('B', "BatchHost", "EXEC_HOST"),
    ('D', "NumNodes", "NODES"),
    ('C', "NumCPUs", "CPUS"),
    ('m', "MinMemory", "MIN_MEMORY"),
    ('b', "tres-per-node", "TRES_PER_NODE"),
    ('M', "TimeUsed", "TIME"),
    ('l', "TimeLimit", "TIME_LIMIT"),
    ('L', "TimeLeft", "TIME_LEFT"),
    ('V', "SubmitTime", "SUBMIT_TIME"),
    ('S', "StartTime", "START_TIME"),
    ('e', "EndTime", "END_TIME"),
    ('Q', "PriorityLong", "PRIORITY"),
    ('a', "Account", "ACCOUNT"),
    ('q', "QOS", "QOS"),
    ('k', "Comment", "COMMENT"),
    ('E', "Dependency", "DEPENDENCY"),
    ('n', "ReqNodes", "REQ_NODES"),
    ('x', "ExcNodes", "EXC_NODES"),
    ('Y', "SchedNodes", "SCHEDNODES"),
    ('o', "Command", "COMMAND"),
    ('Z', "WorkDir", "WORK_DIR"),
    (' ', "NumTasks", "TASKS"),
    (' ', "tres-alloc", "TRES_ALLOC"),
    (' ', "RestartCnt", "RESTART_COUNT"),
    (' ', "StdOut", "STDOUT"),
    (' ', "StdErr", "STDERR"),
    (' ', "Cluster", "CLUSTER"),
];

pub fn run(words: &[String]) -> Result<()> {
    let Some((options, rest)) = parse("squeue [OPTIONS]", OPTIONS, words)? else { return Ok(()) };
    let format = match std::env::var("SQUEUE_FORMAT") {
        _ if options.has("start") => "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R".into(),
        _ if options.has("long") => "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R".into(),
        given => given.unwrap_or("%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R".into()),
    };
    let columns = Columns::chosen(&FIELDS, &options, &format).map_err(usage)?;
    let mut selection = Selection::from_options(&options).map_err(usage)?;
    // The value of --jobs is optional, so it may also be the next word.
    selection.ids.extend(ids_in(rest.iter().map(String::as_str)).map_err(usage)?);
    selection.needs_spec |= columns.names().any(|name| FROM_SPEC.contains(&name));
    selection.unfolds = options.has("array");
    let active = ["PENDING", "RUNNING", "COMPLETING"];
    if selection.states.is_empty() {
        selection.states = active[..if options.has("start") { 1 } else { 3 }].into();
    } else if selection.states.iter().any(|state| !active.contains(state)) {
        selection.since = Some(now() - MIN_JOB_AGE_SECONDS);
    }
    let names_one = selection.ids.len() == 1;
    let mut entries = with_client(async |client| {
        let (mut entries, is_known) = selection.entries(client).await?;
        if names_one && !is_known {
            return Err(usage("Invalid job id specified".into()));
        } else if options.has("start") {
            estimate_starts(client, &mut entries).await?;
        }
        Ok(entries)
    })?;
    sort(&mut entries, &options).map_err(usage)?;
    let mut text = String::new();
    if !options.has("noheader") {
        text.extend(options.has("long").then(date_line).into_iter().chain([columns.heading()]));
    }
    text.extend(entries.iter().map(|entry| columns.row(|name| cell(entry, name))));
    print_bytes(text.as_bytes())
}

fn cell(entry: &Entry, name: &str) -> String {
    entry.get(name).unwrap_or_else(|| match name {
        "StartTime" | "EndTime" | "ArrayTaskID" | "tres-per-node" => "N/A".into(),
        "BatchHost" => "n/a".into(),
        "ReqNodes" | "ExcNodes" => String::new(),
        _ => "(null)".into(),
    })
}

async fn estimate_starts(client: &Client, entries: &mut [Entry]) -> Result<()> {
    for entry in entries.iter_mut().filter(|entry| entry.is_pending()) {
        let request = v1::GetJobRequest { job: entry.id.job, task: None };
        let answer =
            client.retry(async || Ok(client.connection.jobs().explain_job(request).await?)).await?;
        entry.expected_start = answer.into_inner().estimated_start_at.map(|time| time.seconds);
    }
    Ok(())
}

fn sort(entries: &mut [Entry], options: &Options) -> Result<(), String> {
    for key in options.get("sort").unwrap_or("P,t").rsplit(',') {
        let letter = key.trim_start_matches(['-', '+']).replace('p', "Q");
        let field = FIELDS
            .iter()
            .find(|field| letter == field.0.to_string() || letter.eq_ignore_ascii_case(field.1));
        let name =
            field.ok_or_else(|| format!("--sort has {key:.20}, which is no letter of --format"))?.1;
        let value = |entry: &Entry| match name {
            "JobArrayID" | "JobID" => (entry.id.job as i64, String::new()),
            "TimeUsed" => (entry.elapsed() as i64, String::new()),
            "TimeLimit" => (entry.limit().map_or(i64::MAX, |limit| limit as i64), String::new()),
            "State" | "StateCompact" => (
                STATES.iter().position(|it| it.0 == entry.state()).unwrap_or(0) as i64,
                String::new(),
            ),
            _ => (cell(entry, name).parse().unwrap_or(0), cell(entry, name)),
        };
        match key.starts_with('-') {
            true => entries.sort_by_cached_key(|entry| std::cmp::Reverse(value(entry))),
            false => entries.sort_by_cached_key(value),
        }
    }
    Ok(())
}
