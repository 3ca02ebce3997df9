//! An attempt from start to end: its nodes' reports move its goal, and its end decides on a retry.

use super::{
    Attempt, Core, Effect, Job, RowKey, SessionId, Task, Time, assignment,
    job::{Grant, Outcome, Share},
    jobs::cancelled,
    placement::TaskKey,
    shape::Shape,
    verdict,
};
use ranq_proto::v1::{
    Advance, AttemptId, Failure, FailureKind, Goal, JobState, Phase, Report, to_agent::Body,
};
use ranq_spec::{Launch, OnLost};

/// Retries that a task gets for faults of its nodes, beside its own `retries`.
const FREE_RETRIES: usize = 10;
const LONGEST_BACK_OFF_MS: Time = 60_000;

impl Core {
    pub(super) fn start_attempt(
        &mut self,
        (job, index): TaskKey,
        shape: &Shape,
        gang: Vec<(String, Grant)>,
    ) {
        let fabrics = assignment::fabrics(
            shape.fabric,
            &gang.iter().filter_map(|(name, _)| self.node(name).ok()).collect::<Vec<_>>(),
        );
        let Some(task) = self.state.jobs.get_mut(&job).and_then(|job| job.task_mut(index)) else {
            return;
        };
        let id = AttemptId { job, task: index, number: task.attempts.len() as u32 + 1 };
        let mut shares: Vec<Share> = Vec::new();
        for ((name, grant), fabric) in gang.into_iter().zip(fabrics) {
            let Some(node) = self.state.nodes.get_mut(&name) else { continue };
            node.live.held.insert(id, grant.clone());
            shares.push(Share {
                address: node.address.clone(),
                boot_id: node.boot_id.clone(),
                first_rank: shares.last().map_or(0, |last| last.rank_range().end),
                ranks: shape.ranks_on(&node.hardware),
                node: name,
                grant,
                fabric,
                report: Report::default(),
                written_off: false,
            });
        }
        let nodes: Vec<_> = shares.iter().map(|share| share.node.clone()).collect();
        task.attempts.push(Attempt {
            id,
            started_at: self.now,
            // One node has no others to wait for, which saves a round trip.
            goal: if shares.len() == 1 { Goal::Run } else { Goal::Prepare },
            launched: false,
            cancelled: false,
            shares,
            outcome: None,
            spent_retry: false,
        });
        self.task_changed((job, index));
        for node in nodes {
            self.send_assignment(id, &node);
        }
    }

    pub(super) fn held_by(&self, node: &str) -> Vec<AttemptId> {
        self.state
            .nodes
            .get(node)
            .map(|node| node.live.held.keys().copied().collect())
            .unwrap_or_default()
    }

    fn live_attempt_mut(&mut self, id: AttemptId) -> Option<&mut Attempt> {
        let attempt = self.state.jobs.get_mut(&id.job)?.task_mut(id.task)?.attempts.last_mut()?;
        Some(attempt).filter(|attempt| attempt.id == id && attempt.outcome.is_none())
    }

    /// The share, if the node still has a say in it. This is what fences late reports.
    fn open_share(&mut self, id: AttemptId, node: &str) -> Option<&mut Share> {
        let shares = &mut self.live_attempt_mut(id)?.shares;
        shares.iter_mut().find(|share| share.node == node && !share.has_reached(Phase::Done))
    }

    pub fn reported(&mut self, node: &str, session: SessionId, mut report: Report) {
        let Some(id) = report.id.filter(|_| self.session_of(node) == Some(session)) else { return };
        let Some(share) = self.open_share(id, node) else { return };
        let old = &share.report;
        if report.phase() < old.phase() || report == *old {
            return;
        }
        // After a reboot a node knows less than it had told us.
        if report.peer.is_none() && old.peer.is_some() {
            let failure = old
                .failure
                .clone()
                .filter(|old| old.kind() != FailureKind::Launcher)
                .or(report.failure);
            report = Report { peer: old.peer.clone(), exits: old.exits.clone(), failure, ..report };
        }
        // Anything else the node says again after a restart, so it need not be stored.
        let must_store = report.phase() == Phase::Done || report.failure != old.failure;
        share.report = report;
        if share.has_reached(Phase::Done) {
            self.release(id, node);
        }
        if must_store {
            self.changed.insert(RowKey::Task(id.job, id.task));
        }
        self.advance(id);
    }

    fn release(&mut self, id: AttemptId, node: &str) {
        if let Some(node) = self.state.nodes.get_mut(node) {
            node.live.held.remove(&id);
        }
        self.send(node, Body::Release(id));
        self.queue.wake();
    }

    /// Gives up the node's shares in the jobs that `applies` picks. `what` completes "node NAME ...".
    pub(super) fn write_off_node(
        &mut self,
        node: &str,
        what: &str,
        applies: impl Fn(&Job) -> bool,
    ) {
        // It fell silent before the others noticed, so it counts as the first to fail.
        let at_unix_ms = self.state.nodes.get(node).map_or(0, |node| node.live.last_heard);
        for id in self.held_by(node) {
            let picked = self.live_job(id.job).is_some_and(&applies);
            let Some(share) = self.open_share(id, node).filter(|_| picked) else { continue };
            share.written_off = true;
            if share
                .report
                .failure
                .as_ref()
                .is_none_or(|failure| failure.kind() == FailureKind::Launcher)
            {
                let kind = FailureKind::Node.into();
                share.report.failure = Some(Failure {
                    kind,
                    at_unix_ms,
                    detail: what.to_owned(),
                    ..Failure::default()
                });
            }
            self.release(id, node);
            self.changed.insert(RowKey::Task(id.job, id.task));
            self.advance(id);
        }
    }

