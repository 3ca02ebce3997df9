//! Scheduler processes: the real core, in a model of `engine` and `services::agents`.

use crate::{Time, witness::Promise};
use crate::{
    disk::Disk,
    files::Rounds,
    machine::Machine,
    network::{Down, Stream, Up},
    users::Users,
    world::{Flaw, Scene, WALL_START},
};
use ranq_proto::v1::{AttemptId, ToAgent, from_agent, to_agent};
use ranq_scheduler::{
    core::{
        Core, Effect, check_invariants,
        model::{self, Millis, SessionId, Settings},
        policy::access,
        reactor,
        tables::{Jobs, Row},
    },
    vault::Vault,
};
use std::{collections::BTreeMap, rc::Rc};

/// How long after its successor's start a leader may still renew leases. A renewal needs no
/// commit, so only `Store::confirm_lead` stops it, which must happen within the lease's margin.
const FENCE_MS: Time = 1_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    BeforeCommit,
    /// Only some of the effects leave, and no answer.
    AfterCommit,
    Clean,
}

struct Link {
    stream: Rc<Stream>,
    session: Option<SessionId>,
    sequence: u64,
    is_closed: bool,
}

impl Link {
    fn close(&mut self, now: Time) {
        self.stream.down.send(now, Down::Closed);
        self.is_closed = true;
    }
}

pub struct Process {
    number: u32,
    core: Core,
    links: Vec<Link>,
    rounds: Rounds,
    wanted_stacks: Vec<AttemptId>,
    wall_offset: Time,
    started_at: Time,
    deposed_at: Option<Time>,
    /// When each node's last heartbeat came.
    heard_at: BTreeMap<String, Time>,
    pub frozen_until: Time,
    pub ending: Option<Ending>,
}

pub struct Schedulers {
    pub disk: Disk,
    pub leader: Option<Process>,
    deposed: Vec<Process>,
    started: u32,
    /// These three are for the next leader.
    pub start_at: Time,
    pub lease_ms: Time,
    pub wall_offset: Time,
}

impl Schedulers {
    pub fn new(disk: Disk, lease_ms: Time) -> Self {
        let (leader, deposed) = Default::default();
        Self { disk, leader, deposed, started: 0, start_at: 0, lease_ms, wall_offset: 0 }
    }

    pub fn step(&mut self, scene: &mut Scene, users: &mut Users) {
        if self.leader.is_none() && scene.now >= self.start_at {
            self.start(scene);
        }
        self.leader.take_if(|leader| !leader.turn(scene, &mut self.disk, users));
        self.deposed.retain_mut(|old| old.turn(scene, &mut self.disk, &mut Users::default()));
    }

    fn start(&mut self, scene: &mut Scene) {
        let (lease_ms, wall_offset) = (self.lease_ms, self.wall_offset);
        trace!(scene, "a scheduler starts: lease {lease_ms} ms, clock off by {wall_offset} ms");
        let settings = Settings {
            lease: Millis(lease_ms),
            log_limit_bytes: 1 << 20,
            work_limit_bytes: 1 << 20,
            keep_on_node: Millis::MAX,
            // Tasks take seconds here.
            range_time: Millis::seconds(15),
            vault: Vault::new(&"00".repeat(32)).unwrap(),
        };
        let wall = model::Time(WALL_START + scene.now + wall_offset);
        let mut core = reactor::on_start(settings, self.disk.load(), wall);
        for name in Users::NAMES.into_iter().filter(|_| self.started == 0) {
            reactor::on_add_user(&mut core, name, false, None).unwrap();
        }
        self.disk.commit(&Vec::from_iter(core.changed_rows()));
        committed(&mut core, &self.disk, scene, true);
        self.started += 1;
        scene.listeners.insert(self.started, Vec::new());
        self.leader = Some(Process {
            number: self.started,
            core,
            links: Vec::new(),
            rounds: Rounds::default(),
            wanted_stacks: Vec::new(),
            wall_offset,
            started_at: scene.now,
            deposed_at: None,
            heard_at: BTreeMap::new(),
            frozen_until: 0,
            ending: None,
        });
    }

    /// Another takes over at once. The old leader keeps its connections, but cannot commit.
    pub fn depose(&mut self, now: Time) {
        self.start_at = now;
        self.deposed.extend(self.leader.take().map(|old| Process { deposed_at: Some(now), ..old }));
    }

