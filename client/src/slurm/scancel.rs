//! `scancel`.

use super::{
    parse,
    report::{Selection, ids_in},
    tell, usage, with_client,
};
use crate::{
    Client,
    error::{describe, status_in},
};
use anyhow::Result;
use ranq_proto::v1::{self, SignalTarget};
use ranq_spec::{SignalName, foreign::slurm::JobId};
use tonic::Code;

const OPTIONS: &str =
    "A|account= b|batch M|clusters= f|full H|hurry me n|name=|jobname w|nodelist= p|partition=
    Q|quiet s|signal= t|states= u|user=";
const FILTERS: [&str; 7] = ["account", "me", "name", "nodelist", "partition", "states", "user"];

pub fn run(words: &[String]) -> Result<u8> {
    let Some((options, rest)) = parse("scancel [OPTIONS] [JOB...]", OPTIONS, words)? else {
        return Ok(0);
    };
    let ids = ids_in(rest.iter().map(String::as_str)).map_err(usage)?;
    let has_filter = FILTERS.iter().any(|name| options.has(name));
    // `--user=$UNSET` must not come to mean everyone.
    if let Some(name) = FILTERS
        .iter()
        .find(|name| **name != "me" && options.has(name) && options.list(name).is_empty())
    {
        return Err(usage(format!("--{name} is empty; give it a value")));
    } else if ids.is_empty() && !has_filter {
        return Err(usage(
            "No job identification provided; give ids, or a filter such as --me".into(),
        ));
    }
    let target = match (options.has("full"), options.has("batch")) {
        (true, _) => SignalTarget::All,
        (_, true) => SignalTarget::Command,
        _ => SignalTarget::Steps,
    };
    let name = options
        .read("signal", str::parse::<SignalName>)
        .map_err(usage)?
        .filter(|&name| name != SignalName::Kill);
    let signal = name.map(|name| v1::Signal { name: format!("SIG{name}"), target: target.into() });
    let selection =
        Selection { ids: ids.clone(), ..Selection::from_options(&options).map_err(usage)? };
    with_client(async |client| {
        let ids =
            if has_filter { selected(client, selection, signal.is_some()).await? } else { ids };
        let mut code = 0;
        for (id, result) in ids.iter().zip(act(client, &ids, signal).await?) {
            // As in Slurm, a job that is gone is no failure.
            if let Some(error) =
                result.err().filter(|it| status_in(it).is_none_or(|it| it.code() != Code::NotFound))
            {
                tell("scancel", &format!("error: job {id}: {}", describe(&error)));
                code = 1;
            }
        }
        Ok(code)
    })
}

async fn selected(
    client: &Client,
    mut selection: Selection,
    only_running: bool,
) -> Result<Vec<JobId>> {
    // These filters can pick some of an array's tasks.
    let picks_tasks = !selection.states.is_empty()
        || !selection.nodes.is_empty()
        || selection.ids.iter().any(|id| id.task.is_some());
    selection.unfolds = picks_tasks;
    let (mut entries, _) = selection.entries(client).await?;
    entries
        .retain(|entry| !(entry.task.state().has_ended() || (only_running && entry.is_pending())));
    let mut ids = Vec::from_iter(
        entries.iter().map(|it| JobId { task: it.id.task.filter(|_| picks_tasks), ..it.id }),
    );
    ids.dedup();
    Ok(ids)
}

/// Returns how it went for each.
async fn act(
    client: &Client,
    ids: &[JobId],
    signal: Option<v1::Signal>,
) -> Result<Vec<Result<()>>> {
    let whole = Vec::from_iter(
        ids.iter().filter(|id| id.task.is_none() && signal.is_none()).map(|id| id.job),
    );
    let mut cancelled = client.cancel_each(&whole).await?.into_iter();
    let mut results = Vec::new();
    // The last tasks go first, so that none starts in the room that another leaves.
    for &JobId { job, task } in ids.iter().rev() {
        let jobs = || client.connection.jobs();
        results.push(match (&signal, task) {
            // A repeat would signal it twice, so this is tried once.
            (Some(signal), _) => {
                let sent = jobs()
                    .signal_job(v1::SignalJobRequest { job, task, signal: Some(signal.clone()) })
                    .await;
                sent.map(drop).map_err(Into::into)
            }
            (None, Some(_)) => client
                .retry(async || Ok(jobs().cancel_job(v1::CancelJobRequest { job, task }).await?))
                .await
                .map(drop),
            (None, None) => cancelled.next_back().transpose().map(drop),
        });
    }
    results.reverse();
    Ok(results)
}
