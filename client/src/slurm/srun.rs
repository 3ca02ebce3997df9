//! `srun`. Outside a job it makes one, whose script runs the same `srun` as a step.

use super::{
    admit, answer_about,
    inside::{Inside, step},
    script, tell, text, usage, with_client,
};
use crate::{Run, terminal::print};
use anyhow::Result;
use ranq_spec::{
    Document,
    foreign::slurm::{
        Script, Variables,
        getopt::{Options, names},
        options::Program,
        read_script,
    },
};
use std::ffi::OsString;

/// The job has seen to these, and a step would apply them a second time.
const OF_THE_JOB: [&str; 4] = ["chdir", "export", "time", "exclusive"];
const OF_THE_STEP: [&str; 3] = ["output", "error", "input"];
const FROM_VARIABLES: [(&str, &str); 4] = [
    ("SLURM_ACCOUNT", "account"),
    ("SLURM_PARTITION", "partition"),
    ("SLURM_QOS", "qos"),
    ("SLURM_TIMELIMIT", "time"),
];

pub fn run(words: &[OsString]) -> Result<u8> {
    // The program's own arguments need not be UTF-8.
    let texts = Vec::from_iter(words.iter().map(|word| word.to_string_lossy().into_owned()));
    let (options, rest) = Program::Srun.parse(&texts).map_err(usage)?;
    let command = &words[words.len() - rest.len()..];
    if answer_about("srun [OPTIONS] PROGRAM [ARGS]", &Program::Srun.used(), &options)? {
        return Ok(0);
    } else if options.get("mpi") == Some("list") {
        return print("MPI plugin types are...\n\tnone\n\tpmi2\n\tpmix").map(|()| 0);
    } else if command.is_empty() {
        return Err(usage("no command is given; write it after the options".into()));
    } else if rest.windows(2).any(|pair| pair[0] == ":" && pair[1].starts_with('-')) {
        Program::Srun.parse(&[":".into()]).map_err(usage)?;
    }
    match Inside::find()? {
        Some(job) => step::run(&job, &options, command),
        None => run_as_job(options, command),
    }
}

fn run_as_job(options: Options, command: &[OsString]) -> Result<u8> {
    if let Some(job) = options.get("jobid") {
        return Err(usage(format!("--jobid works only within that job; use `ranq exec {job}`")));
    }
    let command = command.iter().map(|word| text(word)).collect::<Result<Vec<_>>>()?;
    let mut of_job = Options::default();
    for (variable, name) in FROM_VARIABLES {
        std::env::var(variable).into_iter().for_each(|value| of_job.set(name, value));
    }
    of_job.extend(options.clone());
    let mut of_step = options;
    of_job.retain(|name| !OF_THE_STEP.contains(&name));
    if !of_job.has("job-name") {
        of_job.set("job-name", command[0].rsplit('/').next().unwrap_or_default());
    }
    let used = Program::Srun.used();
    of_step.retain(|name| {
        !OF_THE_JOB.contains(&name) && used.iter().flat_map(|it| names(it)).any(|it| it == name)
    });
    of_step.set("quiet", "");
    let arguments = &match of_step.has("pty") {
        true => command,
        false => {
            [vec!["srun".into()], of_step.to_words(&used), vec!["--".into()], command].concat()
        }
    };
    let document = &Document::from_bytes("srun", b"#!/bin/sh\nexec \"$@\"\n")?;
    let (mut job, _) =
        read_script(Script { document, arguments, options: of_job, variables: &Variables::new() })?;
    (job.spec.interactive, job.spec.requeue) = (true, false);
    job.spec.slurm.iter_mut().for_each(|slurm| slurm.attached = true);
    let mut jobs =
        script::finish(job, None, |warning| tell("srun", &format!("warning: {warning}")));
    with_client(async |client| {
        for job in &mut jobs.specs {
            admit::settle(client, job, &jobs.base).await?;
        }
        Run::follow(client, jobs, None).await
    })
}
