//! `srun` within a job: it becomes `ranq-step`, which starts `ranq slurm task` for each task.

use super::{Inside, command, number, open_input, open_output};
use crate::slurm::{environment::PRELOAD, tell, usage};
use anyhow::{Context, Result};
use ranq_spec::foreign::slurm::{
    Bind, JobId,
    getopt::Options,
    hostlist, image_of,
    layout::{Layout, is_cyclic, lay_out},
    options::notice_of_ignored,
    pattern, units,
};
use std::{env, ffi::OsString, os::unix::process::CommandExt, path::Path, process::Command};

/// The variables from which a step inherits options. The later one wins.
const INHERITED: [(&str, &str); 18] = [
    ("SLURM_NPROCS", "ntasks"),
    ("SLURM_NTASKS", "ntasks"),
    ("SLURM_NNODES", "nodes"),
    ("SLURM_JOB_NUM_NODES", "nodes"),
    ("SLURM_NTASKS_PER_NODE", "ntasks-per-node"),
    ("SLURM_CPUS_PER_TASK", "cpus-per-task"),
    ("SRUN_CPUS_PER_TASK", "cpus-per-task"),
    ("SLURM_GPUS_PER_TASK", "gpus-per-task"),
    ("SLURM_GPU_BIND", "gpu-bind"),
    ("SLURM_DISTRIBUTION", "distribution"),
    ("SLURM_OVERCOMMIT", "overcommit"),
    ("SLURM_EXPORT_ENV", "export"),
    ("SRUN_EXPORT_ENV", "export"),
    ("SLURM_MPI_TYPE", "mpi"),
    ("SLURM_KILL_BAD_EXIT", "kill-on-bad-exit"),
    ("SLURM_LABELIO", "label"),
    ("SLURM_OVERLAP", "overlap"),
    ("SLURM_EXACT", "exact"),
];

/// What tasks keep when `--export` leaves `ALL` out.
const ALWAYS_EXPORTED: [&str; 5] = ["PATH", "HOME", "USER", "LOGNAME", "TMPDIR"];

pub fn run(job: &Inside, own: &Options, program: &[OsString]) -> Result<u8> {
    let mut all = Options::default();
    for (variable, option) in INHERITED {
        env::var(variable)
            .into_iter()
            .filter(|it| !it.is_empty())
            .for_each(|value| all.set(option, value));
    }
    all.extend(own.clone());
    // Open MPI 5 starts its daemons so. They take no CPUs of their own.
    if own.has("external-launcher") {
        ["overlap", "overcommit"].into_iter().for_each(|option| all.set(option, String::new()));
    }
    check_job(job, own)?;
    check_container(job, own).map_err(usage)?;
    let layout = lay_out(&job.nodes, own, &all)
        .map_err(|why| usage(format!("Unable to create step: {why}")))?;
    if !own.has("quiet") {
        let warnings = layout.warnings.iter().cloned().chain(notice_of_ignored(own));
        warnings.for_each(|warning| tell("srun", &format!("Warning: {warning}")));
    }
    let mut step = command(job.dir.join("bin/ranq-step"));
    step.args(flags(job, &layout, own, &all, program).map_err(usage)?);
    step.args(resource_flags(job, &layout, own, &all).map_err(usage)?);
    export(&all, &mut step).map_err(usage)?;
    describe_step(job, &layout, own, &mut step)?;
    for folder in [own.get("chdir"), own.get("container-workdir")].into_iter().flatten() {
        env::set_current_dir(folder).with_context(|| format!("cannot enter {folder}"))?;
        step.env("PWD", env::current_dir()?);
    }
    let files = redirect(job, own, &mut step)?;
    step.arg("--")
        .arg(job.dir.join("bin/ranq-slurm"))
        .arg("task")
        .args(files)
        .arg("--")
        .args(program);
    Err(step.exec()).context("cannot start the step")
}

fn check_job(job: &Inside, options: &Options) -> Result<()> {
    let (id, given) = (job.id()?, options.read("jobid", str::parse::<JobId>).map_err(usage)?);
    if let Some(other) = given.filter(|other| *other != id) {
        return Err(usage(format!(
            "--jobid={other} is another job; a step starts only in its own, {id}"
        )));
    } else if options.has("pty") {
        return Err(usage(format!(
            "--pty is not supported within a job; use `ranq exec {}`",
            id.job
        )));
    }
    Ok(())
}

