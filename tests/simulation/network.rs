//! Control streams. As with TCP, what is held up arrives late and in order, unless the stream dies.

use crate::Time;
use ranq_proto::v1::{Hello, ToAgent, from_agent};
use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, VecDeque},
    rc::Rc,
};

#[derive(Clone)]
pub enum Up {
    Hello { hello: Box<Hello>, key: String, joins: bool },
    Said(from_agent::Body),
    Closed,
}

#[derive(Clone)]
pub enum Down {
    Opened,
    /// The scheduler does not know the node's key.
    Disowned,
    Said(ToAgent),
    Closed,
}

/// One direction between a node and the schedulers.
#[derive(Default)]
pub struct Way {
    pub cut_until: Cell<Time>,
    pub slow_until: Cell<Time>,
    pub delay_ms: Cell<Time>,
}

#[derive(Default)]
pub struct Route {
    pub up: Rc<Way>,
    pub down: Rc<Way>,
}

impl Route {
    pub fn is_open(&self, now: Time) -> bool {
        now >= self.up.cut_until.get().max(self.down.cut_until.get())
    }
}

pub struct Lane<T> {
    way: Rc<Way>,
    /// With the time of sending.
    messages: RefCell<VecDeque<(Time, T)>>,
    is_dead: Cell<bool>,
    /// How many times the next message arrives.
    pub next_copies: Cell<usize>,
}

impl<T: Clone> Lane<T> {
    fn new(way: &Rc<Way>) -> Self {
        let (messages, is_dead) = Default::default();
        Self { way: way.clone(), messages, is_dead, next_copies: Cell::new(1) }
    }

    pub fn send(&self, now: Time, message: T) {
        if !self.is_dead.get() {
            let copies = std::iter::repeat_n((now, message), self.next_copies.replace(1));
            self.messages.borrow_mut().extend(copies);
        }
    }

    pub fn receive(&self, now: Time) -> Option<T> {
        let way = &self.way;
        let delay_ms = if now < way.slow_until.get() { way.delay_ms.get() } else { 0 };
        let is_due = |sent_at: Time| now >= way.cut_until.get().max(sent_at + delay_ms);
        Some(self.messages.borrow_mut().pop_front_if(|(sent_at, _)| is_due(*sent_at))?.1)
    }

    /// Nothing more arrives, and neither end is told.
    pub fn die(&self) {
        self.is_dead.set(true);
        self.messages.take();
    }
}

pub struct Stream {
    pub node: String,
    pub up: Lane<Up>,
    pub down: Lane<Down>,
}

impl Stream {
    pub fn new(node: &str, route: &Route) -> Rc<Self> {
        Rc::new(Self { node: node.into(), up: Lane::new(&route.up), down: Lane::new(&route.down) })
    }
}

/// For each scheduler process that lives, the streams that it has yet to accept.
pub type Listeners = BTreeMap<u32, Vec<Rc<Stream>>>;
