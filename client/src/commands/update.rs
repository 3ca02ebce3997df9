//! `update` and `rerun`, which apply flags to the file of a job that the scheduler has.

use crate::{
    Client, Usage,
    job_flags::Flags,
    terminal::{print, remark, warn},
};
use anyhow::{Context, Result};
use ranq_proto::{
    random_hex,
    v1::{SubmitJobRequest, UpdateJobRequest},
};
use ranq_spec::{Command, Job};
use serde_json::{Map, Value, json};

#[derive(clap::Args)]
pub struct Change {
    job: u64,
    /// A new command, to run as it is, with no shell
    #[arg(last = true, value_name = "COMMAND", conflicts_with = "command")]
    argv: Vec<String>,
    #[command(flatten)]
    flags: Flags,
}

async fn file_of(client: &Client, id: u64) -> Result<Job> {
    serde_json::from_str(&client.job(id).await?.spec)
        .with_context(|| format!("job {id} has fields that this ranq does not know; upgrade it"))
}

impl Change {
    fn apply(self, spec: &mut Job) -> Result<()> {
        let Self { job, argv, mut flags } = self;
        if !flags.send.is_empty() {
            Err(Usage(format!(
                "job {job} keeps the files that it was sent; to send others, use `ranq submit`"
            )))?;
        }
        let script = flags.command.take().map(Command::Script);
        if let Some(command) = script.or((!argv.is_empty()).then_some(Command::Argv(argv))) {
            spec.command = command;
        }
        flags.apply(spec);
        Ok(())
    }

    /// It sends only the fields that differ, so that it undoes no one else's change.
    pub async fn update(self, client: &Client) -> Result<()> {
        let (job, mut spec) = (self.job, file_of(client, self.job).await?);
        let old = json!(spec);
        self.apply(&mut spec)?;
        let new = json!(spec);
        let names = [&old, &new].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
        let changed = names.filter(|name| old[*name] != new[*name]);
        let changes = Map::from_iter(changed.map(|name| (name.clone(), new[name].clone())));
        if changes.is_empty() {
            warn(&format!("nothing of job {job} has changed; give a flag with a new value"));
            return Ok(());
        }
        let request = UpdateJobRequest { job, changes: Value::Object(changes).to_string() };
        let call = async || Ok(client.connection.jobs().update_job(request.clone()).await?);
        client.retry(call).await?.into_inner().warnings.iter().for_each(|warning| warn(warning));
        remark(&format!("job {job} is changed"));
        Ok(())
    }

    pub async fn rerun(self, client: &Client) -> Result<()> {
        let rerun_of = Some(self.job);
        // What the old job waited for is past, and may have been removed. It still needs its inputs.
        let mut spec = Job {
            after: Vec::new(),
            after_start: Vec::new(),
            after_failure: Vec::new(),
            after_each: Vec::new(),
            after_mode: None,
            hold: false,
            ..file_of(client, self.job).await?
        };
        let read = Vec::from_iter(spec.inputs.values().filter_map(ranq_spec::JobInput::id));
        spec.after_any.retain(|other| read.contains(other));
        self.apply(&mut spec)?;
        spec.check()?;
        let (job_file, idempotency_key) = (spec.to_json(), random_hex(16)?);
        let request =
            SubmitJobRequest { job_file, idempotency_key, rerun_of, ..Default::default() };
        let call = async || Ok(client.connection.jobs().submit_job(request.clone()).await?);
        let job = client.retry(call).await?.into_inner();
        job.warnings.iter().for_each(|warning| warn(warning));
        print(&job.id.to_string())
    }
}
