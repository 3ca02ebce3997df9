//! Answers what the scheduler asks of this node, each question in a task of its own.

use crate::{
    admin_command,
    attempt::{self, Registry},
    node::Node,
    node_prep, own_log, transfers,
};
use anyhow::{Result, anyhow};
use ranq_proto::v1::{
    Answer, AttemptId, Done, Question, answer::Result as Reply, from_agent::Body, question::Topic,
};
use std::sync::Arc;
use tokio::sync::mpsc;

pub async fn answer(
    node: Arc<Node>,
    registry: Arc<Registry>,
    question: Question,
    outbox: mpsc::Sender<Body>,
) {
    let is_for_a_user = !matches!(question.topic, Some(Topic::Save(_) | Topic::Prefetch(_)));
    let _transferring = is_for_a_user.then(|| node.transfers.subscribe());
    let reply = reply(&node, &registry, question.topic).await;
    let result = Some(reply.unwrap_or_else(|error| Reply::Error(format!("{error:#}"))));
    let _ = outbox.send(Body::Answer(Answer { id: question.id, result })).await;
}

async fn reply(node: &Arc<Node>, registry: &Registry, topic: Option<Topic>) -> Result<Reply> {
    let done = |()| Reply::Done(Done {});
    match topic.ok_or_else(|| anyhow!("its agent is too old for this"))? {
        Topic::PrepLog(_) => node_prep::read_log(&node.state).await.map(Reply::PrepLog),
        Topic::AgentLog(_) => own_log::read(&node.state).await.map(Reply::PrepLog),
        Topic::Command(wanted) => admin_command::serve(node, *wanted).await.map(done),
        Topic::Retrieve(wanted) => attempt::retrieve(node, wanted).await.map(Reply::Retrieved),
        Topic::Storage(wanted) => transfers::serve(node, *wanted).await.map(done),
        Topic::Tunnel(wanted) => attempt::serve_tunnel(node, *wanted).await.map(done),
        Topic::Save(step) => registry.savers.answer(step).await.map(|it| Reply::Save(it.into())),
        Topic::Stacks(id) => attempt::take_stacks(node, id).await.map(Reply::Stacks),
        Topic::Prefetch(wanted) => {
            let next = wanted.id.unwrap_or_default();
            registry.savers.send_ahead(AttemptId { number: next.number.saturating_sub(1), ..next });
            registry.prefetches.start(node, *wanted).await.map(done)
        }
        Topic::Discard(id) => {
            registry.prefetches.discard(id);
            attempt::discard(&node.state, id).await.map(done)
        }
    }
}
