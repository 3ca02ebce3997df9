//! A script and its options, as a job.

use super::{
    Variables, dependency,
    getopt::Options,
    header, hostlist, image_of,
    options::{from_variables, notice_of_ignored, overlay},
    request, units,
};
use crate::{
    Command, Count, Document, Duration, FileError, Job, Launch, Priority, SignalTarget, Slurm,
    check_name,
    foreign::{Notes, Translated},
};
use serde::de::IgnoredAny;
use std::collections::BTreeMap;

/// Slurm's `KillWait`.
const GRACE: Duration = Duration::from_secs(30);

/// The options that a script finds again as variables, as they were written.
const AS_VARIABLES: [(&str, &str); 11] = [
    ("account", "SLURM_JOB_ACCOUNT"),
    ("comment", "SLURM_JOB_COMMENT"),
    ("cpus-per-gpu", "SLURM_CPUS_PER_GPU"),
    ("cpus-per-task", "SLURM_CPUS_PER_TASK"),
    ("dependency", "SLURM_JOB_DEPENDENCY"),
    ("distribution", "SLURM_DISTRIBUTION"),
    ("gpu-bind", "SLURM_GPU_BIND"),
    ("gpus", "SLURM_GPUS"),
    ("gpus-per-node", "SLURM_GPUS_PER_NODE"),
    ("ntasks-per-node", "SLURM_NTASKS_PER_NODE"),
    ("qos", "SLURM_JOB_QOS"),
];

/// What `sbatch` is given.
pub struct Script<'a> {
    pub document: &'a Document,
    pub arguments: &'a [String],
    /// From the command line.
    pub options: Options,
    /// The submitter's, of which `SBATCH_*` are options too.
    pub variables: &'a Variables,
}

/// A job file may start with `#!` too, to be run by its name.
pub fn is_script(document: &Document) -> bool {
    let first_line = document.text.lines().next().unwrap_or_default();
    let is_job_file = || {
        [".yaml", ".yml", ".json"].iter().any(|ending| document.name.ends_with(ending))
            || first_line.split([' ', '/', '!']).any(|word| word == "ranq")
            || document.parse::<Job>().is_ok_and(|job| job != Job::default())
            || document.parse::<Vec<BTreeMap<String, IgnoredAny>>>().is_ok_and(|it| !it.is_empty())
    };
    // Without its `#!` it is refused, but as a script, and so for the right reason.
    let has_options = || document.text.lines().any(|line| line.starts_with("#SBATCH"));
    (first_line.starts_with("#!") || has_options()) && !is_job_file()
}

/// Returns all the options that count, too.
pub fn read_script(script: Script<'_>) -> Result<(Translated<Job>, Options), FileError> {
    let Document { name, text } = script.document;
    let mut given = from_variables(script.variables);
    overlay(&mut given, script.options);
    let header::Header { mut options, mut warnings } = header::read(text, given.has("ignore-pbs"))
        .map_err(|(line, why)| FileError(format!("{name}:{line}: {why}")))?;
    overlay(&mut options, given);
    warnings.extend(notice_of_ignored(&options));
    let words = ["ranq-slurm".into(), "batch".into()].into_iter();
    let mut job = Job {
        name: options.get("job-name").or(name.rsplit('/').next()).map(String::from),
        launch: Launch::Leader,
        command: Command::Argv(words.chain(script.arguments.iter().cloned()).collect()),
        grace: GRACE,
        ..Job::default()
    };
    let mut slurm = Slurm { script: text.clone(), ..Slurm::default() };
    let mut read = || {
        read_place(&options, &mut job, &mut slurm, &mut warnings)?;
        read_size(&options, &mut job, &mut slurm, &mut warnings)?;
        read_timing(&options, &mut job, &mut slurm)?;
        read_surroundings(&options, &mut job, &mut slurm)?;
        job.slurm = Some(std::mem::take(&mut slurm));
        job.check().map_err(|invalid| format!("as a job, its {invalid}"))
    };
    read().map_err(|why| FileError(format!("{name}: {why}")))?;
    Ok((Translated { spec: job, notes: Notes { warnings, ..Notes::default() } }, options))
}

fn read_place(
    options: &Options,
    job: &mut Job,
    slurm: &mut Slurm,
    warnings: &mut Vec<String>,
) -> Result<(), String> {
    let pools = options.read("partition", |list| {
        let names = list.split(',').filter(|name| !name.is_empty());
        names
            .map(|name| check_name("pool", name).map(|()| name.to_owned()))
            .collect::<Result<Vec<_>, _>>()
    })?;
    if let Some((first, others)) = pools.unwrap_or_default().split_first() {
        (job.pool, slurm.other_pools) = (first.clone(), others.to_vec());
    }
    let nodes = |list: &str| match list.contains('/') {
        true => Err("a file of nodes is not supported; give their names".into()),
        false => hostlist::expand(list)
            .map(|names| itertools::Itertools::unique(names.into_iter()).collect()),
    };
    job.on_nodes = options.read("nodelist", nodes)?.unwrap_or_default();
    job.not_on_nodes = options.read("exclude", nodes)?.unwrap_or_default();
    slurm.constraint = options.read("constraint", |text| match text.contains(['[', '(', '*']) {
        true => Err("brackets and counts are not supported; join features with & or |".into()),
        false => Ok(text.into()),
    })?;
    let is_whole = options.read("exclusive", |kind| match kind {
        "" | "exclusive" => Ok(true),
        "user" | "mcs" | "topo" => Ok(false),
        _ => Err("give it no value, or `user`".into()),
    })?;
    if is_whole == Some(false) {
        warnings.push(
            "--exclusive with a value has no effect in ranq; without one it takes whole nodes"
                .into(),
        );
    }
    job.exclusive = is_whole == Some(true);
    slurm.whole_nodes = job.exclusive;
    Ok(())
}

