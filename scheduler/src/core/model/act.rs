//! What a call has done, as its audit event tells it.

use super::Job;
use ranq_proto::v1::{Command, Event, EventKind};

/// Its words must hold no secret, so they leave out values, scripts and a command's arguments.
#[derive(Clone)]
pub struct Act(pub Event);

impl Act {
    /// `what` follows the caller's name, as in "ada removed pool a100".
    pub fn new(kind: EventKind, what: impl Into<String>) -> Self {
        Self(Event { kind: kind.into(), text: what.into(), ..Event::default() })
    }

    /// The job's name follows the words, as in "ada held job 7 (fit)".
    pub fn on_job(self, job: &Job, task: Option<u32>) -> Self {
        let task = task.filter(|_| job.progress.is_some());
        let which = task.map(|index| format!("task {index} of ")).unwrap_or_default();
        let text = format!("{} {which}job {} ({})", self.0.text, job.id, job.spec.display_name());
        Self(Event { text, job: Some(job.id.0), task, ..self.0 })
            .in_pool(&job.spec.pool)
            .for_user(&job.user)
    }

    pub fn on_node(self, name: &str) -> Self {
        Self(Event { node: Some(name.into()), ..self.0 })
    }

    pub fn in_pool(self, name: &str) -> Self {
        Self(Event { pool: name.into(), ..self.0 })
    }

    /// This user may see the event, beside the admins.
    pub fn for_user(self, name: &str) -> Self {
        Self(Event { user: Some(name.into()), ..self.0 })
    }

    /// All of a command that is safe to tell.
    pub fn program(command: &Command) -> String {
        match command.argv.first() {
            Some(program) if !program.contains([' ', '=']) => format!("`{program:.100}`"),
            None if command.script.is_empty() => "a shell".into(),
            _ => "a command".into(),
        }
    }
}
