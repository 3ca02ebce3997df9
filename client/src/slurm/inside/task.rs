//! `ranq slurm task`: gives one task of a step its variables and files, and starts its program.

use super::{Inside, command, number, open_input, open_output};
use crate::slurm::{tell, usage};
use anyhow::{Context, Result};
use ranq_spec::foreign::slurm::{
    getopt::Options,
    pattern::{self, Subject},
};
use std::{
    ffi::OsString,
    fs::File,
    io::{ErrorKind, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
};

pub fn run(words: &[OsString]) -> Result<u8> {
    let job = Inside::get()?;
    let texts = Vec::from_iter(words.iter().map(|word| word.to_string_lossy().into_owned()));
    let (options, rest) =
        Options::parse(&["output= error= input= append"], &texts).map_err(usage)?;
    let (program, arguments) =
        words[words.len() - rest.len()..].split_first().context("no program is given")?;
    let step: u32 = number("RANQ_STEP")?;
    let (rank, node) = (number("RANQ_STEP_RANK")?, number("RANQ_STEP_NODE_RANK")?);
    // Slurm looks in the working folder too, after PATH.
    let is_on_path = || {
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|it| it.join(program).is_file())
    };
    let mut task = match Path::new(program).is_file() && !is_on_path() {
        true => command(Path::new(".").join(program)),
        false => command(program),
    };
    task.args(arguments)
        .envs(["SLURM_STEP_ID", "SLURM_STEPID"].map(|name| (name, step.to_string())));
    job.describe_process(&mut task, [rank, number("RANQ_STEP_LOCAL_RANK")?, node])?;
    redirect(
        &job,
        &options,
        &Subject { step: Some(step), task: rank, node, ..job.subject()? },
        &mut task,
    )?;
    let error = match task.exec() {
        // The search of PATH also says so if it has met a folder that it may not read.
        error
            if error.kind() == ErrorKind::PermissionDenied
                && !is_on_path()
                && !Path::new(program).exists() =>
        {
            nix::errno::Errno::ENOENT.into()
        }
        error => error,
    };
    tell(
        "srun",
        &format!("error: cannot run {} on {}: {error}", program.display(), job.this_node()?.name),
    );
    // Slurm exits with the number of the error.
    Ok(if error.kind() == ErrorKind::PermissionDenied { 13 } else { 2 })
}

fn redirect(job: &Inside, options: &Options, subject: &Subject, task: &mut Command) -> Result<()> {
    if let Some(input) = options.get("input") {
        task.stdin(open_input(&pattern::expand(input, subject))?);
    }
    let names = ["output", "error"].map(|stream| options.get(stream));
    let is_shared_here =
        |name: &str| pattern::is_for_each_node(name) && !pattern::is_for_each_task(name);
    // Only the first of a node's tasks may empty a file that they share, and the rest wait for that.
    let (mut turn, mut is_first) = (None, true);
    if names.into_iter().flatten().any(is_shared_here) {
        let path = job.dir.join(format!("tmp/.slurm-step-{}", subject.step.unwrap_or_default()));
        let mut mark = File::options()
            .create(true)
            .append(true)
            .open(&path)
            .with_context(|| format!("cannot make {}", path.display()))?;
        mark.lock()?;
        is_first = mark.metadata()?.len() == 0;
        mark.write_all(b".")?;
        turn = Some(mark);
    }
    let open = |name: &str| {
        let is_ours_to_empty =
            pattern::is_for_each_task(name) || (is_shared_here(name) && is_first);
        open_output(
            pattern::expand(name, subject).as_ref(),
            is_ours_to_empty && !options.has("append"),
        )
    };
    if let Some(name) = names[0] {
        task.stdout(open(name)?);
    }
    if let Some(name) = names[1] {
        task.stderr(open(name)?);
    }
    drop(turn);
    Ok(())
}
