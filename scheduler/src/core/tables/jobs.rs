//! The jobs that have not ended, or whose end is not yet committed, with all indexes over them.
//!
//! A job is several rows: its own, its progress, and one for each task. Each has its own way to
//! be edited, which marks it and puts the job where it now belongs in the indexes.

use super::{Queue, Row, backlog::Backlogs};
use crate::core::model::{
    Attempt, Checked, Impossible, Job, JobId, LiveJob, Millis, Pace, Progress, Task, TaskId, Time,
};
use ranq_proto::v1::{AttemptId, JobState};
use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
};

/// A younger attempt gets no commit for the sake of its phases alone.
const WORTH_SAVING: Millis = Millis::seconds(1);

#[derive(Default)]
pub struct Jobs {
    rows: BTreeMap<JobId, Box<Job>>,
    now: Time,
    indexes: Indexes,
    /// When to look at a waiting task again.
    timers: BTreeSet<(Time, TaskId)>,
    /// For each job that has not ended, those that wait for it.
    dependents: BTreeMap<JobId, BTreeSet<JobId>>,
    /// Each job that has not ended, with each whose tasks wait for its own one by one.
    pairs: BTreeSet<(JobId, JobId)>,
    /// The tasks whose partners have changed in this turn. `None` stands for all of a job's.
    to_review: BTreeSet<(JobId, Option<u32>)>,
    marks: Marks,
    /// These attempts have phases that are not stored yet.
    unsaved: BTreeSet<AttemptId>,
    just_saved: BTreeSet<JobId>,
}

#[derive(Default)]
struct Indexes {
    /// When this scheduler started.
    loaded_at: Time,
    queue: Queue,
    backlogs: Backlogs,
    /// The jobs that have not ended, by `name_hash`.
    names: BTreeSet<(u64, JobId)>,
    /// Each job that is among the `inputs` of one that has not ended, with that one.
    readers: BTreeSet<(JobId, JobId)>,
    closing: BTreeSet<JobId>,
    wanting_tasks: BTreeSet<JobId>,
    /// How many have ended in each way since this scheduler started.
    ended: BTreeMap<JobState, u64>,
}

/// What has changed since the last commit.
#[derive(Default)]
struct Marks {
    jobs: BTreeSet<JobId>,
    progress: BTreeSet<JobId>,
    tasks: BTreeSet<TaskId>,
    /// The jobs that look different to their users, whether or not that is stored.
    seen: BTreeSet<JobId>,
    /// The new jobs, by their user and idempotency key.
    keys: BTreeMap<(String, String), JobId>,
}

impl Marks {
    fn job(&mut self, id: JobId) {
        self.jobs.insert(id);
        self.progress(id);
    }

    fn progress(&mut self, id: JobId) {
        self.progress.insert(id);
        self.seen.insert(id);
    }
}

fn name_hash(job: &Job) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&job.user, job.spec.display_name()).hash(&mut hasher);
    hasher.finish()
}

fn missing(what: impl std::fmt::Display) -> Impossible {
    Impossible(format!("{what} is not in memory"))
}

fn row(rows: &mut BTreeMap<JobId, Box<Job>>, id: JobId) -> Checked<&mut Job> {
    rows.get_mut(&id).map(|job| &mut **job).ok_or_else(|| missing(format_args!("job {id}")))
}

/// The time is stored, so that a restart does not count a hold as a wait for nodes.
fn noting_release<R>(job: &mut Job, now: Time, change: impl FnOnce(&mut Job) -> R) -> R {
    let was_held_back = job.is_held_back();
    let result = change(job);
    if was_held_back && !job.is_held_back() {
        job.freed_at = Some(now);
    }
    result
}

