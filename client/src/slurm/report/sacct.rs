//! `sacct`. It has a line for each job and task, and none for steps.

use super::{
    Selection, date,
    entry::{Entry, FROM_SPEC},
    now,
};
use crate::{
    slurm::{parse, usage, with_client},
    terminal::{print_bytes, print_json},
    when,
};
use anyhow::Result;
use ranq_proto::printable;
use ranq_spec::foreign::slurm::{getopt::Options, units};
use serde_json::{Value, json};

const OPTIONS: &str = "A|account=|accounts X|allocations L|allclusters a|allusers array b|brief M|clusters=
    delimiter= D|duplicates E|endtime= o|format=|fields j|jobs= json local name= noconvert N|nodelist= n|noheader
    p|parsable P|parsable2 r|partition= S|starttime= s|states= u|user=|uid units=";

/// Its name, its width, which is negative to align left, and its name in `Entry`.
const FIELDS: [(&str, i32, &str); 36] = [
    ("JobID", -12, "JobArrayID"),
    ("JobIDRaw", -12, "JobID"),
    ("JobName", 10, "Name"),
    ("Partition", 10, "Partition"),
    ("Account", 10, "Account"),
    ("AllocCPUS", 10, "NumCPUs"),
    ("AllocNodes", 10, "NumNodes"),
    ("AllocTRES", 10, "tres-alloc"),
    ("Cluster", 10, "Cluster"),
    ("Comment", 14, "Comment"),
    ("Elapsed", 10, ""),
    ("ElapsedRaw", 10, ""),
    ("End", 19, ""),
    ("ExitCode", 8, "exit_code"),
    ("NCPUS", 10, "NumCPUs"),
    ("NNodes", 8, "NumNodes"),
    ("NodeList", 15, "NodeList"),
    ("NTasks", 8, "NumTasks"),
    ("Priority", 10, "PriorityLong"),
    ("QOS", 10, "QOS"),
    ("Reason", 22, "Reason"),
    ("ReqCPUS", 8, "NumCPUs"),
    ("ReqMem", 10, "MinMemory"),
    ("Restarts", 8, "RestartCnt"),
    ("Start", 19, ""),
    ("State", 10, "State"),
    ("Submit", 19, "SubmitTime"),
    ("Timelimit", 10, ""),
    ("TimelimitRaw", 12, ""),
    ("User", 9, "UserName"),
    ("WorkDir", 20, "WorkDir"),
    ("CPUTime", 10, ""),
    // Slurm too fills these only on the lines of steps.
    ("MaxRSS", 10, ""),
    ("MaxVMSize", 10, ""),
    ("AveRSS", 10, ""),
    ("AveCPU", 10, ""),
];

type Field = (&'static str, i32, &'static str);

pub fn run(words: &[String]) -> Result<()> {
    let Some((options, rest)) = parse("sacct [OPTIONS]", OPTIONS, words)? else { return Ok(()) };
    if let Some(stray) = rest.first() {
        return Err(usage(format!("`{stray}` is no option; give jobs with --jobs")));
    }
    let fields = fields(&options).map_err(usage)?;
    let mut selection = Selection::from_options(&options).map_err(usage)?;
    let [start, end] = ["starttime", "endtime"].map(|name| options.read(name, time).map_err(usage));
    // The scheduler's clock may be ahead of ours, and `now` must not hide a job that was just submitted.
    let (start, end) = (start?, end?.filter(|&end| end < now() - 1));
    selection.since = Some(start.map_or_else(|| time("today").map_err(usage), Ok)?);
    selection.needs_spec |=
        options.has("json") || fields.iter().any(|field| FROM_SPEC.contains(&field.2));
    selection.unfolds = options.has("array");
    let (mut entries, _) = with_client(async |client| selection.entries(client).await)?;
    entries.retain(|entry| end.is_none_or(|end| entry.submitted() <= end));
    if options.has("json") {
        return print_json(&json!({"jobs": Vec::from_iter(entries.iter().map(as_json))}));
    }
    let is_parsable = options.has("parsable") || options.has("parsable2");
    let line = |text: &dyn Fn(&Field) -> String| match is_parsable {
        true => {
            let between = options.get("delimiter").unwrap_or("|");
            Vec::from_iter(fields.iter().map(text)).join(between)
                + if options.has("parsable2") { "" } else { between }
                + "\n"
        }
        false => String::from_iter(fields.iter().map(|field| padded(text(field), field.1))) + "\n",
    };
    let mut text = String::new();
    if !options.has("noheader") {
        text += &line(&|field| field.0.into());
        text.extend(
            (!is_parsable).then(|| line(&|field| "-".repeat(field.1.unsigned_abs() as usize))),
        );
    }
    text.extend(entries.iter().map(|entry| line(&|field| printable(&cell(entry, field)))));
    print_bytes(text.as_bytes())
}

