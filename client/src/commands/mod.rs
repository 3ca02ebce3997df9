mod access;
mod batchai;
mod ca;
mod control;
mod dashboard;
mod events;
mod exec;
mod files;
mod filters;
mod forward;
mod jobs;
mod logs;
mod maintenance;
mod nodes;
mod pools;
mod run;
mod schema;
mod secrets;
mod show;
mod stacks;
mod storage;
mod storage_files;
mod submit;
mod tasks;
mod top;
mod update;
mod usage;

pub(crate) use files::fetch_all;
pub use run::{LocalRun, Run};
pub(crate) use submit::queue;

use crate::{Client, job_args::JobArgs, terminal::Format};
use anyhow::Result;
use filters::Verb;

// Deferred, as are the commands within these, so that a start builds the flags of its own alone.
#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run a job: stream its logs, and exit with its code. Ctrl-C cancels it
    Run(Run),
    /// Queue a job, and print its id
    Submit(JobArgs),
    /// Check a job file or a pool file, and print it with its defaults; needs no cluster
    Check {
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        job: JobArgs,
    },
    /// List your jobs; an admin sees everyone's
    Jobs(jobs::List),
    /// Say how a job stands, and why
    Show {
        job: u64,
        /// Of a job with many tasks, this one
        #[arg(long, value_name = "N")]
        task: Option<u32>,
        #[command(flatten)]
        format: Format,
    },
    /// Show what a job uses of each node or rank: CPU, memory, GPUs and fabric
    Top(top::Top),
    /// Show where a job's ranks are in their code, with the odd ones first
    Stacks(stacks::Command),
    /// List what has happened to the nodes and to your jobs; an admin sees everyone's
    Events(events::Events),
    /// Say why a job waits, and when it should start
    Why {
        job: u64,
        #[command(flatten)]
        format: Format,
    },
    /// List the tasks of an array or a sweep that have started
    Tasks(tasks::List),
    /// Run a failed or cancelled job again; of many tasks, only those that did not succeed
    Retry { job: u64 },
    /// Change a job's priority; an admin's counts against other users' jobs too
    Priority {
        job: u64,
        /// From -1000 to 1000
        #[arg(allow_negative_numbers = true)]
        priority: ranq_spec::Priority,
    },
    /// Change a job that waits, or the time limit of one that runs
    Update(update::Change),
    /// Submit a job again, with its file and the very files that it was sent, and print the new id
    Rerun(update::Change),
    /// Keep jobs from starting until they are released
    Hold {
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<u64>,
    },
    /// Let held jobs start
    Release {
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<u64>,
    },
    /// Send a signal to a running job
    Signal(control::Signal),
    /// Stop jobs and start them again under the same ids, without spending a retry
    Requeue {
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<u64>,
        /// Of a job with many tasks, only this one
        #[arg(long, value_name = "N")]
        task: Option<u32>,
    },
    /// Report GPU, CPU and node hours by pool and user
    Usage(usage::Usage),
    /// Print a job's logs
    Logs(logs::Logs),
    /// Run a command or a shell in a running job, with its container, account and limits
    Exec(exec::Exec),
    /// Take an interactive job's terminal
    Attach { job: u64 },
    /// Bring a port of a running job, such as TensorBoard's or Jupyter's, to this machine
    Forward(forward::Forward),
    /// Wait for jobs to end, and exit with the code of the first that failed
    Wait {
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<u64>,
    },
    /// Stop jobs; their outputs so far are kept
    Cancel {
        /// Of a job with many tasks, only this one
        #[arg(long, value_name = "N", conflicts_with = "filters")]
        task: Option<u32>,
        #[command(flatten)]
        targets: filters::Targets,
    },
    /// List a job's outputs
    Files(files::List),
    /// Fetch a job's outputs
    Get(files::Get),
    /// Remove ended jobs, with their logs and files; outputs on storage stay
    Rm {
        /// Even if some files were never collected from their nodes
        #[arg(short, long)]
        force: bool,
        #[command(flatten)]
        targets: filters::Targets,
    },
    /// Open the web page of nodes and jobs, and serve it until Ctrl-C
    Dashboard(dashboard::Dashboard),
    /// Name shares and buckets, and move files to and from them
    #[command(subcommand)]
    Storage(storage::Command),
    /// Keep tokens and passwords for jobs
    #[command(subcommand)]
    Secret(secrets::Command),
    /// List the nodes
    Nodes(nodes::List),
    /// Look at nodes, or take them in and out of service
    #[command(subcommand)]
    Node(nodes::Command),
    /// List the pools
    Pools(Format),
    /// Define pools of nodes
    #[command(subcommand)]
    Pool(pools::Command),
    /// Plan times in which nodes take no jobs
    #[command(subcommand)]
    Maintenance(maintenance::Command),
    /// Make join tokens for nodes; list and revoke any token
    #[command(subcommand)]
    Token(access::TokenCommand),
    /// Add, list, change and remove users
    #[command(subcommand)]
    User(access::UserCommand),
    /// Replace the cluster's certificate authority, while jobs run on
    #[command(subcommand)]
    Ca(ca::Command),
    /// The verbs of `az batchai`, for scripts that were written for it
    Batchai(batchai::BatchAi),
    /// Use a cluster from now on, with a token from its admin
    Login {
        /// The login token, or `-` to read it from stdin
        token: String,
    },
    /// Print the JSON Schema of job or pool files, for an editor
    Schema(schema::Schema),
}

