//! An agent process: the real reconciler, in a model of `main_loop`, `session` and `Runners`.

use crate::Time;
use crate::{
    admin::BAD,
    disk::Disk,
    machine::{CPUS, Disowned, GPUS, MEMORY_BYTES, Machine},
    network::{Down, Stream, Up},
    runner::Runner,
    witness::Promise,
    world::{Flaw, Scene},
};
use ranq_agent::reconcile::{Action, Reconciler};
use ranq_proto::v1::{
    AttemptId, Feature, Gpu, Hardware, Heartbeat, Hello, NodeStatus, Phase, PrepState, PrepStatus,
    Sample, from_agent::Body, question::Topic,
};
use std::{collections::BTreeMap, rc::Rc};

const SILENCE_MS: Time = 10_000;

#[derive(Default)]
pub struct Agent {
    instance: String,
    reconciler: Reconciler,
    pub stream: Option<Rc<Stream>>,
    /// The scheduler has accepted the stream.
    is_connected: bool,
    /// When to give the stream up, or without one to dial.
    deadline: Time,
    beat_every_ms: Time,
    next_beat: Time,
    runners: BTreeMap<AttemptId, Runner>,
    /// When the processes of each retired attempt will be gone.
    killing: BTreeMap<AttemptId, Time>,
    /// As it was last sent on this stream.
    status: Option<NodeStatus>,
    pub frozen_until: Time,
    pub is_rebooting: bool,
}

impl Agent {
    pub fn new(machine: &mut Machine, scene: &mut Scene) -> Self {
        if scene.has(Flaw::AgentDoesNotAdopt) {
            machine.records.clear();
        } else if scene.has(Flaw::JournalIsNotRead) {
            machine.journal.clear();
        }
        let found = machine.records.keys().copied().collect();
        Self {
            instance: scene.now.to_string(),
            reconciler: Reconciler::new(&machine.boot_id, found, machine.journal.clone()),
            beat_every_ms: 2_000,
            ..Self::default()
        }
    }

    pub fn step(
        &mut self,
        machine: &mut Machine,
        scene: &mut Scene,
        scheduler: Option<&Disk>,
    ) -> Result<(), Disowned> {
        let now = scene.now;
        if now < self.frozen_until {
            return Ok(());
        }
        self.listen(machine, scene)?;
        if now >= self.deadline {
            if self.stream.is_some() { self.hang_up(now) } else { self.dial(machine, scene) }
        }
        if self.is_connected && now >= self.next_beat {
            self.beat(machine, now);
            // The scheduler has to sort out those of attempts that have ended.
            for &id in machine.records.keys() {
                self.send(now, Body::Sample(Sample { id: Some(id), ..Sample::default() }.into()));
            }
        }
        for (id, _) in self.killing.extract_if(.., |_, gone_at| now >= *gone_at) {
            machine.records.remove(&id).iter_mut().for_each(|left| left.kill_processes(scene));
        }
        self.send_status(machine, scene, false);
        let may_start = self.killing.is_empty() || scene.has(Flaw::StartsBesideStaleAttempts);
        let runners = self.runners.values_mut();
        let reports =
            runners.filter_map(|runner| runner.step(machine, scene, may_start, scheduler));
        for report in Vec::from_iter(reports) {
            let has_passed = report.phase() == Phase::Done && report.failure.is_none();
            if scene.has_ranges && has_passed && scene.one_in(2) {
                let id = report.id.unwrap();
                if machine.records.get(&id).is_some_and(|it| it.assignment.task_count > 1) {
                    machine.records.remove(&id);
                    machine.journal.insert(id, report.clone());
                }
            }
            for action in self.reconciler.reported(report) {
                self.act(action, machine, scene);
            }
        }
        Ok(())
    }

    fn listen(&mut self, machine: &mut Machine, scene: &mut Scene) -> Result<(), Disowned> {
        let now = scene.now;
        while let Some(message) = self.stream.as_ref().and_then(|stream| stream.down.receive(now)) {
            self.deadline = now + SILENCE_MS;
            match message {
                Down::Opened if !self.is_connected => {
                    (self.is_connected, machine.has_joined) = (true, true);
                    self.reconciler.connected();
                    self.status = None;
                    self.beat(machine, now);
                }
                Down::Said(message) if self.is_connected => match self.reconciler.hear(message) {
                    Ok(mut actions) => {
                        if scene.has(Flaw::ReportsAreNotRepeated) {
                            actions.retain(|action| !matches!(action, Action::Report(_)));
                        }
                        actions.into_iter().for_each(|action| self.act(action, machine, scene))
                    }
                    Err(why) => {
                        trace!(scene, "{}: {why}", machine.name);
                        self.hang_up(now);
                    }
                },
                Down::Disowned => return Err(Disowned),
                _ => self.hang_up(now),
            }
        }
        Ok(())
    }