impl Indexes {
    fn update(&mut self, job: &mut Job, now: Time) {
        let wanted = job.class().map(|class| (class, job.position()));
        let current = job.live.queued_as.as_ref().map(|(class, at)| (&**class, at));
        if current != wanted.as_ref().map(|(class, at)| (class, at)) {
            // The new place comes first, so that the user keeps their credit for waiting.
            let new = wanted.map(|(class, at)| (self.queue.add(&job.user, class, at, now), at));
            if let Some((class, at)) = std::mem::replace(&mut job.live.queued_as, new) {
                self.queue.remove(&job.user, &class, at);
            }
        }
        self.queue.set_pass_due(true);
        let is_waiting = job.live.queued_as.is_some() && job.live.running == 0;
        let earlier = || job.queued_at().filter(|_| now == self.loaded_at);
        job.live.waiting_since =
            is_waiting.then(|| job.live.waiting_since.or_else(earlier).unwrap_or(now));
        let is_open = job.outcome.is_none();
        let runs_low = job.progress.as_ref().is_some_and(|progress| {
            let waiting = progress.open().saturating_sub(job.live.running);
            progress.reopening.is_some() && waiting < Jobs::REOPENED_AT_ONCE
        });
        for (set, belongs) in [
            (&mut self.closing, is_open && job.live.closing_from.is_some()),
            (&mut self.wanting_tasks, is_open && !job.is_closing() && runs_low),
        ] {
            _ = if belongs { set.insert(job.id) } else { set.remove(&job.id) };
        }
        if let Some(outcome) =
            job.outcome.as_ref().filter(|_| !is_open && self.backlogs.remove(job))
        {
            self.names.remove(&(job.live.name_hash, job.id));
            job.input_sources
                .values()
                .for_each(|from| _ = self.readers.remove(&(from.job, job.id)));
            *self.ended.entry(outcome.state).or_default() += 1;
        }
    }
}

impl Jobs {
    /// How many of a retried job's tasks come back from the store in one turn.
    pub const REOPENED_AT_ONCE: u32 = 256;

    pub(super) fn new(stored: BTreeMap<JobId, Box<Job>>, now: Time) -> Self {
        let mut jobs = Self { now, ..Self::default() };
        jobs.indexes.loaded_at = now;
        for mut job in stored.into_values() {
            jobs.index_new(&mut job);
            job.compact();
            jobs.rows.insert(job.id, job);
        }
        jobs
    }

    pub(super) fn set_time(&mut self, now: Time) {
        self.now = now;
    }

    pub fn find(&self, id: JobId) -> Option<&Job> {
        self.rows.get(&id).map(|job| &**job)
    }

    pub fn get(&self, id: JobId) -> Checked<&Job> {
        self.find(id).ok_or_else(|| missing(format_args!("job {id}")))
    }

    pub fn get_task(&self, id: TaskId) -> Checked<(&Job, &Task)> {
        let job = self.get(id.job)?;
        Ok((job, job.task(id.index).ok_or_else(|| missing(format_args!("task {id}")))?))
    }

    /// The attempt, unless it has ended.
    pub fn find_active(&self, id: AttemptId) -> Option<(&Job, &Attempt)> {
        let job = self.find(id.into())?;
        Some((job, job.active_attempt(id)?))
    }