/// The job's container was made before the script started, so a step can only agree with it.
fn check_container(job: &Inside, options: &Options) -> Result<(), String> {
    options.read("container-image", |name| match job.variable("SLURM_CONTAINER_IMAGE") {
        None => {
            Err("the job has no container; give the image to sbatch as --container-image".into())
        }
        Some(_) if job.slurm.container_image.as_deref() == Some(name) => Ok(()),
        Some(image) if image_of(name).is_ok_and(|it| it.to_string() == image) => Ok(()),
        // ranq cannot run a squashfs file, so the image that the user has named is meant.
        Some(image) if name.ends_with(".sqsh") => {
            tell("srun", &format!("Warning: the job's image, {image}, stands in for {name}"));
            Ok(())
        }
        Some(image) => Err(format!("all steps of a job share one image, which is {image}")),
    })?;
    options.read("container-mounts", |list| {
        let made = Bind::list(&job.slurm.container_mounts.join(","))?;
        let is_there = |bind: &Bind| {
            let is_itself = Path::new(&bind.source).canonicalize().ok() == Path::new(&bind.target).canonicalize().ok();
            Path::new(&bind.target).exists() && (is_itself || made.contains(bind))
        };
        match Bind::list(list)?.iter().find(|bind| !is_there(bind)) {
            Some(Bind { source, target, .. }) => Err(format!(
                "the job does not have {source} at {target}; give that mount to sbatch as --container-mounts"
            )),
            None => Ok(()),
        }
    })?;
    Ok(())
}

fn flags(
    job: &Inside,
    layout: &Layout,
    own: &Options,
    all: &Options,
    program: &[OsString],
) -> Result<Vec<String>, String> {
    let places = layout.tasks.iter().map(|&(at, tasks)| format!("{}:{tasks}", job.nodes[at].name));
    let program = program
        .first()
        .and_then(|it| Path::new(it).file_name())
        .unwrap_or_default()
        .to_string_lossy();
    let mut flags = vec![
        format!("--layout={}", Vec::from_iter(places).join(",")),
        format!("--name={}", own.get("job-name").unwrap_or(&program)),
    ];
    let is_on = |name| all.get(name).is_some_and(|value| value != "0");
    let switches = [
        (all.read("distribution", is_cyclic)? == Some(true), "--cyclic"),
        (is_on("label"), "--label"),
        (is_on("kill-on-bad-exit"), "--kill-on-failure"),
        (all.read("mpi", has_no_pmi)? == Some(true), "--mpi=none"),
    ];
    flags.extend(switches.iter().filter(|switch| switch.0).map(|switch| switch.1.into()));
    let wait = own.read("wait", units::whole::<u32>)?.filter(|&seconds| seconds > 0);
    flags.extend(wait.map(|seconds| format!("--wait={seconds}")));
    let limit = own.read("time", units::time_limit)?.flatten();
    flags.extend(limit.map(|limit| format!("--time-limit={}", limit.millis() / 1000)));
    Ok(flags)
}

fn has_no_pmi(kind: &str) -> Result<bool, String> {
    match kind {
        "none" => Ok(true),
        _ if kind == "pmi2" || kind.starts_with("pmix") => Ok(false),
        _ => Err("write pmix, pmi2 or none".into()),
    }
}

fn resource_flags(
    job: &Inside,
    layout: &Layout,
    own: &Options,
    all: &Options,
) -> Result<Vec<String>, String> {
    let gpus = |options: &Options, name| {
        Ok::<_, String>(options.read(name, units::gpus)?.map(|it| it.count))
    };
    let most_tasks = layout.tasks.iter().map(|it| it.1).max().unwrap_or(1);
    let held = layout.tasks.iter().map(|it| job.nodes[it.0].gpus).min().unwrap_or(0);
    let asked = (gpus(own, "gpus-per-node")?)
        .max(own.read("gres", units::gres)?.and_then(|gres| gres.0).map(|it| it.count))
        .max(gpus(own, "gpus")?.map(|all| all.div_ceil(layout.tasks.len() as u32)))
        .max(gpus(own, "gpus-per-task")?.map(|each| each.saturating_mul(most_tasks)));
    if let Some(asked) = asked.filter(|&asked| asked > held) {
        return Err(format!(
            "the step needs {} on a node, but the job has {held}; ask sbatch for more",
            ranq_proto::count(asked, "GPU")
        ));
    }
    let per_task = gpus(all, "gpus-per-task")?
        .filter(|each| (1..=held).contains(&each.saturating_mul(most_tasks)));
    let mut flags = Vec::from_iter(
        per_task
            .filter(|_| all.get("gpu-bind") != Some("none"))
            .map(|each| format!("--gpus-per-task={each}")),
    );
    let is_exact = all.has("exact")
        || own.has("exclusive")
        || own.has("cpus-per-task")
        || asked.is_some_and(|it| it < held);
    let each = all.read("cpus-per-task", units::positive)?.unwrap_or(1);
    let fits =
        layout.tasks.iter().all(|&(at, tasks)| tasks.saturating_mul(each) <= job.nodes[at].cpus);
    // A step within a step would wait for its parent for ever.
    if all.has("overlap") || env::var_os("RANQ_STEP").is_some() {
        flags.push("--share=overlap".into());
    } else if is_exact && fits {
        flags.extend(["--share=exact".into(), format!("--cpus-per-task={each}")]);
        let taken = asked.or(per_task.map(|each| each * most_tasks));
        flags.extend(taken.map(|gpus| format!("--gpus-per-node={gpus}")));
    } else {
        flags.push("--share=whole".into());
    }
    Ok(flags)
}

