//! The last reports of tasks whose supervisors and folders have gone on to other tasks.
//!
//! Until the scheduler has stored such a report, this file is all that keeps a new agent from
//! running its task again. It is not synced, since no record is trusted after a reboot.

use crate::state_dir::StateDir;
use prost::Message;
use ranq_proto::v1::{AttemptId, Report};
use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

/// On a busy node some report is always wanted, so the file is rewritten after it has grown this much.
const MOST_GROWTH: u64 = 1 << 20;

pub struct Journal(Mutex<Contents>);

struct Contents {
    path: PathBuf,
    file: fs::File,
    length: u64,
    rewrite_at: u64,
    wanted: BTreeMap<AttemptId, Report>,
}

fn open(path: &Path, truncate: bool) -> io::Result<fs::File> {
    fs::OpenOptions::new().write(true).create(true).truncate(truncate).mode(0o600).open(path)
}

impl Journal {
    pub fn open(state: &StateDir) -> io::Result<Self> {
        let path = state.journal();
        let (file, bytes) = (open(&path, false)?, fs::read(&path)?);
        let (mut rest, mut length, mut wanted) = (&bytes[..], 0, BTreeMap::new());
        while let Ok(report @ Report { id: Some(id), .. }) =
            Report::decode_length_delimited(&mut rest)
        {
            wanted.insert(id, report);
            length = (bytes.len() - rest.len()) as u64;
        }
        file.set_len(length)?;
        Ok(Self(Mutex::new(Contents { path, file, length, rewrite_at: MOST_GROWTH, wanted })))
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn reports(&self) -> BTreeMap<AttemptId, Report> {
        self.contents().wanted.clone()
    }

    pub(super) fn add(&self, report: &Report) -> io::Result<()> {
        let (mut all, bytes) = (self.contents(), report.encode_length_delimited_to_vec());
        if all.length >= all.rewrite_at {
            all.rewrite()?;
        }
        if let Err(error) = all.file.write_all_at(&bytes, all.length) {
            return all.file.set_len(all.length).and(Err(error));
        }
        all.length += bytes.len() as u64;
        all.wanted.insert(report.id.unwrap_or_default(), report.clone());
        Ok(())
    }

    /// The scheduler has let the attempt go. False if it is not here.
    pub(super) fn forget(&self, id: AttemptId) -> bool {
        let mut all = self.contents();
        let was_here = all.wanted.remove(&id).is_some();
        if was_here && all.wanted.is_empty() && all.file.set_len(0).is_ok() {
            (all.length, all.rewrite_at) = (0, MOST_GROWTH);
        }
        was_here
    }
}

impl Contents {
    fn rewrite(&mut self) -> io::Result<()> {
        let bytes =
            Vec::from_iter(self.wanted.values().flat_map(Report::encode_length_delimited_to_vec));
        let new = self.path.with_extension("new");
        let file = open(&new, true)?;
        file.write_all_at(&bytes, 0)?;
        fs::rename(new, &self.path)?;
        (self.file, self.length) = (file, bytes.len() as u64);
        self.rewrite_at = self.length + MOST_GROWTH;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(task: u32) -> Report {
        let id = Some(AttemptId { job: 1, task, number: 1 });
        Report { id, activity: "x".repeat(4000), ..Report::default() }
    }

    #[test]
    fn it_keeps_what_is_wanted_and_stays_small() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::at(folder.path());
        let (journal, length) =
            (Journal::open(&state).unwrap(), || state.journal().metadata().unwrap().len());
        journal.add(&report(0)).unwrap();
        for task in 1..1000 {
            journal.add(&report(task)).unwrap();
            assert!(journal.forget(report(task).id.unwrap()));
        }
        assert!(length() < 2 * MOST_GROWTH);
        assert_eq!(Journal::open(&state).unwrap().reports().pop_first().unwrap().1, report(0));
        journal.forget(report(0).id.unwrap());
        assert_eq!(length(), 0);
    }

    #[test]
    fn a_torn_end_costs_no_other_report() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::at(folder.path());
        let bytes = [0, 1].map(|task| report(task).encode_length_delimited_to_vec()).concat();
        fs::write(state.journal(), &bytes[..bytes.len() - 9]).unwrap();
        Journal::open(&state).unwrap().add(&report(2)).unwrap();
        let reports = Journal::open(&state).unwrap().reports();
        assert_eq!(Vec::from_iter(reports.into_values()), [report(0), report(2)]);
    }
}
