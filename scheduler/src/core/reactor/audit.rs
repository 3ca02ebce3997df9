//! Records who has made a call. The event is committed with the change that the call made.

use crate::core::{
    Core,
    model::{Act, Caller, StoredToken, Via},
};
use ranq_proto::v1::{Event, EventKind};

fn sign(event: &mut Event, by: &Caller) {
    event.by = Some(by.name.clone());
    match &by.via {
        Via::Scheduler => {}
        Via::Token(id) => event.by_token = Some(id.clone()),
        Via::Job(id) => event.by_job = Some(id.0),
    }
}

fn record(core: &mut Core, mut event: Event) {
    let node = event.node.as_ref().and_then(|name| core.tables.nodes.find(name));
    if let Some(node) = node.filter(|_| event.pool.is_empty()) {
        event.pool.clone_from(&node.pool);
    }
    core.outbox.record(event.kind(), event, core.tables.now);
}

/// To be called once the change has been made, in the same turn.
pub fn on_act(core: &mut Core, by: &Caller, Act(mut event): Act) {
    event.text = format!("{} {}", by.name, event.text);
    sign(&mut event, by);
    record(core, event);
}

/// For a command that makes many calls, as `forward` does. It is recorded once a minute.
pub fn on_repeated_act(core: &mut Core, by: &Caller, act: Act) {
    if core.outbox.is_new(format!("{:?} {:.1000}", by.via, act.0.text), core.tables.now) {
        on_act(core, by, act);
    }
}

/// For a change that has an event of its own, which then needs no second one. Names the caller in
/// those of this kind that follow event `after`, and returns whether there were any.
pub fn on_own_events(core: &mut Core, by: &Caller, after: u64, own: Own) -> bool {
    let mut is_signed = false;
    for event in core.outbox.edit_events_after(after) {
        match (own, event.kind()) {
            (Own::Submitted, EventKind::JobSubmitted) => {}
            (Own::Cancelled(id), EventKind::JobCancelled) if event.job == Some(id) => {}
            (Own::Retried, EventKind::JobRetried) if event.attempt.is_none() => {
                event.text += &format!(" by {}", by.name);
            }
            _ => continue,
        }
        sign(event, by);
        is_signed = true;
    }
    is_signed
}

#[derive(Clone, Copy)]
pub enum Own {
    Submitted,
    Retried,
    /// This job, and not those that waited for it.
    Cancelled(u64),
}

/// `secret_hash` is that of its join token, unless it came with its last certificate.
pub fn on_certified(core: &mut Core, node: &str, secret_hash: Option<&str>) {
    let by_token = secret_hash.map(|hash| StoredToken::id(hash).to_owned());
    let what = match by_token {
        Some(_) => format!("node {node} was given a certificate"),
        None => format!("node {node} renewed its certificate"),
    };
    record(core, Event { by_token, ..Act::new(EventKind::NodeCertified, what).on_node(node).0 });
}
