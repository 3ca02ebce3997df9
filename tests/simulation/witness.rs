//! Checks the promises against what the processes did and what the users were told.

use crate::Time;
use crate::{
    disk::Disk,
    files::{Files, state_of},
    machine::{CPUS, MEMORY_BYTES, Machine},
    steering::Past,
};
use ranq_proto::v1::{Assignment, AttemptId, JobState};
use ranq_scheduler::core::{
    model::{Job, JobId, Saved},
    tables::Row,
};
use std::collections::{BTreeMap, BTreeSet};

type TaskKey = (JobId, u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    /// Nor does one read `succeeded` without having run.
    NoJobIsLost,
    NothingFinishedRunsAgain,
    OneAttemptAtATime,
    /// Holds and dependencies are kept.
    NothingStartsEarly,
    /// No attempt starts that could run into one.
    WindowsAreKeptFree,
    /// With a `topology`, the ranks of one rack are side by side.
    NeighboursAreClose,
    NoResourceIsGivenTwice,
    FaultsCostNoRetry,
    /// It is one state of the whole gang, and no older than the last save point.
    RetriesStartFromAStateThatExisted,
    NoOnlyCopyIsDeleted,
    ABadChangeCostsOneNode,
    EverythingEnds,
    /// The core's invariants hold, and it meets no impossible change.
    CoreIsConsistent,
    StoreMatchesMemory,
}

/// The processes of one attempt, on all of its nodes.
#[derive(Default)]
pub struct Gang {
    size: usize,
    /// By node rank.
    begun_on: BTreeSet<u32>,
    /// Their commands never fail by themselves.
    is_sound: bool,
    /// Its result may rightly be thrown away: a node of it was lost, or the user asked.
    is_excused: bool,
    pub nodes_passed: usize,
    pub has_mpirun: bool,
    /// When the first rank died.
    pub broken_at: Option<Time>,
}

impl Gang {
    pub fn has_passed(&self) -> bool {
        self.size > 0 && self.nodes_passed == self.size
    }
}

#[derive(Default)]
pub struct Witness {
    /// The first, since the rest may follow from it.
    pub broken: Option<(Promise, String)>,
    /// Blame goes by the nodes' clocks, so it is promised only while they agree.
    pub clocks_disagree: bool,
    pub files: Files,
    /// A node that has gone for good takes its verdict with it, so another may then be tried.
    pub has_lost_a_machine: bool,
    /// See `History`.
    pub followers: (usize, usize),
    /// For each bad prep, the node that it has taken out of service.
    spoilt: BTreeMap<String, String>,
    past: Past,
    gangs: BTreeMap<AttemptId, Gang>,
    acknowledged: BTreeMap<String, JobId>,
    /// As a user could have read it.
    ended: BTreeMap<TaskKey, JobState>,
    asked_again: BTreeSet<TaskKey>,
    asked_to_remove: BTreeSet<JobId>,
}

fn task_of(id: AttemptId) -> TaskKey {
    (id.into(), id.task)
}

fn attempts_of((job, task): TaskKey) -> std::ops::Range<AttemptId> {
    job.task(task).attempt(0)..job.task(task).attempt(u32::MAX)
}

impl Witness {
    pub fn accuse(&mut self, promise: Promise, how: String) {
        self.broken.get_or_insert((promise, how));
    }

    pub fn spoils(&mut self, script: &str, node: &str) {
        let first = self.spoilt.insert(script.into(), node.into());
        if let Some(first) = first.filter(|first| first != node && !self.has_lost_a_machine) {
            self.accuse(
                Promise::ABadChangeCostsOneNode,
                format!("{first} and {node} ran {script}"),
            );
        }
    }

    pub fn attempts(&self) -> usize {
        self.gangs.len()
    }

    pub fn gang(&mut self, id: AttemptId) -> &mut Gang {
        self.gangs.entry(id).or_default()
    }

    pub fn excuse(&mut self, id: AttemptId) {
        self.gang(id).is_excused = true;
    }

