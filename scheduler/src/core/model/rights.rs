//! Who may change what of a job, beside being its user or an admin.

use super::{Caller, Job, Refusal};
use ranq_spec::Priority;

impl Job {
    pub fn check_requeue(&self) -> Result<(), Refusal> {
        if self.spec.requeue {
            return Ok(());
        }
        let id = self.id;
        Err(Refusal::NotNow(format!(
            "job {id} has `requeue: false`; cancel it, and submit it again"
        )))
    }

    pub fn check_may_set_priority(&self, by: &Caller) -> Result<(), Refusal> {
        if by.admin || self.level >= 0 || !self.level_by_admin {
            return Ok(());
        }
        Err(Refusal::Forbidden(format!(
            "an admin has put job {} behind the others, and only an admin can undo that",
            self.id
        )))
    }

    pub fn set_priority(&mut self, priority: Priority, by: &Caller) {
        (self.level, self.level_by_admin) = (by.level(priority), by.admin);
        self.spec = ranq_spec::Job { priority, ..(*self.spec).clone() }.into();
    }

    pub fn check_may_set_hold(&self, hold: bool, by: &Caller) -> Result<(), Refusal> {
        if hold || by.admin || !self.is_held_by_admin {
            return Ok(());
        }
        let id = self.id;
        Err(Refusal::Forbidden(format!(
            "an admin has held job {id}, and only an admin can release it"
        )))
    }

    pub fn set_hold(&mut self, hold: bool, by: &Caller) {
        self.is_held_by_admin = hold && (self.is_held_by_admin || by.name != self.user);
        self.spec = ranq_spec::Job { hold, ..(*self.spec).clone() }.into();
    }
}
