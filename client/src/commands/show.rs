use super::tasks::{metric, pairs};
use crate::{
    Client,
    terminal::{
        Format, duration, elapsed, percent, print, print_facts, print_json, print_table, size, time,
    },
};
use anyhow::Result;
use ranq_proto::{
    count, printable,
    v1::{Attempt, EndCause, Fault, IdleGpu, Job, PhaseTime, Rank, ResourceSummary},
    word,
};
use ranq_spec::Count;

pub async fn show(client: &Client, id: u64, task: Option<u32>, format: Format) -> Result<()> {
    let job = client.job_or_task(id, task).await?;
    if format.json {
        return print_json(&job);
    }
    print_facts(facts(&job, task))?;
    if let Some(first) = job.failures.first() {
        print("")?;
        super::tasks::print_tasks(&job.failures, None)?;
        print(&format!(
            "\n`ranq tasks {id} --failed` lists all that failed, and `ranq show {id} --task {}` tells of one.",
            first.index
        ))?;
    }
    if let Some(cause) = job.cause.as_ref().filter(|cause| !cause.last_lines.is_empty()) {
        let whose = cause.rank.map_or(String::new(), |rank| format!(" of rank {rank}"));
        print(&format!("\nLast lines of stderr{whose} on {}:", cause.node))?;
        cause
            .last_lines
            .iter()
            .try_for_each(|line| print(&format!("  {}", printable(&line.replace('\t', "    ")))))?;
    }
    if let Some(latest) = job.attempts.last().filter(|attempt| attempt.ranks.len() > 1) {
        print("")?;
        let alike =
            |a: &Rank, b: &Rank| (&a.node, a.state, a.exit_code) == (&b.node, b.state, b.exit_code);
        print_table("RANK NODE STATE EXIT", latest.ranks.chunk_by(alike).map(ranks_row))?;
    }
    if job.attempts.len() > 1 {
        print("")?;
        print_table(
            "ATTEMPT STATE NODES STARTED TIME REASON",
            job.attempts.iter().map(attempt_row),
        )?;
    }
    Ok(())
}

fn facts(job: &Job, task: Option<u32>) -> Vec<(&'static str, String)> {
    let spec: Option<ranq_spec::Job> = serde_json::from_str(&job.spec).ok();
    let fault = job.cause.as_ref().map(|cause| match cause.fault() {
        Fault::Node => "a node's",
        Fault::Job => "the job's",
        Fault::Unspecified => "not known until all of its nodes are heard from",
    });
    let outputs = job.outputs.filter(|outputs| outputs.files > 0).map(|outputs| {
        format!(
            "{}, {}; `ranq get {}{}` fetches them",
            count(outputs.files, "file"),
            size(outputs.bytes),
            job.id,
            task.map(|task| format!(" --task {task}")).unwrap_or_default()
        )
    });
    let save_point = job.save_point.as_ref().map(|point| {
        let (age, files) = (elapsed(point.taken_at, None), count(point.files, "file"));
        format!("{age} ago, in attempt {}: {files}, {}", point.attempt, size(point.bytes))
    });
    let mut facts = vec![
        ("job", job.id.to_string()),
        ("task", task.map(|task| task.to_string()).unwrap_or_default()),
        ("name", job.name.clone()),
        ("state", word(job.state())),
        ("reason", job.reason.clone()),
        ("tasks", job.tasks.map(|tasks| format!("{}: {tasks}", tasks.total)).unwrap_or_default()),
        (
            "priority",
            Some(job.priority)
                .filter(|priority| *priority != 0)
                .map(|priority| priority.to_string())
                .unwrap_or_default(),
        ),
        ("fault", fault.unwrap_or_default().into()),
        ("exit code", job.exit_code.map(|code| code.to_string()).unwrap_or_default()),
        ("user", job.user.clone()),
        ("pool", job.pool.clone()),
        ("asked for", spec.as_ref().map(request).unwrap_or_default()),
        ("nodes", job.attempts.last().map(node_list).unwrap_or_default()),
        ("gpus", gpus(job)),
        ("variables", pairs(&job.variables)),
        ("metrics", pairs(job.metrics.iter().map(|(name, value)| (name, metric(*value))))),
        ("inputs", spec.as_ref().map(|spec| pairs(&spec.inputs)).unwrap_or_default()),
    ];
    facts.extend(spec.as_ref().and_then(|spec| Some(("image", spec.image.as_ref()?.to_string()))));
    let command = spec.map(|spec| spec.command.to_string()).unwrap_or_default();
    facts.extend(
        command
            .lines()
            .enumerate()
            .map(|(at, line)| (if at == 0 { "command" } else { "" }, line.to_owned())),
    );
    facts.extend([
        ("submitted", time(job.submitted_at)),
        ("started", time(job.started_at)),
        ("time", elapsed(job.started_at, job.ended_at)),
        ("time left", time_left(job).unwrap_or_default()),
        ("phases", job.attempts.last().map(phases).unwrap_or_default()),
    ]);
    let resources = job.attempts.last().and_then(|attempt| attempt.resources.as_ref());
    facts.extend(resources.into_iter().flat_map(|it| resource_facts(it, job.state().has_ended())));
    facts.extend([
        ("save point", save_point.unwrap_or_default()),
        ("outputs", outputs.unwrap_or_default()),
        ("output folder", job.output_folder.clone().unwrap_or_default()),
    ]);
    facts.extend(job.warnings.iter().map(|warning| ("warning", warning.clone())));
    facts.extend(super::jobs::earlier_work(job).map(|(_, warning)| ("warning", warning)));
    facts
}

