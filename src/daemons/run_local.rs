//! `ranq run --local N`. The daemons run inside this process, and the supervisors end with
//! it, so that nothing is left running even after SIGKILL.

use super::local::{LocalCluster, wait_until};
use anyhow::{Context, Result, anyhow};
use clap::Parser;
use ranq_client::{Client, EXIT_CANCELLED, LocalRun, Run, Usage, say};
use ranq_scheduler::Scheduler;
use std::{ffi::OsString, fs, os::unix::fs::PermissionsExt};

pub fn run_local(run: Run, nodes: u16) -> Result<u8> {
    crate::block_on(tokio::runtime::Builder::new_multi_thread(), async {
        let run = run.for_local_cluster(nodes)?;
        super::service::allow_many_files();
        let dir = tempfile::Builder::new()
            .prefix("ranq-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir();
        let dir = dir.context("cannot make a folder for the cluster; set TMPDIR")?;
        let cluster = LocalCluster { dir: dir.path().to_owned(), nodes };
        let result = run_on(&cluster, run).await;
        let mut uncollected = Vec::new();
        for name in cluster.names() {
            uncollected.extend(ranq_agent::end_all_jobs(&cluster.dir.join(name)).await?);
        }
        let has_blobs = cluster.dir.join("scheduler/data/blobs").exists();
        let is_settled = result.as_ref().map_or_else(|it| it.is::<Usage>(), Option::is_some);
        if !uncollected.is_empty() || (has_blobs && !is_settled) {
            let dir = dir.keep();
            say(&format!("the job's files are kept; `ranq up --dir {}` opens them", dir.display()));
            uncollected.iter().for_each(|it| say(&format!("a node's are in {}", it.display())));
        }
        Ok(result?.unwrap_or(EXIT_CANCELLED))
    })
}

fn options<T: Parser>(flags: Vec<OsString>, more: &[&str]) -> Result<T> {
    Ok(T::try_parse_from(
        ["ranq".into()].into_iter().chain(flags).chain(more.iter().map(OsString::from)),
    )?)
}

async fn run_on(cluster: &LocalCluster, run: LocalRun) -> Result<Option<u8>> {
    // No file may stay behind on a node that is about to vanish.
    let scheduler =
        Scheduler::open(options(cluster.scheduler_flags(), &["--work-limit", "1024PiB"])?).await?;
    let client = Client::new(scheduler.admin_token())?;
    let rest = async {
        cluster.write_join_token(&client).await?;
        let agent = async |index| {
            ranq_agent::run(
                options(cluster.agent_flags(index), &["--end-jobs-on-exit"])?,
                std::future::pending(),
            )
            .await
        };
        let ready = async {
            wait_until("the nodes to start", async || client.are_ready(&cluster.names()).await)
                .await?;
            Ok(client)
        };
        tokio::select! {
            code = run.execute(ready) => code,
            ended = futures_util::future::try_join_all((0..cluster.nodes).map(agent)) => {
                ended.and(Err(anyhow!("the nodes have stopped")))
            }
        }
    };
    tokio::select! {
        code = rest => code,
        ended = scheduler.serve(std::future::pending()) => ended.and(Err(anyhow!("the scheduler has stopped"))),
    }
}
