//! Compares what the scheduler wants with what this node has. Pure: messages in, actions out.

use ranq_proto::v1::{
    Advance, Assign, Assignment, AttemptId, Goal, HealthRules, NodePrep, NumberedSignal, Peer,
    Peers, Phase, Question, RebootOrder, Report, ToAgent, to_agent::Body,
};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// What an attempt's supervisor is to do now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Orders {
    pub goal: Goal,
    pub peers: Vec<Peer>,
    pub lease_until_ms: u64,
}

/// What users have asked of an attempt since it was assigned.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Changes {
    /// The latest ones. The supervisor sends each once, however often it hears of it.
    pub signals: Vec<NumberedSignal>,
    pub time_limit_ms: Option<u64>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Start it, or adopt it if an earlier agent did.
    Run(Box<Assignment>, Orders),
    Update(AttemptId, Orders),
    Change(AttemptId, Changes),
    /// Its folder is to stay, whatever has been sent of it.
    KeepFiles(AttemptId),
    /// Kill whatever is left of it.
    Retire(AttemptId),
    Report(Box<Report>),
    /// Tell the scheduler that it will never start here.
    GiveBack(AttemptId),
    BeatEvery(u64),
    Prepare(NodePrep),
    Judge(HealthRules),
    Answer(Question),
    Reboot(RebootOrder),
}

struct Wanted {
    assignment: Assignment,
    goal: Goal,
    peers: Vec<Peer>,
    changes: Changes,
}

impl Wanted {
    fn read(assign: Assign) -> Result<Self, &'static str> {
        let (goal, peers) = (assign.goal(), unpack(&assign.peers)?);
        let assignment = assign.assignment.unwrap_or_default();
        let changes = Changes { signals: assign.signals, time_limit_ms: assignment.time_limit_ms };
        Ok(Self { assignment, goal, peers, changes })
    }

    fn id(&self) -> AttemptId {
        self.assignment.id.unwrap_or_default()
    }

    /// Whether it comes after another attempt of its range.
    fn is_follower(&self) -> bool {
        self.assignment.range.is_some_and(|first| first != self.id())
    }
}

#[derive(Default)]
struct Held {
    range: Option<AttemptId>,
    orders: Orders,
    changes: Changes,
    report: Option<Report>,
}

#[derive(Default)]
pub struct Reconciler {
    held: BTreeMap<AttemptId, Held>,
    /// On disk from an earlier agent, and not yet judged by a snapshot.
    found: BTreeSet<AttemptId>,
    /// Likewise, the last reports of those whose supervisors went on to other tasks.
    passed: BTreeMap<AttemptId, Report>,
    boot_id: String,
    /// For each range that has an attempt at work, those that wait behind it.
    ranges: BTreeMap<AttemptId, VecDeque<Wanted>>,
    /// Their reports wait for the next message, so that one commit stores many.
    unsent: Vec<AttemptId>,
    /// Being received. Nothing is done until it is whole.
    snapshot: Option<BTreeMap<AttemptId, Wanted>>,
    leader: Option<(String, u64)>,
    sequence: u64,
    lease_until_ms: Option<u64>,
    is_drained: Option<bool>,
}

impl Reconciler {
    pub fn new(boot_id: &str, found: Vec<AttemptId>, passed: BTreeMap<AttemptId, Report>) -> Self {
        let found = found.into_iter().chain(passed.keys().copied()).collect();
        Self { found, passed, boot_id: boot_id.into(), ..Self::default() }
    }

    pub fn connected(&mut self) {
        self.disconnected();
        self.sequence = 0;
        self.snapshot = Some(BTreeMap::new());
    }

    /// No range outlasts its connection, since the scheduler could not revoke it.
    pub fn disconnected(&mut self) {
        self.ranges.clear();
        self.unsent.clear();
    }

    pub fn lease_left_ms(&self, now_ms: u64) -> Option<u64> {
        self.lease_until_ms.map(|until| until.saturating_sub(now_ms))
    }

    pub fn attempts(&self) -> usize {
        self.held.len()
    }