    fn dial(&mut self, machine: &Machine, scene: &mut Scene) {
        self.deadline = scene.after(100..3_000);
        let Some(backlog) = scene.random.choice(scene.listeners.values_mut()) else { return };
        let key = machine.generation.to_string();
        let rack = match &*machine.name {
            "n0" | "n2" => Some("even"),
            "n1" | "n3" => Some("odd"),
            _ => None,
        };
        let hello = Hello {
            instance: self.instance.clone(),
            boot_id: machine.boot_id.clone(),
            address: "127.0.0.2".into(),
            machine: key.clone(),
            labels: rack.map(|rack| ("rack".into(), rack.into())).into_iter().collect(),
            can_reboot: true,
            features: Vec::from_iter(scene.has_ranges.then_some(Feature::Ranges.into())),
            ..Hello::default()
        };
        let stream = Stream::new(&machine.name, &machine.route);
        let joins = !machine.has_joined;
        stream.up.send(scene.now, Up::Hello { hello: hello.into(), key, joins });
        backlog.push(stream.clone());
        (self.stream, self.deadline) = (Some(stream), scene.now + 3 * SILENCE_MS);
    }

    pub fn hang_up(&mut self, now: Time) {
        self.stream.take().inspect(|stream| stream.up.send(now, Up::Closed));
        (self.is_connected, self.deadline) = (false, now + 100);
        self.reconciler.disconnected();
    }

    fn send(&self, now: Time, body: Body) {
        if let Some(stream) = self.stream.as_ref().filter(|_| self.is_connected) {
            stream.up.send(now, Up::Said(body));
        }
    }

    fn beat(&mut self, machine: &Machine, now: Time) {
        self.next_beat = now + self.beat_every_ms;
        let sent_at_ms = machine.clocks(now).boot_ms;
        let lease_left_ms = self.reconciler.lease_left_ms(sent_at_ms);
        self.send(now, Body::Heartbeat(Heartbeat { sent_at_ms, lease_left_ms }));
    }

    fn act(&mut self, action: Action, machine: &mut Machine, scene: &mut Scene) {
        let (now, name) = (scene.now, &machine.name);
        match action {
            Action::Run(assignment, orders) => {
                let id = assignment.id.unwrap();
                trace!(scene, "{name}: takes {id} with GPUs {:?}", assignment.gpus);
                self.runners.insert(id, Runner::new(*assignment, orders, machine, scene));
            }
            Action::Update(id, orders) => {
                self.runners.entry(id).and_modify(|runner| runner.orders = orders);
            }
            Action::GiveBack(id) => {
                trace!(scene, "{name}: gives {id} back");
                scene.witness.followers.1 += 1;
                self.send(now, Body::GivenBack(id));
            }
            Action::KeepFiles(_) | Action::Change(..) => {}
            Action::Retire(id) => {
                trace!(scene, "{name}: retires {id}");
                self.runners.remove(&id);
                machine.journal.remove(&id);
                let is_slow = scene.one_in(4);
                self.killing.insert(id, scene.after(0..if is_slow { 5_000 } else { 100 }));
            }
            Action::Report(report) => self.send(now, Body::Report(report)),
            Action::BeatEvery(millis) => {
                self.beat_every_ms = millis as Time;
                self.next_beat = self.next_beat.min(now + self.beat_every_ms);
            }
            Action::Prepare(prep) => {
                let script = prep.command.unwrap_or_default().script;
                let is_bad = script.starts_with(BAD);
                if !machine.has_bad_prep.replace(is_bad) && is_bad {
                    scene.witness.spoils(&script, name);
                }
                let state = if is_bad { PrepState::Failed } else { PrepState::Passed };
                let (revision, state) = (prep.revision, state.into());
                self.send(now, Body::Prep(PrepStatus { revision, state, detail: String::new() }));
            }
            Action::Reboot(order) => {
                trace!(scene, "{name}: is told to reboot");
                self.is_rebooting |= order.boot_id == machine.boot_id;
                if self.reconciler.attempts() > 0 {
                    scene
                        .witness
                        .accuse(Promise::NoJobIsLost, format!("{name} reboots under a job"));
                }
            }
            Action::Judge(rules) => {
                let gpu = |index: u32| Gpu { uuid: index.to_string(), ..Gpu::default() };
                let hardware = Some(Hardware {
                    cpus: CPUS,
                    memory_bytes: MEMORY_BYTES,
                    gpus: (0..GPUS).map(gpu).collect(),
                    ..Hardware::default()
                });
                let status =
                    NodeStatus { hardware, rules_revision: rules.revision, ..Default::default() };
                self.status = Some(status);
                self.send_status(machine, scene, true);
            }
            Action::Answer(question) => {
                if let Some(Topic::Discard(wanted)) = question.topic {
                    let is_meant = |id: AttemptId| {
                        id == wanted || (wanted.number == 0 && wanted.job == id.job)
                    };
                    scene.witness.delete_files(name, is_meant, "discarded");
                }
            }
        }
    }

    fn send_status(&mut self, machine: &Machine, scene: &Scene, is_news: bool) {
        let mut copies = scene.witness.files.only_copies.iter();
        let has_kept = copies.any(|(node, _)| *node == machine.name)
            && !scene.has(Flaw::KeptFilesAreNotReported);
        let holds_files = has_kept || self.reconciler.attempts() > 0;
        let Some(status) = &mut self.status else { return };
        if std::mem::replace(&mut status.holds_files, holds_files) != holds_files || is_news {
            let status = status.clone();
            self.send(scene.now, Body::Status(status.into()));
        }
    }
}
