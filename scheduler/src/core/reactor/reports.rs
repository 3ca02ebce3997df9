//! What a node says of its share of an attempt, and what follows when it can say no more.

use super::{attempts, for_each, hangs, reporting, restore};
use crate::core::{
    Core,
    model::{Attempt, Checked, Job, SessionId},
    policy::retry,
    tables::Tables,
};
use ranq_proto::{
    MOST_METRICS, is_fit_metric,
    v1::{AttemptId, Failure, FailureKind, Phase, Report, Sample},
};

/// The node's rank in the attempt, if it still has a say there. This is what fences late reports.
fn open_share<'a>(
    t: &'a Tables,
    id: AttemptId,
    node: &str,
) -> Option<(&'a Job, &'a Attempt, usize)> {
    let (job, attempt) = t.jobs.find_active(id)?;
    let at = attempt.node_rank(node).filter(|&at| !attempt.shares[at].has_reached(Phase::Done))?;
    Some((job, attempt, at))
}

pub fn on_report(core: &mut Core, node: &str, session: SessionId, report: Report) {
    if let Some(id) = report.id.filter(|_| core.tables.nodes.on_session(node, session).is_some()) {
        reporting(core, |core| take(core, id, node, report));
    }
}

fn take(core: &mut Core, id: AttemptId, node: &str, mut report: Report) -> Checked {
    let Some((_, attempt, at)) = open_share(&core.tables, id, node) else {
        return restore::orphan_reported(core, node, id, &report);
    };
    let (old, ranks) = (&attempt.shares[at].report, attempt.shares[at].rank_range());
    report.short_logs.retain(|log| log.stream.is_some_and(|it| it.belongs_to(at as u32, &ranks)));
    report.metrics.retain(|name, value| is_fit_metric(name, *value));
    report.metrics = report.metrics.into_iter().take(MOST_METRICS).collect();
    // Acting on a report goes through all shares, so for a gang that waits for the end of the turn.
    // Its first failure does not wait, or a stop in the same turn would hide the cause.
    let can_wait =
        attempt.shares.len() > 1 && (report.failure.is_none() || !attempt.can_be_stopped());
    if can_wait {
        core.reported_gangs.insert(id);
    }
    if report.phase() < old.phase() || report == *old {
        return if can_wait { Ok(()) } else { hangs::take_stacks_if_due(core, id) };
    }
    // After a reboot a node knows less than it had told us.
    if report.peer.is_none() && old.peer.is_some() {
        let Report { peer, exits, short_logs, failure, .. } = old.clone();
        let failure = failure.filter(|old| old.kind() != FailureKind::Launcher).or(report.failure);
        report = Report { peer, exits, short_logs, failure, ..report };
    }
    let is_done = report.phase() == Phase::Done;
    let must_store = is_done || report.failure != old.failure;
    report.peer.take_if(|_| is_done);
    let jobs = &mut core.tables.jobs;
    let attempt = if must_store { jobs.edit_attempt(id) } else { jobs.edit_attempt_unsaved(id) };
    attempt?.shares[at].report = report;
    let t = &mut core.tables;
    let (job, attempt) = t.jobs.get_active(id)?;
    let (share, keeps_nodes) = (&attempt.shares[at], || retry::keeps_nodes(job, attempt));
    if is_done {
        if share.has_left_files() {
            t.nodes.edit(node)?.files_until = t.now + t.settings.keep_on_node;
        }
        // `advance` releases the nodes that need not be kept.
        match can_wait || keeps_nodes() {
            true => t.jobs.edit_attempt(id)?.shares[at].is_kept = true,
            false => attempts::release(core, id, node)?,
        }
    } else if share.report.is_idle
        && !share.is_freed
        && !share.grant.gpus.is_empty()
        && !keeps_nodes()
    {
        attempts::free(t, id, at)?;
    }
    if can_wait { Ok(()) } else { act_on(core, id) }
}

fn act_on(core: &mut Core, id: AttemptId) -> Checked {
    attempts::advance(core, id)?;
    hangs::take_stacks_if_due(core, id)
}

/// It must come before the commit, since a node that is done never reports again.
pub(super) fn act_on_gangs(core: &mut Core) {
    let reported = std::mem::take(&mut core.reported_gangs);
    for_each(core, reported, |core, id| match core.tables.jobs.find_active(id) {
        Some(_) => act_on(core, id),
        None => Ok(()),
    });
}

pub fn on_sample(core: &mut Core, node: &str, session: SessionId, sample: Sample) {
    let t = &mut core.tables;
    if let Some(id) = sample.id.filter(|_| t.nodes.on_session(node, session).is_some())
        && let Some((job, attempt)) = t.jobs.find_active(id)
        && let Some(at) =
            attempt.node_rank(node).filter(|&at| !attempt.shares[at].has_reached(Phase::Collecting))
    {
        t.meters.add_sample((attempt, at), job.progress.is_some(), sample, t.now);
        reporting(core, |core| hangs::watch_habit(core, id, at));
    }
}

/// Gives up the node's shares in the jobs that `applies` picks. `what` completes "node NAME ...".
pub(super) fn write_off(
    core: &mut Core,
    name: &str,
    what: &str,
    applies: impl Fn(&Job, AttemptId) -> bool,
) {
    let held = core.tables.nodes.find(name).map(|node| node.attempts()).unwrap_or_default();
    for_each(core, held, |core, id| match open_share(&core.tables, id, name) {
        Some((job, _, at)) if applies(job, id) => write_off_share(core, (id, at), name, what),
        Some(_) => Ok(()),
        None => {
            let attempt = core.tables.jobs.find_active(id).map(|(_, attempt)| attempt);
            let kept =
                attempt.and_then(|it| it.node_rank(name).filter(|&at| it.shares[at].is_kept));
            kept.map_or(Ok(()), |at| attempts::release_kept(core, id, at))
        }
    });
}

fn write_off_share(
    core: &mut Core,
    (id, at): (AttemptId, usize),
    name: &str,
    what: &str,
) -> Checked {
    let t = &mut core.tables;
    let (node, share) = (t.nodes.edit(name)?, &mut t.jobs.edit_attempt(id)?.shares[at]);
    node.files_until = t.now + t.settings.keep_on_node;
    node.written_off.insert(id);
    share.written_off = true;
    if share.report.failure.as_ref().is_none_or(|it| it.kind() == FailureKind::Launcher) {
        share.report.failure = Some(Failure {
            kind: FailureKind::Node.into(),
            // It fell silent before the others noticed, so it counts as the first to fail.
            at_unix_ms: node.live.last_heard.0,
            detail: what.to_owned(),
            ..Failure::default()
        });
    }
    attempts::release(core, id, name)?;
    attempts::advance(core, id)
}
