//! The real `Progress`, with a model of the work that each of its stages takes.

use crate::Time;
use crate::{
    disk::Disk,
    machine::Machine,
    supervisor::Supervisor,
    world::{Flaw, Scene},
};
use ranq_agent::{
    cause::Cause,
    progress::{Evidence, Outcome, Progress, Stage},
    reconcile::Orders,
};
use ranq_proto::v1::{Assignment, Collected, Goal, Onset, Phase, Report};
use std::rc::Rc;

pub struct Runner {
    assignment: Rc<Assignment>,
    pub orders: Orders,
    progress: Progress,
    sent: Report,
    /// The end of the set-up, or of the upload.
    busy_until: Time,
}

impl Runner {
    pub fn new(
        assignment: Assignment,
        orders: Orders,
        machine: &Machine,
        scene: &mut Scene,
    ) -> Self {
        let was_started = machine.records.contains_key(&assignment.id.unwrap());
        let unix_ms = machine.clocks(scene.now).unix_ms;
        Self {
            progress: Progress::new(&assignment, &machine.boot_id, was_started, unix_ms),
            sent: Report { id: assignment.id, ..Report::default() },
            busy_until: scene.after(0..1_000),
            assignment: assignment.into(),
            orders,
        }
    }

    /// Returns the report, if it is news. `scheduler` is its store, if it is in reach.
    pub fn step(
        &mut self,
        machine: &mut Machine,
        scene: &mut Scene,
        may_start: bool,
        scheduler: Option<&Disk>,
    ) -> Option<Report> {
        if let Some(outcome) = self.work(machine, scene, may_start, scheduler) {
            self.progress.end_stage(outcome, machine.clocks(scene.now).unix_ms);
            self.busy_until = scene.after(0..1_500);
        }
        let report = &mut self.progress.report;
        if scene.has(Flaw::OnsetIsLeftOut) {
            report.failure.iter_mut().for_each(|failure| failure.set_onset(Onset::AsTimed));
        }
        (*report != self.sent).then(|| {
            self.sent = report.clone();
            report.clone()
        })
    }

    fn work(
        &mut self,
        machine: &mut Machine,
        scene: &mut Scene,
        may_start: bool,
        scheduler: Option<&Disk>,
    ) -> Option<Outcome> {
        let (id, clocks) = (self.assignment.id?, machine.clocks(scene.now));
        let is_ready = scene.now >= self.busy_until;
        match (self.progress.stage(), machine.records.get_mut(&id)) {
            (Stage::Start, _) if self.orders.goal >= Goal::Stop => {
                Some(Outcome::Started { has_supervisor: false })
            }
            (Stage::Start, _) if is_ready && may_start => {
                let version = match self.assignment.restore_outputs {
                    true => scene.witness.restore(&self.assignment, Some(scheduler?))?,
                    false => scene.witness.restore(&self.assignment, None)?,
                };
                let supervisor = Supervisor::new(self.assignment.clone(), version, scene, clocks);
                machine.records.insert(id, supervisor);
                Some(Outcome::Started { has_supervisor: true })
            }
            (Stage::Monitor, Some(supervisor)) if !supervisor.is_alive => {
                self.progress.fail(Cause::SupervisorKilled, clocks.unix_ms);
                supervisor.kill_processes(scene);
                Some(Outcome::Monitored)
            }
            (Stage::Monitor, Some(supervisor)) => {
                supervisor.obey(&self.orders);
                self.progress.hear(supervisor.report.clone());
                (supervisor.report.phase() == Phase::Collecting).then_some(Outcome::Monitored)
            }
            (Stage::Judge, _) => Some(Outcome::Judged(Evidence::default())),
            (Stage::Collect, Some(supervisor)) if is_ready && scheduler.is_some() => {
                let is_after_reboot = self.assignment.boot_id != machine.boot_id
                    && !scene.has(Flaw::FilesAreTrustedAfterAReboot);
                let collected = crate::files::as_collected(supervisor.version);
                self.progress.report.collected = Some(Collected { is_after_reboot, ..collected });
                scene.witness.files.only_copies.remove(&(machine.name.clone(), id));
                Some(Outcome::Collected)
            }
            _ => None,
        }
    }
}
