//! What a user should know of a job, beside its state.

use super::wait;
use crate::core::{
    model::{Attempt, Job, Share, Task},
    tables::Tables,
};
use ranq_proto::{
    count,
    v1::{Feature, JobState},
};
use std::collections::BTreeSet;

const MOST_WARNINGS: usize = 20;

pub(super) fn of(t: &Tables, job: &Job, task: Option<&Task>, state: JobState) -> Vec<String> {
    let attempts = task.map_or(&[][..], |task| &task.attempts);
    let mut warnings = job.spec.warnings();
    if state == JobState::Queued {
        let never = wait::for_ever(t, job);
        warnings
            .extend(never.map(|it| format!("the job {}; it waits until that changes", it.reason)));
    }
    warnings.extend(attempts.iter().filter_map(|attempt| uncollected(t, job, attempt)));
    if let Some(attempt) = attempts.last() {
        warnings.extend(unused_fabric(t, job, attempt).into_iter().chain(unconnected(attempt)));
        warnings.extend(
            attempt
                .save_trouble
                .clone()
                .or_else(|| old_agent(t, attempt))
                .filter(|_| !attempt.has_ended()),
        );
        let reports = attempt.shares.iter().map(|share| &share.report);
        let (said, mut seen) =
            (reports.flat_map(|it| it.warnings.iter().chain(&it.notes)), BTreeSet::new());
        warnings.extend(said.filter(|warning| seen.insert(*warning)).cloned());
    }
    if warnings.len() > MOST_WARNINGS {
        let more = warnings.split_off(MOST_WARNINGS).len();
        warnings.push(format!("and {}", count(more, "more warning")));
    }
    warnings
}

/// Such an agent never says that it has files to save, so nothing else would notice.
fn old_agent(t: &Tables, attempt: &Attempt) -> Option<String> {
    let mut nodes = attempt.shares.iter().filter_map(|share| t.nodes.find(&share.node));
    let old = nodes.find(|node| !node.supports(Feature::SavePoints))?;
    Some(format!(
        "the agent on {} is too old for save points, so a lost node would cost the job's work",
        old.name
    ))
}

fn uncollected(t: &Tables, job: &Job, attempt: &Attempt) -> Option<String> {
    let share = attempt.shares.iter().find(|share| share.is_uncollected());
    let share = share.filter(|_| attempt.launched && attempt.has_ended())?;
    let which = job.progress.as_ref().map(|_| format!(" --task {}", attempt.id.task));
    let (number, which) = (attempt.id.number, which.unwrap_or_default());
    Some(format!(
        "the files of attempt {number} on {} were not collected; the node keeps them {}, \
         and `ranq get {}{which} --attempt {number}` fetches them while it is up",
        share.node,
        ranq_spec::kept_for(t.settings.keep_on_node.to_wire()),
        job.id
    ))
}

fn unused_fabric(t: &Tables, job: &Job, attempt: &Attempt) -> Option<String> {
    let goes_unused = |share: &Share| {
        share.fabric.force_tcp
            && t.nodes.find(&share.node).is_some_and(|it| it.partition().is_some())
    };
    let could_use_it = job.spec.fabric == ranq_spec::Fabric::Auto && attempt.shares.len() > 1;
    (could_use_it && attempt.shares.iter().any(goes_unused)).then(|| {
        "its nodes share no fabric, so it runs over TCP; `fabric: ib` would wait for nodes that do".into()
    })
}

fn unconnected(attempt: &Attempt) -> Option<String> {
    attempt.shares.iter().all(|share| share.report.is_unconnected).then(|| {
        format!(
            "the ranks have loaded PyTorch or JAX but have not connected to each other, so they \
             may be separate copies. To train as one, give Lightning `num_nodes={}`, or call \
             `torch.distributed.init_process_group()` or `jax.distributed.initialize()`. A \
             script that sets PYTHONPATH must keep what it held: `PYTHONPATH=.:$PYTHONPATH`",
            attempt.shares.len()
        )
    })
}
