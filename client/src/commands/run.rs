use super::{exec, files, jobs, logs, submit};
use crate::{
    Client, Usage,
    error::ReaderGone,
    job_args::{JobArgs, LoadedJobs},
    log_printer::Subject,
    stops::{EXIT_CANCELLED, Stops},
    terminal::{remark, say, size, warn},
};
use anyhow::Result;
use ranq_proto::v1::{Job, ListFilesRequest, ReadLogsRequest, WaitCause};
use ranq_spec::{Count, DEFAULT_POOL};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Run {
    /// Run on a private N-node cluster on this machine, which ends with the job
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=250))]
    pub local: Option<u16>,
    /// Fetch the outputs into this folder at the end [default with --local: ranq-out]
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    #[command(flatten)]
    job: JobArgs,
}

/// A job that is checked and waits for its private cluster.
pub struct LocalRun {
    job: LoadedJobs,
    to: PathBuf,
    stops: Stops,
}

impl Run {
    pub(super) async fn execute(self) -> Result<u8> {
        if self.local.is_some() {
            Err(Usage("this ranq was built as a client alone, and has no --local".into()))?;
        }
        let job = submit::load(self.job)?;
        Self::follow(&Client::from_profile()?, job, self.to.as_deref()).await
    }

    /// Submits the jobs, sees them to their end, and returns the exit code.
    pub(crate) async fn follow(
        client: &Client,
        mut job: LoadedJobs,
        to: Option<&Path>,
    ) -> Result<u8> {
        let inputs = submit::prepare(client, &mut job).await?;
        // From here on a signal must not end us unheard, or the job would be left running.
        let mut stops = Stops::catch(false)?;
        let queued = tokio::select! {
            queued = submit::enqueue(client, &job, inputs) => queued?,
            () = stops.twice() => return Ok(EXIT_CANCELLED),
        };
        queued.iter().for_each(|job| remark(&format!("job {} submitted", job.id)));
        let ended = see_out(client, &queued, to, &mut stops).await;
        if ended.as_ref().is_err_and(|error| error.is::<ReaderGone>()) {
            queued.iter().for_each(|job| {
                say(&format!("job {0} goes on; `ranq cancel {0}` stops it", job.id))
            });
        }
        Ok(ended?.unwrap_or(EXIT_CANCELLED))
    }

    /// The job gets all `nodes` of the cluster unless it asks for a number.
    pub fn for_local_cluster(self, nodes: u16) -> Result<LocalRun> {
        let mut job = submit::load(self.job)?;
        for spec in &mut job.specs {
            spec.pool = DEFAULT_POOL.into();
            crate::slurm::keep_on_this_machine(spec, &job.base)?;
            match spec.nodes {
                // Its tasks spread over the nodes.
                _ if !job.names_nodes && spec.has_many_tasks() => {}
                _ if !job.names_nodes => spec.nodes = Count::Exactly(nodes.into()),
                Count::Exactly(wanted) if wanted > nodes.into() => {
                    Err(Usage(format!(
                        "the job needs {wanted} nodes; give --local {wanted}, or -N {nodes}"
                    )))?;
                }
                _ => {}
            }
        }
        Ok(LocalRun {
            job,
            to: self.to.unwrap_or_else(|| "ranq-out".into()),
            stops: Stops::catch(true)?,
        })
    }
}

impl LocalRun {
    /// `ready` gives the client once the nodes are up. `None` is as from `see_out`.
    pub async fn execute(
        mut self,
        ready: impl Future<Output = Result<Client>>,
    ) -> Result<Option<u8>> {
        let start = async {
            let client = ready.await?;
            let inputs = submit::prepare(&client, &mut self.job).await?;
            anyhow::Ok((submit::enqueue(&client, &self.job, inputs).await?, client))
        };
        let (queued, client) = tokio::select! {
            started = start => started?,
            () = self.stops.next() => return Ok(None),
        };
        if let Some(job) = queued.iter().find(|job| job.wait_cause() == WaitCause::NoSuchNodes) {
            Err(Usage(format!("this machine cannot run the job: it {}", job.reason)))?;
        }
        match see_out(&client, &queued, Some(&self.to), &mut self.stops).await {
            Err(error) if error.is::<ReaderGone>() => {
                client.cancel_all().await?;
                let mut code = 0;
                for job in &queued {
                    let to = folder_for(job, &queued, &self.to);
                    code =
                        conclude(&client, &client.job(job.id).await?, Some(&to), &mut self.stops)
                            .await?
                            .max(code);
                }
                Ok(Some(code))
            }
            ended => ended,
        }
    }
}

