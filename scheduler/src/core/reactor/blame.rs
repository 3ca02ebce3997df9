//! Acts on what an ended attempt shows: sets aside a node that fails jobs, and halts a job that
//! breaks nodes.

use super::{cancel, for_each};
use crate::core::{
    Core,
    model::{Attempt, Checked, Impossible, Job, Suspicion, TaskId},
    policy::blame::{self, SET_ASIDE_FOR, STRIKES},
    tables::Jobs,
};
use ranq_proto::v1::{AttemptId, JobState};

/// The list is part of the job's row.
const BROKEN_NODES_KEPT: usize = 32;

fn ended(jobs: &Jobs, id: AttemptId) -> Checked<(&Job, &Attempt, JobState)> {
    let (job, task) = jobs.get_task(id.into())?;
    let last = task.attempts.last().and_then(|last| Some((job, last, last.outcome()?.state)));
    last.ok_or_else(|| Impossible(format!("attempt {id} has not ended")))
}

pub(super) fn learn_from(core: &mut Core, id: AttemptId) -> Checked {
    count_broken_nodes(core, id)?;
    let (job, attempt, state) = ended(&core.tables.jobs, id)?;
    match state {
        JobState::Succeeded => learn_from_success(core, id),
        JobState::Failed if job.progress.is_some() => {
            let nodes = Vec::from_iter(blame::suspects(attempt).map(String::from));
            let suspicion = blame::suspicion(job, attempt);
            core.tables.jobs.edit_live(job.id, |live| {
                live.failed_on.extend(nodes);
                live.suspicions.extend(suspicion);
            })
        }
        _ => Ok(()),
    }
}

fn count_broken_nodes(core: &mut Core, id: AttemptId) -> Checked {
    let (job, attempt, state) = ended(&core.tables.jobs, id)?;
    let Some(new) = blame::broken_node(job, attempt) else {
        let is_cleared = state == JobState::Succeeded || blame::ran_long(attempt);
        if is_cleared && job.broken_nodes.iter().any(|old| old.task == id.task) {
            core.tables
                .jobs
                .edit(job.id, |job| job.broken_nodes.retain(|old| old.task != id.task))?;
        }
        return Ok(());
    };
    if let Some(old) = blame::broken_alike(job, attempt, &new).filter(|_| !job.is_closing()) {
        let mut findings = attempt
            .shares
            .iter()
            .filter(|it| it.node == new.node)
            .flat_map(|it| &it.report.finding);
        let why = format!(
            "stopped, since it seems to break its nodes: {} and then {} failed the check {} soon \
             after it had started there ({}); `ranq retry {}` runs it again",
            old.node,
            new.node,
            new.check,
            findings.next().map_or("", |finding| &finding.detail),
            job.id,
        );
        return cancel::halt(core, job.id, why);
    }
    core.tables.jobs.edit(job.id, |job| {
        job.broken_nodes.insert(0, new);
        job.broken_nodes.truncate(BROKEN_NODES_KEPT);
    })
}

/// Any success clears its own nodes, and may be evidence against others.
fn learn_from_success(core: &mut Core, id: AttemptId) -> Checked {
    let t = &mut core.tables;
    let ((job, attempt, _), now) = (ended(&t.jobs, id)?, t.now);
    for share in &attempt.shares {
        // A node that has done its part may have been removed since.
        if let Ok(live) = t.nodes.edit_quietly(&share.node) {
            (live.strikes, live.last_success) = (Vec::new(), now);
        }
    }
    let mut kept = job.live.suspicions.clone();
    kept.retain_mut(|suspicion| blame::weigh(t, suspicion, job, attempt));
    let proven =
        Vec::from_iter(kept.extract_if(.., |it| it.has_healthy_peer && it.has_passed_elsewhere));
    let (job, is_clean) = (job.id, blame::is_clean_pass(job, attempt));
    t.jobs.edit_live(job, |live| {
        live.suspicions = kept;
        live.last_clean_pass = if is_clean { now } else { live.last_clean_pass };
    })?;
    proven.into_iter().try_for_each(|it| strike(core, job.task(it.task), it))
}

fn strike(
    core: &mut Core,
    task: TaskId,
    Suspicion { node: name, reason, .. }: Suspicion,
) -> Checked {
    let t = &mut core.tables;
    let strikes = &mut t.nodes.edit_quietly(&name)?.strikes;
    if strikes.len() < STRIKES && !strikes.contains(&task) {
        strikes.push(task);
    }
    let node = t.nodes.get(&name)?;
    if node.live.strikes.len() == STRIKES
        && node.set_aside.is_none()
        && blame::may_set_aside(t, &node.pool)
    {
        let why = format!(
            "set aside for an hour, since {STRIKES} tasks in a row failed here and passed elsewhere, \
             while their job ran well on other nodes (job {}: {reason})",
            task.job
        );
        core.outbox.log(format!("node {name} is {why}"));
        let node = t.nodes.edit(&name)?;
        (node.set_aside, node.live.strikes) = (Some((why, t.now + SET_ASIDE_FOR)), Vec::new());
    }
    Ok(())
}

pub(super) fn pardon_nodes(core: &mut Core) {
    let now = core.tables.now;
    // An earlier scheduler's clock may have been ahead of this one's.
    let is_off = |until| until <= now || until > now + SET_ASIDE_FOR;
    let due =
        core.tables.nodes.names_where(|it| it.set_aside.as_ref().is_some_and(|it| is_off(it.1)));
    for_each(core, due, |core, name| {
        let node = core.tables.nodes.edit(&name)?;
        let left = node.set_aside.take().filter(|(_, until)| *until > now);
        node.set_aside = left.map(|(why, _)| (why, now + SET_ASIDE_FOR));
        Ok(())
    });
}
