//! Points out an attempt that has gone quiet, and takes its stacks before a stall or its time
//! limit stops it.

use super::{attempts, events, reporting};
use crate::core::{
    Core, Effect,
    model::{Attempt, Checked, LastStacks, Time},
    policy::retry,
    tables::Tables,
};
use ranq_proto::v1::{AttemptId, FailureKind, Phase, StackGroup};

/// They become part of the task's row. The groups after these keep only their main threads.
const GROUPS_KEPT_WHOLE: usize = 2;
const MOST_GROUPS: usize = 16;
const MOST_PROBLEMS: usize = 8;

/// Often one rank alone logs, so a job has stalled only when all of its nodes are quiet.
fn has_stalled(t: &Tables, attempt: &Attempt) -> bool {
    let mut working = attempt.shares.iter().filter(|it| !it.has_reached(Phase::Exited)).peekable();
    let is_connected = |name| t.nodes.find(name).is_some_and(|node| node.is_connected());
    attempt.can_be_stopped()
        && working.peek().is_some()
        && working.all(|share| share.report.is_quiet && is_connected(&share.node))
}

fn is_near_time_limit(attempt: &Attempt) -> bool {
    attempt.shares.iter().any(|share| share.report.is_near_time_limit)
}

pub(super) fn take_stacks_if_due(core: &mut Core, id: AttemptId) -> Checked {
    let t = &mut core.tables;
    let Some((job, attempt)) = t.jobs.find_active(id) else { return Ok(()) };
    let will_time_out = attempt.can_be_stopped()
        && attempt.stacks.is_none()
        && is_near_time_limit(attempt)
        && !retry::may_continue(job, t.jobs.get_task(id.into())?.1);
    if !attempt.live.is_taking_stacks && (will_time_out || has_stalled(t, attempt)) {
        t.jobs.edit_attempt_unsaved(id)?.live.is_taking_stacks = true;
        core.outbox.push(Effect::TakeStacks(id));
    }
    Ok(())
}

/// A stalled attempt is stopped only now, since its ranks die as soon as one of them does.
pub fn on_stacks(
    core: &mut Core,
    id: AttemptId,
    mut groups: Vec<StackGroup>,
    mut problems: Vec<String>,
) {
    let Some((_, attempt)) = core.tables.jobs.find_active(id) else { return };
    let has_stalled = has_stalled(&core.tables, attempt);
    let is_wanted = has_stalled || is_near_time_limit(attempt);
    if groups.len() > MOST_GROUPS {
        groups.drain(MOST_GROUPS - 1..groups.len() - 1);
    }
    groups.iter_mut().skip(GROUPS_KEPT_WHOLE).for_each(StackGroup::keep_only_main_thread);
    problems.truncate(MOST_PROBLEMS);
    let stacks = LastStacks { taken_at: core.tables.now, groups, problems };
    reporting(core, |core| {
        let attempt = core.tables.jobs.edit_attempt(id)?;
        (attempt.live.is_taking_stacks, attempt.stacks) = (false, is_wanted.then(|| stacks.into()));
        match has_stalled {
            true => attempts::interrupt(core, id, FailureKind::Stalled, String::new()),
            false => Ok(()),
        }
    });
}

/// To be called after a sample from this node rank.
pub(super) fn watch_habit(core: &mut Core, id: AttemptId, node_rank: usize) -> Checked {
    let t = &mut core.tables;
    let (attempt, Some(meter)) = (t.jobs.get_active(id)?.1, t.meters.find(id)) else {
        return Ok(());
    };
    if let Some(quiet) = attempt.quiet {
        if meter.habit.has_ended(quiet) {
            t.jobs.edit_attempt(id)?.quiet = None;
        }
        return Ok(());
    }
    let resumed = attempt.shares[node_rank].report.resumed_unix_ms.map(Time).unwrap_or_default();
    let quiet = meter.habit.judge(resumed.max(t.started_at), t.now);
    match quiet.filter(|_| attempt.can_be_stopped() && meter.has_heard_all(attempt, t.now)) {
        Some(quiet) => {
            t.jobs.edit_attempt(id)?.quiet = Some(quiet);
            events::job_quiet(core, id)
        }
        None => Ok(()),
    }
}
