//! Carries out what the reconciler decides, and tells the scheduler what happens here.

use crate::{
    attempt::{self, Registry, Runners},
    cgroup::Parent,
    clock, doctor,
    isolation::Abilities,
    node::{Node, Shared},
    questions, reboot,
    reconcile::{Action, Reconciler},
    session::Event,
};
use ranq_proto::v1::{
    Finding, FromAgent, Hardware, Heartbeat, NodeStatus, RebootOrder, from_agent::Body,
};
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

/// For values that change all the time, such as free disk and GPU use.
const READINGS_GAP: Duration = Duration::from_secs(60);

struct Agent<'a> {
    node: Arc<Node>,
    registry: Arc<Registry>,
    shared: &'a Shared,
    reconciler: Reconciler,
    runners: Runners,
    link: Option<mpsc::Sender<FromAgent>>,
    beat_every: Duration,
    next_beat: Instant,
    /// Without its readings, and when it was sent on this connection.
    last_status: Option<(NodeStatus, Instant)>,
    /// Where tasks leave their reports and answers.
    outbox: mpsc::Sender<Body>,
    /// The last order, unless it has failed. Its command may return long before the machine goes down.
    rebooting: Option<RebootOrder>,
}

/// Never returns.
pub async fn serve(
    node: Arc<Node>,
    registry: Arc<Registry>,
    shared: &Shared,
    mut heard: mpsc::Receiver<Event>,
) {
    let (outbox, mut messages) = mpsc::channel(256);
    let (mut prep_status, mut health) =
        (shared.prep_status.subscribe(), node.health.view.subscribe());
    let mut membership = node.identity.heard.subscribe();
    let volumes = node.volumes.settings.clone();
    let mut agent = Agent {
        reconciler: Reconciler::new(
            &node.boot_id,
            attempt::unretired(&node.state),
            registry.journal.reports(),
        ),
        runners: Runners::new(node.clone(), registry.clone(), outbox.clone()),
        link: None,
        beat_every: Duration::from_secs(2),
        next_beat: Instant::now(),
        last_status: None,
        rebooting: None,
        node,
        registry,
        shared,
        outbox,
    };
    loop {
        tokio::select! {
            Some(event) = heard.recv() => agent.on_session(event),
            Some(message) = messages.recv() => match message {
                Body::Report(report) => agent.reconciler.reported(*report).into_iter().for_each(|action| agent.act(action)),
                failure @ Body::RebootFailure(_) => {
                    agent.rebooting = None;
                    agent.send(failure);
                }
                other => agent.send(other),
            },
            _ = prep_status.changed() => agent.send_prep_status(),
            _ = membership.changed() => agent.send_status(),
            _ = health.changed() => agent.send_status(),
            () = volumes.fault_changed.notified() => agent.send_status(),
            () = sleep_until(agent.next_beat), if agent.link.is_some() => agent.beat(),
        }
    }
}

