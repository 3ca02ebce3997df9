//! A model of the agent's `attempt::runner`: start or adopt a supervisor, attend it, and collect.

use crate::Time;
use crate::{
    machine::Machine,
    supervisor::Supervisor,
    world::{Flaw, Scene},
};
use ranq_agent::reconcile::Orders;
use ranq_proto::v1::{Assignment, Collected, Failure, FailureKind, Goal, Phase, Report};
use std::rc::Rc;

#[derive(Clone, Copy)]
enum Stage {
    Starting,
    Attending,
    Collecting,
    Done,
}

pub struct Runner {
    assignment: Rc<Assignment>,
    pub orders: Orders,
    report: Report,
    stage: Stage,
    /// The end of the set-up, or of the upload.
    busy_until: Time,
}

impl Runner {
    pub fn new(assignment: Assignment, orders: Orders, scene: &mut Scene) -> Self {
        let report = Report { id: assignment.id, ..Report::default() };
        let busy_until = scene.after(0..1_000);
        Self { assignment: assignment.into(), orders, report, stage: Stage::Starting, busy_until }
    }

    /// Returns the report, if it is news.
    pub fn step(
        &mut self,
        machine: &mut Machine,
        scene: &mut Scene,
        may_start: bool,
        can_upload: bool,
    ) -> Option<Report> {
        let id = self.assignment.id?;
        let (clocks, is_ready) = (machine.clocks(scene.now), scene.now >= self.busy_until);
        match (self.stage, machine.records.get_mut(&id)) {
            (Stage::Starting, record) if self.assignment.boot_id != machine.boot_id => {
                let is_late = scene.has(Flaw::RebootIsDatedLate);
                self.fail("was rebooted", if is_late { clocks.unix_ms } else { 0 });
                if record.is_none() {
                    return self.done();
                }
                self.collect(scene);
            }
            (Stage::Starting, Some(adopted)) => {
                adopted.obey(&self.orders);
                self.stage = Stage::Attending;
            }
            (Stage::Starting, None) if self.orders.goal >= Goal::Stop => return self.done(),
            (Stage::Starting, None) if is_ready && may_start => {
                machine.records.insert(id, Supervisor::new(self.assignment.clone()));
                self.stage = Stage::Attending;
            }
            (Stage::Attending, Some(supervisor)) if !supervisor.is_alive => {
                let is_late = scene.has(Flaw::LostSupervisorIsDatedLate);
                self.fail("lost the job's supervisor", if is_late { clocks.unix_ms } else { 0 });
                supervisor.kill_processes(scene);
                self.collect(scene);
                return Some(self.report.clone());
            }
            (Stage::Attending, Some(supervisor)) => {
                supervisor.obey(&self.orders);
                if supervisor.report != self.report {
                    self.report = supervisor.report.clone();
                    if self.report.phase() == Phase::Collecting {
                        self.collect(scene);
                    }
                    return Some(self.report.clone());
                }
            }
            (Stage::Collecting, _) if is_ready && can_upload => {
                self.report.collected = Some(Collected::default());
                return self.done();
            }
            _ => {}
        }
        None
    }

    fn fail(&mut self, detail: &str, at_unix_ms: Time) {
        let (kind, detail) = (FailureKind::Node.into(), detail.into());
        self.report.failure.get_or_insert(Failure {
            kind,
            at_unix_ms,
            detail,
            ..Failure::default()
        });
    }

    fn collect(&mut self, scene: &mut Scene) {
        (self.stage, self.busy_until) = (Stage::Collecting, scene.after(0..1_500));
    }

    fn done(&mut self) -> Option<Report> {
        self.stage = Stage::Done;
        self.report.set_phase(Phase::Done);
        Some(self.report.clone())
    }
}
