//! An attempt from start to end: its nodes' reports move its goal, and its end decides on a retry.

use super::{blame, dependencies, events, jobs, ranges, save_points};
use crate::core::{
    Core, Effect,
    model::{
        Attempt, AttemptState, Checked, Ending, Grant, Held, Impossible, JobId, Outcome, Pace,
        Shape, Share, StoppedBy, TaskId, Timeline,
    },
    policy::{
        addresses, capacity,
        retry::{self, Next},
        verdict,
    },
    tables::Tables,
    view,
};
use ranq_proto::v1::{
    Advance, AttemptId, Failure, FailureKind, Goal, JobState, Phase, Report, to_agent::Body,
};
use ranq_spec::Launch;

/// Starts the job's next task, with `followers` more behind it as a range.
pub(super) fn start(
    core: &mut Core,
    job_id: JobId,
    gang: Vec<(String, Grant)>,
    followers: u32,
) -> Checked {
    let t = &mut core.tables;
    let job = t.jobs.get(job_id)?;
    let index =
        job.next_task().ok_or_else(|| Impossible(format!("job {job_id} has no task to start")))?;
    let (shares, now) = (shares(t, &job.spec, gang)?, t.now);
    let is_first = job.state_for_dependents().is_none();
    // An array's later tasks would drown out the waits of all other jobs.
    if let Some(since) = job.live.waiting_since.filter(|_| is_first || job.progress.is_none()) {
        core.outbox.push(Effect::Waited { pool: job.spec.pool.clone(), time: now - since });
    }
    // The job runs with the rights that its user has now, whatever they were at its submission.
    if let Some(user) = t.users.get(&job.user).filter(|user| user.account != job.account) {
        t.jobs.edit(job_id, |job| job.account = user.account.clone())?;
    }
    let id = add(t, job_id.task(index), shares, (followers > 0).then_some(index))?;
    if is_first && t.jobs.get(job_id)?.progress.is_some() {
        t.jobs.edit_progress(job_id, |progress| progress.started_at = Some(now))?;
    }
    if is_first {
        dependencies::tell_of_start(t, job_id)?;
    }
    events::attempt_started(core, id, is_first)?;
    assign(core, id)?;
    ranges::extend(core, id, followers)
}

/// Gives the task its next attempt, and books that.
pub(super) fn add(
    t: &mut Tables,
    task_id: TaskId,
    shares: Vec<Share>,
    range_from: Option<u32>,
) -> Checked<AttemptId> {
    let job = t.jobs.get(task_id.job)?;
    let (submitted_at, now) = (job.submitted_at, t.now);
    if job.task(task_id.index).is_none() {
        jobs::add_task(t, task_id)?;
    }
    let id = t.jobs.edit_task(task_id, |task| {
        let id = task_id.attempt(task.attempts.len() as u32 + 1);
        let mut attempt = Attempt::new(id, shares, Timeline::begin(task, submitted_at, now), now);
        attempt.range_from = range_from;
        attempt.is_queued = range_from.is_some_and(|first| first != id.task);
        task.attempts.push(attempt);
        id
    })?;
    hold(t, id).map(|()| id)
}

pub(super) fn assign(core: &mut Core, id: AttemptId) -> Checked {
    let (t, outbox) = (&core.tables, &mut core.outbox);
    let (job, attempt) = t.jobs.get_active(id)?;
    let assignments = view::assignment::Assignments::of(t, job, attempt);
    for (node_rank, share) in attempt.shares.iter().enumerate() {
        let node = t.nodes.get(&share.node)?;
        outbox.send(node, Body::Assign(assignments.for_node(node, node_rank).into()));
    }
    Ok(())
}

fn shares(t: &Tables, spec: &ranq_spec::Job, gang: Vec<(String, Grant)>) -> Checked<Vec<Share>> {
    let nodes: Vec<_> = gang.iter().map(|(name, _)| t.nodes.get(name)).collect::<Checked<_>>()?;
    let routes = capacity::fabrics(spec.fabric, &nodes).into_iter().zip(addresses::of_gang(&nodes));
    let (shape, mut shares) = (Shape::of(spec), Vec::<Share>::new());
    for (((name, grant), node), (fabric, address)) in gang.into_iter().zip(&nodes).zip(routes) {
        let counted = spec.ranks_on(shares.len() as u32);
        shares.push(Share {
            node: name,
            address,
            boot_id: node.boot_id.clone(),
            grant,
            fabric,
            first_rank: shares.last().map_or(0, |last| last.rank_range().end),
            ranks: counted.unwrap_or_else(|| shape.ranks_on(&node.hardware)),
            report: Report::default(),
            written_off: false,
            is_freed: false,
            is_kept: false,
        });
    }
    Ok(shares)
}

