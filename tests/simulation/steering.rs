//! Holds, requeues, cancelled tasks and the rarer dependencies: asking for them, and checking
//! that no task starts before its time.

use crate::{disk::Disk, placement::check_place, witness::Promise, world::Scene};
use ranq_proto::v1::{AttemptId, JobState};
use ranq_scheduler::core::{
    Core,
    model::{Caller, Job, JobId, TaskId},
    reactor,
    tables::Row,
};
use ranq_spec::AfterMode;
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Hold(JobId),
    Release(JobId),
    Requeue(JobId),
    CancelTask(TaskId),
}

impl Order {
    pub fn any(random: &mut fastrand::Rng, job: JobId) -> Self {
        let task = job.task(random.u32(..4));
        [Self::Hold(job), Self::Release(job), Self::Requeue(job), Self::CancelTask(task)]
            [random.usize(..4)]
    }

    /// Each may be refused, for one because the job has ended.
    pub fn give(self, scene: &mut Scene, core: &mut Core) {
        let admin = Caller::new("admin", true);
        let _ = match self {
            Self::Hold(job) => reactor::on_set_hold(core, job, true, &admin),
            Self::Release(job) => reactor::on_set_hold(core, job, false, &admin),
            Self::Requeue(job) => {
                let tasks =
                    core.tables().jobs.find(job).into_iter().flat_map(|it| it.tasks.values());
                let running = tasks.filter_map(|task| task.running_attempt());
                running.for_each(|attempt| scene.witness.excuse(attempt.id));
                reactor::on_requeue(core, job, None, "its owner")
            }
            Self::CancelTask(task) => match core.tables().jobs.find(task.job) {
                Some(job) if job.has_task(task.index) => {
                    reactor::on_cancel_task(core, task, "its owner")
                }
                _ => Ok(()),
            },
        };
    }
}

/// What a new job waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    Success(JobId),
    End(JobId),
    Start(JobId),
    Failure(JobId),
    Each(JobId),
    Either(JobId, JobId),
    Namesakes,
    Release,
}

impl Wait {
    pub fn any(random: &mut fastrand::Rng, known: &[JobId]) -> Option<Self> {
        let (last, other) = (*known.last()?, *random.choice(known)?);
        let rare =
            [Self::Start(other), Self::Failure(other), Self::Either(last, other), Self::Release];
        let usual = [Self::Each(last), Self::Each(other), Self::Namesakes, Self::Namesakes];
        random.choice([rare, usual].concat())
    }

    pub fn apply(self, spec: &mut ranq_spec::Job) {
        match self {
            Self::Success(other) => spec.after.push(other.0),
            Self::End(other) => spec.after_any.push(other.0),
            Self::Start(other) => spec.after_start.push(other.0),
            Self::Failure(other) => spec.after_failure.push(other.0),
            Self::Each(other) => {
                spec.array = spec.array.take().or("0-2".parse().ok());
                spec.after_each.push(other.0);
            }
            Self::Either(one, other) => {
                (spec.after, spec.after_mode) = (vec![one.0, other.0], Some(AfterMode::Any))
            }
            Self::Namesakes => (spec.singleton, spec.name) = (true, Some("single".into())),
            Self::Release => spec.hold = true,
        }
    }
}

/// What has ever been committed, since a retry may undo it before a waiting job starts.
#[derive(Default)]
pub struct Past {
    attempts: BTreeSet<AttemptId>,
    ends: BTreeSet<(JobId, JobState)>,
    passed: BTreeSet<TaskId>,
}

impl Past {
    /// `disk` has the rows already.
    pub fn see(&mut self, committed: &[Row<'_>], disk: &Disk) -> Result<(), (Promise, String)> {
        let mut started = Vec::new();
        for row in committed {
            match *row {
                Row::Job(job) => {
                    self.ends.extend(job.outcome.as_ref().map(|end| (job.id, end.state)))
                }
                Row::Task(job, task) => {
                    let has_passed =
                        task.outcome.as_ref().is_some_and(|it| it.state == JobState::Succeeded);
                    self.passed.extend(has_passed.then_some(job.task(task.index)));
                    let latest = task.attempts.last().map(|attempt| attempt.id);
                    started.extend(latest.filter(|&id| self.attempts.insert(id)));
                }
                _ => {}
            }
        }
        started.into_iter().try_for_each(|id| {
            let job = disk.job(id.into()).unwrap();
            check_place(job, job.task(id.task).unwrap().attempts.last().unwrap(), disk)?;
            match self.fault(job, id.task, disk) {
                Some(what) => Err((Promise::NothingStartsEarly, format!("{id} starts {what}"))),
                None => Ok(()),
            }
        })
    }

    fn fault(&self, job: &Job, task: u32, disk: &Disk) -> Option<&'static str> {
        let ended_as = |other: &u64, state| self.ends.contains(&(JobId(*other), state));
        let has_passed = |other: &u64| ended_as(other, JobState::Succeeded);
        let has_failed =
            |it: &u64| ended_as(it, JobState::Failed) || ended_as(it, JobState::Cancelled);
        let has_ended = |other: &u64| has_passed(other) || has_failed(other);
        let has_started =
            |other: &u64| has_ended(other) || self.attempts.iter().any(|it| it.job == *other);
        let has_partner = |it: &u64| has_passed(it) || self.passed.contains(&JobId(*it).task(task));
        let is_rival = |other: &Job| {
            other.id != job.id
                && other.spec.singleton
                && other.user == job.user
                && other.tasks.values().any(|task| task.active_attempt().is_some())
        };
        let (spec, is_one_enough) = (&job.spec, job.spec.after_mode == Some(AfterMode::Any));
        let has_enough = match is_one_enough {
            true => spec.after.iter().any(has_passed),
            false => spec.after.iter().all(has_passed),
        };
        let rules = [
            (spec.hold, "while it is held"),
            (
                !has_enough || !spec.after_any.iter().all(has_ended),
                "before the jobs that it is after",
            ),
            (!spec.after_start.iter().all(has_started), "before the other has"),
            (!spec.after_failure.iter().all(has_failed), "though the other has not failed"),
            (!spec.after_each.iter().all(has_partner), "before its partner has passed"),
            (spec.singleton && disk.jobs().any(is_rival), "beside another singleton"),
        ];
        rules.into_iter().find(|(is_broken, _)| *is_broken).map(|(_, what)| what)
    }
}