fn read_size(
    options: &Options,
    job: &mut Job,
    slurm: &mut Slurm,
    warnings: &mut Vec<String>,
) -> Result<(), String> {
    let request = request::read(options, job, warnings)?;
    let nodes = if let Count::Exactly(nodes) = job.nodes { nodes } else { 1 };
    let mebibytes = |size: Option<crate::Size>| size.map(|size| size.0 >> 20);
    let numbers = [
        ("SLURM_NTASKS", request.task_count(nodes).map(u64::from)),
        ("SLURM_GPUS_PER_TASK", request.gpus_per_task.map(u64::from)),
        ("SLURM_MEM_PER_NODE", options.has("mem").then(|| mebibytes(job.memory).unwrap_or(0))),
        ("SLURM_MEM_PER_CPU", mebibytes(request.memory_per_cpu)),
        ("SLURM_MEM_PER_GPU", mebibytes(request.memory_per_gpu)),
        ("SLURM_OVERCOMMIT", request.overcommit.then_some(1)),
    ];
    slurm.variables.extend(
        numbers.iter().flat_map(|(name, it)| Some((name.to_string(), it.as_ref()?.to_string()))),
    );
    slurm.request = request.is_open(job).then_some(request);
    Ok(())
}

fn read_timing(options: &Options, job: &mut Job, slurm: &mut Slurm) -> Result<(), String> {
    job.time_limit = options.read("time", units::time_limit)?.flatten();
    slurm.unlimited_time = options.has("time") && job.time_limit.is_none();
    job.array = options.read("array", units::array)?;
    job.hold = options.has("hold");
    let last = options.iter().rfind(|(name, _)| ["requeue", "no-requeue"].contains(name));
    job.requeue = last.is_none_or(|(name, _)| name == "requeue");
    options.read("dependency", |text| dependency::apply(text, job))?;
    options.read("signal", |text| read_signal(text, job))?;
    options.read("begin", |when| match when {
        "now" | "now+0" => Ok(()),
        _ => {
            Err("a later start is not supported; submit with --hold, and release the job then"
                .into())
        }
    })?;
    let nice = options.read("nice", |text| match text {
        "" => Ok(100),
        _ => text.parse::<i32>().map_err(|_| "write a whole number".into()),
    })?;
    job.priority = Priority(-nice.unwrap_or(0).clamp(-1000, 1000));
    Ok(())
}

/// `[{R|B}:]SIGNAL[@SECONDS]`.
fn read_signal(text: &str, job: &mut Job) -> Result<(), String> {
    let (flags, rest) = text.split_once(':').unwrap_or(("", text));
    let (name, seconds) = rest.split_once('@').unwrap_or((rest, "60"));
    let seconds =
        units::whole::<u16>(seconds).ok().filter(|_| flags.chars().all(|c| "BRbr".contains(c)));
    let seconds =
        seconds.ok_or("write it like USR1@60 or B:USR1@60, with at most 65535 seconds")?;
    // It is kept without --time too, since the pool may give the job a limit.
    job.early_signal = Some(name.parse()?);
    job.early_by = Some(Duration::from_secs(seconds.into()));
    job.early_to =
        Some(if flags.contains(['B', 'b']) { SignalTarget::Command } else { SignalTarget::Steps });
    Ok(())
}

fn read_surroundings(options: &Options, job: &mut Job, slurm: &mut Slurm) -> Result<(), String> {
    let text = |name| options.get(name).map(String::from);
    (slurm.output, slurm.error, slurm.input) = (text("output"), text("error"), text("input"));
    slurm.chdir = text("chdir");
    slurm.append = options.read("open-mode", units::appends)?.unwrap_or(false);
    for (name, value) in options.read("export", units::exports)?.unwrap_or_default() {
        job.env.extend(value.map(|value| (name.clone(), value)));
        slurm.export.push(name);
    }
    if slurm.export == ["ALL"] {
        slurm.export.clear();
    }
    options.read("distribution", super::layout::is_cyclic)?;
    job.image = options.read("container-image", image_of)?;
    slurm.container_image = text("container-image");
    options.read("container-mounts", super::Bind::list)?;
    slurm.container_mounts = options
        .get("container-mounts")
        .into_iter()
        .flat_map(|it| it.split(','))
        .map(String::from)
        .collect();
    let workdir = options
        .get("container-workdir")
        .map(|folder| ("PYXIS_CONTAINER_WORKDIR".into(), folder.into()));
    slurm.variables.extend(
        AS_VARIABLES
            .iter()
            .flat_map(|(option, name)| Some((name.to_string(), text(option)?)))
            .chain(workdir),
    );
    Ok(())
}