/// Books the attempt's shares to their nodes and to its user.
pub(super) fn hold(t: &mut Tables, id: AttemptId) -> Checked {
    let ((job, attempt), mut held) = (t.jobs.get_active(id)?, Held::TASK);
    if attempt.is_queued {
        return ranges::join(t, id);
    }
    for share in attempt.held_shares() {
        held = held + t.nodes.hold(&share.node, id, share.held_grant())?.into();
    }
    t.ledger.charge(&job.spec.pool, &job.user, held);
    Ok(())
}

/// Does that for the attempts that a job had when the last scheduler stopped.
pub(super) fn hold_again(core: &mut Core, job: JobId) -> Checked {
    let active = core.tables.jobs.get(job)?.tasks.values().filter_map(|task| task.active_attempt());
    Vec::from_iter(active.map(|it| it.id)).into_iter().try_for_each(|id| hold(&mut core.tables, id))
}

pub(super) fn release(core: &mut Core, id: AttemptId, node: &str) -> Checked {
    let t = &mut core.tables;
    let (job, attempt) = t.jobs.get_active(id)?;
    if !attempt.is_queued {
        let grant = t.nodes.release(node, id)?;
        t.ledger.charge(&job.spec.pool, &job.user, -Held::from(&grant));
    }
    t.nodes.edit_quietly(node)?.last_busy = t.now;
    ranges::leave(t, id, node)?;
    core.outbox.send(t.nodes.get(node)?, Body::Release(id));
    Ok(())
}

/// Lets other jobs have the GPUs, CPUs and memory of a share that only collects files.
pub(super) fn free(t: &mut Tables, id: AttemptId, node_rank: usize) -> Checked {
    let share = &mut t.jobs.edit_attempt(id)?.shares[node_rank];
    share.is_freed = true;
    let grant = t.nodes.release(&share.node, id)?;
    t.nodes.hold(&share.node, id, share.held_grant())?;
    let job = t.jobs.get(id.into())?;
    t.ledger.charge(&job.spec.pool, &job.user, -Held::from(&grant));
    Ok(())
}

pub(super) fn release_kept(core: &mut Core, id: AttemptId, node_rank: usize) -> Checked {
    let share = &mut core.tables.jobs.edit_attempt(id)?.shares[node_rank];
    share.is_kept = false;
    let node = share.node.clone();
    release(core, id, &node)
}

/// Stops a running attempt, which is then retried.
pub(super) fn interrupt(
    core: &mut Core,
    id: AttemptId,
    kind: FailureKind,
    detail: String,
) -> Checked {
    let failure =
        Failure { kind: kind.into(), at_unix_ms: core.tables.now.0, detail, ..Failure::default() };
    core.tables.jobs.edit_attempt(id)?.stop(StoppedBy::Scheduler(failure.into()))?;
    advance(core, id)
}

/// Moves the goal as far as the reports allow, and ends the attempt once all nodes are done.
pub(super) fn advance(core: &mut Core, id: AttemptId) -> Checked {
    core.tables.jobs.note_phase(id)?;
    let (job, attempt) = core.tables.jobs.get_active(id)?;
    let kept = Vec::from_iter((0..attempt.shares.len()).filter(|&at| attempt.shares[at].is_kept));
    if !kept.is_empty() && !retry::keeps_nodes(job, attempt) {
        kept.into_iter().try_for_each(|at| release_kept(core, id, at))?;
    }
    let (job, attempt) = core.tables.jobs.get_active(id)?;
    if attempt.open_shares().next().is_none() {
        return end(core, id);
    }
    let launch = job.spec.launch;
    let goal = match next_goal(attempt, launch) {
        Goal::Finish if job.canceller_of(id.task).is_some() => Goal::GiveUp,
        goal => goal,
    };
    if Some(goal) > attempt.goal() {
        if goal == Goal::Stop {
            ranges::revoke_around(core, id)?;
        }
        let t = &mut core.tables;
        let attempt = t.jobs.edit_attempt(id)?;
        attempt.move_to(goal.into())?;
        let (peers, shares) = (attempt.peers(launch), attempt.shares.iter().enumerate());
        for (node_rank, share) in shares.filter(|(_, share)| !share.has_reached(Phase::Done)) {
            let mut order = Advance { id: Some(id), goal: goal.into(), ..Advance::default() };
            let node = t.nodes.get(&share.node)?;
            if view::assignment::is_sent_peers(node, node_rank, launch) {
                order.peers = peers.clone();
            }
            core.outbox.send(node, Body::Advance(order));
        }
    }
    Ok(())
}

