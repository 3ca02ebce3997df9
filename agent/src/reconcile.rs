//! Compares what the scheduler wants with what this node has. Pure: messages in, actions out.

use ranq_proto::v1::{
    Advance, Assign, Assignment, AttemptId, Goal, HealthRules, NodePrep, NumberedSignal, Peer,
    Peers, Question, RebootOrder, Report, ToAgent, to_agent::Body,
};
use std::collections::{BTreeMap, BTreeSet};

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
}

struct Held {
    orders: Orders,
    changes: Changes,
    report: Option<Report>,
}

#[derive(Default)]
pub struct Reconciler {
    held: BTreeMap<AttemptId, Held>,
    /// On disk from an earlier agent, and not yet judged by a snapshot.
    found: BTreeSet<AttemptId>,
    /// Being received. Nothing is done until it is whole.
    snapshot: Option<BTreeMap<AttemptId, Wanted>>,
    leader: Option<(String, u64)>,
    sequence: u64,
    lease_until_ms: Option<u64>,
    is_drained: Option<bool>,
}

impl Reconciler {
    pub fn new(found: impl IntoIterator<Item = AttemptId>) -> Self {
        Self { found: found.into_iter().collect(), ..Self::default() }
    }

    pub fn connected(&mut self) {
        self.sequence = 0;
        self.snapshot = Some(BTreeMap::new());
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
            (Body::Assign(assign), None) => self.assign(Wanted::read(*assign)?),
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
                self.renew(lease.sent_at_ms.saturating_add(lease.duration_ms))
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
        let mut stale = std::mem::take(&mut self.found);
        stale.extend(self.held.keys());
        stale.retain(|id| !wanted.contains_key(id));
        self.held.retain(|id, _| wanted.contains_key(id));
        let mut actions: Vec<_> = stale.into_iter().map(Action::Retire).collect();
        actions.extend(
            self.held.values().filter_map(|held| Some(Action::Report(held.report.clone()?.into()))),
        );
        actions.extend(wanted.into_values().flat_map(|wanted| self.assign(wanted)));
        actions
    }

    fn assign(&mut self, wanted: Wanted) -> Vec<Action> {
        let (id, Wanted { assignment, goal, peers, changes }) = (wanted.id(), wanted);
        let mut actions = if self.held.contains_key(&id) {
            self.advance(id, goal, peers)
        } else {
            let orders = Orders { goal, peers, lease_until_ms: self.lease_until_ms.unwrap_or(0) };
            let held = Held { orders: orders.clone(), changes: Changes::default(), report: None };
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
    pub fn reported(&mut self, report: Report) -> Option<Action> {
        self.held.get_mut(&report.id?)?.report = Some(report.clone());
        self.snapshot.is_none().then(|| Action::Report(report.into()))
    }
}

fn unpack(peers: &[u8]) -> Result<Vec<Peer>, &'static str> {
    Peers::unpack(peers).map_err(|_| "the scheduler's list of a job's nodes is damaged")
}

#[cfg(test)]
mod tests {
    use super::*;
    use ranq_proto::v1::{Lease, Synced, Welcome};

    fn id(job: u64) -> AttemptId {
        AttemptId { job, task: 0, number: 1 }
    }

