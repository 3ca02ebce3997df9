use super::{Doomed, MountFlags, Named, Scope, files};
use crate::{Client, Usage, commands::submit, job_args::LoadedJobs, terminal::warn};
use anyhow::Result;
use ranq_proto::v1::{self, JobState};
use ranq_spec::{
    Document,
    foreign::{
        Translated,
        batchai::{self, Layout},
    },
};
use serde_json::{Value, json};
use std::path::PathBuf;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Wait for its end, and exit with its code
    Wait {
        #[command(flatten)]
        named: Named,
        /// Not needed: the end is heard of at once
        #[arg(long)]
        interval: Option<u32>,
    },
    #[command(flatten)]
    Other(Verb),
}

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Queue a job
    Create {
        #[command(flatten)]
        named: Named,
        /// The pool [default: the file's]
        #[arg(short, long, short_alias = 'r', alias = "cluster-name")]
        cluster: Option<String>,
        #[arg(short = 'f', long, value_name = "FILE")]
        config_file: PathBuf,
        #[command(flatten)]
        mounts: Box<MountFlags>,
    },
    /// Print a job
    Show(Named),
    /// List the experiment's jobs
    List,
    /// Stop a job, which then reads `failed`
    Terminate(Doomed),
    /// Stop and remove a job; its files on storage stay
    Delete(Doomed),
    /// Its logs and outputs on storage
    #[command(subcommand)]
    File(files::Command),
}

impl Scope {
    fn above_jobs(&self) -> String {
        format!("{}/{}/{}/", self.resource_group, self.workspace, self.experiment)
    }
}

/// The user's own jobs that are named GROUP/WORKSPACE/EXPERIMENT/JOB, and start so.
pub async fn beneath(client: &Client, above: &str) -> Result<Vec<v1::Job>> {
    let user =
        client.connection.cluster().get_caller(v1::GetCallerRequest {}).await?.into_inner().name;
    let (mut jobs, _) = client.jobs(false, usize::MAX).await?;
    jobs.retain(|job| {
        job.user == user && job.name.starts_with(above) && job.name.matches('/').count() == 3
    });
    let mut ours = Vec::new();
    for job in jobs {
        let job = client.job(job.id).await?;
        ours.extend(Layout::of(&spec_of(&job)?).map(|_| job));
    }
    Ok(ours)
}

async fn look_up(client: &Client, scope: &Scope, name: &str) -> Result<Option<v1::Job>> {
    let name = scope.above_jobs() + name;
    Ok(beneath(client, &name).await?.into_iter().find(|job| job.name == name))
}

pub async fn find(client: &Client, scope: &Scope, name: &str) -> Result<v1::Job> {
    let absent = || {
        Usage(format!(
            "you have no job {}{name}; check -g, -w and -e, and `ranq batchai job list`",
            scope.above_jobs()
        ))
    };
    Ok(look_up(client, scope, name).await?.ok_or_else(absent)?)
}

pub fn spec_of(job: &v1::Job) -> Result<ranq_spec::Job> {
    Ok(Document::from_bytes("the job", job.spec.as_bytes())?.parse()?)
}

pub async fn delete(client: &Client, job: u64) -> Result<()> {
    client.cancel(job).await?;
    client.watch(job, None, |_| false).await?;
    crate::commands::jobs::remove_one(client, job, false).await
}

fn view(job: &v1::Job) -> Result<Value> {
    let spec = spec_of(job)?;
    let time = |at: Option<prost_types::Timestamp>| at.map(|at| at.to_string());
    let state = match job.state() {
        JobState::Queued => "queued",
        JobState::Succeeded => "succeeded",
        JobState::Failed | JobState::Cancelled => "failed",
        _ => "running",
    };
    let code = if crate::commands::jobs::has_got_past_prep(job) {
        "JobFailed"
    } else {
        "JobPreparationFailed"
    };
    let code = if job.state() == JobState::Cancelled { "JobTerminated" } else { code };
    let errors =
        (state == "failed").then(|| json!([{"code": code, "message": job.reason, "details": []}]));
    Ok(json!({
        "name": job.name.rsplit('/').next(),
        "executionState": state,
        "nodeCount": job.node_count,
        "toolType": Layout::of(&spec).map(|layout| layout.toolkit),
        "cluster": {"id": job.pool},
        "creationTime": time(job.submitted_at),
        "executionInfo": {"startTime": time(job.started_at), "endTime": time(job.ended_at), "exitCode": job.exit_code, "errors": errors},
        "jobOutputDirectoryPathSegment": Layout::segment(&spec, job.id),
        "provisioningState": "succeeded",
        "ranqJobId": job.id,
    }))
}

impl Verb {
    pub async fn execute(self, client: &Client, scope: &Scope) -> Result<Value> {
        match self {
            Self::Create { named: Named { name }, cluster, config_file, mounts } => {
                let Translated { mut spec, notes } = batchai::read_job(
                    &Document::open(&config_file)?,
                    &mounts.context(scope, &name)?,
                )?;
                notes.warnings.iter().for_each(|warning| warn(warning));
                if look_up(client, scope, &name).await?.is_some() {
                    Err(Usage(format!(
                        "job {name} exists; choose another name, or delete that one"
                    )))?;
                }
                spec.name = Some(scope.above_jobs() + &name);
                spec.pool = cluster
                    .and_then(|id| id.rsplit('/').next().map(String::from))
                    .unwrap_or(spec.pool);
                let mut job = LoadedJobs {
                    specs: vec![spec],
                    base: PathBuf::new(),
                    names_nodes: true,
                    notes: Some(notes),
                };
                submit::queue(client, &mut job).await?.first().map_or(Ok(Value::Null), view)
            }
            Self::Show(named) => view(&find(client, scope, &named.name).await?),
            Self::List => {
                beneath(client, &scope.above_jobs()).await?.iter().rev().map(view).collect()
            }
            Self::Terminate(doomed) => {
                doomed.confirm("terminate")?;
                let job = client.cancel(find(client, scope, &doomed.name).await?.id).await?;
                if !doomed.no_wait {
                    client.watch(job.id, None, |_| false).await?;
                }
                Ok(Value::Null)
            }
            Self::Delete(doomed) => {
                doomed.confirm("delete")?;
                delete(client, find(client, scope, &doomed.name).await?.id)
                    .await
                    .map(|()| Value::Null)
            }
            Self::File(verb) => verb.execute(client, scope).await,
        }
    }
}