impl Agent<'_> {
    fn on_session(&mut self, event: Event) {
        match event {
            Event::Connected(link) => {
                self.link = Some(link);
                self.reconciler.connected();
                self.last_status = None;
                self.beat();
                self.send_prep_status();
            }
            Event::Heard(message) if self.link.is_some() => match self.reconciler.hear(message) {
                Ok(actions) => actions.into_iter().for_each(|action| self.act(action)),
                Err(why) => {
                    tracing::warn!("{why}");
                    self.link = None;
                }
            },
            Event::Heard(_) => {}
            Event::Disconnected => {
                self.link = None;
                self.reconciler.disconnected();
            }
        }
        self.shared.connected.send_replace(self.link.is_some());
        self.shared.is_drained.send_replace(self.reconciler.is_drained());
        let attempts = self.reconciler.attempts();
        self.shared
            .attempts
            .send_if_modified(|known| std::mem::replace(known, attempts) != attempts);
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Run(assignment, orders) => self.runners.run(*assignment, orders),
            Action::Update(id, orders) => self.runners.update(id, orders),
            Action::Change(id, changes) => self.runners.change(id, changes),
            Action::KeepFiles(id) => {
                self.registry.prefetches.discard(id);
                attempt::keep_files(&self.node.state, id);
            }
            Action::Retire(id) => self.runners.retire(id),
            Action::Report(report) => {
                // So that no job is placed here before the scheduler knows what broke, and the VM
                // is not deleted with the job's files on it.
                let is_outdated = |(last, _): &(NodeStatus, _)| {
                    !last.holds_files || last.storage_faults != self.node.volumes.faults()
                };
                if report.failure.is_some() || self.last_status.as_ref().is_none_or(is_outdated) {
                    self.send_status();
                }
                self.send(Body::Report(report));
            }
            Action::GiveBack(id) => self.send(Body::GivenBack(id)),
            Action::Judge(rules) => self.node.health.set_rules(rules),
            Action::BeatEvery(millis) => {
                self.beat_every = Duration::from_millis(millis.clamp(50, 5_000));
                self.next_beat = self.next_beat.min(Instant::now() + self.beat_every);
            }
            Action::Prepare(prep) => drop(self.shared.wanted_prep.send_replace(Some(prep))),
            Action::Reboot(order) => {
                if order.boot_id == self.node.boot_id && self.rebooting.as_ref() != Some(&order) {
                    self.rebooting = Some(order);
                    let command = self.node.reboot_command.clone();
                    tokio::spawn(reboot::run(command, self.outbox.clone()));
                }
            }
            Action::Answer(question) => {
                let (node, registry) = (self.node.clone(), self.registry.clone());
                tokio::spawn(questions::answer(node, registry, question, self.outbox.clone()));
            }
        }
    }

    fn beat(&mut self) {
        self.next_beat = Instant::now() + self.beat_every;
        let sent_at_ms = clock::boot_ms();
        let lease_left_ms = self.reconciler.lease_left_ms(sent_at_ms);
        self.send(Body::Heartbeat(Heartbeat { sent_at_ms, lease_left_ms }));
    }

    /// The hardware goes first, since prep may have changed it.
    fn send_prep_status(&mut self) {
        self.send_status();
        let status = self.shared.prep_status.borrow().clone();
        status.into_iter().for_each(|status| self.send(Body::Prep(status)));
    }

    /// Only if it is news.
    fn send_status(&mut self) {
        let view = self.node.health.latest();
        let Some(hardware) = view.hardware.as_ref().filter(|_| self.link.is_some()) else { return };
        let status = NodeStatus {
            hardware: Some(hardware.inventory()),
            findings: view.findings.clone(),
            warnings: [warnings(&self.node, hardware), view.warnings.clone()].concat(),
            waiting_for: view.waiting_for.clone().unwrap_or_default(),
            holds_files: self.reconciler.attempts() > 0
                || self.node.state.has_records()
                || self.node.volumes.holds_files(),
            is_transferring: self.node.transfers.receiver_count() > 0,
            rules_revision: view.rules_revision.clone(),
            storage_faults: self.node.volumes.faults(),
        };
        self.node.health.is_empty.send_replace(!status.holds_files && !status.is_transferring);
        if self
            .last_status
            .as_ref()
            .is_some_and(|(last, at)| *last == status && at.elapsed() < READINGS_GAP)
        {
            return;
        }
        let known = self
            .last_status
            .replace((status.clone(), Instant::now()))
            .map(|(last, _)| last)
            .unwrap_or_default();
        status
            .warnings
            .iter()
            .filter(|warning| !known.warnings.contains(warning))
            .for_each(|warning| tracing::warn!("{warning}"));
        // A script's own words may be private, so the log has the check's name alone.
        let failing = Finding::list_checks(&status.findings);
        if failing != Finding::list_checks(&known.findings) {
            tracing::warn!("failing checks: [{failing}]");
        }
        let hardware = Hardware { infiniband: hardware.inventory().infiniband, ..hardware.clone() };
        self.send(Body::Status(NodeStatus { hardware: Some(hardware), ..status }.into()));
    }

    /// A full queue ends the session. Whatever matters is said again in the next.
    fn send(&mut self, body: Body) {
        self.link.take_if(|link| link.try_send(FromAgent { body: Some(body) }).is_err());
    }
}

fn warnings(node: &Node, hardware: &Hardware) -> Vec<String> {
    let isolation = node.isolation.and_then(Abilities::shortcomings);
    [Parent::shortcomings(node.cgroup.as_ref()), isolation, doctor::low_memlock(hardware)]
        .into_iter()
        .flatten()
        .chain(node.volumes.warnings())
        .chain(node.images.warnings())
        .chain(node.identity.heard.borrow().warning.clone())
        .collect()
}
