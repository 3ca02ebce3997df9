//! When an attempt came to each of its phases, by the scheduler's clock as the reports came in.

use super::{Attempt, Core, RowKey, Task, Time, job::Share, view::timestamp};
use ranq_proto::v1::{AttemptId, JobPhase, Phase, PhaseTime};
use serde::{Deserialize, Serialize};

/// A younger attempt gets no commit for its phases' sake.
const WORTH_SAVING_MS: Time = 1_000;

/// Times count from the attempt's start. It is empty in rows that older versions wrote.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timeline(Vec<(JobPhase, Time)>);

impl Timeline {
    /// For the task's next attempt.
    pub(super) fn begin(task: &Task, submitted_at: Time, now: Time) -> Self {
        let queued_at = match task.attempts.last().and_then(|last| last.outcome.as_ref()) {
            // The time of a `ranq retry`, and otherwise 0.
            _ if task.attempts.len() == task.round_start as usize => task.not_before,
            last => last.map_or(0, |outcome| outcome.at),
        };
        Self(vec![
            (JobPhase::Queue, (queued_at.max(submitted_at) - now).min(0)),
            (JobPhase::Setup, 0),
        ])
    }
}

impl Share {
    fn stage(&self, has_prep: bool) -> JobPhase {
        let has_supervisor = self.report.peer.is_some() || self.report.stage() >= JobPhase::Prep;
        match self.report.phase() {
            _ if self.has_reached(Phase::Exited) => JobPhase::Collect,
            Phase::Preparing if !has_supervisor => self.report.stage(),
            Phase::Preparing if has_prep => JobPhase::Prep,
            _ => JobPhase::Run,
        }
    }
}

impl Attempt {
    /// Returns whether it has come to a new phase.
    pub(super) fn note_phase(&mut self, has_prep: bool, now: Time) -> bool {
        let stage = self.shares.iter().map(|share| share.stage(has_prep)).min().unwrap_or_default();
        let Some(&(last, since)) = self.timeline.0.last() else { return false };
        let never_runs = || !self.launched && (self.cancelled || self.cause().is_some());
        if stage <= last || (stage == JobPhase::Run && never_runs()) {
            return false;
        }
        // A short run is reported only once it is over.
        if self.launched && last < JobPhase::Run && stage > JobPhase::Run {
            self.timeline.0.push((JobPhase::Run, since));
        }
        self.timeline.0.push((stage, (now - self.started_at).max(since)));
        true
    }

    pub(super) fn phase_times(&self) -> Vec<PhaseTime> {
        let end = self.outcome.as_ref().map(|outcome| outcome.at - self.started_at);
        let ends = self.timeline.0.iter().skip(1).map(|&(_, start)| Some(start)).chain([end]);
        let phase_time = |(&(stage, start), end): (&(JobPhase, Time), Option<Time>)| PhaseTime {
            phase: stage.into(),
            started_at: Some(timestamp(self.started_at + start)),
            duration_ms: end.map(|end| (end - start).max(0) as u64),
        };
        self.timeline.0.iter().zip(ends).map(phase_time).collect()
    }
}

impl Core {
    pub(super) fn save_phases(&mut self, is_last_chance: bool) {
        let mut unsaved = std::mem::take(&mut self.unsaved_phases);
        unsaved.retain(|&id: &AttemptId| {
            let Some(attempt) = self.live_attempt(id) else { return false };
            let is_due = is_last_chance || self.now - attempt.started_at >= WORTH_SAVING_MS;
            self.changed.extend(is_due.then_some(RowKey::Task(id.job, id.task)));
            !is_due
        });
        self.unsaved_phases = unsaved;
    }
}