/// Follows one job after another, and returns the code of the first that failed. `None` if the
/// user would not wait for their end, so that their files are not fetched.
async fn see_out(
    client: &Client,
    jobs: &[Job],
    to: Option<&Path>,
    stops: &mut Stops,
) -> Result<Option<u8>> {
    let mut first_failure = None;
    for (at, job) in jobs.iter().enumerate() {
        if jobs.len() > 1 {
            say(&format!("job {}, {}:", job.id, ranq_proto::printable(&job.name)));
        }
        let Some(ended) = attend(client, job, &jobs[at + 1..], stops).await? else {
            return Ok(None);
        };
        let code =
            conclude(client, &ended, to.map(|to| folder_for(job, jobs, to)).as_deref(), stops)
                .await?;
        first_failure = first_failure.or((code != 0).then_some(code));
    }
    Ok(Some(first_failure.unwrap_or(0)))
}

fn folder_for(job: &Job, all: &[Job], to: &Path) -> PathBuf {
    if all.len() > 1 { to.join(job.id.to_string()) } else { to.into() }
}

/// Streams the logs until the job ends. `None` if the user would not wait for a cancel,
/// which is for the `later` ones too.
async fn attend(
    client: &Client,
    job: &Job,
    later: &[Job],
    stops: &mut Stops,
) -> Result<Option<Job>> {
    let id = job.id;
    let request = ReadLogsRequest {
        job: id,
        attempt: 1,
        follow: true,
        later_attempts: true,
        ..Default::default()
    };
    let following = async {
        if exec::is_interactive(job) {
            return exec::attend(client, job).await;
        }
        let printing = logs::print(client, job, request, Subject::Job);
        Ok(tokio::try_join!(jobs::watch(client, id), printing)?.0)
    };
    let cancelling = async {
        stops.next().await;
        say(&format!("cancelling job {id}; Ctrl-C again to stop waiting"));
        let cancel = async {
            let ids = Vec::from_iter(later.iter().chain([job]).map(|job| job.id));
            client.cancel_each(&ids).await?.into_iter().try_for_each(|state| state.map(drop))?;
            std::future::pending().await
        };
        tokio::select! {
            failed = cancel => failed,
            _ = stops.interrupt.recv() => anyhow::Ok(()),
        }
    };
    tokio::select! {
        followed = following => followed.map(Some),
        gave_up = cancelling => gave_up.map(|()| None),
    }
}

async fn conclude(client: &Client, job: &Job, to: Option<&Path>, stops: &mut Stops) -> Result<u8> {
    let code = jobs::announce_end(job);
    let outputs = job.outputs.unwrap_or_default();
    let has_outputs = outputs.files + outputs.files_on_nodes > 0
        || (job.output_folder.is_some() && jobs::has_got_past_prep(job));
    let Some(to) = to else {
        jobs::earlier_work(job).for_each(|(_, warning)| warn(&warning));
        if let Some(folder) = job.output_folder.as_ref().filter(|_| has_outputs) {
            remark(&format!(
                "its outputs are in {}; `ranq get {}` fetches them",
                ranq_proto::printable(folder),
                job.id
            ));
        } else if has_outputs {
            remark(&format!(
                "`ranq get {}` fetches its outputs ({})",
                job.id,
                size(outputs.bytes + outputs.bytes_on_nodes)
            ));
        }
        return Ok(code);
    };
    let fetch_all = async {
        let request = ListFilesRequest { job: job.id, ..Default::default() };
        for (attempt, _) in jobs::earlier_work(job) {
            let aside = to.join(format!(".attempts/{attempt}"));
            files::fetch_all(client, job, ListFilesRequest { attempt, ..request.clone() }, &aside)
                .await?;
            say(&format!("the files of attempt {attempt} are in {}", aside.display()));
        }
        if has_outputs { files::fetch_all(client, job, request, to).await } else { Ok(()) }
    };
    tokio::select! {
        fetched = fetch_all => fetched.map(|()| code),
        () = stops.next() => anyhow::bail!("stopped before all outputs were fetched"),
    }
}
