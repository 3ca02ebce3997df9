//! Lists, reads and writes storage for a client that has no mount. The agent only passes
//! messages between the scheduler and a storage worker.

use crate::{
    node::Node,
    storage::{
        Definition, Use, Waiting,
        worker::{Location, Task},
    },
    supervisor::protocol,
    tool,
};
use anyhow::{Context, Result, anyhow};
use ranq_files::path_of;
use ranq_proto::v1::{Errand, ErrandReply, StorageQuestion, errand::Work};
use std::{path::Path, process::Stdio};
use tokio::{process::Child, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

/// Returns once the scheduler can send requests.
pub async fn serve(node: &Node, question: StorageQuestion) -> Result<()> {
    let mount = question.mount.unwrap_or_default();
    let account = node.account(question.account.unwrap_or_default()).await?;
    let volume = node.volumes.acquire(Definition::of(&mount)?);
    volume.ensure(1).await?;
    volume.forget_listings().await?;
    let (location, complaints) =
        (Location { root: volume.root(), path: mount.path.clone(), account }, tool::scratch()?);
    let mut command =
        Task::Transfer { location, follows_no_link: question.follows_no_link }.command();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(complaints.try_clone()?);
    let worker = command.process_group(0).kill_on_drop(true).spawn()?;

    let (replies, outbound) = mpsc::channel(1);
    replies.try_send(ErrandReply { ticket: question.ticket, ..ErrandReply::default() })?;
    let mut scheduler = node.identity.connect().agents();
    let requests = scheduler.run_errands(ReceiverStream::new(outbound)).await?.into_inner();
    let transferring = node.transfers.subscribe();
    tokio::spawn(async move {
        let (mut requests, _transferring) = (requests, transferring);
        let failure = tokio::select! {
            relayed = relay(worker, &mut requests, &replies, &volume, &mount.path) => match relayed {
                Ok(()) => return,
                Err(error) => format!("{error:#}: {}", tool::words(&tool::tail(&complaints))),
            },
            fault = volume.until_faulty() => fault,
        };
        let _ = replies
            .send(ErrandReply { error: failure, is_last: true, ..ErrandReply::default() })
            .await;
        // Dropping the stream first would lose that reply.
        drop(replies);
        while let Ok(Some(_)) = requests.message().await {}
    });
    Ok(())
}

async fn relay(
    mut worker: Child,
    requests: &mut Streaming<Errand>,
    replies: &mpsc::Sender<ErrandReply>,
    volume: &Use,
    path: &str,
) -> Result<()> {
    let (mut input, mut output) =
        worker.stdin.take().zip(worker.stdout.take()).context("the worker has no pipes")?;
    // What is unsent now is waited for only if this transfer names it, as a repeat does.
    let earlier = std::sync::Mutex::new(volume.unsent(path).await?);
    let earlier_now = || earlier.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    let is_flushing = std::sync::atomic::AtomicBool::new(false);
    let pass_requests = async {
        while let Ok(Some(next)) = requests.message().await {
            is_flushing.store(
                matches!(next.work, Some(Work::Flush(_))),
                std::sync::atomic::Ordering::Relaxed,
            );
            if let Some(Work::Write(request)) = &next.work {
                earlier_now().retain(|file| {
                    !request
                        .planned
                        .iter()
                        .any(|name| file.path == Path::new(path).join(path_of(name)))
                });
            }
            // A worker that has gone has its say on the other pipe.
            let _ = protocol::send(&mut input, &next).await;
        }
    };
    let pass_replies = async {
        loop {
            let reply: ErrandReply =
                protocol::receive(&mut output).await.context("the transfer failed")?;
            if is_flushing.load(std::sync::atomic::Ordering::Relaxed) {
                let earlier = earlier_now().clone();
                let (progress, mut heard) = tokio::sync::watch::channel(Waiting::default());
                let trouble = async {
                    heard.wait_for(|now| now.trouble.is_some()).await.ok()?.trouble.clone()
                };
                tokio::select! {
                    flushed = volume.flush(path, &earlier, &progress) => flushed?,
                    Some(why) = trouble => return Err(anyhow!("the upload fails: {why}")),
                }
            }
            if replies.send(reply).await.is_err() {
                return Ok(());
            }
        }
    };
    tokio::select! {
        () = pass_requests => Ok(()),
        failed = pass_replies => failed,
    }
}
