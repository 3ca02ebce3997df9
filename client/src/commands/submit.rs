use crate::{
    Client,
    error::status_in,
    job_args::{JobArgs, LoadedJob},
    send,
    terminal::{Format, Indicator, print, print_json, warn},
};
use anyhow::Result;
use ranq_files::Remote;
use ranq_proto::{
    random_hex,
    v1::{Blob, Job, SubmitJobRequest},
};
use tonic::Code;

pub fn load(args: JobArgs) -> Result<LoadedJob> {
    let job = args.load()?;
    send::check(&job.base, &job.spec.send)?;
    Ok(job)
}

pub fn check(args: JobArgs, format: Format) -> Result<()> {
    let spec = load(args)?.spec;
    spec.warnings().iter().for_each(|warning| warn(warning));
    if format.json {
        print_json(&[spec])
    } else {
        crate::terminal::print_bytes(ranq_spec::to_yaml(&spec)?.as_bytes())
    }
}

pub async fn submit(args: JobArgs) -> Result<()> {
    let job = load(args)?;
    let client = Client::from_profile()?;
    let inputs = upload(&client, &job).await?;
    let job = enqueue(&client, &job, inputs).await?;
    job.warnings.iter().for_each(|warning| warn(warning));
    print(&job.id.to_string())
}

pub async fn upload(client: &Client, job: &LoadedJob) -> Result<Option<Blob>> {
    if job.spec.send.is_empty() {
        return Ok(None);
    }
    let status = Indicator::status();
    status.set("reading the files to send");
    let (base, entries) = (job.base.clone(), job.spec.send.clone());
    let inputs = tokio::task::spawn_blocking(move || send::gather(&base, &entries)).await??;
    drop(status);
    let remote =
        Remote::new(client.connection.clone(), 0).with_progress(Indicator::transfer("sending"));
    client
        .retry(async || Ok(Some(remote.upload_tree(&inputs.manifest, &inputs.sources).await?)))
        .await
}

/// The key makes a repeat harmless when the first answer was lost.
pub async fn enqueue(client: &Client, job: &LoadedJob, inputs: Option<Blob>) -> Result<Job> {
    let request =
        SubmitJobRequest { job_file: job.spec.to_json(), idempotency_key: random_hex(16)?, inputs };
    let submit =
        async || Ok(client.connection.jobs().submit_job(request.clone()).await?.into_inner());
    match client.retry(submit).await {
        // A `ranq rm` has just taken files that this job shares with an old one.
        Err(error)
            if request.inputs.is_some()
                && status_in(&error)
                    .is_some_and(|status| status.code() == Code::FailedPrecondition) =>
        {
            upload(client, job).await?;
            client.retry(submit).await
        }
        submitted => submitted,
    }
}