impl Command {
    /// Returns the process's exit code.
    pub async fn execute(self) -> Result<u8> {
        keep_freed_memory();
        let client = Client::from_profile;
        match self {
            Self::Run(run) => return run.execute().await,
            Self::Batchai(command) => return command.execute().await,
            Self::Exec(exec) => return exec.execute(&client()?).await,
            Self::Attach { job } => return exec::attach(&client()?, job).await,
            Self::Wait { jobs } => return jobs::wait(&client()?, &jobs).await,
            Self::Hold { jobs } => return Ok(control::hold(&client()?, &jobs).await),
            Self::Release { jobs } => return Ok(control::release(&client()?, &jobs).await),
            Self::Requeue { jobs, task } => {
                return Ok(control::requeue(&client()?, &jobs, task).await);
            }
            Self::Signal(signal) => signal.execute(&client()?).await,
            Self::Cancel { targets, task } => {
                let client = client()?;
                let ids = targets.ids(&client, Verb::Cancel).await?;
                return match task {
                    Some(index) => Ok(control::cancel_task(&client, &ids, index).await),
                    None => jobs::cancel(&client, &ids).await,
                };
            }
            Self::Rm { targets, force } => {
                let client = client()?;
                let ids = targets.ids(&client, Verb::Remove).await?;
                return jobs::remove(&client, &ids, force).await;
            }
            Self::Storage(command) => command.execute(&client()?).await,
            Self::Secret(command) => command.execute(&client()?).await,
            Self::Submit(job) => return submit::submit(job).await,
            Self::Check { job, format } => submit::check(job, format),
            Self::Jobs(list) => list.execute(&client()?).await,
            Self::Show { job, task, format } => show::show(&client()?, job, task, format).await,
            Self::Top(top) => top.execute(&client()?).await,
            Self::Stacks(stacks) => stacks.execute(&client()?).await,
            Self::Events(events) => events.execute(&client()?).await,
            Self::Why { job, format } => tasks::why(&client()?, job, format).await,
            Self::Tasks(list) => list.execute(&client()?).await,
            Self::Retry { job } => tasks::retry(&client()?, job).await,
            Self::Priority { job, priority } => {
                tasks::set_priority(&client()?, job, priority).await
            }
            Self::Update(change) => change.update(&client()?).await,
            Self::Rerun(change) => change.rerun(&client()?).await,
            Self::Usage(usage) => usage.execute(&client()?).await,
            Self::Logs(logs) => logs.execute(&client()?).await,
            Self::Forward(forward) => forward.execute(&client()?).await,
            Self::Files(list) => list.execute(&client()?).await,
            Self::Get(get) => get.execute(&client()?).await,
            Self::Dashboard(dashboard) => dashboard.execute(client()?).await,
            Self::Nodes(list) => list.execute(&client()?).await,
            Self::Node(command) => return command.execute(&client()?).await,
            Self::Pools(format) => pools::list(&client()?, format).await,
            Self::Pool(command) => return command.execute().await,
            Self::Maintenance(command) => command.execute(&client()?).await,
            Self::Token(command) => command.execute(&client()?).await,
            Self::User(command) => command.execute(&client()?).await,
            Self::Ca(command) => command.execute(&client()?).await,
            Self::Login { token } => access::login(token).await,
            Self::Schema(schema) => schema.print(),
        }
        .map(|()| 0)
    }
}

/// By default glibc returns a transfer's buffers to the kernel as they are freed, and each of the
/// next ones is then faulted in again.
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set two numbers in the allocator.
    unsafe {
        use nix::libc::{M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, mallopt};
        mallopt(M_MMAP_THRESHOLD, 4 << 20);
        mallopt(M_TRIM_THRESHOLD, 32 << 20);
    }
}
