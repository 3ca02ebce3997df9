//! Records what has happened to jobs and nodes. An event is committed with the change that it tells of.

use super::for_each;
use crate::core::{
    Core,
    model::{Checked, DrainTold, Extension, Impossible, JobId, LiveJob, Millis, Node},
    tables::Tables,
    view,
};
use ranq_proto::{
    count,
    v1::{AttemptId, Event, EventKind, JobState, NodeState},
};

const FAILURES_TOLD: u32 = 20;
/// After a scheduler's start every node is lost, and that is no news unless it stays so.
const TIME_TO_RECONNECT: Millis = Millis::seconds(30);

/// The webhook has dealt with the events up to this one. `None` means that there is no webhook.
pub fn on_announced(core: &mut Core, event: Option<u64>) {
    core.tables.cluster.edit().last_announced = event;
}

/// The text of `event` completes "job ID ...".
fn of_job(core: &mut Core, id: JobId, kind: EventKind, event: Event) -> Checked {
    let job = core.tables.jobs.get(id)?;
    let event = Event {
        text: format!("job {id} ({}) {}", job.spec.display_name(), event.text),
        job: Some(id.0),
        user: Some(job.user.clone()),
        pool: job.spec.pool.clone(),
        ..event
    };
    core.outbox.record(kind, event, core.tables.now);
    Ok(())
}

pub(super) fn job_queued(core: &mut Core, id: JobId, kind: EventKind) -> Checked {
    let text = match kind {
        EventKind::JobRetried => "was queued again".into(),
        _ => format!("was submitted by {}", core.tables.jobs.get(id)?.user),
    };
    of_job(core, id, kind, Event { text, ..Event::default() })
}

/// Of a job with many tasks, only the first start is told of.
pub(super) fn attempt_started(core: &mut Core, id: AttemptId, is_first: bool) -> Checked {
    let (job, attempt) = core.tables.jobs.get_active(id)?;
    let (text, attempt) = match (&job.progress, &attempt.shares[..]) {
        (Some(progress), _) if is_first => {
            (format!("started the first of {}", count(progress.total, "task")), None)
        }
        (None, [first, others @ ..]) => {
            let again = if id.number > 1 { " again" } else { "" };
            let others = match others.len() {
                0 => String::new(),
                more => format!(" and {}", count(more, "more node")),
            };
            (format!("started{again} on {}{others}", first.node), Some(id.number))
        }
        _ => return Ok(()),
    };
    of_job(core, job.id, EventKind::JobStarted, Event { text, attempt, ..Event::default() })
}

/// The last failure of a job with one task is told of as the job's end.
pub(super) fn attempt_failed(core: &mut Core, id: AttemptId, is_retried: bool) -> Checked {
    let jobs = &mut core.tables.jobs;
    let last = jobs.get_task(id.into())?.1.attempts.last().filter(|_| is_retried);
    if let Some(outcome) = last.filter(|it| it.is_requeued()).and_then(|it| it.outcome()) {
        let task = jobs.get(id.into())?.progress.as_ref().map(|_| id.task);
        let which = task.map(|index| format!(" in task {index}")).unwrap_or_default();
        let text = format!("was {}{which}", outcome.reason);
        let event = Event { text, task, attempt: Some(id.number), ..Event::default() };
        return of_job(core, id.into(), EventKind::JobRetried, event);
    }
    let index = match &jobs.get(id.into())?.progress {
        Some(progress) if progress.failures_told < FAILURES_TOLD => {
            jobs.edit_progress(id.into(), |progress| progress.failures_told += 1)?;
            Some(id.task)
        }
        None if is_retried => None,
        _ => return Ok(()),
    };
    let attempt = jobs.get_task(id.into())?.1.attempts.last();
    let text = format!(
        "failed in {}attempt {}{}: {}",
        index.map(|index| format!("task {index}, ")).unwrap_or_default(),
        id.number,
        if is_retried { ", and is retried" } else { "" },
        attempt.and_then(|attempt| attempt.outcome()).map_or("", |outcome| &outcome.reason)
    );
    let node = attempt.and_then(|attempt| Some(attempt.share_of_cause()?.node.clone()));
    let event = Event { text, task: index, attempt: Some(id.number), node, ..Event::default() };
    of_job(core, id.into(), EventKind::AttemptFailed, event)
}

pub(super) fn job_unsaved(core: &mut Core, id: AttemptId, why: &str) -> Checked {
    let text = format!("runs on, but {why}");
    of_trouble(core, id, (EventKind::JobUnsaved, text), |live| &mut live.has_told_unsaved)
}

pub(super) fn job_quiet(core: &mut Core, id: AttemptId) -> Checked {
    let (job, attempt) = core.tables.jobs.get_active(id)?;
    let text = view::attempt::quiet_remark(job, attempt).unwrap_or_default();
    of_trouble(core, id, (EventKind::JobQuiet, text), |live| &mut live.has_told_quiet)
}

/// Of a job with many tasks, only the first trouble of each kind is told of.
fn of_trouble(
    core: &mut Core,
    id: AttemptId,
    (kind, text): (EventKind, String),
    has_told: fn(&mut LiveJob) -> &mut bool,
) -> Checked {
    let jobs = &mut core.tables.jobs;
    let task = jobs.get(id.into())?.progress.as_ref().map(|_| id.task);
    if jobs.edit_live(id.into(), |live| std::mem::replace(has_told(live), true))? && task.is_some()
    {
        return Ok(());
    }
    of_job(
        core,
        id.into(),
        kind,
        Event { text, task, attempt: Some(id.number), ..Event::default() },
    )
}

