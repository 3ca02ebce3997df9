//! What leaves the core: effects, which wait for the commit, and events, which are part of it.

use super::{
    model::{Checked, Impossible, JobId, Millis, Node, PowerCommand, SessionId, TaskId, Time},
    tables::Row,
};
use ranq_proto::v1::{AttemptId, Event, EventKind, Question, question::Topic, to_agent::Body};
use std::collections::BTreeMap;

const LONGEST_EVENT_TEXT: usize = 1000;
const REPEATS_FOR: Millis = Millis::minutes(1);
const MOST_RECENT: usize = 1024;

#[derive(Debug)]
pub enum Effect {
    Send(SessionId, Body),
    Close(SessionId),
    /// Whoever watches the job should look again.
    JobChanged(JobId),
    /// The task needs a new save point, or no longer needs its last one.
    FilesChanged(TaskId),
    /// It is to be answered with `on_power_result`.
    Power(PowerCommand),
    /// It is to be answered with `on_stacks`.
    TakeStacks(AttemptId),
    /// A job has started, after waiting this long for nodes.
    Waited {
        pool: String,
        time: Millis,
    },
    Log(String),
    /// It is to be logged as an error, and to fail a test.
    Refused(Impossible),
}

pub struct Outbox {
    effects: Vec<Effect>,
    events: Vec<(Time, Event)>,
    newcomers: Vec<String>,
    last_event: u64,
    recent: BTreeMap<String, Time>,
}

impl Outbox {
    pub fn new(last_event: u64) -> Self {
        Self {
            effects: Vec::new(),
            events: Vec::new(),
            newcomers: Vec::new(),
            last_event,
            recent: BTreeMap::new(),
        }
    }

    pub fn push(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    /// A node that is not connected needs no message: it gets a snapshot when it returns.
    pub fn send(&mut self, node: &Node, body: Body) {
        self.effects.extend(node.session().map(|session| Effect::Send(session, body)));
    }

    /// A question whose answer is of no interest.
    pub fn tell(&mut self, node: &Node, topic: Topic) {
        self.send(node, Body::Question(Question { id: 0, topic: Some(topic) }.into()));
    }

    pub fn log(&mut self, text: String) {
        self.push(Effect::Log(text));
    }

    pub fn report(&mut self, result: Checked) {
        self.effects.extend(result.err().map(Effect::Refused));
    }

    pub fn record(&mut self, kind: EventKind, mut event: Event, now: Time) {
        self.last_event += 1;
        event.text.truncate(event.text.floor_char_boundary(LONGEST_EVENT_TEXT));
        (event.id, event.kind) = (self.last_event, kind.into());
        event.happened_at = Some(now.timestamp());
        self.events.push((now, event));
    }

    /// See `Row::Newcomer`.
    pub fn disown_events(&mut self, user: &str) {
        self.newcomers.push(user.into());
    }

    /// The events of this turn that follow the one with this id.
    pub fn edit_events_after(&mut self, id: u64) -> impl Iterator<Item = &mut Event> {
        self.events.iter_mut().rev().map(|(_, event)| event).take_while(move |it| it.id > id)
    }

    /// True unless the same words were new a short while ago.
    pub fn is_new(&mut self, words: String, now: Time) -> bool {
        if self.recent.get(&words).is_some_and(|&at| now - at < REPEATS_FOR) {
            return false;
        } else if self.recent.len() >= MOST_RECENT {
            self.recent.clear();
        }
        self.recent.insert(words, now);
        true
    }

    pub fn last_event(&self) -> u64 {
        self.last_event
    }

    pub fn events(&self) -> impl Iterator<Item = Row<'_>> {
        let newcomers = self.newcomers.iter().map(|name| Row::Newcomer(name));
        self.events.iter().map(|(at, event)| Row::Event(*at, event)).chain(newcomers)
    }

    pub fn committed(&mut self) -> Vec<Effect> {
        self.events.clear();
        self.newcomers.clear();
        std::mem::take(&mut self.effects)
    }
}
