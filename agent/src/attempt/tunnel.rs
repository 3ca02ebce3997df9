//! Passes a user's tunnel between the scheduler and the job's supervisor.

use super::{
    contain::Contained,
    record::{Note, Record},
};
use crate::node::Node;
use crate::supervisor::protocol::{self, Order, TunnelRequest};
use anyhow::{Context, Result, ensure};
use ranq_proto::v1::{Command, TunnelQuestion, TunnelReply, tunnel_target::To};
use std::time::Duration;
use tokio::{
    sync::{Semaphore, mpsc},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;

/// Each has a connection, so that a stalled one holds up nothing else. These must leave room for
/// the node's own within the scheduler's limit.
const MOST_TUNNELS: usize = 512;
static TUNNELS: Semaphore = Semaphore::const_new(MOST_TUNNELS);
const PATIENCE: Duration = Duration::from_secs(20);
const ANY_SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";

/// Returns once the scheduler has the other end.
pub async fn serve_tunnel(node: &Node, question: TunnelQuestion) -> Result<()> {
    let (record, mut target) = (
        Record::new(&node.state, question.attempt.unwrap_or_default()),
        question.target.unwrap_or_default(),
    );
    // A job has one console, and other jobs must not be able to keep its user out.
    let slot = TUNNELS.try_acquire().ok();
    ensure!(
        slot.is_some() || matches!(target.to, Some(To::Console(_))),
        "it has {MOST_TUNNELS} commands and forwarded connections open; end some"
    );
    if let (Some(To::Command(command)), Some(Contained::EachRank(words))) =
        (&mut target.to, record.read_json(Note::Container))
    {
        if *command == Command::default() {
            command.script = ANY_SHELL.into();
        }
        *command = Contained::wrap(&words, std::mem::take(command));
    }
    let mut supervisor = record.connect().await.ok().with_context(|| {
        format!("the job has no processes there now; `ranq show {}` says why", record.id.job)
    })?;
    let tunnel = Some(TunnelRequest { attempt: question.attempt, target: Some(target) });
    protocol::send(&mut supervisor, &Order { tunnel, ..Order::default() }).await?;
    let answer = timeout(PATIENCE, protocol::receive(&mut supervisor)).await;
    let first: TunnelReply =
        answer.ok().and_then(Result::ok).context("the job's supervisor did not answer")?;
    ensure!(first.error.is_empty(), first.error);

    let (replies, outbound) = mpsc::channel(2);
    replies.try_send(TunnelReply { ticket: question.ticket, ..TunnelReply::default() })?;
    replies.try_send(first)?;
    let mut scheduler = node.identity.connect().agents();
    let mut inputs = scheduler.serve_tunnel(ReceiverStream::new(outbound)).await?.into_inner();
    tokio::spawn(async move {
        let (_slot, (mut reader, mut writer)) = (slot, supervisor.split());
        let pass_inputs = async {
            while let Ok(Some(input)) = inputs.message().await {
                let _ = protocol::send(&mut writer, &input).await;
            }
        };
        // It ends only if the scheduler has gone: dropping `inputs` sooner would lose the last replies.
        let pass_replies = async move {
            while let Ok(reply) = protocol::receive(&mut reader).await {
                if replies.send(reply).await.is_err() {
                    return;
                }
            }
            drop(replies);
            std::future::pending().await
        };
        tokio::select! {
            () = pass_inputs => {}
            () = pass_replies => {}
        }
    });
    Ok(())
}
