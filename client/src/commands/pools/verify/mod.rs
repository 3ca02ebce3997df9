//! `ranq pool verify`: tests a pool's nodes with ordinary jobs, and compares each with its peers.

mod jobs;
mod judge;
mod report;
mod rounds;
mod subject;
mod test;
mod tools;
mod verification;
mod versions;

use crate::{
    Client, Usage,
    commands::nodes,
    stops::EXIT_CANCELLED,
    terminal::{Format, Indicator, say},
};
use anyhow::Result;
use clap::{Args, value_parser};
use jobs::{Interrupted, Runner};
use ranq_proto::v1::{ChangeNodeRequest, GetCallerRequest, NodeChange};
use ranq_spec::{Duration, Image};
use report::NodeReport;
use subject::{Chosen, Subject};
use verification::Verification;

#[derive(clap::Args)]
pub struct Verify {
    pool: String,
    /// Judge only these, such as 'gpu[01-04]', beside a few idle peers [default: all]
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// Drain the nodes that fail
    #[arg(long)]
    drain: bool,
    /// Leave out these tests
    #[arg(long, value_name = "TEST,...", value_delimiter = ',')]
    skip: Vec<test::Kind>,
    /// How long each built-in measurement lasts
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = between("50ms", "1h"))]
    duration: Duration,
    /// How far a node may fall below its peers [default: 50 for disks, mounts and TCP, and else 25]
    #[arg(long, value_name = "PERCENT", value_parser = value_parser!(u8).range(1..100))]
    tolerance: Option<u8>,
    /// Give up on a node that is busy for this long
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = between("1s", "30d"))]
    wait: Duration,
    /// The level of `dcgmi diag`
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(1..=4))]
    dcgm_level: u8,
    /// Run the tests in this container image
    #[arg(long)]
    image: Option<Image>,
    /// Shell text that puts tools on PATH, such as `module load nccl-tests`
    #[arg(long, value_name = "TEXT")]
    prep: Option<String>,
    /// For the scheduler's own runs: how the names of the tests' jobs start
    #[arg(long, hide = true, default_value = "verify")]
    job_prefix: String,
    #[command(flatten)]
    format: Format,
}

fn between(
    least: &'static str,
    most: &'static str,
) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| match text.parse()? {
        time if time >= least.parse()? && time <= most.parse()? => Ok(time),
        _ => Err(format!("give a time from {least} to {most}")),
    }
}

/// The scheduler cannot judge them, and would learn of a slip only when a node joins.
pub fn check_flags(pool: &ranq_spec::Pool) -> Result<(), Usage> {
    let command = Verify::augment_args(clap::Command::new("verify")).disable_help_flag(true);
    let words = ["verify", &pool.name].into_iter().chain(pool.verify_flags.iter().map(|it| &**it));
    let why = match command.try_get_matches_from(words) {
        Ok(flags) if flags.contains_id("nodes") => "each must start with `--`".into(),
        Ok(_) => return Ok(()),
        Err(error) => {
            error.to_string().lines().next().unwrap_or_default().replacen("error: ", "", 1)
        }
    };
    Err(Usage(format!("`verify_flags` is wrong: {why}; see `ranq pool verify --help`")))
}

impl Verify {
    /// Returns the process's exit code.
    pub async fn execute(self, client: &Client) -> Result<u8> {
        if !client.connection.cluster().get_caller(GetCallerRequest {}).await?.into_inner().admin {
            Err(Usage("only an admin can verify a pool, since the tests take whole nodes".into()))?;
        }
        let named = match &self.nodes[..] {
            [] => Vec::new(),
            lists => nodes::select(client, lists, Some(&self.pool)).await?,
        };
        let named = named.into_iter().map(|node| node.name).collect();
        let pool = client.pool(&self.pool).await?;
        let Chosen { subjects, busy_peers } =
            subject::choose(&self.pool, &named, client.nodes("").await?)?;
        let verification = Verification {
            flags: &self,
            pool,
            subjects,
            busy_peers,
            runner: Runner::new(client, self.wait)?,
            status: Indicator::status(),
        };
        let (peers, mut judged): (Vec<_>, Vec<_>) = match verification.run().await {
            Err(error) if error.is::<Interrupted>() => {
                say(&error.to_string());
                return Ok(EXIT_CANCELLED);
            }
            subjects => subjects?.into_iter().partition(|it| it.is_peer),
        };
        // One refusal must not keep the other nodes in service, or lose the report.
        let mut refused = None;
        for subject in &mut judged {
            let result = self.act_on(client, subject).await;
            refused = result.err().map(|error| crate::report(&error)).or(refused);
        }
        let peers = peers.into_iter().filter(|it| it.has_run_a_job).map(|it| it.report.name);
        let reports = Vec::from_iter(judged.into_iter().map(|it| it.report));
        report::print_all(self.format, &self.pool, &reports, &Vec::from_iter(peers))?;
        Ok(refused.unwrap_or(u8::from(!reports.iter().all(NodeReport::has_passed))))
    }

    /// Lets a new node in or keeps it out, and with `--drain` drains one that has failed.
    async fn act_on(&self, client: &Client, subject: &mut Subject) -> Result<()> {
        let report = &mut subject.report;
        let change = async |change: NodeChange, reason: String| {
            let (name, change) = (report.name.clone(), change.into());
            let request = ChangeNodeRequest { name, change, reason };
            let call =
                async || Ok(client.connection.cluster().change_node(request.clone()).await?);
            client.retry(call).await
        };
        let failures = report.failures.join("; ");
        match (report.has_passed(), report.has_failed()) {
            _ if !subject.is_unverified => {}
            (true, _) => drop(change(NodeChange::Admit, String::new()).await?),
            (_, true) => drop(change(NodeChange::Reject, failures.clone()).await?),
            _ => drop(change(NodeChange::Defer, report.inconclusive.join("; ")).await?),
        }
        // The reason that an admin gave for an earlier drain is kept.
        if self.drain && report.has_failed() && !subject.is_drained {
            change(NodeChange::Drain, format!("it failed `pool verify`: {failures}")).await?;
            report.drained = true;
        }
        Ok(())
    }
}
