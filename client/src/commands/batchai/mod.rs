//! `ranq batchai`, which takes the verbs and flags of `az batchai`.
//!
//! A cluster is a pool. Resource groups, workspaces and experiments are not stored: they start the names of jobs.

mod clusters;
mod files;
mod jobs;
mod output;

use crate::{Client, Usage, foreign::Placeholders};
use anyhow::Result;
use ranq_spec::foreign::batchai::Context;
use serde_json::{Value, json};
use std::{collections::BTreeSet, io::IsTerminal};

#[derive(clap::Args)]
pub struct BatchAi {
    #[command(subcommand)]
    noun: Noun,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: output::Output,
}

#[derive(clap::Subcommand)]
enum Noun {
    /// A name for a set of experiments
    #[command(subcommand)]
    Workspace(Group),
    /// A name for a set of jobs
    #[command(subcommand)]
    Experiment(Group),
    /// A pool
    #[command(subcommand)]
    Cluster(clusters::Command),
    /// A job from a job.json
    #[command(subcommand)]
    Job(jobs::Command),
}

#[derive(clap::Args)]
struct Scope {
    #[arg(short = 'g', long, global = true, default_value = "default", value_parser = plain_name)]
    resource_group: String,
    #[arg(short, long, global = true, default_value = "default", value_parser = plain_name)]
    workspace: String,
    #[arg(short, long, global = true, default_value = "default", value_parser = plain_name)]
    experiment: String,
}

#[derive(clap::Args)]
struct Named {
    #[arg(short, long, value_parser = plain_name)]
    name: String,
}

#[derive(clap::Args)]
struct Doomed {
    #[arg(short, long, value_parser = plain_name)]
    name: String,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Do not wait for a job to stop; a deletion waits anyway
    #[arg(long)]
    no_wait: bool,
}

#[derive(clap::Subcommand)]
enum Group {
    /// Print it; any name can be used without this
    Create {
        #[command(flatten)]
        named: Named,
        #[arg(short, long)]
        location: Option<String>,
    },
    /// Print it
    Show(Named),
    /// List those that have jobs
    List,
    /// Stop and remove its jobs; their files on storage stay
    Delete(Doomed),
}

#[derive(clap::Args)]
struct MountFlags {
    #[command(flatten)]
    placeholders: Placeholders,
    /// A share of the storage account to mount
    #[arg(long, value_name = "SHARE")]
    afs_name: Option<String>,
    #[arg(long, value_name = "PATH", default_value = "afs")]
    afs_mount_path: String,
    /// A container of the storage account to mount
    #[arg(long, alias = "container-name", value_name = "CONTAINER")]
    bfs_name: Option<String>,
    #[arg(long, alias = "container-mount-path", value_name = "PATH", default_value = "bfs")]
    bfs_mount_path: String,
    /// A storage to mount
    #[arg(long, value_name = "STORAGE")]
    nfs: Option<String>,
    #[arg(long, value_name = "PATH", default_value = "nfs")]
    nfs_mount_path: String,
}

fn plain_name(text: &str) -> Result<String, String> {
    ranq_spec::check_name("resource", text).map(|()| text.into())
}

impl MountFlags {
    fn context(&self, scope: &Scope, name: &str) -> Result<Context> {
        let mut context = self.placeholders.context(name)?;
        context.scope =
            [&scope.resource_group, &scope.workspace, &scope.experiment].map(String::clone);
        self.afs_name.iter().for_each(|share| context.add_share(share, &self.afs_mount_path));
        self.bfs_name
            .iter()
            .for_each(|container| context.add_container(container, &self.bfs_mount_path));
        self.nfs.iter().for_each(|server| context.add_server(server, &self.nfs_mount_path));
        Ok(context)
    }
}

impl Doomed {
    fn confirm(&self, verb: &str) -> Result<()> {
        let mut answer = Vec::new();
        if !self.yes && std::io::stdin().is_terminal() {
            crate::terminal::say(&format!("{verb} {}? (y/n)", self.name));
            answer = ranq_spec::input::read_line(std::io::stdin().lock())?;
        }
        let is_sure = self.yes || answer.trim_ascii().eq_ignore_ascii_case(b"y");
        Ok(is_sure
            .then_some(())
            .ok_or_else(|| Usage(format!("nothing was done; add --yes to {verb} {}", self.name)))?)
    }
}

impl Group {
    /// `above` starts the names of the jobs in all groups of this kind.
    async fn execute(self, client: &Client, above: &str) -> Result<Value> {
        let view = |name: &str| json!({"name": name, "provisioningState": "succeeded"});
        Ok(match self {
            Self::Create { named, .. } | Self::Show(named) => view(&named.name),
            Self::List => {
                let jobs = jobs::beneath(client, above).await?;
                let names = jobs.iter().filter_map(|job| job.name[above.len()..].split('/').next());
                BTreeSet::from_iter(names).into_iter().map(view).collect()
            }
            Self::Delete(doomed) => {
                doomed.confirm("delete")?;
                for job in jobs::beneath(client, &format!("{above}{}/", doomed.name)).await? {
                    jobs::delete(client, job.id).await?;
                }
                Value::Null
            }
        })
    }
}

impl BatchAi {
    pub async fn execute(self) -> Result<u8> {
        let (printer, client) = (self.output.printer()?, Client::from_profile()?);
        let value = match self.noun {
            Noun::Workspace(verb) => {
                verb.execute(&client, &format!("{}/", self.scope.resource_group)).await?
            }
            Noun::Experiment(verb) => {
                verb.execute(
                    &client,
                    &format!("{}/{}/", self.scope.resource_group, self.scope.workspace),
                )
                .await?
            }
            Noun::Cluster(verb) => verb.execute(&client, &self.scope).await?,
            Noun::Job(jobs::Command::Wait { named, .. }) => {
                let job = jobs::find(&client, &self.scope, &named.name).await?;
                return super::jobs::wait(&client, &[job.id]).await;
            }
            Noun::Job(jobs::Command::Other(verb)) => verb.execute(&client, &self.scope).await?,
        };
        printer(value).map(|()| 0)
    }
}