    pub fn acknowledged(&mut self, key: String, job: JobId) {
        if let Some(other) = self.acknowledged.insert(key, job).filter(|other| *other != job) {
            self.accuse(Promise::NoJobIsLost, format!("job {other} came back as job {job}"));
        }
    }

    pub fn asked_to_remove(&mut self, job: JobId) {
        self.asked_to_remove.insert(job);
    }

    /// `ranq retry`.
    pub fn asked_again(&mut self, task: TaskKey) {
        self.ended.remove(&task);
        self.asked_again.insert(task);
        self.gangs.range_mut(attempts_of(task)).for_each(|(_, gang)| gang.is_excused = true);
    }

    /// Returns the version that a node starts with, or `None` if the scheduler refuses to say.
    pub fn restore(&mut self, assignment: &Assignment, scheduler: Option<&Disk>) -> Option<u64> {
        let (id, mut given) = (assignment.id?, Vec::new());
        if let Some(disk) = scheduler {
            let task = disk.job(id.into())?.task(id.task)?;
            task.active_attempt().filter(|attempt| attempt.id == id)?;
            given = task.start_of(id.number).map(state_of).unwrap_or_default();
        }
        let restored = self.files.restore(assignment, given);
        restored.map_err(|how| self.accuse(Promise::RetriesStartFromAStateThatExisted, how)).ok()
    }

    /// Only the removal of their job allows it.
    pub fn delete_files(&mut self, node: &str, is_meant: impl Fn(AttemptId) -> bool, how: &str) {
        let deleted = self.files.only_copies.extract_if(.., |(at, id)| at == node && is_meant(*id));
        let unasked = deleted.filter(|&(_, id)| !self.asked_to_remove.contains(&id.into())).last();
        if let Some((_, id)) = unasked {
            self.accuse(
                Promise::NoOnlyCopyIsDeleted,
                format!("the files of {id} on {node} are {how}"),
            );
        }
    }

    /// The first process of an attempt on one node has started.
    pub fn began(&mut self, assignment: &Assignment) {
        let id = assignment.id.unwrap();
        self.followers.0 += usize::from(assignment.range.is_some_and(|first| first != id));
        let gang = self.gang(id);
        gang.size = assignment.node_count();
        gang.is_sound = assignment.roles[0].command.as_ref().unwrap().script == "pass";
        if !gang.begun_on.insert(assignment.node_rank) {
            self.accuse(Promise::NothingFinishedRunsAgain, format!("{id} starts twice on a node"));
        }
        let mut earlier = self.gangs.range(attempts_of(task_of(id)));
        if let Some((done, _)) = earlier.find(|(_, gang)| gang.has_passed() && !gang.is_excused) {
            let how = format!("{id} starts, though {done} passed and lost no node");
            self.accuse(Promise::NothingFinishedRunsAgain, how);
        }
    }