fn export(options: &Options, step: &mut Command) -> Result<(), String> {
    let Some(items) = options.read("export", units::exports)?.filter(|it| !it.is_empty()) else {
        return Ok(());
    };
    let is_named = |name: &str| items.iter().any(|item| item.0 == name);
    if !is_named("ALL") {
        let is_kept = |name: &str| {
            name.starts_with("SLURM")
                || name.starts_with("RANQ_")
                || ALWAYS_EXPORTED.contains(&name)
                || is_named(name)
        };
        let names = env::vars_os()
            .map(|(name, _)| if name == PRELOAD { "LD_PRELOAD".into() } else { name });
        names
            .filter(|name| !name.to_str().is_some_and(is_kept))
            .for_each(|name| _ = step.env_remove(name));
    }
    // Unlike for sbatch, beside ALL a variable that is set already keeps its value.
    let given = items.iter().filter(|item| !is_named("ALL") || env::var_os(&item.0).is_none());
    step.envs(given.flat_map(|(name, value)| Some((name, value.as_ref()?))));
    Ok(())
}

fn describe_step(job: &Inside, layout: &Layout, own: &Options, step: &mut Command) -> Result<()> {
    let mut set = |names: &str, value: String| {
        step.envs(names.split(' ').map(|name| (format!("SLURM_{name}"), &value)));
    };
    let names = Vec::from_iter(layout.tasks.iter().map(|it| &job.nodes[it.0].name));
    let counts = layout.tasks.iter().map(|it| it.1);
    let (nodes, tasks) = (names.len().to_string(), counts.clone().sum::<u32>().to_string());
    set("STEP_NODELIST", hostlist::fold(&names));
    set("STEP_TASKS_PER_NODE", units::counts(counts.clone()));
    set("STEP_NUM_NODES", nodes.clone());
    set("STEP_NUM_TASKS", tasks.clone());
    if !own.has("preserve-env") {
        set("TASKS_PER_NODE", units::counts(counts));
        set("NNODES", nodes);
        set("NTASKS NPROCS", tasks);
    }
    // Snakemake deletes these before it calls srun.
    set("JOB_ID JOBID", job.id()?.number().to_string());
    set(
        "JOB_NODELIST NODELIST",
        hostlist::fold(&Vec::from_iter(job.nodes.iter().map(|node| &node.name))),
    );
    set("JOB_NUM_NODES", job.nodes.len().to_string());
    for option in ["cpus-per-task", "ntasks-per-node", "gpus-per-task", "gpus-per-node"] {
        own.get(option)
            .into_iter()
            .for_each(|it| set(&option.to_uppercase().replace('-', "_"), it.into()));
    }
    let addresses = env::var("RANQ_ADDRESSES").unwrap_or_default();
    if let Some(address) = addresses.split(',').nth(number("RANQ_NODE_RANK")?) {
        set("LAUNCH_NODE_IPADDR SRUN_COMM_HOST", address.into());
    }
    Ok(())
}

/// Opens the files that all tasks share, and returns the flags for those that they open themselves.
fn redirect(job: &Inside, options: &Options, step: &mut Command) -> Result<Vec<String>> {
    let appends =
        options.read("open-mode", units::appends).map_err(usage)?.unwrap_or(job.slurm.append);
    let subject = job.subject()?;
    let is_for_tasks = |name: &str| {
        let in_step = pattern::Subject { step: Some(0), ..subject.clone() };
        pattern::is_for_each_task(name)
            || pattern::is_for_each_node(name)
            || pattern::expand(name, &in_step) != pattern::expand(name, &subject)
    };
    let mut flags = Vec::from_iter(appends.then(|| "--append".into()));
    let output = options.get("output");
    for (stream, name) in [("output", output), ("error", options.get("error").or(output))] {
        match name.filter(|name| *name != "all") {
            Some(name) if is_for_tasks(name) => flags.push(format!("--{stream}={name}")),
            Some(name) => {
                let file = open_output(pattern::expand(name, &subject).as_ref(), !appends)?;
                if stream == "output" {
                    step.stdout(file)
                } else {
                    step.stderr(file)
                };
            }
            None => {}
        }
    }
    match options.get("input") {
        Some(who) if ["all", "none"].contains(&who) || units::whole::<u32>(who).is_ok() => {
            step.arg(format!("--stdin={who}"));
        }
        Some(name) if is_for_tasks(name) => {
            step.arg("--stdin=none");
            flags.push(format!("--input={name}"));
        }
        Some(name) => _ = step.stdin(open_input(&pattern::expand(name, &subject))?),
        None => {}
    }
    Ok(flags)
}
