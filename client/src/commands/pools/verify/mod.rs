//! `ranq pool verify`: tests a pool's nodes with ordinary jobs, and compares each with its peers.

mod jobs;
mod judge;
mod report;
mod rounds;
mod settings;
mod subject;
mod test;
mod tools;
mod verification;
mod versions;

use crate::{
    Client, Usage,
    commands::nodes,
    stops::EXIT_CANCELLED,
    terminal::{Format, Indicator, remark, say},
};
use anyhow::Result;
use clap::{Args, FromArgMatches};
use jobs::{Interrupted, Runner};
use ranq_proto::v1::{ChangeNodeRequest, GetCallerRequest, NodeChange};
use report::NodeReport;
use settings::Settings;
use subject::{Chosen, Subject};
use verification::Verification;

#[derive(clap::Args)]
pub struct Verify {
    /// The pool whose nodes are tested
    pool: String,
    /// Judge only these, such as 'gpu[01-04]', beside a few idle peers [default: all]
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// Drain the nodes that fail
    #[arg(long)]
    drain: bool,
    #[command(flatten)]
    settings: Settings,
    /// For the scheduler's own runs: how the names of the tests' jobs start
    #[arg(long, hide = true, default_value = "verify")]
    job_prefix: String,
    #[command(flatten)]
    format: Format,
}

/// The scheduler cannot judge them, and would learn of a slip only when a node joins.
pub fn check_flags(pool: &ranq_spec::Pool) -> Result<(), Usage> {
    flags_of(pool).map(drop)
}

fn flags_of(pool: &ranq_spec::Pool) -> Result<Verify, Usage> {
    let command = Verify::augment_args(clap::Command::new("verify")).disable_help_flag(true);
    let words = ["verify", &pool.name].into_iter().chain(pool.verify_flags.iter().map(|it| &**it));
    let why = match command.try_get_matches_from(words).and_then(|it| Verify::from_arg_matches(&it))
    {
        Ok(flags) if flags.nodes.is_empty() => return Ok(flags),
        Ok(_) => "each must start with `--`".into(),
        Err(error) => {
            error.to_string().lines().next().unwrap_or_default().replacen("error: ", "", 1)
        }
    };
    Err(Usage(format!("`verify_flags` is wrong: {why}; see `ranq pool verify --help`")))
}

impl Verify {
    /// Returns the process's exit code.
    pub async fn execute(mut self, client: &Client) -> Result<u8> {
        if !client.connection.cluster().get_caller(GetCallerRequest {}).await?.into_inner().admin {
            Err(Usage("only an admin can verify a pool, since the tests take whole nodes".into()))?;
        }
        let named = match &self.nodes[..] {
            [] => Vec::new(),
            lists => nodes::select(client, lists, Some(&self.pool)).await?,
        };
        let named = named.into_iter().map(|node| node.name).collect();
        let pool = client.pool(&self.pool).await?;
        let spec = super::spec_of(&pool)?;
        let usual = flags_of(&spec)?;
        if !spec.verify_flags.is_empty() {
            remark(&format!("the pool's `verify_flags` are {}", spec.verify_flags.join(" ")));
        }
        let weaker_flag = self.settings.weaker_than(&usual.settings);
        self.settings = self.settings.or(usual.settings);
        let Chosen { subjects, busy_peers } =
            subject::choose(&self.pool, &named, client.nodes("").await?)?;
        let verification = Verification {
            flags: &self,
            pool,
            subjects,
            busy_peers,
            runner: Runner::new(client, self.settings.wait())?,
            status: Indicator::status(),
        };
        let (peers, mut judged): (Vec<_>, Vec<_>) = match verification.run().await {
            Err(error) if error.is::<Interrupted>() => {
                say(&error.to_string());
                return Ok(EXIT_CANCELLED);
            }
            subjects => subjects?.into_iter().partition(|it| it.is_peer),
        };
        let has_standard = peers.iter().chain(&judged).any(Subject::can_be_standard);
        // One refusal must not keep the other nodes in service, or lose the report.
        let mut refused = None;
        for subject in &mut judged {
            subject.report.not_admitted = subject.why_not_admitted(weaker_flag, has_standard);
            // The pool's flags are meant for new nodes, so they drain none that is in service.
            let drains = self.drain || (usual.drain && subject.is_unverified);
            let result = Self::act_on(client, subject, drains).await;
            refused = result.err().map(|error| crate::report(&error)).or(refused);
        }
        let peers = peers.into_iter().filter(|it| it.has_run_a_job).map(|it| it.report.name);
        let reports = Vec::from_iter(judged.into_iter().map(|it| it.report));
        report::print_all(self.format, &self.pool, &reports, &Vec::from_iter(peers))?;
        Ok(refused.unwrap_or(u8::from(!reports.iter().all(NodeReport::has_passed))))
    }

    /// Lets a new node in or keeps it out, and may drain one that has failed.
    async fn act_on(client: &Client, subject: &mut Subject, drains: bool) -> Result<()> {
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
            (true, _) if report.not_admitted.is_some() => {}
            (true, _) => {
                change(NodeChange::Admit, String::new()).await?;
                report.admitted = true;
            }
            (_, true) => drop(change(NodeChange::Reject, failures.clone()).await?),
            _ => drop(change(NodeChange::Defer, report.inconclusive.join("; ")).await?),
        }
        // The reason that an admin gave for an earlier drain is kept.
        if drains && report.has_failed() && !subject.is_drained {
            change(NodeChange::Drain, format!("it failed `pool verify`: {failures}")).await?;
            report.drained = true;
        }
        Ok(())
    }
}