/// Sends its nodes the attempt's signals and time limit. One that is away gets them when it returns.
pub(super) fn send_changes(core: &mut Core, id: AttemptId) -> Checked {
    ranges::revoke_around(core, id)?;
    let (job, attempt) = core.tables.jobs.get_active(id)?;
    // The first goal moves no node, and so needs no list of peers.
    let order = Advance {
        id: Some(id),
        signals: attempt.signals.clone(),
        time_limit_ms: job.spec.time_limit.map(ranq_spec::Duration::millis),
        ..Advance::default()
    };
    for share in attempt.open_shares() {
        core.outbox.send(core.tables.nodes.get(&share.node)?, Body::Advance(order.clone()));
    }
    Ok(())
}

fn next_goal(attempt: &Attempt, launch: Launch) -> Goal {
    let all = |phase| attempt.shares.iter().all(|share| share.has_reached(phase));
    // mpirun or the leader's script lives on the first node, and the others serve it.
    let leader_exited = launch != Launch::Ranks
        && attempt.shares.first().is_some_and(|first| first.has_reached(Phase::Exited));
    if all(Phase::Exited) {
        Goal::Finish
    } else if attempt.is_cancelled() || attempt.cause().is_some() {
        Goal::Stop
    } else if leader_exited {
        Goal::Finish
    } else if all(Phase::Prepared) {
        Goal::Run
    } else {
        Goal::Prepare
    }
}

fn end(core: &mut Core, id: AttemptId) -> Checked {
    let task_id = TaskId::from(id);
    let (outcome, spent_retry) = close(&mut core.tables, id)?;
    save_points::after_attempt(core, task_id)?;
    blame::learn_from(core, id)?;
    let (job, task) = core.tables.jobs.get_task(task_id)?;
    let next = match task.attempts.last().filter(|_| outcome.state == JobState::Failed) {
        Some(failed) => {
            let next = retry::after_failure(job, task, failed, (&outcome, spent_retry));
            events::attempt_failed(core, id, matches!(next, Next::RetryAfter(_)))?;
            next
        }
        None => Next::End(outcome),
    };
    match next {
        Next::End(outcome) => {
            jobs::end_task(core, task_id, outcome)?;
            jobs::end_if_over(core, task_id.job)
        }
        Next::RetryAfter(wait) => {
            let due = core.tables.now + wait;
            core.tables.jobs.edit_task(task_id, |task| task.not_before = due)?;
            jobs::offer_task(core, task_id)
        }
    }
}

/// Gives the attempt its ending. Returns its outcome, and whether that costs the job a retry.
fn close(t: &mut Tables, id: AttemptId) -> Checked<(Outcome, bool)> {
    let (job, attempt) = t.jobs.get_active(id)?;
    let ranks = attempt.followed_ranks(&job.spec);
    t.jobs.edit_attempt(id)?.forget_needless_stop(ranks);
    let ((job, attempt), (_, task)) = (t.jobs.get_active(id)?, t.jobs.get_task(id.into())?);
    let outcome = match job.canceller_of(id.task) {
        Some(by) if attempt.is_cancelled() => Outcome::cancelled_by(by, t.now),
        _ => verdict::outcome(&job.spec, attempt, attempt.reported_time(t.now)),
    };
    let pace = match outcome.state {
        JobState::Succeeded => job.live.pace.after_pass(outcome.at - attempt.started_at),
        _ => Pace::default(),
    };
    let spent_retry =
        outcome.state == JobState::Failed && retry::spends_retry(t, job, task, attempt);
    let ending =
        Ending { outcome: outcome.clone(), spent_retry, resources: t.meters.close(attempt) };
    stop_counting(t, id)?;
    t.jobs.set_pace(id.into(), pace)?;
    t.jobs.edit_task(id.into(), |task| {
        let Some(attempt) = task.attempts.last_mut() else { return Ok(()) };
        attempt.is_queued = false;
        attempt.move_to(AttemptState::Ended(ending.into()))
    })??;
    Ok((outcome, spent_retry))
}

/// Takes it off the count of its user's tasks.
pub(super) fn stop_counting(t: &mut Tables, id: AttemptId) -> Checked {
    let (job, attempt) = t.jobs.get_active(id)?;
    if !attempt.is_queued {
        t.ledger.charge(&job.spec.pool, &job.user, -Held::TASK);
    }
    Ok(())
}
