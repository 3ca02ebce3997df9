//! `scontrol`.

use super::{
    parse,
    report::{ids_in, show},
    tell, usage, with_client,
};
use crate::{
    Client,
    error::describe,
    terminal::{print, print_bytes},
};
use anyhow::Result;
use ranq_proto::{printable, v1};
use ranq_spec::{
    Duration,
    foreign::slurm::{JobId, hostlist, units},
};
use serde_json::{Map, json};

const OPTIONS: &str = "a|all M|clusters= d|details local o|oneliner Q|quiet";
const VERBS: [&str; 8] =
    ["show", "hold", "uhold", "release", "requeue", "requeuehold", "update", "ping"];
const THINGS: [&str; 7] =
    ["hostnames", "hostlist", "hostlistsorted", "jobs", "nodes", "partitions", "config"];
const KEYS: [&str; 7] =
    ["jobid", "jobname", "name", "timelimit", "partition", "nice", "arraytaskthrottle"];

pub fn run(words: &[String]) -> Result<u8> {
    let synopsis = format!("scontrol [OPTIONS] {{{}}} ...", VERBS.join("|"));
    let Some((options, words)) = parse(&synopsis, OPTIONS, words)? else { return Ok(0) };
    let rest = Vec::from_iter(words.iter().skip(1).map(String::as_str));
    match one_of(&VERBS, words.first().map(String::as_str))? {
        "show" => show_thing(&rest, options.has("oneliner")).map(|()| 0),
        "ping" => {
            with_client(async |client| client.pools().await)?;
            print("Slurmctld(primary) at ranq is UP").map(|()| 0)
        }
        "update" => update(&rest).map(|()| 0),
        verb => {
            let ids = ids_in(rest.iter().map(|word| value_of("JobId", word).unwrap_or(word)))
                .map_err(usage)?;
            if ids.is_empty() {
                return Err(usage(format!("{verb} needs a job's id")));
            }
            with_client(async |client| {
                let mut code = 0;
                for id in ids {
                    if let Err(error) = change(client, verb, id).await {
                        tell("scontrol", &format!("error: job {id}: {}", describe(&error)));
                        code = 1;
                    }
                }
                Ok(code)
            })
        }
    }
}

/// The first that starts so, as in Slurm.
fn one_of(known: &[&'static str], word: Option<&str>) -> Result<&'static str> {
    let given = word.unwrap_or_default().to_lowercase();
    let found =
        known.iter().find(|name| given.len() > 1 && name.starts_with(given.trim_end_matches("id")));
    found.copied().ok_or_else(|| {
        usage(match word {
            Some(word) => {
                format!("`{word:.60}` is not supported; write one of {}", known.join(", "))
            }
            None => format!("write one of {}", known.join(", ")),
        })
    })
}

fn value_of<'a>(key: &str, word: &'a str) -> Option<&'a str> {
    word.split_once('=').filter(|pair| pair.0.eq_ignore_ascii_case(key)).map(|pair| pair.1)
}

fn show_thing(words: &[&str], on_one_line: bool) -> Result<()> {
    let (thing, which) = match words {
        [] => (None, None),
        [only] => only.split_once('=').map_or((Some(*only), None), |it| (Some(it.0), Some(it.1))),
        [thing, which] => (Some(*thing), Some(*which)),
        _ => return Err(usage("too many arguments for show; join names with commas".into())),
    };
    let hosts = || {
        let own = ["SLURM_JOB_NODELIST", "SLURM_NODELIST"]
            .into_iter()
            .find_map(|name| std::env::var(name).ok());
        let list =
            which.or(own.as_deref()).ok_or_else(|| usage("host list is empty; give one".into()))?;
        hostlist::expand(list).map_err(usage)
    };
    let (records, if_none) = match one_of(&THINGS, thing)? {
        "hostnames" => {
            return print_bytes(
                String::from_iter(hosts()?.iter().map(|it| format!("{it}\n"))).as_bytes(),
            );
        }
        "hostlist" => return print(&hostlist::fold(&hosts()?)),
        "hostlistsorted" => return print(&hostlist::fold_sorted(hosts()?)),
        "config" => return print_bytes(show::config().as_bytes()),
        "jobs" => {
            (with_client(async |client| show::jobs(client, which).await)?, "No jobs in the system")
        }
        "nodes" => (
            with_client(async |client| show::nodes(client, which).await)?,
            "No nodes in the system",
        ),
        _ => (with_client(async |client| show::partitions(client, which).await)?, ""),
    };
    let (between, end) = if on_one_line { (" ", "\n") } else { ("\n   ", "\n\n") };
    let text = |record: &show::Record| {
        Vec::from_iter(record.iter().map(|line| printable(line))).join(between) + end
    };
    if records.is_empty() {
        print(if_none)
    } else {
        print_bytes(String::from_iter(records.iter().map(text)).as_bytes())
    }
}

