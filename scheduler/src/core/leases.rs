//! How long a node's jobs may run unheard, and when the node is given up.

use super::{Core, Effect, Node, RowKey, SessionId, Time, node::Live};
use ranq_proto::v1::{Heartbeat, Lease, NodeState, to_agent::Body};
use ranq_spec::{Duration, OnLost};

const HEARTBEAT_MS: Time = 2_000;
const CLEAN_STOP_LEASE_MS: Time = 30 * 60_000;
/// It takes this many, and half of the nodes, to suggest that the scheduler is the one cut off.
const FEWEST_IN_MASS_LOSS: usize = 2;

/// One more lease before a silent node is given up. Its jobs are paused meanwhile.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Reprieve {
    #[default]
    Undecided,
    /// With the reason.
    Granted(String),
    /// Or never granted.
    Over,
}

impl Node {
    /// To follow the words that say that it is lost.
    pub(super) fn reprieve_remark(&self) -> String {
        match &self.live.reprieve {
            Reprieve::Granted(why) if !self.live.held.is_empty() => {
                format!("; it gets one more lease, since {why}")
            }
            _ => String::new(),
        }
    }
}

impl Core {
    pub(super) fn heartbeat_ms(&self) -> Time {
        HEARTBEAT_MS.min(self.settings.lease_ms / 5)
    }

    /// Time for a supervisor to notice that its lease is over, and to pause.
    fn margin_ms(&self) -> Time {
        (self.settings.lease_ms / 6).clamp(2_000, 10_000)
    }

    pub(super) fn lease_is_over(&self, node: &Node) -> bool {
        node.live.session.is_none() && self.now >= node.live.lease_until + self.margin_ms()
    }

    /// Each counts afresh, since this scheduler's clock need not agree with the last one's.
    pub(super) fn restart_leases(&mut self) {
        let (lease_ms, last_lease_ms) = (self.settings.lease_ms, self.state.cluster.lease_ms);
        for node in self.state.nodes.values_mut() {
            let was_extended = std::mem::take(&mut node.extended_until) > 0;
            let held_ms = last_lease_ms.max(if was_extended { CLEAN_STOP_LEASE_MS } else { 0 });
            if held_ms > lease_ms.max(node.long_lease_ms) {
                node.long_lease_ms = held_ms;
                self.changed.insert(RowKey::Node(node.name.clone()));
            }
            node.live = Live {
                why_lost: "not connected since the scheduler started",
                last_heard: self.now,
                last_busy: self.now,
                lease_until: self.now + lease_ms.max(node.long_lease_ms),
                ..Live::default()
            };
        }
    }

    pub fn heartbeat(&mut self, name: &str, session: SessionId, beat: Heartbeat) {
        let (now, lease_ms) = (self.now, self.settings.lease_ms);
        let Some(node) = self.attending(name, session) else { return };
        node.live.last_heard = now;
        node.live.last_beat_sent_at = Some(beat.sent_at_ms);
        node.live.reprieve = Reprieve::Undecided;
        // The answer may never arrive, so the lease that the node still holds counts too.
        let held_until = match beat.lease_left_ms {
            Some(left) => now + left.min(i64::MAX as u64 / 2) as i64,
            None => node.live.lease_until,
        };
        node.live.lease_until = held_until.max(now + lease_ms);
        if held_until <= now + lease_ms {
            self.forget_long_lease(name);
        }
        self.send(
            name,
            Body::Lease(Lease { sent_at_ms: beat.sent_at_ms, duration_ms: lease_ms as u64 }),
        );
    }

    fn forget_long_lease(&mut self, name: &str) {
        if let Some(node) = self.state.nodes.get_mut(name).filter(|node| node.long_lease_ms > 0) {
            node.long_lease_ms = 0;
            self.changed.insert(RowKey::Node(name.to_owned()));
        }
    }

    pub(super) fn give_up_silent_nodes(&mut self) {
        let is_undecided = |node: &Node| node.live.reprieve == Reprieve::Undecided;
        if self.nodes().any(|node| is_undecided(node) && self.lease_is_over(node)) {
            self.reprieve_mass_loss();
        }
        let is_due = |node: &&Node| match node.live.reprieve {
            Reprieve::Undecided => true,
            Reprieve::Granted(_) => {
                self.now >= node.live.lease_until + self.margin_ms() + self.settings.lease_ms
            }
            Reprieve::Over => !node.live.held.is_empty(),
        };
        let due = self.nodes().filter(|node| self.lease_is_over(node)).filter(is_due);
        for name in due.map(|node| node.name.clone()).collect::<Vec<_>>() {
            self.give_up(&name);
        }
    }

    fn give_up(&mut self, name: &str) {
        let Some(node) = self.state.nodes.get_mut(name) else { return };
        let more = match std::mem::replace(&mut node.live.reprieve, Reprieve::Over) {
            Reprieve::Granted(why) => format!(", and one more since {why}"),
            _ => String::new(),
        };
        let lease = Duration::from_millis(self.settings.lease_ms as u64);
        let what = format!("was out of reach for longer than its lease of {lease}{more}");
        self.forget_long_lease(name);
        self.tell_of_state(name);
        self.write_off_node(name, &what, |job| {
            job.spec.on_lost == OnLost::Pause || job.cancelled_by.is_some()
        });
    }

    /// Nodes that are off, or were given up earlier, count on neither side.
    fn reprieve_mass_loss(&mut self) {
        // A short lease runs out before a silent connection is closed.
        let is_silent = |node: &&Node| {
            node.live.session.is_none() || self.now - node.live.last_heard > 2 * self.heartbeat_ms()
        };
        let counted = || {
            self.nodes().filter(|node| {
                node.live.reprieve != Reprieve::Over
                    && (node.live.session.is_some() || node.state() == NodeState::Lost)
            })
        };
        let silent: Vec<_> = counted().filter(is_silent).map(|node| node.name.clone()).collect();
        let all = counted().count();
        if silent.len() < FEWEST_IN_MASS_LOSS.max(all.div_ceil(2)) {
            return;
        }
        let why = format!("{} of {all} nodes fell silent together", silent.len());
        self.note(format!("{why}; they get one more lease, in case this scheduler is cut off"));
        for name in silent {
            let jobs = self.held_by(&name).into_iter().map(|id| Effect::JobChanged(id.job));
            self.effects.extend(jobs);
            if let Some(node) = self.state.nodes.get_mut(&name) {
                node.live.reprieve = Reprieve::Granted(why.clone());
            }
        }
    }

    /// Lets jobs run on while the scheduler is away. Nothing may be fed in after this.
    pub fn stopping(&mut self) {
        self.save_usage();
        self.tend_meters(true);
        self.save_phases(true);
        let duration_ms = CLEAN_STOP_LEASE_MS.max(self.settings.lease_ms);
        for node in self.state.nodes.values_mut().filter(|node| !node.live.held.is_empty()) {
            if let (Some(session), Some(sent_at_ms)) =
                (&node.live.session, node.live.last_beat_sent_at)
            {
                node.long_lease_ms = node.long_lease_ms.max(duration_ms);
                self.changed.insert(RowKey::Node(node.name.clone()));
                let lease = Lease { sent_at_ms, duration_ms: duration_ms as u64 };
                self.effects.push(Effect::Send(session.id, Body::Lease(lease)));
            }
        }
    }
}
