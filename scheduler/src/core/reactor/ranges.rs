//! A range's grant passes from each of its attempts to the next, and those that never start come back.
//!
//! Each is stored before its node hears of it, like any attempt. So a node needs no word from the
//! scheduler between two tasks, and a range costs a few commits however long it is.

use super::{attempts, for_each, jobs, reporting};
use crate::core::{
    Core,
    model::{Checked, JobId, SessionId, TaskId, TaskRange, Timeline},
    policy::ranges::must_be_revoked,
    tables::Tables,
};
use ranq_proto::v1::{AttemptId, to_agent::Body};

/// Queues up to `followers` of the job's next tasks behind the attempt.
pub(super) fn extend(core: &mut Core, first: AttemptId, followers: u32) -> Checked {
    let job = JobId::from(first);
    for _ in 0..followers {
        let Some(index) = core.tables.jobs.get(job)?.next_task_for_range() else { break };
        let shares = core.tables.jobs.get_active(first)?.1.shares.clone();
        let id = attempts::add(&mut core.tables, job.task(index), shares, Some(first.task))?;
        attempts::assign(core, id)?;
    }
    Ok(())
}

pub(super) fn join(t: &mut Tables, id: AttemptId) -> Checked {
    let (_, attempt) = t.jobs.get_active(id)?;
    for (share, first) in attempt.shares.iter().zip(attempt.range()) {
        let new = || TaskRange { given_at: t.now, ..TaskRange::default() };
        let ranges = &mut t.nodes.edit_quietly(&share.node)?.ranges;
        ranges.entry(first).or_insert_with(new).queued.push_back(id);
    }
    Ok(())
}

/// The attempt is over on its node. If it had the range's grant, the next one has it from its end.
pub(super) fn leave(t: &mut Tables, id: AttemptId, node: &str) -> Checked {
    let (job, attempt) = t.jobs.get_active(id)?;
    let ranges = &mut t.nodes.edit_quietly(node)?.ranges;
    let Some((first, range)) = attempt.range().and_then(|it| Some((it, ranges.get_mut(&it)?)))
    else {
        return Ok(());
    };
    let next = if attempt.is_queued {
        range.queued.retain(|other| *other != id);
        None
    } else {
        range.queued.pop_front()
    };
    if range.queued.is_empty() {
        ranges.remove(&first);
    }
    let Some(next) = next else { return Ok(()) };
    let (at, submitted_at) = (attempt.reported_time(t.now), job.submitted_at);
    let ends_at = job.longest().map(|longest| t.now + longest);
    t.jobs.edit_task(next.into(), |task| {
        let timeline = Timeline::begin(task, submitted_at, at);
        if let Some(attempt) = task.attempts.last_mut() {
            (attempt.is_queued, attempt.started_at, attempt.timeline) = (false, at, timeline);
            attempt.shares.iter_mut().for_each(|share| share.grant.ends_at = ends_at);
        }
    })?;
    attempts::hold(t, next)
}

/// A node that is not connected needs no word: it gives all of its ranges back when it returns.
fn revoke(core: &mut Core, name: &str, first: AttemptId) -> Checked {
    let range = core.tables.nodes.edit_quietly(name)?.ranges.get_mut(&first);
    if range.is_some_and(|range| !std::mem::replace(&mut range.is_revoked, true)) {
        core.outbox.send(core.tables.nodes.get(name)?, Body::Revoke(first));
    }
    Ok(())
}

/// Comes before any order to the attempt, which its node would miss if it had yet to start it.
pub(super) fn revoke_around(core: &mut Core, id: AttemptId) -> Checked {
    let (_, attempt) = core.tables.jobs.get_active(id)?;
    let place = attempt.range().and_then(|it| Some((attempt.shares.first()?.node.clone(), it)));
    place.map_or(Ok(()), |(name, first)| revoke(core, &name, first))
}

pub(super) fn revoke_due(core: &mut Core) {
    let (t, mut due) = (&core.tables, Vec::new());
    for node in t.nodes.iter() {
        for (&first, range) in &node.live.ranges {
            if t.jobs.find(first.into()).is_some_and(|job| must_be_revoked(t, job, node, range)) {
                due.push((node.name.clone(), first));
            }
        }
    }
    for_each(core, due, |core, (name, first)| revoke(core, &name, first));
}

/// The attempt is undone, and its task waits as one that has never had any.
pub fn on_given_back(core: &mut Core, node: &str, session: SessionId, id: AttemptId) {
    let attempt = core.tables.jobs.find_active(id).map(|(_, attempt)| attempt);
    let attempt = attempt.filter(|it| it.node_rank(node).is_some());
    if core.tables.nodes.on_session(node, session).is_some()
        && attempt.and_then(|it| it.range()).is_some_and(|first| first != id)
    {
        reporting(core, |core| undo(core, node, id));
    }
}

fn undo(core: &mut Core, node: &str, id: AttemptId) -> Checked {
    attempts::release(core, id, node)?;
    let (t, task_id) = (&mut core.tables, TaskId::from(id));
    attempts::stop_counting(t, id)?;
    t.jobs.edit_task(task_id, |task| drop(task.attempts.pop()))?;
    let (job, task) = t.jobs.get_task(task_id)?;
    match job.early_outcome(task, t.now) {
        Some(outcome) => {
            jobs::end_task(core, task_id, outcome)?;
            jobs::end_if_over(core, task_id.job)
        }
        None => jobs::offer_task(core, task_id),
    }
}
