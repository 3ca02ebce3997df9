//! Keeps each task's last save point. `services::save_points` makes them, and frees their blobs.

use super::{events, reporting};
use crate::core::{
    Core, Effect,
    model::{Checked, Refusal, SavePoint, SessionId, TaskId},
};
use ranq_proto::v1::AttemptId;

pub fn on_unsaved(core: &mut Core, node: &str, session: SessionId, id: AttemptId) {
    let node = core.tables.nodes.on_session(node, session);
    if node.is_some_and(|node| node.live.held.contains_key(&id)) {
        core.outbox.push(Effect::FilesChanged(id.into()));
        set_unsaved(core, id, true);
    }
}

/// No file has changed since the attempt's last save point.
pub fn on_all_saved(core: &mut Core, id: AttemptId) {
    set_unsaved(core, id, false);
}

fn set_unsaved(core: &mut Core, id: AttemptId, has_files: bool) {
    if core
        .tables
        .jobs
        .find_active(id)
        .is_some_and(|(_, it)| it.live.has_unsaved_files != has_files)
    {
        reporting(core, |core| {
            core.tables.jobs.edit_attempt_unsaved(id)?.live.has_unsaved_files = has_files;
            Ok(())
        });
    }
}

/// It is refused once its attempt has ended, since a retry may have started from an earlier one.
pub fn on_save_point(core: &mut Core, task: TaskId, point: SavePoint) -> Result<(), Refusal> {
    let id = task.attempt(point.attempt);
    if core.tables.jobs.find_active(id).is_none() {
        return Err(Refusal::NotNow(format!("attempt {id} has ended")));
    }
    Ok(core.tables.jobs.edit_task(task, |task| task.save_point = Some(point.into()))?)
}

/// `trouble` is a whole sentence, or `None` if all of the attempt's files are being saved.
pub fn on_save_trouble(core: &mut Core, id: AttemptId, trouble: Option<String>) {
    let attempt = core.tables.jobs.find_active(id).map(|(_, attempt)| &attempt.save_trouble);
    let Some(is_news) = attempt.filter(|old| **old != trouble).map(Option::is_none) else { return };
    reporting(core, |core| {
        core.tables.jobs.edit_attempt(id)?.save_trouble.clone_from(&trouble);
        trouble.filter(|_| is_news).map_or(Ok(()), |why| events::job_unsaved(core, id, &why))
    });
}

/// The files of an attempt that has ended whole take the place of the last save point.
pub(super) fn after_attempt(core: &mut Core, id: TaskId) -> Checked {
    let (_, task) = core.tables.jobs.get_task(id)?;
    if task.save_point.is_some() && task.attempts.last().is_some_and(|it| it.has_ended_whole()) {
        core.tables.jobs.edit_task(id, |task| task.save_point = None)?;
        core.outbox.push(Effect::FilesChanged(id));
    }
    Ok(())
}
