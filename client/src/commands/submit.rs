use crate::{
    Client,
    error::status_in,
    foreign,
    job_args::{JobArgs, LoadedJobs},
    send, slurm,
    stops::{EXIT_CANCELLED, Stops},
    terminal::{Format, Indicator, print, print_bytes, print_json, say, warn},
};
use anyhow::Result;
use futures_util::{TryStreamExt, stream};
use ranq_files::Remote;
use ranq_proto::{
    random_hex,
    v1::{Blob, Job, SubmitJobRequest, SubmitJobsRequest},
};
use ranq_spec::to_yaml;
use std::{collections::BTreeMap, path::Path};
use tonic::Code;

pub fn load(args: JobArgs) -> Result<LoadedJobs> {
    let jobs = args.load()?;
    jobs.specs.iter().try_for_each(|spec| send::check(&jobs.base, &spec.send))?;
    Ok(jobs)
}

pub fn check(args: JobArgs, format: Format) -> Result<()> {
    if let Some(cluster) = args.cluster()? {
        cluster.notes.warnings.iter().for_each(|warning| warn(warning));
        foreign::warn_of_needs(&cluster.notes);
        return print_specs(&[cluster.spec.0], format);
    } else if let Some(pool) = args.pool()? {
        super::pools::check_flags(&pool)?;
        say("this is read as a pool's file; `ranq pool apply --dry-run` also asks the cluster");
        return print_specs(&[pool], format);
    }
    let jobs = load(args)?;
    jobs.notes.iter().for_each(foreign::warn_of_needs);
    jobs.specs.iter().flat_map(ranq_spec::Job::warnings).for_each(|warning| warn(&warning));
    print_specs(&jobs.specs, format)
}

fn print_specs(specs: &[impl serde::Serialize], format: Format) -> Result<()> {
    match specs {
        _ if format.json => print_json(&specs),
        [only] => print_bytes(to_yaml(only)?.as_bytes()),
        _ => print_bytes(to_yaml(&specs)?.as_bytes()),
    }
}

pub async fn submit(args: JobArgs) -> Result<u8> {
    let (mut jobs, client) = (load(args)?, Client::from_profile()?);
    let inputs = prepare(&client, &mut jobs).await?;
    // From here on the jobs may be queued, so one signal must not keep their ids from the user.
    let mut stops = Stops::catch(false)?;
    let queued = tokio::select! {
        queued = enqueue(&client, &jobs, inputs) => queued?,
        () = stops.twice() => {
            say("stopped before the scheduler answered; `ranq jobs` shows whether it was submitted");
            return Ok(EXIT_CANCELLED);
        }
    };
    queued.iter().flat_map(|job| &job.warnings).for_each(|warning| warn(warning));
    queued.iter().try_for_each(|job| print(&job.id.to_string())).map(|()| 0)
}

pub async fn queue(client: &Client, jobs: &mut LoadedJobs) -> Result<Vec<Job>> {
    let inputs = prepare(client, jobs).await?;
    let queued = enqueue(client, jobs, inputs).await?;
    queued.iter().flat_map(|job| &job.warnings).for_each(|warning| warn(warning));
    Ok(queued)
}

/// What goes to the scheduler beside a job's file.
pub struct Prepared {
    inputs: Option<Blob>,
    private_env: BTreeMap<String, String>,
}

/// Gives the cluster what the jobs need there.
pub async fn prepare(client: &Client, jobs: &mut LoadedJobs) -> Result<Vec<Prepared>> {
    jobs.notes.iter().try_for_each(foreign::refuse)?;
    let mut environments = Vec::new();
    for spec in &mut jobs.specs {
        environments.push(slurm::admit(client, spec, &jobs.base).await?);
    }
    if let Some(notes) = &jobs.notes {
        foreign::admit(client, &mut jobs.specs, notes).await?;
    }
    let pairs = upload_all(client, jobs).await?.into_iter().zip(environments);
    Ok(pairs.map(|(inputs, private_env)| Prepared { inputs, private_env }).collect())
}

async fn upload_all(client: &Client, jobs: &LoadedJobs) -> Result<Vec<Option<Blob>>> {
    // The jobs of a list often send the same files.
    let mut sent = BTreeMap::new();
    for spec in &jobs.specs {
        if !sent.contains_key(&spec.send) {
            sent.insert(&spec.send, upload(client, &jobs.base, spec).await?);
        }
    }
    Ok(jobs.specs.iter().map(|spec| sent[&spec.send].clone()).collect())
}

async fn upload(client: &Client, base: &Path, spec: &ranq_spec::Job) -> Result<Option<Blob>> {
    if spec.send.is_empty() {
        return Ok(None);
    }
    let status = Indicator::status();
    status.set("reading the files to send");
    let (base, entries) = (base.to_owned(), spec.send.clone());
    let inputs = tokio::task::spawn_blocking(move || send::gather(&base, &entries)).await??;
    drop(status);
    let remote =
        Remote::new(client.connection.clone(), 0).with_progress(Indicator::transfer("sending"));
    let upload = async || Ok(remote.upload_tree(&inputs.manifest, &inputs.sources).await?);
    let manifest = client.retry(upload).await?;
    drop(remote);
    say(&inputs.summary());
    Ok(Some(manifest))
}

/// Queues all of the jobs or none. Their keys make a repeat harmless when an answer was lost.
pub async fn enqueue(
    client: &Client,
    jobs: &LoadedJobs,
    inputs: Vec<Prepared>,
) -> Result<Vec<Job>> {
    let request = |(spec, Prepared { inputs, private_env }): (&ranq_spec::Job, _)| {
        Ok(SubmitJobRequest {
            job_file: spec.to_json(),
            idempotency_key: random_hex(16)?,
            inputs,
            private_env: private_env.into_iter().collect(),
            ..Default::default()
        })
    };
    let list: Vec<_> = jobs.specs.iter().zip(inputs).map(request).collect::<Result<_>>()?;
    let submit = async || {
        let mut service = client.connection.jobs();
        Ok(match &list[..] {
            [only] => vec![service.submit_job(only.clone()).await?.into_inner()],
            _ => {
                let last = list.len().saturating_sub(1);
                let part =
                    move |(at, job)| SubmitJobsRequest { job: Some(job), is_last: at == last };
                let parts = stream::iter(list.clone().into_iter().enumerate().map(part));
                service.submit_jobs(parts).await?.into_inner().try_collect().await?
            }
        })
    };
    match client.retry(submit).await {
        // A `ranq rm` has just taken files that a job shares with an old one.
        Err(error)
            if list.iter().any(|request| request.inputs.is_some())
                && status_in(&error)
                    .is_some_and(|status| status.code() == Code::FailedPrecondition) =>
        {
            upload_all(client, jobs).await?;
            client.retry(submit).await
        }
        submitted => submitted,
    }
}
