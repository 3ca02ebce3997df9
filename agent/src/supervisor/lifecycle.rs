//! Decides what a supervisor does next. It is pure: the time and what was seen go in, and steps
//! come out. The simulation drives it too.

use crate::{cause::Cause, reconcile::Orders};
use ranq_proto::v1::{Assignment, Goal, Launch, Phase, Report};

/// After an end that was not forced, for the likes of `> >(tee log)` to finish writing.
const LINGER_MS: u64 = 500;
/// For killed processes to die, before they are left to the agent.
const KILL_PATIENCE_MS: u64 = 10_000;
/// The scheduler takes the ranks' stacks this long before the time limit, or a third of a short one.
const STACKS_AHEAD_MS: u64 = 15_000;
const POLL_MS: u64 = 10;
/// Timers stand still in suspend, and the lease does not.
const LONGEST_SLEEP_MS: u64 = 1_000;

#[derive(Clone, Copy)]
pub struct Clocks {
    pub boot_ms: u64,
    /// Like `boot_ms`, less the time in suspend.
    pub awake_ms: u64,
    pub unix_ms: i64,
}

/// What the job's processes are doing.
#[derive(Clone, Copy)]
pub struct Seen {
    /// Prep, a rank that is no service, or mpirun is still running.
    pub has_own_work: bool,
    /// All that got the stop signal have ended.
    pub has_stopped: bool,
    /// Some process is left, or some output that a user has yet to get.
    pub has_remains: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Pause,
    Resume,
    /// Run prep, and then set `Phase::Prepared` or fail.
    Prepare,
    Launch,
    /// Send the stop signal.
    Stop,
    /// The node's own work has just ended.
    Exited,
    /// Kill every process.
    Kill,
    /// It is the last: complete the report.
    SumUp,
}

pub struct Lifecycle {
    time_limit_ms: Option<u64>,
    grace_ms: u64,
    keep_when_lost: bool,
    is_alone: bool,
    /// It only runs what the first node's mpirun or script asks of it.
    is_worker: bool,
    goal: Goal,
    lease_until_ms: u64,
    /// The time awake, less the time that the job has run.
    zero_ms: u64,
    paused_at_ms: Option<u64>,
    began: bool,
    launched: bool,
    /// On the job's clock. It is set once the stop signal has been sent.
    grace_ends_ms: Option<u64>,
    /// The boot time from which whatever is left is killed.
    kill_at_ms: Option<u64>,
    next_kill_ms: u64,
    /// It counts from the first kill, since a suspended machine may wake long after that was due.
    patience_ends_ms: Option<u64>,
}

impl Lifecycle {
    /// It starts paused, until the first lease.
    pub fn new(assignment: &Assignment, now: Clocks) -> Self {
        Self {
            time_limit_ms: assignment.time_limit_ms,
            grace_ms: assignment.grace_ms,
            keep_when_lost: assignment.keep_when_lost,
            is_alone: assignment.node_count() == 1,
            is_worker: assignment.launch() != Launch::Ranks && assignment.node_rank > 0,
            goal: Goal::Prepare,
            lease_until_ms: 0,
            zero_ms: now.awake_ms,
            paused_at_ms: Some(now.awake_ms),
            began: false,
            launched: false,
            grace_ends_ms: None,
            kill_at_ms: None,
            next_kill_ms: 0,
            patience_ends_ms: None,
        }
    }

    /// A goal never goes back, and a lease of 0 leaves the last one as it is.
    pub fn obey(&mut self, &Orders { goal, lease_until_ms, .. }: &Orders) {
        self.goal = self.goal.max(goal);
        if lease_until_ms > 0 {
            self.lease_until_ms = lease_until_ms;
        }
    }

    pub fn set_time_limit(&mut self, report: &mut Report, limit_ms: u64) {
        report.is_near_time_limit &= self.time_limit_ms.replace(limit_ms) == Some(limit_ms);
    }

    pub fn time_limit_ms(&self) -> Option<u64> {
        self.time_limit_ms
    }

    pub fn abort(&mut self, now: Clocks) {
        self.kill_at_ms = Some(now.boot_ms);
    }

    /// Only the first failure counts, and none that follows from our own signals.
    pub fn fail(&self, report: &mut Report, cause: Cause, now: Clocks) {
        if report.failure.is_none() && !self.is_ending() {
            report.failure = Some(cause.noticed_at(now.unix_ms));
        }
    }