/// Such as "2 nodes, each with 8 H100 GPUs and 64GiB of memory, for up to 12h".
fn request(spec: &ranq_spec::Job) -> String {
    let counted = |wanted, noun: &str| match wanted {
        Count::Exactly(number) => count(number, noun),
        Count::All => format!("all {noun}s"),
    };
    let gpu = spec.gpu_model.as_ref().map_or("GPU".into(), |model| format!("{model} GPU"));
    let parts = [
        (spec.gpus != Count::Exactly(0)).then(|| counted(spec.gpus, &gpu)),
        spec.cpus.map(|cpus| count(cpus, "CPU")),
        (spec.memory.map(|memory| format!("{memory} of memory")))
            .or(spec.memory_per_cpu.map(|memory| format!("{memory} of memory per CPU"))),
    ];
    let parts = Vec::from_iter(parts.into_iter().flatten()).join(" and ");
    let with = match spec.nodes {
        _ if parts.is_empty() => "",
        Count::Exactly(1) => " with ",
        _ => ", each with ",
    };
    let nodes = counted(spec.nodes, if spec.exclusive { "whole node" } else { "node" });
    let time = spec.time_limit.map(|limit| format!(", for up to {limit}")).unwrap_or_default();
    format!("{nodes}{with}{parts}{time}")
}

/// `--json` has each one's UUID.
fn gpus(job: &Job) -> String {
    let nodes = job.attempts.last().map_or(&[][..], |attempt| &attempt.gpus);
    match (job.gpus, nodes) {
        (0, _) => String::new(),
        (..=2, [only]) => format!("{}: {}", job.gpus, only.uuids.join(" ")),
        (all, []) => format!("{all}, held by its running tasks"),
        (all, nodes) => format!("{all}, on {}", count(nodes.len(), "node")),
    }
}

fn time_left(job: &Job) -> Option<String> {
    let now = Some(std::time::SystemTime::now().into());
    Some(format!("{}, until {}", elapsed(now, Some(job.time_limit_at?)), time(job.time_limit_at)))
}

fn phases(attempt: &Attempt) -> String {
    let describe = |phase: &PhaseTime| {
        let so_far = || format!("{} so far", elapsed(phase.started_at, None));
        format!("{} {}", word(phase.phase()), phase.duration_ms.map_or_else(so_far, duration))
    };
    attempt.phases.iter().map(describe).collect::<Vec<_>>().join(", ")
}

fn resource_facts(used: &ResourceSummary, has_ended: bool) -> [(&'static str, String); 5] {
    let idle = (used.idle_gpu_count > 0).then(|| {
        let how = if has_ended { "sat idle" } else { "idle so far" };
        format!("{} {how}: {}", count(used.idle_gpu_count, "GPU"), idle_list(used))
    });
    [
        ("peak memory", used.peak_memory_bytes.map(size)),
        ("mean cpu use", used.mean_cpus.map(|cpus| format!("{cpus:.1} CPUs"))),
        ("mean gpu use", used.mean_gpu_utilization_ratio.map(percent)),
        ("peak gpu memory", used.peak_gpu_memory_bytes.map(size)),
        ("idle gpus", idle),
    ]
    .map(|(label, text)| (label, text.unwrap_or_default()))
}

fn idle_list(used: &ResourceSummary) -> String {
    let named = &used.idle_gpus[..used.idle_gpus.len().min(4)];
    let place = |gpu: &IdleGpu| format!("{} on {}", gpu.uuid, gpu.node);
    let list = named.iter().map(place).collect::<Vec<_>>().join(", ");
    match (used.idle_gpu_count as usize).saturating_sub(named.len()) {
        0 => list,
        more => format!("{list} and {more} more"),
    }
}

fn node_list(attempt: &Attempt) -> String {
    match attempt.nodes.split_at_checked(8) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(" "), rest.len()),
        _ => attempt.nodes.join(" "),
    }
}

/// For a run of ranks that fared alike.
fn ranks_row(ranks: &[Rank]) -> Vec<String> {
    let (first, last) = (&ranks[0], &ranks[ranks.len() - 1]);
    let numbers = if ranks.len() == 1 {
        first.rank.to_string()
    } else {
        format!("{}-{}", first.rank, last.rank)
    };
    let exit = first
        .signal
        .map(|signal| format!("signal {signal}"))
        .or(first.exit_code.map(|code| code.to_string()));
    vec![
        numbers,
        first.node.clone(),
        word(first.state()).replace('_', " "),
        exit.unwrap_or_default(),
    ]
}

fn attempt_row(attempt: &Attempt) -> Vec<String> {
    vec![
        attempt.number.to_string(),
        if attempt.end_cause() == EndCause::Requeued {
            "requeued".into()
        } else {
            word(attempt.state())
        },
        node_list(attempt),
        time(attempt.started_at),
        elapsed(attempt.started_at, attempt.ended_at),
        attempt.reason.clone(),
    ]
}