    /// A whole connection: the snapshot, then a lease. Returns the actions in short form.
    fn session(
        reconciler: &mut Reconciler,
        epoch: u64,
        jobs: &[u64],
    ) -> Result<Vec<String>, &'static str> {
        let assign = |&job: &u64| {
            let assignment = Some(Assignment { id: Some(id(job)), ..Assignment::default() });
            Body::Assign(Assign { assignment, ..Assign::default() }.into())
        };
        let welcome = Body::Welcome(Welcome { incarnation: "a".into(), epoch, heartbeat_ms: 1 });
        let ending = [
            Body::Synced(Synced::default()),
            Body::Lease(Lease { sent_at_ms: 100, duration_ms: epoch, is_drained: false }),
        ];
        reconciler.connected();
        let mut actions = Vec::new();
        for (sequence, body) in
            (1..).zip([welcome].into_iter().chain(jobs.iter().map(assign)).chain(ending))
        {
            actions.extend(reconciler.hear(ToAgent { sequence, body: Some(body) })?);
        }
        let short = |action| match action {
            Action::Run(assignment, _) => Some(format!("run {}", assignment.id?.job)),
            Action::Update(id, orders) => {
                Some(format!("lease {} until {}", id.job, orders.lease_until_ms))
            }
            Action::Retire(id) => Some(format!("retire {}", id.job)),
            Action::Report(report) => Some(format!("report {}", report.id?.job)),
            _ => None,
        };
        Ok(actions.into_iter().filter_map(short).collect())
    }

    #[test]
    fn a_superseded_attempt_is_retired_first_and_gets_no_new_lease() {
        let mut reconciler = Reconciler::new([id(1), id(2)]);
        assert_eq!(
            session(&mut reconciler, 1, &[2]).unwrap(),
            ["retire 1", "run 2", "lease 2 until 101"]
        );
        assert_eq!(
            session(&mut reconciler, 2, &[3]).unwrap(),
            ["retire 2", "run 3", "lease 3 until 102"]
        );
    }

    #[test]
    fn a_reconnect_repeats_reports_and_starts_nothing_twice() {
        let mut reconciler = Reconciler::default();
        session(&mut reconciler, 1, &[1]).unwrap();
        assert!(reconciler.reported(Report { id: Some(id(1)), ..Report::default() }).is_some());
        assert!(reconciler.reported(Report { id: Some(id(9)), ..Report::default() }).is_none());
        assert_eq!(session(&mut reconciler, 1, &[1]).unwrap(), ["report 1", "lease 1 until 101"]);
    }

    #[test]
    fn a_damaged_list_of_peers_is_refused_and_starts_nothing() {
        let mut reconciler = Reconciler::default();
        session(&mut reconciler, 1, &[]).unwrap();
        let assign = Assign { peers: vec![0xff].into(), ..Assign::default() };
        let heard =
            reconciler.hear(ToAgent { sequence: 4, body: Some(Body::Assign(assign.into())) });
        assert!(heard.unwrap_err().contains("damaged"));
        assert_eq!(reconciler.attempts(), 0);
    }

    #[test]
    fn a_signal_outlasts_the_next_goal_and_is_news_only_once() {
        let mut reconciler = Reconciler::default();
        session(&mut reconciler, 1, &[1]).unwrap();
        let signals = vec![NumberedSignal { number: 1, signal: None }];
        let bare = Advance { id: Some(id(1)), ..Advance::default() };
        let signal = Advance { signals: signals.clone(), ..bare.clone() };
        let longer = Advance { time_limit_ms: Some(9), ..bare.clone() };
        let stop = Advance { goal: Goal::Stop.into(), ..bare };
        let mut heard = Vec::new();
        for (sequence, advance) in (5..).zip([signal.clone(), signal, stop, longer]) {
            let message = ToAgent { sequence, body: Some(Body::Advance(advance)) };
            heard.extend(reconciler.hear(message).unwrap());
        }
        heard.retain(|action| matches!(action, Action::Change(..)));
        let change = |time_limit_ms| {
            Action::Change(id(1), Changes { signals: signals.clone(), time_limit_ms })
        };
        assert_eq!(heard, [change(None), change(Some(9))]);
    }

    #[test]
    fn an_older_leader_or_a_gap_is_refused() {
        let mut reconciler = Reconciler::default();
        session(&mut reconciler, 5, &[1]).unwrap();
        assert!(
            reconciler.hear(ToAgent { sequence: 99, body: Some(Body::Release(id(1))) }).is_err()
        );
        assert!(session(&mut reconciler, 4, &[]).is_err());
        assert_eq!(reconciler.attempts(), 1);
    }
}