    /// The job's clock, by which its limits count. It stands still while the job is paused or suspended.
    pub fn job_ms(&self, now: Clocks) -> u64 {
        self.paused_at_ms.unwrap_or(now.awake_ms).saturating_sub(self.zero_ms)
    }

    pub fn is_paused(&self) -> bool {
        self.paused_at_ms.is_some()
    }

    pub fn has_launched(&self) -> bool {
        self.launched
    }

    pub fn is_stopping(&self) -> bool {
        self.grace_ends_ms.is_some()
    }

    pub fn is_finishing(&self) -> bool {
        self.kill_at_ms.is_some()
    }

    /// Whether an exit is now our own doing.
    pub fn is_ending(&self) -> bool {
        self.is_stopping() || self.is_finishing()
    }

    /// Whether the job may start processes.
    pub fn is_at_work(&self) -> bool {
        !self.is_paused() && !self.is_finishing()
    }

    /// Carry each step out, and ask again until there is none.
    pub fn next(&mut self, report: &mut Report, seen: Seen, now: Clocks) -> Option<Step> {
        if report.phase() >= Phase::Collecting {
            return None;
        } else if self.goal >= Goal::Finish {
            self.finish(now);
        }
        if self.is_finishing() {
            return self.clear_up(report, seen, now);
        }
        match (self.may_run(now), self.paused_at_ms) {
            (true, None) => self.work(report, seen, now),
            (true, Some(paused_at_ms)) => {
                self.zero_ms += now.awake_ms.saturating_sub(paused_at_ms);
                self.paused_at_ms = None;
                report.resumed_unix_ms = self.began.then_some(now.unix_ms);
                if self.began { Some(Step::Resume) } else { self.work(report, seen, now) }
            }
            (false, None) => {
                self.paused_at_ms = Some(now.awake_ms);
                (report.paused_unix_ms, report.resumed_unix_ms) = (Some(now.unix_ms), None);
                Some(Step::Pause)
            }
            (false, Some(_)) => None,
        }
    }

    fn may_run(&self, now: Clocks) -> bool {
        now.boot_ms < self.lease_until_ms || (self.began && self.keep_when_lost)
    }

    /// On the job's clock: when its stacks are due, and its time limit. A node with nothing of its
    /// own left to run has no limit to break, since it may only be waiting for the others.
    fn deadlines(&self, report: &Report) -> (u64, u64) {
        let is_idle = report.phase() >= Phase::Exited || (self.launched && self.is_worker);
        let limit = self.time_limit_ms.filter(|_| !is_idle).unwrap_or(u64::MAX);
        (limit - STACKS_AHEAD_MS.min(limit / 3), limit)
    }

    fn work(&mut self, report: &mut Report, seen: Seen, now: Clocks) -> Option<Step> {
        let (job_ms, (stacks_due_ms, limit_ms)) = (self.job_ms(now), self.deadlines(report));
        if self.goal < Goal::Stop {
            report.is_near_time_limit |= self.launched && job_ms >= stacks_due_ms;
            if job_ms >= limit_ms {
                self.fail(report, Cause::TimeLimit, now);
            }
        }
        let goes_on = self.goal < Goal::Stop && report.failure.is_none();
        if goes_on && !std::mem::replace(&mut self.began, true) {
            return Some(Step::Prepare);
        } else if goes_on && self.goal == Goal::Run && report.phase() == Phase::Prepared {
            self.launched = true;
            report.set_phase(Phase::Running);
            return Some(Step::Launch);
        } else if !goes_on && !self.is_stopping() {
            self.grace_ends_ms = Some(job_ms.saturating_add(self.grace_ms));
            return Some(Step::Stop);
        }
        let is_over = match goes_on {
            true => self.launched && !self.is_worker && !seen.has_own_work,
            false => seen.has_stopped,
        };
        if is_over && report.phase() < Phase::Exited {
            report.set_phase(Phase::Exited);
            return Some(Step::Exited);
        } else if self.grace_ends_ms.is_some_and(|end| job_ms >= end) || (is_over && self.is_alone)
        {
            self.finish(now);
            return self.clear_up(report, seen, now);
        }
        None
    }

