//! Decides what a runner does next, and what its report says. It is pure, and the simulation
//! drives it too.

use crate::cause::{self, Cause};
use ranq_proto::v1::{Assignment, Phase, Report};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// Fetch its files, mount its storage, and start its supervisor.
    Start,
    /// Pass orders to the supervisor and reports from it, until the job's processes are gone.
    Monitor,
    /// Look at the node's devices and mounts.
    Judge,
    /// Get its logs and files off the node.
    Collect,
    Done,
}

/// How a stage has ended.
pub enum Outcome {
    /// A start that has failed or was called off may still have left a supervisor.
    Started {
        has_supervisor: bool,
    },
    Monitored,
    Judged(Evidence),
    Collected,
}

/// What is wrong with the node. Each completes "node NAME ...".
#[derive(Default)]
pub struct Evidence {
    pub eviction: Option<String>,
    /// One of the job's devices has broken, or one of its mounts has died.
    pub fault: Option<String>,
    /// Anything that may explain a process's failure.
    pub excuse: Option<String>,
}

pub struct Progress {
    pub report: Report,
    stage: Stage,
    has_gpus: bool,
}

impl Progress {
    /// `was_started` says that an agent, perhaps an earlier one, has started a supervisor for it.
    pub fn new(assignment: &Assignment, boot_id: &str, was_started: bool, unix_ms: i64) -> Self {
        let report = Report { id: assignment.id, ..Report::default() };
        let stage = if was_started { Stage::Monitor } else { Stage::Start };
        let mut progress = Self { report, stage, has_gpus: !assignment.gpus.is_empty() };
        if assignment.boot_id != boot_id {
            progress.fail(Cause::Rebooted, unix_ms);
            progress.enter(if was_started { Stage::Collect } else { Stage::Done });
        }
        progress
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    /// Only the first failure counts.
    pub fn fail(&mut self, cause: Cause, unix_ms: i64) {
        self.report.failure.get_or_insert_with(|| cause.noticed_at(unix_ms));
    }

    pub fn has_a_process_failed(&self) -> bool {
        self.report.failure.as_ref().is_some_and(cause::is_of_a_process)
    }

    pub fn was_stopped(&self) -> bool {
        self.report.exits.iter().any(|rank| rank.stopped)
    }

    /// The job's account could have tampered with its supervisor, so that speaks only of its own part.
    pub fn hear(&mut self, report: Report) {
        let phase = report.phase.min(Phase::Collecting.into());
        self.report = Report { phase, is_idle: false, ..report };
    }

    pub fn end_stage(&mut self, outcome: Outcome, unix_ms: i64) {
        let next = match outcome {
            Outcome::Started { has_supervisor: true } => Stage::Monitor,
            Outcome::Monitored => Stage::Judge,
            Outcome::Judged(evidence) => {
                self.judge(evidence, unix_ms);
                if self.report.collected.is_none() { Stage::Collect } else { Stage::Done }
            }
            Outcome::Started { has_supervisor: false } | Outcome::Collected => Stage::Done,
        };
        self.enter(next);
    }

    /// A job often dies of a broken GPU or link before the next look at the machine would see it.
    fn judge(&mut self, Evidence { eviction, fault, excuse }: Evidence, unix_ms: i64) {
        let cause = if self.has_a_process_failed() {
            eviction.map(Cause::Evicted).or(excuse.map(Cause::NodeBroke))
        } else {
            fault
                .filter(|_| self.report.failure.is_none() && self.was_stopped())
                .map(Cause::NodeBroke)
        };
        if let Some(cause) = cause {
            self.report.failure = Some(cause.noticed_at(unix_ms));
        }
    }

    fn enter(&mut self, stage: Stage) {
        self.stage = stage;
        match stage {
            Stage::Collect => {
                self.report.set_phase(Phase::Collecting);
                self.report.is_idle = self.has_gpus;
            }
            Stage::Done => {
                self.report.activity.clear();
                self.report.set_phase(Phase::Done);
            }
            _ => {}
        }
    }
}
