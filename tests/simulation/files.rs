//! The jobs' files, and a model of `services::save_points`.
//!
//! One number, its *version*, stands for all of a node's files. Each write makes a new and higher
//! one, and a gang's *state* is the versions of its nodes.

use crate::{
    machine::Machine,
    world::{Flaw, Scene},
};
use ranq_proto::v1::{Assignment, AttemptId, Collected, Phase};
use ranq_scheduler::core::{
    Core,
    model::{SavePoint, Saved, TaskId},
    reactor,
};
use std::collections::{BTreeMap, BTreeSet};

pub type State = Vec<u64>;

pub fn as_collected(version: u64) -> Collected {
    Collected { files: 1, bytes: version, ..Collected::default() }
}

pub fn state_of(saved: Saved<'_>) -> State {
    saved.parts().iter().map(|(_, part)| part.bytes).collect()
}

/// The truth about the files.
#[derive(Default)]
pub struct Files {
    last_version: u64,
    /// What each attempt was given, and what it has now.
    attempts: BTreeMap<AttemptId, (State, State)>,
    existed: BTreeSet<(TaskId, State)>,
    /// The last save point that was committed, with the number of its attempt.
    pub saved: BTreeMap<TaskId, (u32, State)>,
    /// By node: the attempts that have written files which were never collected.
    pub only_copies: BTreeSet<(String, AttemptId)>,
    pub resumes: usize,
}

impl Files {
    /// Returns the node's version, or what is wrong with the state.
    pub fn restore(&mut self, assignment: &Assignment, given: State) -> Result<u64, String> {
        let id = assignment.id.unwrap();
        let (task, mut own) = (TaskId::from(id), given.clone());
        // A superseded attempt may still start on a node that was frozen, though it never runs.
        let saved = self.saved.get(&task).filter(|it| it.0 < id.number).map(|it| &it.1);
        let saved = saved.filter(|it| given.is_empty() || it.len() == given.len());
        if !given.is_empty() && !self.existed.contains(&(task, given.clone())) {
            return Err(format!("{id} starts from {given:?}, which never existed"));
        } else if let Some(saved) = saved.filter(|it| it.iter().max() > given.iter().max()) {
            return Err(format!("{id} starts from {given:?}, though {saved:?} was saved"));
        }
        self.resumes += usize::from(saved == Some(&given));
        own.resize(assignment.node_count(), 0);
        self.existed.insert((task, own.clone()));
        let (first, _) = self.attempts.entry(id).or_insert((given.clone(), own.clone()));
        match *first == given {
            true => Ok(own[assignment.node_rank as usize]),
            false => Err(format!("the nodes of {id} start from {first:?} and from {given:?}")),
        }
    }

    pub fn write(&mut self, assignment: &Assignment) -> u64 {
        let id = assignment.id.unwrap();
        self.last_version += 1;
        if let Some((_, state)) = self.attempts.get_mut(&id) {
            state[assignment.node_rank as usize] = self.last_version;
            self.existed.insert((id.into(), state.clone()));
        }
        self.only_copies.insert((assignment.node_name().into(), id));
        self.last_version
    }

    /// What a disk holds after a power cut. Only on a lone node is that a state of the whole job.
    pub fn damage(&mut self, assignment: &Assignment) -> u64 {
        self.last_version += 1;
        if assignment.node_count() == 1 {
            self.existed.insert((assignment.id.unwrap().into(), vec![self.last_version]));
        }
        self.last_version
    }
}

/// A scheduler's rounds: what the nodes have answered so far, one in each step.
#[derive(Default)]
pub struct Rounds(BTreeMap<AttemptId, Vec<u64>>);

impl Rounds {
    pub fn step(&mut self, core: &mut Core, machines: &[Machine], scene: &mut Scene) {
        let running = machines.iter().flat_map(|machine| machine.records.keys());
        for &id in running.filter(|&&id| core.tables().jobs.find_active(id).is_some()) {
            self.0.entry(id).or_default();
        }
        self.0.retain(|&id, answers| advance(id, answers, core, machines, scene).is_some());
    }
}

/// Each node lists its files, then confirms them, and then the upload takes a while. `None` ends the round.
fn advance(
    id: AttemptId,
    answers: &mut Vec<u64>,
    core: &mut Core,
    machines: &[Machine],
    scene: &mut Scene,
) -> Option<()> {
    let attempt = core.tables().jobs.find_active(id).map(|(_, attempt)| attempt);
    if let Some(attempt) = attempt.filter(|it| answers.len() < 2 * it.shares.len()) {
        let at = answers.len() % attempt.shares.len();
        let machine = machines.iter().find(|machine| machine.name == attempt.shares[at].node)?;
        let supervisor = machine.records.get(&id).filter(|_| machine.route.is_open(scene.now))?;
        let is_at_work = supervisor.is_alive && supervisor.report.phase() == Phase::Running;
        answers.push(supervisor.version);
        let is_as_listed =
            answers[at] == supervisor.version || scene.has(Flaw::ListingsAreNotConfirmed);
        if attempt.shares.len() * 2 == answers.len() {
            // The mark of a round that has all of its answers.
            answers.push(u64::MAX);
        }
        return (is_at_work && is_as_listed).then_some(());
    }
    answers.last().filter(|last| **last == u64::MAX)?;
    if !scene.one_in(3) {
        return Some(());
    }
    let nodes = answers[..answers.len() / 2].iter().copied().map(as_collected).collect();
    let point =
        SavePoint { attempt: id.number, taken_at: core.tables().now, nodes, claim: String::new() };
    // The attempt may have ended meanwhile, and the core then has to refuse it.
    let _ = reactor::on_save_point(core, id.into(), point);
    None
}
