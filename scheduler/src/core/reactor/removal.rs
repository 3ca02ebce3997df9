//! Removes an ended job in steps, each of which is a commit: the mark, its tasks a page at a time,
//! and then the mark itself. A scheduler that finds a mark at its start goes on from there.

use crate::core::{
    Core,
    model::{Checked, Impossible, JobId, Refusal, Removal},
    tables::Tables,
};
use std::ops::RangeInclusive;

/// From the next commit on, the job is gone for every reader and for `ranq retry`.
pub fn on_remove(core: &mut Core, id: JobId, removal: Removal) -> Result<(), Refusal> {
    if core.tables.jobs.find(id).is_some() {
        return Err(Refusal::not_ended(id, &format!("`ranq cancel {id}` first")));
    }
    check_unread(&core.tables, id)?;
    core.tables.removals.insert(id, removal);
    Ok(())
}

pub(super) fn check_unread(t: &Tables, id: JobId) -> Result<(), Refusal> {
    t.jobs.readers_of(id).next().map_or(Ok(()), |reader| {
        Err(Refusal::NotNow(format!(
            "job {reader} has not ended, and needs the outputs of job {id}; wait for it, or cancel it"
        )))
    })
}

pub fn on_purge_tasks(core: &mut Core, id: JobId, tasks: RangeInclusive<u32>) -> Checked {
    if !core.tables.removals.contains_key(&id) {
        return Err(Impossible(format!("job {id} is not marked for removal, and keeps its tasks")));
    }
    core.tables.purge_tasks(id, tasks);
    Ok(())
}

/// Its files and its tasks are all gone.
pub fn on_removed(core: &mut Core, id: JobId) {
    core.tables.removals.remove(&id);
}