    /// As the scheduler last said.
    pub fn is_drained(&self) -> Option<bool> {
        self.is_drained
    }

    /// An error means that the stream cannot be trusted, and must be dropped.
    pub fn hear(&mut self, message: ToAgent) -> Result<Vec<Action>, &'static str> {
        self.sequence += 1;
        if message.sequence != self.sequence {
            return Err("a message from the scheduler is missing");
        }
        // A newer scheduler may say things that this agent has no use for.
        let Some(body) = message.body else { return Ok(Vec::new()) };
        Ok(match (body, &mut self.snapshot) {
            (Body::Welcome(welcome), _) => {
                let same_history = self
                    .leader
                    .as_ref()
                    .filter(|(incarnation, _)| *incarnation == welcome.incarnation);
                if same_history.is_some_and(|(_, epoch)| welcome.epoch < *epoch) {
                    return Err("that scheduler has been replaced by a later one");
                }
                self.leader = Some((welcome.incarnation, welcome.epoch));
                vec![Action::BeatEvery(welcome.heartbeat_ms)]
            }
            (Body::Assign(assign), Some(snapshot)) => {
                let wanted = Wanted::read(*assign)?;
                snapshot.insert(wanted.id(), wanted);
                Vec::new()
            }
            (Body::Synced(synced), _) => {
                let keep = synced.written_off.into_iter().map(Action::KeepFiles);
                keep.chain(self.apply_snapshot()).collect()
            }
            (_, Some(_)) => return Err("the scheduler's snapshot was cut short"),
            (Body::Assign(assign), None) => self.line_up(Wanted::read(*assign)?),
            (Body::Revoke(range), None) => self.give_back(range),
            (Body::Advance(advance), None) => {
                let id = advance.id.unwrap_or_default();
                let mut actions = self.advance(id, advance.goal(), unpack(&advance.peers)?);
                let Advance { signals, time_limit_ms, .. } = advance;
                actions.extend(self.change(id, Changes { signals, time_limit_ms }));
                actions
            }
            (Body::Release(id), None) => {
                self.held.remove(&id).map(|_| Action::Retire(id)).into_iter().collect()
            }
            (Body::Lease(lease), None) => {
                self.is_drained = Some(lease.is_drained);
                let mut actions = self.renew(lease.sent_at_ms.saturating_add(lease.duration_ms));
                actions.extend(self.flush());
                actions
            }
            (Body::Prep(prep), None) => vec![Action::Prepare(prep)],
            // The session has passed it on.
            (Body::Membership(_), None) => Vec::new(),
            (Body::Reboot(order), None) => vec![Action::Reboot(order)],
            (Body::Rules(rules), None) => vec![Action::Judge(*rules)],
            (Body::Question(question), None) => vec![Action::Answer(*question)],
        })
    }

    /// Stale attempts go first: they may hold GPUs that the new ones were given.
    fn apply_snapshot(&mut self) -> Vec<Action> {
        let Some(wanted) = self.snapshot.take() else { return Vec::new() };
        let mut known = std::mem::take(&mut self.found);
        known.extend(self.held.keys());
        let stale = known.iter().filter(|id| !wanted.contains_key(id));
        let mut actions = Vec::from_iter(stale.copied().map(Action::Retire));
        self.held.retain(|id, _| wanted.contains_key(id));
        // A reboot may have damaged a report, or taken the only sign that an attempt had started.
        let is_of_this_boot = |wanted: &Wanted| wanted.assignment.boot_id == self.boot_id;
        for (id, report) in std::mem::take(&mut self.passed) {
            if wanted.get(&id).is_some_and(is_of_this_boot) {
                self.held.insert(id, Held { report: Some(report), ..Held::default() });
            }
        }
        let (unstarted, wanted): (Vec<_>, Vec<_>) = (wanted.into_values())
            .partition(|it| it.is_follower() && is_of_this_boot(it) && !known.contains(&it.id()));
        actions.extend(
            self.held.values().filter_map(|held| Some(Action::Report(held.report.clone()?.into()))),
        );
        actions.extend(unstarted.iter().map(|wanted| Action::GiveBack(wanted.id())));
        actions.extend(wanted.into_iter().flat_map(|wanted| self.assign(wanted)));
        actions
    }

    fn line_up(&mut self, wanted: Wanted) -> Vec<Action> {
        if let Some(range) = wanted.assignment.range {
            if let Some(queue) = self.ranges.get_mut(&range) {
                queue.push_back(wanted);
                return Vec::new();
            }
            self.ranges.insert(range, VecDeque::new());
        }
        self.assign(wanted)
    }

    fn give_back(&mut self, range: AttemptId) -> Vec<Action> {
        let mut actions = self.flush();
        let unstarted = self.ranges.remove(&range).into_iter().flatten();
        actions.extend(unstarted.map(|wanted| Action::GiveBack(wanted.id())));
        actions
    }

    fn flush(&mut self) -> Vec<Action> {
        let reports = self.unsent.drain(..).filter_map(|id| self.held.get(&id)?.report.clone());
        reports.map(|report| Action::Report(report.into())).collect()
    }

    fn assign(&mut self, wanted: Wanted) -> Vec<Action> {
        let (id, Wanted { assignment, goal, peers, changes }) = (wanted.id(), wanted);
        let mut actions = if self.held.contains_key(&id) {
            self.advance(id, goal, peers)
        } else {
            let orders = Orders { goal, peers, lease_until_ms: self.lease_until_ms.unwrap_or(0) };
            let held = Held { range: assignment.range, orders: orders.clone(), ..Held::default() };
            self.held.insert(id, held);
            vec![Action::Run(assignment.into(), orders)]
        };
        actions.extend(self.change(id, changes));
        actions
    }

    /// What `news` leaves out stays as it is.
    fn change(&mut self, id: AttemptId, news: Changes) -> Option<Action> {
        let known = &mut self.held.get_mut(&id)?.changes;
        let changes = Changes {
            signals: if news.signals.is_empty() { known.signals.clone() } else { news.signals },
            time_limit_ms: news.time_limit_ms.or(known.time_limit_ms),
        };
        (std::mem::replace(known, changes.clone()) != changes)
            .then_some(Action::Change(id, changes))
    }

    fn advance(&mut self, id: AttemptId, goal: Goal, peers: Vec<Peer>) -> Vec<Action> {
        let Some(Held { orders, .. }) =
            self.held.get_mut(&id).filter(|held| goal > held.orders.goal)
        else {
            return Vec::new();
        };
        (orders.goal, orders.peers) = (goal, peers);
        vec![Action::Update(id, orders.clone())]
    }

    fn renew(&mut self, until_ms: u64) -> Vec<Action> {
        self.lease_until_ms = Some(until_ms);
        let renew = |(id, held): (&AttemptId, &mut Held)| {
            held.orders.lease_until_ms = until_ms;
            Action::Update(*id, held.orders.clone())
        };
        self.held.iter_mut().map(renew).collect()
    }

    /// The latest report of each attempt is kept, to be sent again after a reconnect.
    pub fn reported(&mut self, report: Report) -> Vec<Action> {
        let id = report.id.unwrap_or_default();
        let Some(held) = self.held.get_mut(&id) else { return Vec::new() };
        let (is_done, has_failed) = (report.phase() == Phase::Done, report.failure.is_some());
        held.report = Some(report);
        if self.snapshot.is_some() {
            return Vec::new();
        }
        self.unsent.push(id);
        let Some(range) = held.range.filter(|_| is_done) else { return self.flush() };
        // After a failure the scheduler is to decide, since this node may be the cause.
        let queue = self.ranges.get_mut(&range).filter(|_| !has_failed);
        match queue.and_then(VecDeque::pop_front) {
            Some(next) => self.assign(next),
            None => self.give_back(range),
        }
    }
}

fn unpack(peers: &[u8]) -> Result<Vec<Peer>, &'static str> {
    Peers::unpack(peers).map_err(|_| "the scheduler's list of a job's nodes is damaged")
}

#[cfg(test)]
mod tests;
