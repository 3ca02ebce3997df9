//! `sbatch`.

use super::{admit, answer_about, environment, place, report, script, tell, usage, with_client};
use crate::{
    Client, commands, foreign,
    job_args::LoadedJobs,
    terminal::{print, silence_this_thread},
};
use anyhow::{Context, Result};
use ranq_proto::v1;
use ranq_spec::{
    Document,
    foreign::slurm::{Script, getopt::Options, options::Program, read_script},
    input,
};
use std::path::Path;

pub fn run(words: &[String]) -> Result<u8> {
    let (options, rest) = Program::Sbatch.parse(words).map_err(usage)?;
    if answer_about("sbatch [OPTIONS] [SCRIPT [ARGS]]", &Program::Sbatch.used(), &options)? {
        return Ok(0);
    }
    let (path, arguments) =
        rest.split_first().map_or((None, rest), |it| (Some(Path::new(it.0)), it.1));
    let document = match (options.get("wrap"), path) {
        (Some(_), Some(_)) => {
            return Err(usage(
                "--wrap takes no script or arguments; put quotes round its command".into(),
            ));
        }
        (Some(command), None) => {
            Document::from_bytes("wrap", format!("#!/bin/sh\n{command}\n").as_bytes())?
        }
        (None, Some(path)) => Document::open(path)?,
        (None, None) => {
            let text =
                input::read_all(std::io::stdin()).context("cannot read the script from stdin")?;
            Document::from_bytes("sbatch", &text)?
        }
    };
    let (job, options) = read_script(Script {
        document: &document,
        arguments,
        options,
        variables: &environment::own(),
    })?;
    let is_quiet = options.has("quiet");
    if is_quiet {
        silence_this_thread();
    }
    let warn = |warning: &str| {
        if !is_quiet {
            tell("sbatch", &format!("warning: {warning}"));
        }
    };
    let jobs = script::finish(job, path, warn);
    with_client(async |client| submit(client, jobs, &options).await)
}

async fn submit(client: &Client, mut jobs: LoadedJobs, options: &Options) -> Result<u8> {
    jobs.notes.iter().try_for_each(foreign::refuse)?;
    for job in &mut jobs.specs {
        admit::settle(client, job, &jobs.base).await?;
        let is_in_place = job.slurm.as_ref().is_some_and(|slurm| slurm.folder.is_some());
        if options.has("test-only") {
            let how = if is_in_place { "in place" } else { "in a copy of this folder" };
            tell(
                "sbatch",
                &format!(
                    "the job would run {how}, on {} nodes of partition {}",
                    job.nodes, job.pool
                ),
            );
            return Ok(0);
        }
        // A program that reads the id may have joined stderr to stdout.
        if is_in_place && !options.has("parsable") && !options.has("quiet") {
            tell("sbatch", &place::in_place(job));
        }
    }
    let id = commands::queue(client, &mut jobs)
        .await?
        .first()
        .context("the scheduler queued no job")?
        .id;
    if options.has("parsable") {
        print(&id.to_string())?;
    } else if !options.has("quiet") {
        print(&format!("Submitted batch job {id}"))?;
    }
    if !options.has("wait") {
        return Ok(0);
    }
    let job = client.watch(id, None, |_| false).await?;
    let tasks = if job.tasks.is_some() { report::tasks_of(client, id).await? } else { Vec::new() };
    if !matches!(job.end_cause(), v1::EndCause::Exited | v1::EndCause::Unspecified) {
        tell("sbatch", &format!("job {id}: {}", job.reason));
    }
    let highest = tasks.iter().flat_map(|task| task.exit_code).max().filter(|&code| code != 0);
    Ok(highest.or(job.exit_code).and_then(|code| code.try_into().ok()).unwrap_or(1))
}
