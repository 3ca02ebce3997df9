//! What attempts use of their nodes.

use super::job::{self, Detail};
use crate::core::{
    model::{Attempt, Job, Task},
    tables::Tables,
};
use ranq_proto::v1::{NodeUse, ResourceSummary, ResourceUse};

const MOST_TASKS_SHOWN: usize = 1000;

pub(super) fn summary(t: &Tables, attempt: &Attempt) -> Option<ResourceSummary> {
    match attempt.ending() {
        Some(ending) => ending.resources.as_deref().cloned(),
        None => t.meters.find(attempt.id).map(|meter| meter.summary(attempt)),
    }
}

/// It has no series if that is only in the store.
pub fn of_task(t: &Tables, job: &Job, task: &Task, attempt: Option<&Attempt>) -> ResourceUse {
    let mut view = ResourceUse {
        job: job.id.0,
        state: job::of_task(t, job, task, Detail::Summary).state,
        attempt: attempt.map(|attempt| attempt.id.number),
        nodes: attempt.into_iter().flat_map(|it| of_nodes(t, it)).collect(),
        summary: attempt.and_then(|attempt| summary(t, attempt)),
        ..ResourceUse::default()
    };
    attempt.and_then(|it| t.meters.find(it.id)).inspect(|meter| meter.fill_in_series(&mut view));
    view
}

pub fn of_running_tasks(t: &Tables, job: &Job) -> ResourceUse {
    let running = job.tasks.values().filter_map(|task| task.running_attempt());
    ResourceUse {
        job: job.id.0,
        state: job::whole(t, job, Detail::Summary).state,
        nodes: running.take(MOST_TASKS_SHOWN).flat_map(|it| of_nodes(t, it)).collect(),
        ..ResourceUse::default()
    }
}

fn of_nodes(t: &Tables, attempt: &Attempt) -> impl Iterator<Item = NodeUse> {
    attempt.busy_node_ranks().map(|node_rank| {
        let share = &attempt.shares[node_rank];
        let mut view = NodeUse {
            node: share.node.clone(),
            task: attempt.id.task,
            cpus_granted: share.grant.cpus,
            memory_limit_bytes: share.grant.memory_limit(),
            ..NodeUse::default()
        };
        t.meters.find(attempt.id).inspect(|meter| meter.fill_in_node(&mut view, node_rank, t.now));
        view
    })
}
