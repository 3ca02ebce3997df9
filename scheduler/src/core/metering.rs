//! The meters of the attempts that run. One that ends before its first sample never has one.

use super::{Attempt, Core, Detail, Job, Meter, RowKey, SessionId, Task, meter::open_places};
use ranq_proto::v1::{AttemptId, NodeUse, ResourceSummary, ResourceUse, Sample};

const MOST_TASKS_SHOWN: usize = 1000;

impl Core {
    pub fn sampled(&mut self, node: &str, session: SessionId, sample: Sample) {
        let Some(id) = sample.id.filter(|_| self.session_of(node) == Some(session)) else { return };
        let Some(job) = self.state.jobs.get(&id.job) else { return };
        let Some(attempt) = job.attempt(id).filter(|it| it.outcome.is_none()) else { return };
        let Some(place) = open_places(attempt).find(|&at| attempt.shares[at].node == node) else {
            return;
        };
        let new = || Meter::new(id, job.progress.is_some(), self.now);
        let meter = self.state.meters.entry(id).or_insert_with(new);
        let is_first = !meter.is_active();
        meter.take(attempt, place, sample, self.now);
        if is_first {
            meter.plot(attempt, self.now);
        }
    }

    /// To be called about once a second.
    pub(super) fn tend_meters(&mut self, is_last_chance: bool) {
        for (&id, meter) in &mut self.state.meters {
            if let Some(attempt) = self.state.jobs.get(&id.job).and_then(|job| job.attempt(id)) {
                meter.plot(attempt, self.now);
            }
            if meter.is_due_for_saving(self.now) || is_last_chance {
                self.changed.insert(RowKey::Meter(id));
            }
        }
    }

    /// Its series goes to the store, and its summary to the attempt.
    pub(super) fn close_meter(&mut self, id: AttemptId) -> Option<Box<ResourceSummary>> {
        let meter = self.state.meters.get_mut(&id)?;
        let summary = meter.summary(self.state.jobs.get(&id.job)?.attempt(id)?);
        meter.close();
        self.changed.insert(RowKey::Meter(id));
        Some(summary.into())
    }

    pub fn live_meter(&self, id: AttemptId) -> Option<&Meter> {
        self.state.meters.get(&id)
    }

    pub(super) fn resource_summary(&self, attempt: &Attempt) -> Option<ResourceSummary> {
        let so_far = || self.live_meter(attempt.id).map(|meter| meter.summary(attempt));
        attempt.resources.as_deref().cloned().or_else(so_far)
    }

    /// Without its series, which may be in the store.
    pub fn use_of_task(&self, job: &Job, task: &Task, attempt: Option<&Attempt>) -> ResourceUse {
        ResourceUse {
            job: job.id,
            state: self.task_line(job, task).state,
            attempt: attempt.map(|attempt| attempt.id.number),
            nodes: attempt.into_iter().flat_map(|it| self.use_of_nodes(job, it)).collect(),
            summary: attempt.and_then(|attempt| self.resource_summary(attempt)),
            ..ResourceUse::default()
        }
    }

    pub fn use_of_running_tasks(&self, job: &Job) -> ResourceUse {
        let running = job.tasks.values().filter_map(|task| task.live_attempt());
        let running = running.take(MOST_TASKS_SHOWN);
        ResourceUse {
            job: job.id,
            state: self.job_view(job, Detail::Summary).state,
            nodes: running.flat_map(|attempt| self.use_of_nodes(job, attempt)).collect(),
            ..ResourceUse::default()
        }
    }

    fn use_of_nodes(&self, job: &Job, attempt: &Attempt) -> impl Iterator<Item = NodeUse> {
        open_places(attempt).map(|place| {
            let share = &attempt.shares[place];
            let mut view = NodeUse {
                node: share.node.clone(),
                task: attempt.id.task,
                cpus_granted: share.grant.cpus,
                memory_limit_bytes: job.spec.memory.map(|limit| limit.0),
                ..NodeUse::default()
            };
            if let Some(meter) = self.live_meter(attempt.id) {
                meter.fill_in_node(&mut view, place, self.now);
            }
            view
        })
    }
}