    fn finish(&mut self, now: Clocks) {
        // A machine that wakes up may hear of the end before it has paused for its expired lease.
        let is_forced = self.is_paused()
            || !self.may_run(now)
            || self.grace_ends_ms.is_some_and(|end| self.job_ms(now) >= end);
        self.kill_at_ms.get_or_insert(now.boot_ms + if is_forced { 0 } else { LINGER_MS });
    }

    fn clear_up(&mut self, report: &mut Report, seen: Seen, now: Clocks) -> Option<Step> {
        let kill_at_ms = self.kill_at_ms?;
        if !seen.has_remains || self.patience_ends_ms.is_some_and(|end| now.boot_ms >= end) {
            report.set_phase(Phase::Collecting);
            return Some(Step::SumUp);
        } else if now.boot_ms < kill_at_ms.max(self.next_kill_ms) {
            return None;
        }
        self.next_kill_ms = now.boot_ms + POLL_MS;
        self.patience_ends_ms.get_or_insert(now.boot_ms + KILL_PATIENCE_MS);
        Some(Step::Kill)
    }

    /// How long there can be no step, unless something is heard or seen.
    pub fn rest_ms(&self, report: &Report, now: Clocks) -> u64 {
        if self.is_finishing() || (self.is_stopping() && !self.is_paused()) {
            return POLL_MS;
        }
        let (job_ms, (stacks_due_ms, limit_ms)) = (self.job_ms(now), self.deadlines(report));
        let waits =
            [(self.lease_until_ms, now.boot_ms), (stacks_due_ms, job_ms), (limit_ms, job_ms)];
        let waits = waits.into_iter().filter_map(|(deadline, now)| deadline.checked_sub(now));
        waits.filter(|_| !self.is_paused()).fold(LONGEST_SLEEP_MS, u64::min).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_lingers_is_killed_however_long_the_machine_was_suspended() {
        let at = |boot_ms| Clocks { boot_ms, awake_ms: 0, unix_ms: 0 };
        let (mut life, mut report) =
            (Lifecycle::new(&Assignment::default(), at(0)), Report::default());
        let seen = Seen { has_own_work: true, has_stopped: false, has_remains: true };
        let mut step = |goal, boot_ms| {
            life.obey(&Orders { goal, lease_until_ms: u64::MAX, peers: Vec::new() });
            life.next(&mut report, seen, at(boot_ms))
        };
        assert_eq!(step(Goal::Run, 0), Some(Step::Prepare));
        assert_eq!(step(Goal::Finish, 1), None);
        assert_eq!(step(Goal::Finish, 60_000), Some(Step::Kill));
        assert_eq!(step(Goal::Finish, 60_000 + KILL_PATIENCE_MS), Some(Step::SumUp));
    }

    #[test]
    fn nothing_lingers_on_a_machine_that_wakes_without_a_lease() {
        let at = |boot_ms| Clocks { boot_ms, awake_ms: 0, unix_ms: 0 };
        let (mut life, mut report) =
            (Lifecycle::new(&Assignment::default(), at(0)), Report::default());
        let seen = Seen { has_own_work: true, has_stopped: false, has_remains: true };
        for (goal, boot_ms, step) in
            [(Goal::Run, 0, Step::Prepare), (Goal::Finish, 9000, Step::Kill)]
        {
            life.obey(&Orders { goal, lease_until_ms: 4000, peers: Vec::new() });
            assert_eq!(life.next(&mut report, seen, at(boot_ms)), Some(step));
        }
    }

    #[test]
    fn time_in_suspend_does_not_count_against_the_time_limit() {
        let at = |boot_ms, awake_ms| Clocks { boot_ms, awake_ms, unix_ms: 0 };
        let assignment = Assignment { time_limit_ms: Some(50_000), ..Assignment::default() };
        let (mut life, mut report) = (Lifecycle::new(&assignment, at(0, 0)), Report::default());
        let seen = Seen { has_own_work: true, has_stopped: false, has_remains: true };
        life.obey(&Orders { goal: Goal::Run, lease_until_ms: u64::MAX, peers: Vec::new() });
        assert_eq!(life.next(&mut report, seen, at(0, 0)), Some(Step::Prepare));
        assert_eq!(life.next(&mut report, seen, at(139_999, 49_999)), None);
        assert_eq!(life.next(&mut report, seen, at(140_000, 50_000)), Some(Step::Stop));
    }
}