pub(super) fn job_ended(core: &mut Core, id: JobId) -> Checked {
    let job = core.tables.jobs.get(id)?;
    let outcome = job.outcome.as_ref();
    let outcome = outcome.ok_or_else(|| Impossible(format!("job {id} has not ended")))?;
    let (kind, text) = match outcome.state {
        JobState::Succeeded => (EventKind::JobSucceeded, "succeeded".into()),
        JobState::Cancelled => (EventKind::JobCancelled, format!("was {}", outcome.reason)),
        _ => (EventKind::JobFailed, format!("failed: {}", outcome.reason)),
    };
    let last = job.task(0).filter(|_| job.progress.is_none()).and_then(|task| task.attempts.last());
    let at_fault = last.filter(|_| kind == EventKind::JobFailed).and_then(|it| it.share_of_cause());
    let event = Event {
        text,
        attempt: last.map(|attempt| attempt.id.number),
        node: at_fault.map(|share| share.node.clone()),
        exit_code: Some(outcome.exit_code),
        ..Event::default()
    };
    of_job(core, id, kind, event)
}

/// `what` completes "node NAME ...".
pub(super) fn of_node(core: &mut Core, name: &str, kind: EventKind, what: &str) -> Checked {
    core.tables.nodes.set_last_told(name, kind)?;
    beside_state(core, name, kind, what)
}

/// For news that leaves the node's state as it was last told.
fn beside_state(core: &mut Core, name: &str, kind: EventKind, what: &str) -> Checked {
    let node = core.tables.nodes.get(name)?;
    let event = Event {
        text: format!("node {name} {what}"),
        node: Some(name.into()),
        pool: node.pool.clone(),
        drained: node.drain().is_some(),
        ..Event::default()
    };
    core.outbox.record(kind, event, core.tables.now);
    Ok(())
}

enum News {
    Drain,
    State(EventKind),
    Empty,
}

/// The first thing that has yet to be told of the node.
fn news_of(t: &Tables, node: &Node) -> Option<News> {
    let (told, is_drained) = (node.drain_told, node.drain().is_some());
    // A state is told again when a drain ends, since a fault is then no longer planned work.
    let is_new = |kind: &EventKind| node.last_told != Some(*kind) || told.is_drained != is_drained;
    // After a restore, a node may run jobs that the tables lack.
    let is_empty = node.live.held.is_empty() && !t.cluster.awaits_nodes();
    if is_drained && !told.is_drained {
        Some(News::Drain)
    } else if let Some(kind) = state_to_tell(t, node).filter(is_new) {
        Some(News::State(kind))
    } else {
        (is_drained && is_empty && !told.is_empty && node.is_kept_out()).then_some(News::Empty)
    }
}

/// The states that a node only passes through are no news.
fn state_to_tell(t: &Tables, node: &Node) -> Option<EventKind> {
    let is_missed = node.live.has_connected || t.now - t.started_at >= TIME_TO_RECONNECT;
    Some(match node.state() {
        NodeState::Ready => EventKind::NodeReady,
        NodeState::Drained => EventKind::NodeDrained,
        NodeState::Unhealthy => EventKind::NodeUnhealthy,
        NodeState::Unverified if node.is_stuck_unverified() => EventKind::NodeUnhealthy,
        NodeState::Off if !node.key_hash.is_empty() => EventKind::NodeOff,
        NodeState::Lost if node.live.extension == Extension::Over => EventKind::NodeGivenUp,
        NodeState::Lost if is_missed && node.last_told != Some(EventKind::NodeGivenUp) => {
            EventKind::NodeLost
        }
        _ => return None,
    })
}

/// Tells of the node's state and drain, if the node is still there and they are news.
pub(super) fn node_state(core: &mut Core, name: &str) -> Checked {
    while let Some(news) = core.tables.nodes.find(name).and_then(|it| news_of(&core.tables, it)) {
        tell(core, name, news)?;
    }
    Ok(())
}

fn tell(core: &mut Core, name: &str, news: News) -> Checked {
    let node = core.tables.nodes.get(name)?;
    let (view, is_empty) = (view::node::whole(node), node.drain_told.is_empty);
    let is_empty = matches!(news, News::Empty) || (is_empty && view.drained);
    core.tables.nodes.set_drain_told(name, DrainTold { is_drained: view.drained, is_empty })?;
    let drain = match &view.drain_reason {
        why if why.starts_with("drained") => why.clone(),
        why => format!("drained: {why}"),
    };
    match news {
        News::Drain => {
            // The one event tells of both, unless the node is in some trouble too.
            let record = if view.state() == NodeState::Drained { of_node } else { beside_state };
            record(core, name, EventKind::NodeDrained, &format!("is {drain}"))
        }
        News::Empty => {
            beside_state(core, name, EventKind::NodeEmpty, &format!("is empty, and {drain}"))
        }
        News::State(kind @ EventKind::NodeGivenUp) => {
            let drain = if view.drained { format!("; it is {drain}") } else { String::new() };
            let what = format!("is given up: it stayed lost for longer than its lease{drain}");
            of_node(core, name, kind, &what)
        }
        News::State(kind) => {
            let (state, reasons) = (view.state_and_drain(), view.reasons());
            let colon = if reasons.is_empty() { "" } else { ": " };
            of_node(core, name, kind, &format!("is {state}{colon}{reasons}"))
        }
    }
}

/// Some states come with time alone.
pub(super) fn all_node_states(core: &mut Core) {
    let names = core.tables.nodes.names_where(|node| news_of(&core.tables, node).is_some());
    for_each(core, names, |core, name| node_state(core, &name));
}