    pub fn make_save_points(&mut self, machines: &[Machine], scene: &mut Scene) {
        if let Some(leader) = self.leader.as_mut().filter(|it| scene.now >= it.frozen_until) {
            leader.rounds.step(&mut leader.core, machines, scene);
        }
    }

    pub fn is_serving(&self, now: Time) -> bool {
        self.leader.as_ref().is_some_and(|leader| now >= leader.frozen_until)
    }

    /// Whether one leader has gone a whole lease without a heartbeat from the node.
    pub fn may_give_up(&self, node: &str, now: Time) -> bool {
        self.leader.as_ref().is_some_and(|leader| {
            let heard_at = leader.heard_at.get(node).unwrap_or(&leader.started_at);
            now - heard_at >= leader.core.tables().settings.lease.0
        })
    }
}

/// Ends a turn, and checks the state that it leaves.
fn committed(core: &mut Core, disk: &Disk, scene: &mut Scene, compares: bool) -> Vec<Effect> {
    let effects = core.committed();
    let refused = effects.iter().find_map(|effect| match effect {
        Effect::Refused(impossible) => Some(impossible.to_string()),
        _ => None,
    });
    if let Some(how) = refused.or(check_invariants(core.tables()).err()) {
        scene.witness.accuse(Promise::CoreIsConsistent, how);
    } else if let Some(what) = compares.then(|| disk.differs_from(core.tables())).flatten() {
        scene.witness.accuse(Promise::StoreMatchesMemory, format!("{what} differ"));
    }
    effects
}

impl Process {
    /// One batch of the engine. Returns whether the process lives on.
    fn turn(&mut self, scene: &mut Scene, disk: &mut Disk, users: &mut Users) -> bool {
        if scene.now < self.frozen_until {
            return true;
        }
        self.core.set_time(model::Time(WALL_START + scene.now + self.wall_offset));
        let ticks_first = scene.random.bool();
        ticks_first.then(|| reactor::on_tick(&mut self.core));
        let opened = self.listen(scene);
        let answers = users.send_requests(scene, &mut self.core, disk);
        (!ticks_first).then(|| reactor::on_tick(&mut self.core));
        if self.deposed_at.is_none() {
            self.do_chores(scene, disk);
        }
        match self.ending {
            Some(Ending::Clean) => reactor::on_stop(&mut self.core),
            _ => reactor::on_turn_end(&mut self.core),
        }
        if scene.has(Flaw::AnswersBeforeCommit) {
            users.hear(scene, &answers);
        }

        let mut rows = Vec::from_iter(self.core.changed_rows());
        if scene.has(Flaw::ChangesOfPoolsAreNotStored) {
            rows.retain(|row| !matches!(row, Row::Pool(..)));
        }
        // A crash waits for a batch in which it can do harm.
        let ending = self.ending.filter(|ending| !rows.is_empty() || *ending == Ending::Clean);
        if !rows.is_empty() {
            if ending == Some(Ending::BeforeCommit) || self.deposed_at.is_some() {
                return self.exit(scene, "before its commit");
            }
            disk.commit(&rows);
            scene.witness.see_starts(&rows, disk);
            scene.witness.see_ends(&rows);
        }
        // Comparing every row is slow, and a row that is wrong stays wrong for some turns.
        let compares = self.deposed_at.is_none() && (ending.is_some() || scene.one_in(8));
        let mut effects = committed(&mut self.core, disk, scene, compares);
        if ending == Some(Ending::AfterCommit) {
            effects.truncate(scene.random.usize(..=effects.len()));
        }
        opened.iter().for_each(|stream| stream.down.send(scene.now, Down::Opened));
        effects.into_iter().for_each(|effect| self.carry_out(scene, effect));
        self.links.retain(|link| !link.is_closed);
        if ending != Some(Ending::AfterCommit) {
            users.hear(scene, &answers);
        }
        ending.is_none() || self.exit(scene, "after its commit")
    }

    /// What the engine does for a retry, and what the services do for stacks and for a removal.
    fn do_chores(&mut self, scene: &mut Scene, disk: &Disk) {
        for next in Vec::from_iter(self.core.tables().jobs.wanting_tasks()) {
            let tasks = disk.unsuccessful_tasks(next, Jobs::REOPENED_AT_ONCE);
            tasks.iter().for_each(|task| scene.witness.asked_again((next.job, task.index)));
            reactor::on_tasks_loaded(&mut self.core, next.job, tasks);
        }
        for id in self.wanted_stacks.extract_if(.., |_| scene.one_in(3)) {
            reactor::on_stacks(&mut self.core, id, Vec::new(), Vec::new());
        }
        let marked = self.core.tables().removals.keys().next().copied();
        if let Some(job) = marked.filter(|_| scene.one_in(3)) {
            match disk.first_task(job) {
                Some(task) => {
                    for attempt in &task.attempts {
                        for share in attempt.shares.iter().filter(|share| share.has_left_files()) {
                            reactor::on_discard(&mut self.core, &share.node, attempt.id);
                        }
                    }
                    reactor::on_purge_tasks(&mut self.core, job, task.index..=task.index).unwrap()
                }
                None => reactor::on_removed(&mut self.core, job),
            }
        }
    }

