//! What has happened to jobs and nodes. An event is committed with the change that it tells of.

use super::{Core, JobId, Node, RowKey, Time, leases::Reprieve, view::timestamp};
use ranq_proto::{
    count,
    v1::{AttemptId, Event, EventKind, JobState, NodeState},
    word,
};

const FAILURES_TOLD: u32 = 20;
const LONGEST_TEXT: usize = 1000;
/// After a scheduler's start every node is lost, and that is no news unless it stays so.
const TIME_TO_RECONNECT_MS: Time = 30_000;

impl Core {
    pub fn last_event(&self) -> u64 {
        self.state.last_event
    }

    /// The last event that the webhook has dealt with, if there is a webhook.
    pub fn last_announced(&self) -> Option<u64> {
        self.state.cluster.last_announced
    }

    pub fn set_last_announced(&mut self, event: Option<u64>) {
        self.state.cluster.last_announced = event;
        self.changed.insert(RowKey::Cluster);
    }

    fn tell(&mut self, kind: EventKind, mut event: Event) {
        self.state.last_event += 1;
        event.text.truncate(event.text.floor_char_boundary(LONGEST_TEXT));
        (event.id, event.kind) = (self.state.last_event, kind.into());
        event.happened_at = Some(timestamp(self.now));
        self.unsaved_events.push((self.now, event));
    }

    /// The text of `event` completes "job ID ...".
    fn tell_of_job(&mut self, id: JobId, kind: EventKind, event: Event) {
        let Some(job) = self.live_job(id) else { return };
        let event = Event {
            text: format!("job {id} ({}) {}", job.spec.display_name(), event.text),
            job: Some(id),
            user: Some(job.user.clone()),
            pool: job.spec.pool.clone(),
            ..event
        };
        self.tell(kind, event);
    }

    pub(super) fn tell_of_queueing(&mut self, id: JobId, kind: EventKind) {
        let Some(job) = self.live_job(id) else { return };
        let text = match kind {
            EventKind::JobRetried => "was queued again".into(),
            _ => format!("was submitted by {}", job.user),
        };
        self.tell_of_job(id, kind, Event { text, ..Event::default() });
    }

    pub(super) fn tell_of_start(&mut self, id: AttemptId) {
        let Some(job) = self.live_job(id.job) else { return };
        let (text, attempt) = match (&job.progress, job.attempt(id).map(|it| &it.shares[..])) {
            (Some(progress), _) if progress.started == 1 && id.number == 1 => {
                (format!("started the first of {}", count(progress.total, "task")), None)
            }
            (None, Some([first, others @ ..])) => {
                let again = if id.number > 1 { " again" } else { "" };
                let others = match others.len() {
                    0 => String::new(),
                    more => format!(" and {}", count(more, "more node")),
                };
                (format!("started{again} on {}{others}", first.node), Some(id.number))
            }
            _ => return,
        };
        self.tell_of_job(
            id.job,
            EventKind::JobStarted,
            Event { text, attempt, ..Event::default() },
        );
    }

    /// The last failure of a job with one task is told of as the job's end.
    pub(super) fn tell_of_failure(&mut self, id: AttemptId, is_retried: bool) {
        let Some(job) = self.state.jobs.get_mut(&id.job) else { return };
        let task = match &mut job.progress {
            Some(progress) if progress.failures_told < FAILURES_TOLD => {
                progress.failures_told += 1;
                Some(id.task)
            }
            None if is_retried => None,
            _ => return,
        };
        let Some(attempt) = job.attempt(id) else { return };
        let text = format!(
            "failed in {}attempt {}{}: {}",
            task.map(|task| format!("task {task}, ")).unwrap_or_default(),
            id.number,
            if is_retried { ", and is retried" } else { "" },
            attempt.outcome.as_ref().map_or("", |outcome| &outcome.reason)
        );
        let (node, attempt) = (attempt.node_of_cause(), Some(id.number));
        let event = Event { text, task, attempt, node, ..Event::default() };
        self.tell_of_job(id.job, EventKind::AttemptFailed, event);
    }

    pub(super) fn tell_of_end(&mut self, id: JobId) {
        let Some(job) = self.live_job(id) else { return };
        let Some(outcome) = &job.outcome else { return };
        let (kind, text) = match outcome.state {
            JobState::Succeeded => (EventKind::JobSucceeded, "succeeded".into()),
            JobState::Cancelled => (EventKind::JobCancelled, format!("was {}", outcome.reason)),
            _ => (EventKind::JobFailed, format!("failed: {}", outcome.reason)),
        };
        let last = job.attempts().next_back().filter(|_| job.progress.is_none());
        let event = Event {
            text,
            attempt: last.map(|attempt| attempt.id.number),
            node: last.filter(|_| kind == EventKind::JobFailed).and_then(|it| it.node_of_cause()),
            exit_code: Some(outcome.exit_code),
            ..Event::default()
        };
        self.tell_of_job(id, kind, event);
    }

    /// `what` completes "node NAME ...".
    pub(super) fn tell_of_node(&mut self, name: &str, kind: EventKind, what: &str) {
        let Some(node) = self.state.nodes.get_mut(name) else { return };
        node.last_told = Some(kind);
        let event = Event {
            text: format!("node {name} {what}"),
            node: Some(name.into()),
            pool: node.pool.clone(),
            ..Event::default()
        };
        self.changed.insert(RowKey::Node(name.into()));
        self.tell(kind, event);
    }

    /// The states that a node only passes through are none.
    fn news_of(&self, node: &Node) -> Option<EventKind> {
        let kind = match node.state() {
            NodeState::Ready => EventKind::NodeReady,
            NodeState::Drained => EventKind::NodeDrained,
            NodeState::Unhealthy => EventKind::NodeUnhealthy,
            NodeState::Off if !node.key_hash.is_empty() => EventKind::NodeOff,
            NodeState::Lost if node.live.reprieve == Reprieve::Over => EventKind::NodeGivenUp,
            NodeState::Lost if node.last_told == Some(EventKind::NodeGivenUp) => return None,
            NodeState::Lost
                if node.live.has_connected
                    || self.now - self.started_at >= TIME_TO_RECONNECT_MS =>
            {
                EventKind::NodeLost
            }
            _ => return None,
        };
        Some(kind).filter(|_| node.last_told != Some(kind))
    }

    pub(super) fn tell_of_state(&mut self, name: &str) {
        let Some(node) = self.state.nodes.get(name) else { return };
        let Some(kind) = self.news_of(node) else { return };
        let (state, reason) = (word(node.state()), node.reason());
        let what = match kind {
            EventKind::NodeGivenUp => {
                "is given up: it stayed lost for longer than its lease".into()
            }
            _ if reason.is_empty() => format!("is {state}"),
            _ if reason.starts_with(&state) => format!("is {reason}"),
            _ => format!("is {state}: {reason}"),
        };
        self.tell_of_node(name, kind, &what);
    }

    pub(super) fn tell_of_changed_nodes(&mut self) {
        let name_in = |key: &RowKey| match key {
            RowKey::Node(name) => Some(name.clone()),
            _ => None,
        };
        let names = self.changed.range(RowKey::Node(String::new())..).map_while(name_in);
        names.collect::<Vec<_>>().iter().for_each(|name| self.tell_of_state(name));
    }

    /// For the states that come with time alone.
    pub(super) fn tell_of_all_nodes(&mut self) {
        let changed = self.nodes().filter(|node| self.news_of(node).is_some());
        let names: Vec<_> = changed.map(|node| node.name.clone()).collect();
        names.iter().for_each(|name| self.tell_of_state(name));
    }
}