fn fields(options: &Options) -> Result<Vec<Field>, String> {
    let usual = match std::env::var("SACCT_FORMAT") {
        _ if options.has("brief") => "JobID,State,ExitCode".into(),
        given => given.unwrap_or("JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode".into()),
    };
    let field = |item: &str| {
        let (given, width) =
            item.trim().split_once('%').map_or((item.trim(), None), |it| (it.0, Some(it.1)));
        let lower = given.to_lowercase();
        let exact = FIELDS.iter().find(|field| field.0.to_lowercase() == lower);
        let found = exact
            .or_else(|| FIELDS.iter().find(|field| field.0.to_lowercase().starts_with(&lower)));
        let &(name, usual, source) =
            found.ok_or_else(|| super::columns::no_field(given, &FIELDS.map(|field| field.0)))?;
        let width = width.map_or(Ok(usual), |width| width.parse::<i16>().map(i32::from));
        Ok((name, width.map_err(|_| format!("`{item:.60}` has no width after its %"))?, source))
    };
    let given = options.list("format");
    if given.is_empty() {
        usual.split(',').map(field).collect()
    } else {
        given.into_iter().map(field).collect()
    }
}

fn padded(mut text: String, width: i32) -> String {
    let size = width.unsigned_abs() as usize;
    if size > 0 && text.chars().count() > size {
        text = text.chars().take(size - 1).chain(['+']).collect();
    }
    if width < 0 { format!("{text:size$} ") } else { format!("{text:>size$} ") }
}

fn cell(entry: &Entry, &(name, _, source): &Field) -> String {
    let when = |time: Option<i64>| time.map_or("Unknown".into(), date);
    match name {
        "Elapsed" => units::clock(entry.elapsed()),
        "ElapsedRaw" => entry.elapsed().to_string(),
        "CPUTime" => units::clock(entry.elapsed() * u64::from(entry.task.cpus)),
        "Start" => when(entry.started()),
        "End" => when(entry.ended()),
        "Timelimit" => entry.limit().map_or("UNLIMITED".into(), units::clock),
        "TimelimitRaw" => {
            entry.limit().map_or("UNLIMITED".into(), |limit| limit.div_ceil(60).to_string())
        }
        "NodeList" => {
            entry.get(source).filter(|list| !list.is_empty()).unwrap_or("None assigned".into())
        }
        _ => entry.get(source).unwrap_or_default(),
    }
}

fn as_json(entry: &Entry) -> Value {
    let (code, signal) = entry.exit();
    json!({
        "job_id": entry.id.number(),
        "array": {"job_id": if entry.job.tasks.is_some() { entry.id.job } else { 0 }, "task_id": entry.id.task},
        "name": entry.job.name,
        "user": entry.job.user,
        "partition": entry.job.pool,
        "account": entry.get("Account").unwrap_or_default(),
        "nodes": entry.get("NodeList"),
        "allocation_nodes": entry.task.nodes.len(),
        "state": {"current": [entry.state()], "reason": entry.get("Reason")},
        "exit_code": {"return_code": code, "signal": signal},
        "time": {
            "submission": entry.submitted(),
            "start": entry.started().unwrap_or(0),
            "end": entry.ended().unwrap_or(0),
            "elapsed": entry.elapsed(),
        },
        "working_directory": entry.get("WorkDir").unwrap_or_default(),
    })
}

fn time(text: &str) -> Result<i64, String> {
    when::read(text).map(|time| time.as_second().max(0))
}