    /// Moves the goal as far as the reports allow, and ends the attempt once all nodes are done.
    pub(super) fn advance(&mut self, id: AttemptId) {
        self.effects.push(Effect::JobChanged(id.job));
        let Some(job) = self.live_job(id.job) else { return };
        let (launch, is_cancelled) = (job.spec.launch, job.cancelled_by.is_some());
        let Some(attempt) = self.live_attempt_mut(id) else { return };
        attempt.launched |= attempt
            .shares
            .iter()
            .any(|share| share.report.phase() == Phase::Running || !share.report.exits.is_empty());
        if attempt.shares.iter().all(|share| share.has_reached(Phase::Done)) {
            return self.end_attempt(id);
        }
        let goal = match next_goal(attempt, launch) {
            Goal::Finish if is_cancelled => Goal::GiveUp,
            goal => goal,
        };
        if goal > attempt.goal {
            attempt.goal = goal;
            let peers = if goal == Goal::Run { attempt.peers() } else { Vec::new() };
            let open = attempt.shares.iter().filter(|share| !share.has_reached(Phase::Done));
            for node in open.map(|share| share.node.clone()).collect::<Vec<_>>() {
                self.send(
                    &node,
                    Body::Advance(Advance {
                        id: Some(id),
                        goal: goal.into(),
                        peers: peers.clone(),
                    }),
                );
            }
            self.changed.insert(RowKey::Task(id.job, id.task));
        }
    }

    fn end_attempt(&mut self, id: AttemptId) {
        let now = self.now;
        let Some(job) = self.live_job(id.job) else { return };
        let (Some(task), Some(attempt)) = (job.task(id.task), job.attempt(id)) else { return };
        let outcome = match &job.cancelled_by {
            Some(by) if attempt.cancelled => cancelled(by, now),
            _ => verdict::outcome(&job.spec, attempt, now),
        };
        let spent_retry = outcome.state == JobState::Failed && !verdict::is_excused(attempt);
        let next = match outcome.state {
            JobState::Failed => after_failure(job, task, attempt, &outcome, spent_retry),
            _ => Next::End(outcome.clone()),
        };
        let shape = Shape::of(&job.spec);
        if let Some(attempt) = self.live_attempt_mut(id) {
            (attempt.outcome, attempt.spent_retry) = (Some(outcome), spent_retry);
        }
        let key = (id.job, id.task);
        match next {
            Next::End(outcome) => self.end_task(key, outcome),
            Next::RetryAfter(wait_ms) => {
                if let Some(task) =
                    self.state.jobs.get_mut(&id.job).and_then(|job| job.task_mut(id.task))
                {
                    task.not_before = now + wait_ms;
                }
                self.queue.push(shape, key, now + wait_ms, now);
                self.task_changed(key);
            }
        }
    }
}

fn next_goal(attempt: &Attempt, launch: Launch) -> Goal {
    let all = |phase| attempt.shares.iter().all(|share| share.has_reached(phase));
    // mpirun or the leader's script lives on the first node, and the others serve it.
    let leader_exited = launch != Launch::Ranks
        && attempt.shares.first().is_some_and(|first| first.has_reached(Phase::Exited));
    if all(Phase::Exited) {
        Goal::Finish
    } else if attempt.cancelled || attempt.cause().is_some() {
        Goal::Stop
    } else if leader_exited {
        Goal::Finish
    } else if all(Phase::Prepared) {
        Goal::Run
    } else {
        Goal::Prepare
    }
}

enum Next {
    End(Outcome),
    RetryAfter(Time),
}

fn after_failure(
    job: &Job,
    task: &Task,
    attempt: &Attempt,
    outcome: &Outcome,
    spent_retry: bool,
) -> Next {
    let earlier = task
        .attempts
        .iter()
        .filter(|other| other.id != attempt.id && other.spent_retry == spent_retry)
        .count();
    let give_up = |why: String| {
        Next::End(Outcome { reason: format!("{}{why}", outcome.reason), ..outcome.clone() })
    };
    // Running it again would not make the scheduler take its files.
    let is_unstored =
        attempt.cause().is_some_and(|(_, failure)| failure.kind() == FailureKind::Upload);
    if is_unstored || (spent_retry && earlier >= job.spec.retries as usize) {
        give_up(String::new())
    } else if !spent_retry && earlier >= FREE_RETRIES {
        give_up(format!("; given up after {FREE_RETRIES} retries for faults of its nodes"))
    } else if let Some(by) = &job.cancelled_by {
        Next::End(cancelled(by, outcome.at))
    } else if job.spec.on_lost == OnLost::Keep
        && attempt.shares.iter().any(|share| share.written_off)
    {
        give_up("; not retried, since with `on_lost: keep` it may still be running there".into())
    } else if !spent_retry && earlier == 0 {
        Next::RetryAfter(0)
    } else {
        Next::RetryAfter((1000 << earlier.min(10)).min(LONGEST_BACK_OFF_MS))
    }
}