    pub fn see_starts(&mut self, committed: &[Row<'_>], disk: &Disk) {
        if let Err((promise, how)) = self.past.see(committed, disk) {
            self.accuse(promise, how);
        }
    }

    pub fn see_ends(&mut self, committed: &[Row<'_>]) {
        for row in committed {
            let Row::Task(job, task) = *row else { continue };
            let (key, state) = ((job, task.index), task.outcome.as_ref().map(|end| end.state));
            if self.ended.get(&key).is_some_and(|known| Some(*known) != state) {
                let how = format!("task {key:?} had ended, and is now {state:?}");
                self.accuse(Promise::NothingFinishedRunsAgain, how);
            }
            if let Some(point) = &task.save_point {
                self.files
                    .saved
                    .insert(job.task(task.index), (point.attempt, state_of(Saved::Point(point))));
            }
            let Some(outcome) = &task.outcome else { continue };
            self.ended.insert(key, outcome.state);
            let gangs = || self.gangs.range(attempts_of(key)).map(|(_, gang)| gang);
            let how = format!("task {key:?} ends as: {}", outcome.reason);
            let ending = task.attempts.last().and_then(|attempt| attempt.ending());
            let spent_retry = ending.is_some_and(|ending| ending.spent_retry);
            match outcome.state {
                JobState::Succeeded if !gangs().any(Gang::has_passed) => {
                    self.accuse(Promise::NoJobIsLost, how)
                }
                JobState::Failed
                    if gangs().any(|gang| gang.is_sound)
                        && spent_retry
                        && !self.clocks_disagree =>
                {
                    self.accuse(Promise::FaultsCostNoRetry, how)
                }
                _ => {}
            }
        }
    }

    pub fn check_jobs(&mut self, disk: &Disk) {
        let is_stored = |(key, id): &(&String, &JobId)| {
            let stored = disk.job(**id).map(|job| job.idempotency_key.as_ref() == Some(key));
            stored.unwrap_or(self.asked_to_remove.contains(id))
        };
        if let Some((_, id)) = self.acknowledged.iter().find(|entry| !is_stored(entry)) {
            self.accuse(Promise::NoJobIsLost, format!("job {id} is not in the store"));
        }
    }

    /// Once every request has its answer, and every job has ended.
    pub fn check_ends(&mut self, disk: &Disk) {
        let passed = |job: &Job| {
            let tasks = self.ended.range((job.id, 0)..(job.id, u32::MAX));
            tasks.filter(|(_, state)| **state == JobState::Succeeded).count() as u32
        };
        let is_hollow = |job: &&Job| {
            job.outcome.as_ref().is_some_and(|outcome| outcome.state == JobState::Succeeded)
                && passed(job) != job.task_count()
        };
        if let Some(job) = disk.jobs().find(is_hollow) {
            self.accuse(Promise::NoJobIsLost, format!("job {} succeeded without a task", job.id));
        } else if disk.jobs().any(|job| !self.acknowledged.values().any(|id| *id == job.id)) {
            self.accuse(Promise::NothingFinishedRunsAgain, "a submission made two jobs".into());
        }
    }

    pub fn check_processes(&mut self, machines: &[Machine]) {
        // Nothing can pause the processes of a dead supervisor, until an agent kills them.
        let running = || {
            let records = machines.iter().flat_map(|machine| &machine.records);
            records.filter(|(_, supervisor)| supervisor.is_running && supervisor.is_alive)
        };
        for (&id, supervisor) in running() {
            let (task, keeps) = (task_of(id), supervisor.assignment.keep_when_lost);
            let rival = running().find(|(other, _)| task_of(**other) == task && **other != id);
            if let Some((other, _)) = rival.filter(|_| !(keeps && self.asked_again.contains(&task)))
            {
                self.accuse(Promise::OneAttemptAtATime, format!("{id} runs beside {other}"));
            }
            if !keeps && self.ended.contains_key(&task) {
                self.accuse(Promise::NothingFinishedRunsAgain, format!("{id} runs after its end"));
            }
        }
        for machine in machines {
            if let Some(what) = overbooked(machine) {
                let how = format!("{} has given {what} twice", machine.name);
                self.accuse(Promise::NoResourceIsGivenTwice, how);
            }
        }
    }
}

fn overbooked(machine: &Machine) -> Option<&'static str> {
    let holders = || {
        let present = machine.records.values().filter(|supervisor| supervisor.has_processes);
        present.map(|supervisor| &*supervisor.assignment)
    };
    holders().nth(1)?;
    let gpus = || holders().flat_map(|holder| &holder.gpus);
    if gpus().enumerate().any(|(at, gpu)| gpus().take(at).any(|other| other == gpu)) {
        Some("a GPU")
    } else if holders().map(|holder| holder.cpus.unwrap_or(1)).sum::<u32>() > CPUS {
        Some("its CPUs")
    } else if holders().filter_map(|holder| holder.memory_limit_bytes).sum::<u64>() > MEMORY_BYTES {
        Some("its memory")
    } else {
        holders().any(|holder| holder.env.contains_key("EXCLUSIVE")).then_some("itself")
    }
}
