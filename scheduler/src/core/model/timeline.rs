//! When an attempt came to each of its phases, by the scheduler's clock as the reports came in.

use super::{Attempt, Millis, Share, Task, Time};
use ranq_proto::v1::{JobPhase, Phase, PhaseTime};
use serde::{Deserialize, Serialize};

/// Its times count from the attempt's start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timeline(Vec<(JobPhase, Millis)>);

impl Timeline {
    /// Begins the timeline of the task's next attempt.
    pub fn begin(task: &Task, submitted_at: Time, now: Time) -> Self {
        let waited = (task.queued_at().max(submitted_at) - now).min(Millis::ZERO);
        Self(vec![(JobPhase::Queue, waited), (JobPhase::Setup, Millis::ZERO)])
    }

    pub fn last_change(&self) -> Millis {
        self.0.last().map_or(Millis::ZERO, |&(_, at)| at)
    }
}

fn stage_of(share: &Share, has_prep: bool) -> JobPhase {
    let has_supervisor = share.report.peer.is_some() || share.report.stage() >= JobPhase::Prep;
    match share.report.phase() {
        _ if share.has_reached(Phase::Exited) => JobPhase::Collect,
        Phase::Preparing if !has_supervisor => share.report.stage(),
        Phase::Preparing if has_prep => JobPhase::Prep,
        _ => JobPhase::Run,
    }
}

impl Attempt {
    /// Brings the timeline up to date with the reports. Returns whether a new phase has begun.
    pub fn note_phase(&mut self, has_prep: bool, now: Time) -> bool {
        let has_ranks =
            |it: &Share| it.report.phase() == Phase::Running || !it.report.exits.is_empty();
        self.launched = self.launched || self.shares.iter().any(has_ranks);
        let stage = self.shares.iter().map(|it| stage_of(it, has_prep)).min().unwrap_or_default();
        let Some(&(last, since)) = self.timeline.0.last() else { return false };
        let never_runs = || !self.launched && (self.is_cancelled() || self.cause().is_some());
        if stage <= last || (stage == JobPhase::Run && never_runs()) {
            return false;
        }
        // A short run is reported only once it is over.
        if self.launched && last < JobPhase::Run && stage > JobPhase::Run {
            self.timeline.0.push((JobPhase::Run, since));
        }
        self.timeline.0.push((stage, (self.reported_time(now) - self.started_at).max(since)));
        true
    }

    /// Each phase with its start, and its end if it has one.
    fn phases(&self) -> impl Iterator<Item = (JobPhase, Millis, Option<Millis>)> {
        let end = self.outcome().map(|outcome| outcome.at - self.started_at);
        let ends = self.timeline.0.iter().skip(1).map(|&(_, start)| Some(start)).chain([end]);
        self.timeline.0.iter().zip(ends).map(|(&(phase, start), end)| (phase, start, end))
    }

    /// When its time limit began to count, which is at its prep or else at its run.
    pub fn timed_from(&self) -> Option<Time> {
        let (_, start, _) = self.phases().find(|(phase, ..)| *phase >= JobPhase::Prep)?;
        Some(self.started_at + start)
    }

    /// How long its ranks ran, once they have stopped.
    pub fn run_time(&self) -> Option<Millis> {
        let (_, start, end) = self.phases().find(|(phase, ..)| *phase == JobPhase::Run)?;
        Some(end? - start)
    }

    pub fn phase_times(&self) -> Vec<PhaseTime> {
        let phase_time = |(phase, start, end): (JobPhase, Millis, Option<Millis>)| PhaseTime {
            phase: phase.into(),
            started_at: Some((self.started_at + start).timestamp()),
            duration_ms: end.map(|end| (end - start).to_wire()),
        };
        self.phases().map(phase_time).collect()
    }
}
