//! The records of `scontrol show`. Each is a list of lines with `Key=Value` pairs.

use super::{MIN_JOB_AGE_SECONDS, Selection, date, entry::Entry, ids_in, now, sinfo};
use crate::{
    Client,
    slurm::{VERSION, usage},
};
use anyhow::Result;
use ranq_proto::v1::Node;
use ranq_spec::{
    DEFAULT_POOL,
    foreign::slurm::{hostlist, units},
};

pub type Record = Vec<String>;

pub async fn jobs(client: &Client, ids: Option<&str>) -> Result<Vec<Record>> {
    let since = Some(now() - MIN_JOB_AGE_SECONDS);
    let selection = Selection {
        ids: ids_in(ids).map_err(usage)?,
        since,
        needs_spec: true,
        ..Selection::default()
    };
    let (entries, _) = selection.entries(client).await?;
    if entries.is_empty() && ids.is_some() {
        return Err(usage("Invalid job id specified".into()));
    }
    Ok(entries.iter().map(job).collect())
}

fn job(entry: &Entry) -> Record {
    // `Key=field` takes the field of `squeue`'s name, and a bare `Key` that of its own.
    let line = |keys: &str| {
        let pair = |key: &str| {
            let (key, field) = key.split_once('=').unwrap_or((key, key));
            let absent = if key.ends_with("Time") { "Unknown" } else { "(null)" };
            format!("{key}={}", entry.get(field).unwrap_or(absent.into()))
        };
        Vec::from_iter(keys.split(' ').map(pair)).join(" ")
    };
    let mut first = line("JobId=JobID");
    if entry.job.tasks.is_some() {
        first += &format!(" {}", line("ArrayJobId=ArrayJobID ArrayTaskId=ArrayTaskID"));
        let throttle = entry.spec.as_ref().and_then(|spec| spec.most_at_once());
        first.extend(throttle.map(|most| format!(" ArrayTaskThrottle={most}")));
    }
    let limit = entry.limit().map_or("UNLIMITED".into(), units::clock);
    let mut record = vec![
        format!("{first} {}", line("JobName=Name")),
        line("UserId=UserName"),
        line("Priority=PriorityLong Account QOS"),
        line("JobState=State Reason Dependency"),
        format!(
            "{} BatchFlag=1 {}",
            line("Requeue Restarts=RestartCnt"),
            line("ExitCode=exit_code")
        ),
        format!("RunTime={} TimeLimit={limit}", units::clock(entry.elapsed())),
    ];
    let rest = "SubmitTime,StartTime EndTime,Partition,ReqNodeList=ReqNodes ExcNodeList=ExcNodes,NodeList,BatchHost,\
        NumNodes NumCPUs NumTasks CPUs/Task=cpus-per-task,TRES=tres-alloc,MinMemoryNode=MinMemory,Command,WorkDir,\
        Comment,StdErr,StdIn,StdOut,TresPerNode=tres-per-node";
    let is_optional = |line: &str| {
        ["BatchHost=", "Comment=", "TresPerNode="].iter().any(|key| line.starts_with(key))
    };
    record.extend(
        rest.split(',').map(line).filter(|line| !(is_optional(line) && line.ends_with("=(null)"))),
    );
    record
}

pub async fn nodes(client: &Client, list: Option<&str>) -> Result<Vec<Record>> {
    let mut nodes = client.nodes("").await?;
    sinfo::sort(&mut nodes);
    let Some(list) = list else { return Ok(nodes.iter().map(node).collect()) };
    let find = |name: &String| {
        nodes
            .iter()
            .find(|node| node.name == *name)
            .map(node)
            .ok_or_else(|| usage(format!("Node {name} not found")))
    };
    hostlist::expand(list).map_err(usage)?.iter().map(find).collect()
}

fn node(node: &Node) -> Record {
    let get = |name| sinfo::cell(name, &node.pool, &[node]);
    let mut record = vec![
        format!("NodeName={}", node.name),
        format!("CPUAlloc={} CPUEfctv={1} CPUTot={1}", node.cpus_used, get("CPUs")),
        format!("AvailableFeatures={}", get("Features")),
        format!("ActiveFeatures={}", get("Features")),
        format!("Gres={}", get("Gres")),
        format!("NodeAddr={} NodeHostName={} Version={VERSION}", node.address, node.name),
        format!(
            "RealMemory={} AllocMem={} Sockets={}",
            get("Memory"),
            node.memory_used_bytes >> 20,
            get("Sockets")
        ),
        format!("State={}", sinfo::state(node).0.to_uppercase()),
        format!("Partitions={}", node.pool),
    ];
    record.extend(
        Some(get("Reason"))
            .filter(|reason| reason != "none")
            .map(|reason| format!("Reason={reason}")),
    );
    record
}

pub async fn partitions(client: &Client, name: Option<&str>) -> Result<Vec<Record>> {
    let (mut pools, mut nodes) = (client.pools().await?, client.nodes("").await?);
    pools.retain(|pool| name.is_none_or(|name| pool.name == name));
    if let Some(name) = name.filter(|_| pools.is_empty()) {
        return Err(usage(format!("Partition {name} not found")));
    }
    sinfo::sort(&mut nodes);
    let record = |pool: &ranq_proto::v1::Pool| {
        let name = &*pool.name;
        let time = |millis: Option<u64>, unset: &str| {
            millis.map_or(unset.into(), |millis| units::clock(millis.div_ceil(1000)))
        };
        let users = if pool.is_restricted { pool.users.join(",") } else { "ALL".into() };
        let nodes = Vec::from_iter(nodes.iter().filter(|node| node.pool == name));
        let cpus: u64 =
            nodes.iter().flat_map(|node| &node.hardware).map(|it| u64::from(it.cpus)).sum();
        vec![
            format!("PartitionName={name}"),
            format!(
                "AllowAccounts={users} Default={}",
                if name == DEFAULT_POOL { "YES" } else { "NO" }
            ),
            format!(
                "DefaultTime={} MaxNodes=UNLIMITED MaxTime={}",
                time(pool.default_time_limit_ms, "NONE"),
                time(pool.max_time_limit_ms, "UNLIMITED")
            ),
            format!("Nodes={}", sinfo::cell("NodeList", name, &nodes)),
            format!("State=UP TotalCPUs={cpus} TotalNodes={}", nodes.len()),
        ]
        .into_iter()
        .chain(pool.default_memory_bytes.map(|bytes| format!("DefMemPerCPU={}", bytes >> 20)))
        .collect()
    };
    Ok(pools.iter().map(record).collect())
}

pub fn config() -> String {
    let settings = [
        ("AccountingStorageEnforce", "none".into()),
        ("ClusterName", "ranq".into()),
        ("JobRequeue", "1".into()),
        ("KillWait", "30 sec".into()),
        ("MaxArraySize", (units::MAX_ARRAY_INDEX + 1).to_string()),
        ("MinJobAge", format!("{MIN_JOB_AGE_SECONDS} sec")),
        ("MpiDefault", "pmix".into()),
        ("SLURM_VERSION", VERSION.into()),
    ];
    let lines = settings.map(|(name, value)| format!("{name:23} = {value}\n"));
    format!("Configuration data as of {}\n{}", date(now()), lines.concat())
}
