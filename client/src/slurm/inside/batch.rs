//! `ranq slurm batch`: starts the script, on the job's first node.

use super::{Inside, account, command, mirror, number, open_input, open_output};
use crate::slurm::environment::{self, Exported};
use anyhow::{Context, Result};
use nix::unistd::{AccessFlags, access, getgid, getuid};
use ranq_spec::foreign::slurm::{hostlist, layout::Node, pattern, units};
use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

pub fn run(arguments: &[OsString]) -> Result<u8> {
    let job = Inside::get()?;
    let path = job.dir.join("tmp/slurm_script");
    fs::write(&path, &job.slurm.script)
        .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(0o700)))
        .with_context(|| format!("cannot write {}", path.display()))?;
    let mut script = command_for(&job, &path);
    let (exported, carriers) = environment::unpack()?;
    carriers.iter().for_each(|name| _ = script.env_remove(name));
    import(&job, exported, &mut script);
    script.env("SLURM_SUBMIT_DIR", env::current_dir()?).env("PWD", enter_folder(&job)?);
    describe_job(&job, &mut script)?;
    job.describe_process(&mut script, [0; 3])?;
    redirect(&job, &mut script)?;
    let error = script.args(arguments).exec();
    let first_line = job.slurm.script.lines().next().unwrap_or_default();
    Err(error)
        .with_context(|| format!("cannot start the script with `{first_line:.200}` on this node"))
}

/// A login shell's profile may set PATH anew, so there the script is read once ours is back in front.
fn command_for(job: &Inside, script: &Path) -> Command {
    let first_line = job.slurm.script.lines().next().unwrap_or_default();
    let words = Vec::from_iter(first_line.trim_start_matches("#!").split_whitespace());
    let asks_for_login = |flag: &str| {
        flag == "--login"
            || (flag.starts_with('-') && !flag.starts_with("--") && flag.contains('l'))
    };
    match words[..] {
        [shell, flag]
            if (shell.ends_with("/bash") || shell.ends_with("/sh")) && asks_for_login(flag) =>
        {
            let mut login = command(shell);
            login.args([flag, "-c", r#"PATH=$RANQ_JOB_DIR/bin:$PATH; . "$0""#]).arg(script);
            login
        }
        _ => command(script),
    }
}

fn import(job: &Inside, Exported { mut all, named }: Exported, script: &mut Command) {
    let is_usable = |folder: &str| access(folder, AccessFlags::W_OK).is_ok();
    let has_image = job.variable("SLURM_CONTAINER_IMAGE").is_some();
    all.retain(|name, value| match name.as_str() {
        // As under pyxis, what the image sets wins.
        _ if has_image && env::var_os(name).is_some() => false,
        "HOME" | "TMPDIR" | "XDG_RUNTIME_DIR" => is_usable(value),
        "USER" | "LOGNAME" | "CUDA_DEVICE_ORDER" => false,
        _ => true,
    });
    all.extend(named);
    // The job's commands and its Python hook must stay in front.
    for name in ["PATH", "PYTHONPATH"] {
        let own = env::var(name).unwrap_or_default();
        let first = own.split(':').next().filter(|first| !first.is_empty());
        if let Some((list, first)) = all.get_mut(name).zip(first) {
            *list = format!("{first}:{list}");
        }
    }
    script.envs(all);
}

fn enter_folder(job: &Inside) -> Result<PathBuf> {
    let slurm = &job.slurm;
    let workdir = job
        .variable("PYXIS_CONTAINER_WORKDIR")
        .filter(|_| job.variable("SLURM_CONTAINER_IMAGE").is_some());
    for folder in slurm.folder.as_deref().or(slurm.chdir.as_deref()).into_iter().chain(workdir) {
        env::set_current_dir(folder)
            .with_context(|| format!("cannot enter {folder} on this node as {}", account()))?;
    }
    Ok(env::current_dir()?)
}

fn describe_job(job: &Inside, script: &mut Command) -> Result<()> {
    let (id, nodes) = (job.id()?, &job.nodes);
    script
        .envs(&job.slurm.variables)
        .env("ENVIRONMENT", "BATCH")
        .env("HOSTNAME", &job.this_node()?.name);
    let mut set = |names: &str, value: String| {
        script.envs(names.split(' ').map(|name| (format!("SLURM_{name}"), &value)));
    };
    set("JOB_ID JOBID", id.number().to_string());
    set(
        "JOB_NODELIST NODELIST",
        hostlist::fold(&Vec::from_iter(nodes.iter().map(|node| &node.name))),
    );
    set("JOB_NUM_NODES NNODES", nodes.len().to_string());
    set("JOB_CPUS_PER_NODE", units::counts(nodes.iter().map(|node| node.cpus)));
    set("JOB_USER", account());
    set("JOB_UID", getuid().to_string());
    set("JOB_GID", getgid().to_string());
    set("CLUSTER_NAME", "ranq".into());
    set("TOPOLOGY_ADDR_PATTERN", "node".into());

    let counts_tasks = job.variable("SLURM_NTASKS").is_some();
    let cpus_per_task = job.variable("SLURM_CPUS_PER_TASK").and_then(|it| units::positive(it).ok());
    // mpirun takes its number of ranks from this.
    let slots = |node: &Node| match job.slurm.whole_nodes && !counts_tasks {
        true => (node.cpus / cpus_per_task.unwrap_or(1)).max(1),
        false => node.tasks,
    };
    set("TASKS_PER_NODE", units::counts(nodes.iter().map(slots)));
    if counts_tasks {
        set("NTASKS NPROCS", nodes.iter().map(|node| node.tasks).sum::<u32>().to_string());
    }
    if let Some(index) = id.task {
        set("ARRAY_JOB_ID", id.job.to_string());
        set("ARRAY_TASK_ID", index.to_string());
    }
    if let attempt @ 2.. = number::<u32>("RANQ_ATTEMPT")? {
        set("RESTART_COUNT", (attempt - 1).to_string());
    }
    if let Some(gpus) = env::var("CUDA_VISIBLE_DEVICES").ok().filter(|gpus| !gpus.is_empty()) {
        set("JOB_GPUS", gpus);
    }
    if !job.slurm.export.is_empty() {
        set("EXPORT_ENV", job.slurm.export.join(","));
    }
    let now = jiff::Timestamp::now().as_second();
    set("JOB_START_TIME", now.to_string());
    if let Some(limit) = job.variable("SLURM_JOB_TIME_LIMIT").and_then(|limit| limit.parse().ok()) {
        set("JOB_END_TIME", now.saturating_add(limit).to_string());
    }
    script.env_remove("SLURM_JOB_TIME_LIMIT");
    Ok(())
}

/// The output of a script that was sent stays ranq's log.
fn redirect(job: &Inside, script: &mut Command) -> Result<()> {
    let (slurm, subject) = (&job.slurm, job.subject()?);
    if let Some(input) = &slurm.input {
        script.stdin(open_input(&pattern::expand(input, &subject))?);
    }
    if slurm.folder.is_some() && !slurm.attached {
        let usual = if subject.array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        let output = slurm.output.as_deref().unwrap_or(usual);
        let [output, error] = [output, slurm.error.as_deref().unwrap_or(output)]
            .map(|name| PathBuf::from(pattern::expand(name, &subject)));
        let open = |path| open_output(path, !slurm.append);
        script.stdout(open(&output)?).stderr(open(&error)?);
        mirror::start(&output, &error).context("cannot copy the output to the job's log")?;
    }
    Ok(())
}