async fn change(client: &Client, verb: &str, JobId { job, task }: JobId) -> Result<()> {
    let jobs = || client.connection.jobs();
    if task.is_some() && verb != "requeue" {
        return Err(usage(format!("{verb} is for a whole array; name it as {job}")));
    } else if verb == "release" {
        client.retry(async || Ok(jobs().release_job(v1::ReleaseJobRequest { job }).await?)).await?;
    } else if verb.ends_with("hold") {
        client.retry(async || Ok(jobs().hold_job(v1::HoldJobRequest { job }).await?)).await?;
    }
    if verb.starts_with("requeue") {
        // A repeat could stop the new attempt too, so this is tried once.
        jobs().requeue_job(v1::RequeueJobRequest { job, task }).await?;
    }
    Ok(())
}

fn update(words: &[&str]) -> Result<()> {
    let (mut id, mut changes, mut shift) = (None, Map::new(), None);
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        let wrong = |why: String| usage(format!("{word:.100}: {why}"));
        let (name, mut sign) = (key.trim_end_matches(['+', '-']), key.chars().last());
        if name.eq_ignore_ascii_case("nodename") {
            return Err(wrong(
                "use `ranq node drain` or `ranq node resume` to change a node".into(),
            ));
        }
        match one_of(&KEYS, Some(name))? {
            "jobid" => id = Some(value.parse::<JobId>().map_err(wrong)?),
            "jobname" | "name" => _ = changes.insert("name".into(), json!(value)),
            "partition" => _ = changes.insert("pool".into(), json!(value)),
            "nice" => {
                let nice =
                    value.parse::<i32>().map_err(|_| wrong("write a whole number".into()))?;
                changes.insert("priority".into(), json!(-nice.clamp(-1000, 1000)));
            }
            "arraytaskthrottle" => {
                let most = units::whole::<u32>(value).map_err(wrong)?;
                changes.insert("parallel".into(), json!(if most == 0 { u32::MAX } else { most }));
            }
            _ => {
                let time = value.trim_start_matches(['+', '-']);
                sign = value.chars().next().filter(|_| time != value).or(sign);
                let limit = units::time_limit(time).map_err(wrong)?;
                let millis = limit.map_or(0, |limit| limit.millis() as i64);
                match sign {
                    Some('+') => shift = Some(millis),
                    Some('-') => shift = Some(-millis),
                    _ => _ = changes.insert("time_limit".into(), json!(limit)),
                }
            }
        }
    }
    let job = match id {
        Some(JobId { job, task: None }) => job,
        Some(JobId { job, .. }) => {
            return Err(usage(format!("update is for a whole array; name it as {job}")));
        }
        None => return Err(usage("only jobs can be updated; give JobId=ID".into())),
    };
    with_client(async |client| {
        if let Some(shift) = shift {
            let limit = client
                .job(job)
                .await?
                .time_limit_ms
                .and_then(|limit| limit.checked_add_signed(shift));
            let limit = limit
                .ok_or_else(|| usage("the job has no time limit to change by that much".into()))?;
            changes.insert("time_limit".into(), json!(Duration::from_millis(limit)));
        }
        let request = v1::UpdateJobRequest { job, changes: json!(changes).to_string() };
        client
            .retry(async || Ok(client.connection.jobs().update_job(request.clone()).await?))
            .await
            .map(drop)
    })
}