    pub fn get_active(&self, id: AttemptId) -> Checked<(&Job, &Attempt)> {
        self.find_active(id).ok_or_else(|| Impossible(format!("attempt {id} is not active")))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Job> {
        self.rows.values().map(|job| &**job)
    }

    pub fn range(&self, ids: Range<JobId>) -> impl Iterator<Item = &Job> {
        self.rows.range(ids).map(|(_, job)| &**job)
    }

    /// Splits the ids into ranges of up to `length` jobs, for work that goes in steps.
    pub fn id_ranges(&self, length: usize) -> Vec<Range<JobId>> {
        let starts = Vec::from_iter(self.rows.keys().step_by(length).copied());
        let last_end = self.rows.keys().next_back().map(|last| JobId(last.0 + 1));
        let ends = starts.iter().skip(1).copied().chain(last_end);
        starts.iter().zip(ends).map(|(&start, end)| start..end).collect()
    }

    /// The store answers for the jobs that are committed.
    pub fn uncommitted_with_key(&self, user: &str, key: &str) -> Option<JobId> {
        self.marks.keys.get(&(user.into(), key.into())).copied()
    }

    pub fn queue(&self) -> &Queue {
        &self.indexes.queue
    }

    pub fn queue_mut(&mut self) -> &mut Queue {
        &mut self.indexes.queue
    }

    pub fn backlogs(&self) -> &Backlogs {
        &self.indexes.backlogs
    }

    pub fn ended_as(&self, state: JobState) -> u64 {
        self.indexes.ended.get(&state).copied().unwrap_or(0)
    }

    /// The cancelled or halted jobs with tasks that have yet to hear of that.
    pub fn closing(&self) -> impl Iterator<Item = JobId> {
        self.indexes.closing.iter().copied()
    }

    /// The retried jobs that need more of their tasks from the store, and from which index on.
    pub fn wanting_tasks(&self) -> impl Iterator<Item = TaskId> {
        let next = |&id: &JobId| Some(id.task(self.find(id)?.progress.as_ref()?.reopening?.from));
        self.indexes.wanting_tasks.iter().filter_map(next)
    }

    pub fn dependents_of(&self, id: JobId) -> Option<&BTreeSet<JobId>> {
        self.dependents.get(&id)
    }

    /// The jobs with these ids that have its user and name, and have not ended.
    pub fn namesakes(&self, job: &Job, ids: Range<JobId>) -> impl DoubleEndedIterator<Item = &Job> {
        let (hash, name) = (name_hash(job), job.spec.display_name());
        let found = self.indexes.names.range((hash, ids.start)..(hash, ids.end));
        found
            .filter_map(|&(_, id)| self.find(id))
            .filter(move |other| other.user == job.user && other.spec.display_name() == name)
    }

    /// The jobs that have not ended, and have this one among their `inputs`.
    pub fn readers_of(&self, id: JobId) -> impl Iterator<Item = JobId> {
        self.indexes.readers.range((id, JobId(0))..=(id, JobId::MAX)).map(|(_, reader)| *reader)
    }

    /// The jobs that others wait for.
    pub fn awaited(&self) -> impl Iterator<Item = JobId> {
        self.dependents.keys().copied()
    }

    pub fn timers(&self) -> impl Iterator<Item = TaskId> {
        self.timers.iter().map(|(_, task)| *task)
    }

    fn index_new(&mut self, job: &mut Job) {
        job.live.running = job.tasks.values().filter_map(|it| it.running_attempt()).count() as u32;
        job.live.closing_from = job.is_closing().then_some(0);
        for &other in job.blockers.keys().chain(&job.behind) {
            self.add_dependent(other, job.id);
        }
        self.pairs.extend(job.paired_with().map(|other| (other, job.id)));
        self.indexes.readers.extend(job.input_sources.values().map(|from| (from.job, job.id)));
        job.live.name_hash = name_hash(job);
        self.indexes.names.insert((job.live.name_hash, job.id));
        self.indexes.backlogs.insert(job);
        self.indexes.update(job, self.now);
    }

    pub fn insert(&mut self, mut job: Job) {
        let (id, marks) = (job.id, &mut self.marks);
        marks.tasks.extend(job.tasks.keys().map(|&index| id.task(index)));
        marks.keys.extend(job.idempotency_key.clone().map(|key| ((job.user.clone(), key), id)));
        marks.job(id);
        self.index_new(&mut job);
        self.rows.insert(id, job.into());
    }

    /// For the job's own row and its progress, and not for its tasks.
    pub fn edit<R>(&mut self, id: JobId, change: impl FnOnce(&mut Job) -> R) -> Checked<R> {
        let job = row(&mut self.rows, id)?;
        let result = noting_release(job, self.now, change);
        self.marks.job(id);
        self.indexes.update(job, self.now);
        Ok(result)
    }

    /// Like `edit`, for a change to its name, its size or the jobs that it waits for.
    pub fn edit_and_reindex(&mut self, id: JobId, change: impl FnOnce(&mut Job)) -> Checked {
        let mut job = self.rows.remove(&id).ok_or_else(|| missing(format_args!("job {id}")))?;
        self.indexes.names.remove(&(job.live.name_hash, id));
        noting_release(&mut job, self.now, change);
        self.marks.job(id);
        self.index_new(&mut job);
        self.rows.insert(id, job);
        Ok(())
    }

    /// For what is not stored.
    pub fn edit_live<R>(
        &mut self,
        id: JobId,
        change: impl FnOnce(&mut LiveJob) -> R,
    ) -> Checked<R> {
        let job = row(&mut self.rows, id)?;
        let result = change(&mut job.live);
        self.marks.seen.insert(id);
        self.indexes.update(job, self.now);
        Ok(result)
    }

    pub fn set_pace(&mut self, id: JobId, pace: Pace) -> Checked {
        row(&mut self.rows, id).map(|job| job.live.pace = pace)
    }

    pub fn edit_progress(&mut self, id: JobId, change: impl FnOnce(&mut Progress)) -> Checked {
        let job = row(&mut self.rows, id)?;
        change(job.progress.as_mut().ok_or_else(|| missing(format_args!("job {id}'s progress")))?);
        self.marks.progress(id);
        self.indexes.update(job, self.now);
        Ok(())
    }

    /// For a task that starts for the first time, or comes back from the store.
    pub fn insert_task(&mut self, id: JobId, task: Task) -> Checked {
        let (job, id) = (row(&mut self.rows, id)?, id.task(task.index));
        if job.tasks.contains_key(&id.index) {
            return Err(Impossible(format!("task {id} is in memory already")));
        }
        job.tasks.insert(id.index, task.into());
        self.marks.tasks.insert(id);
        Ok(())
    }

    /// It also counts the task in its job's progress when it ends.
    pub fn edit_task<R>(&mut self, id: TaskId, change: impl FnOnce(&mut Task) -> R) -> Checked<R> {
        let job = row(&mut self.rows, id.job)?;
        let task = job.tasks.get_mut(&id.index).filter(|task| task.outcome.is_none());
        let task = task.ok_or_else(|| Impossible(format!("task {id} is not open")))?;
        job.live.running -= u32::from(task.running_attempt().is_some());
        let result = change(task);
        job.live.running += u32::from(task.running_attempt().is_some());
        if !task.is_waiting() {
            job.live.ready.remove(&id.index);
        }
        job.progress.iter_mut().for_each(|progress| progress.count(task, 1));
        if task.outcome.is_some() {
            let pairs = self.pairs.range((id.job, JobId(0))..=(id.job, JobId::MAX));
            self.to_review.extend(pairs.map(|&(_, waiter)| (waiter, Some(id.index))));
        }
        self.marks.tasks.insert(id);
        self.marks.progress(id.job);
        self.indexes.update(job, self.now);
        Ok(result)
    }

    /// For a change that leaves the attempt active. Ending it is an edit of its task.
    pub fn edit_attempt(&mut self, id: AttemptId) -> Checked<&mut Attempt> {
        self.get_active(id)?;
        self.marks.tasks.insert(id.into());
        self.edit_attempt_unsaved(id)
    }

    /// For what the attempt's nodes say again after a restart, and which so need not be stored.
    pub fn edit_attempt_unsaved(&mut self, id: AttemptId) -> Checked<&mut Attempt> {
        self.marks.seen.insert(id.into());
        let task = row(&mut self.rows, id.into())?.tasks.get_mut(&id.task);
        let attempt = task.and_then(|task| task.attempts.last_mut());
        let attempt = attempt.filter(|attempt| attempt.id == id && !attempt.has_ended());
        attempt.ok_or_else(|| Impossible(format!("attempt {id} is not active")))
    }

    /// A new phase is stored with the attempt's next change, or else by `save_phases`.
    pub fn note_phase(&mut self, id: AttemptId) -> Checked {
        let (has_prep, now) = (self.get(id.into())?.spec.prep.is_some(), self.now);
        if self.edit_attempt_unsaved(id)?.note_phase(has_prep, now) {
            self.unsaved.insert(id);
        }
        Ok(())
    }

    pub fn save_phases(&mut self, is_last_chance: bool) {
        for id in std::mem::take(&mut self.unsaved) {
            match self.find_active(id).map(|(_, attempt)| self.now - attempt.started_at) {
                Some(age) if is_last_chance || age >= WORTH_SAVING => {
                    self.marks.tasks.insert(id.into())
                }
                Some(_) => self.unsaved.insert(id),
                None => continue,
            };
        }
    }

    /// The job looks different to its user, although nothing of its own has changed.
    pub fn touch(&mut self, id: JobId) {
        self.marks.seen.insert(id);
    }

    pub fn set_timer(&mut self, at: Time, task: TaskId) {
        self.timers.insert((at, task));
    }

    /// A task among these may have started or ended since its timer was set.
    pub fn take_due_timers(&mut self) -> Vec<TaskId> {
        let later = (self.now + Millis(1), JobId(0).task(0));
        self.timers.extract_if(..later, |_| true).map(|(_, task)| task).collect()
    }

    pub fn add_dependent(&mut self, of: JobId, waiter: JobId) {
        self.dependents.entry(of).or_default().insert(waiter);
    }

    pub fn review_all_tasks(&mut self, id: JobId) {
        self.to_review.insert((id, None));
    }

    pub fn take_task_to_review(&mut self) -> Option<(JobId, Option<u32>)> {
        self.to_review.pop_first()
    }

    /// A job among these may have ended since it began to wait.
    pub fn take_dependents(&mut self, id: JobId) -> BTreeSet<JobId> {
        self.pairs.extract_if((id, JobId(0))..=(id, JobId::MAX), |_| true).for_each(drop);
        self.dependents.remove(&id).unwrap_or_default()
    }

    pub fn compact_one(&mut self, id: JobId) {
        self.rows.entry(id).and_modify(|job| job.compact());
    }

    /// A look at a job's file parses it, so this is due from time to time.
    pub fn compact(&mut self) {
        self.rows.values_mut().for_each(|job| job.compact());
    }

    pub(super) fn changed_rows(&self) -> impl Iterator<Item = Row<'_>> {
        let progress = |&id: &JobId| Some(Row::Progress(id, self.find(id)?.progress.as_ref()?));
        let task = |id: &TaskId| Some(Row::Task(id.job, self.find(id.job)?.task(id.index)?));
        (self.marks.jobs.iter().filter_map(|&id| self.find(id).map(Row::Job)))
            .chain(self.marks.tasks.iter().filter_map(task))
            .chain(self.marks.progress.iter().filter_map(progress))
    }

    /// Returns the jobs that look different to their users now.
    pub(super) fn committed(&mut self) -> BTreeSet<JobId> {
        let Marks { jobs, tasks, seen, .. } = std::mem::take(&mut self.marks);
        for id in tasks {
            self.unsaved.extract_if(id.attempt(0)..=id.attempt(u32::MAX), |_| true).for_each(drop);
            if let Some(job) = self.rows.get_mut(&id.job).filter(|job| job.progress.is_some())
                && job.task(id.index).is_some_and(|task| task.outcome.is_some())
            {
                job.tasks.remove(&id.index);
            }
        }
        // This comes a commit later, since the answer to a submission reads the job once more.
        for id in std::mem::replace(&mut self.just_saved, jobs) {
            self.compact_one(id);
        }
        for id in &self.just_saved {
            if self.rows.get(id).is_some_and(|job| job.outcome.is_some()) {
                self.rows.remove(id);
            }
        }
        seen
    }
}