    /// Returns the streams that have got a session.
    fn listen(&mut self, scene: &mut Scene) -> Vec<Rc<Stream>> {
        let accepted = scene.listeners.get_mut(&self.number).unwrap().drain(..);
        let link = |stream| Link { stream, session: None, sequence: 0, is_closed: false };
        self.links.extend(accepted.map(link));
        scene.random.shuffle(&mut self.links);
        let (core, mut opened) = (&mut self.core, Vec::new());
        for link in &mut self.links {
            let stream = link.stream.clone();
            let node = &*stream.node;
            while let Some(message) = stream.up.receive(scene.now).filter(|_| !link.is_closed) {
                match (message, link.session) {
                    (Up::Hello { hello, key, joins }, None) => {
                        if joins && reactor::on_join(core, node, "default", &key).is_err() {
                            link.close(scene.now);
                        } else if access::authenticate_node(core.tables(), node, &key).is_err() {
                            stream.down.send(scene.now, Down::Disowned);
                            link.close(scene.now);
                        } else if let Ok(session) = reactor::on_connect(core, node, *hello) {
                            link.session = Some(session);
                            opened.push(stream.clone());
                        } else {
                            link.close(scene.now);
                        }
                    }
                    (Up::Said(from_agent::Body::Heartbeat(beat)), Some(session)) => {
                        if core.tables().nodes.on_session(node, session).is_some() {
                            self.heard_at.insert(node.into(), scene.now);
                        }
                        reactor::on_heartbeat(core, node, session, beat);
                    }
                    (Up::Said(from_agent::Body::Prep(status)), Some(session)) => {
                        reactor::on_prep_status(core, node, session, status)
                    }
                    (Up::Said(from_agent::Body::Status(status)), Some(session)) => {
                        reactor::on_status(core, node, session, *status)
                    }
                    (Up::Said(from_agent::Body::Report(report)), Some(session)) => {
                        reactor::on_report(core, node, session, *report)
                    }
                    (Up::Said(from_agent::Body::GivenBack(id)), Some(session)) => {
                        reactor::on_given_back(core, node, session, id)
                    }
                    (Up::Said(from_agent::Body::Sample(sample)), Some(session)) => {
                        reactor::on_sample(core, node, session, *sample)
                    }
                    (Up::Closed, Some(session)) => {
                        reactor::on_disconnect(core, node, session, "its connection closed")
                    }
                    _ => {}
                }
            }
        }
        opened
    }

    fn carry_out(&mut self, scene: &mut Scene, effect: Effect) {
        let session = match &effect {
            Effect::Send(session, _) | Effect::Close(session) => Some(*session),
            Effect::Log(text) => return trace!(scene, "scheduler {}: {text}", self.number),
            Effect::TakeStacks(id) => return self.wanted_stacks.push(*id),
            _ => return,
        };
        let is_fenced = self.deposed_at.is_some_and(|at| scene.now > at + FENCE_MS)
            && !scene.has(Flaw::DeposedLeaderRenewsLeases);
        let link = self.links.iter_mut().find(|link| link.session == session && !link.is_closed);
        match (effect, link) {
            (Effect::Send(_, to_agent::Body::Lease(_)), _) if is_fenced => {}
            (Effect::Send(_, body), Some(link)) => {
                link.sequence += 1;
                let message = ToAgent { sequence: link.sequence, body: Some(body) };
                link.stream.down.send(scene.now, Down::Said(message));
            }
            (_, link) => link.into_iter().for_each(|link| link.close(scene.now)),
        }
    }

    /// Always false.
    fn exit(&mut self, scene: &mut Scene, when: &str) -> bool {
        trace!(scene, "scheduler {} exits {when}", self.number);
        scene.listeners.remove(&self.number);
        for link in &mut self.links {
            if scene.one_in(4) { link.stream.down.die() } else { link.close(scene.now) }
        }
        false
    }
}
