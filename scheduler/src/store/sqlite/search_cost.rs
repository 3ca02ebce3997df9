//! Counts the steps of SQLite's virtual machine that a search takes.

use super::{Database, EachRow, Sqlite, Value};
use crate::{
    core::model::{JobId, Time},
    store::{JobFilter, Store},
};
use anyhow::Result;
use ranq_proto::v1::JobState;
use rusqlite::StatementStatus::VmStep;
use std::cell::Cell;

struct Counting(Sqlite, Cell<i32>);

impl Database for Counting {
    fn query(&self, sql: &str, values: Vec<Value>, each: EachRow<'_>) -> Result<()> {
        self.0.query(sql, values, each)?;
        let steps = self.0.0.prepare_cached(sql)?.reset_status(VmStep);
        self.1.update(|sum| sum + steps);
        Ok(())
    }

    fn hold_still(&self) -> Result<()> {
        self.0.hold_still()
    }

    fn begin(&self) -> Result<()> {
        self.0.begin()
    }

    fn execute(&self, sql: &str, values: Vec<Value>) -> Result<()> {
        self.0.execute(sql, values)
    }

    fn finish(&self) -> Result<()> {
        self.0.finish()
    }
}

/// The first ten jobs are rare in every way. Of the rest, the odd ones are Ada's and have failed,
/// and the even ones are Bob's and still wait.
fn history(jobs: u32) -> Counting {
    let sqlite = Sqlite::open(":memory:".as_ref()).unwrap();
    let fill = format!(
        "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < {jobs})
         INSERT INTO jobs SELECT id, IIF(id <= 10, 'rare', IIF(id % 2, 'ada', 'bob')), NULL,
             id > 10 AND id % 2 = 0, '', IIF(id <= 10 OR id % 2, id - {jobs}, NULL) FROM n;
         INSERT INTO job_keys SELECT id, column1, user FROM jobs, (VALUES (1), (2), (6));
         INSERT INTO job_keys SELECT id, 3, IIF(id <= 10, 'cancelled', 'failed') FROM jobs WHERE NOT active;"
    );
    sqlite.0.execute_batch(&fill).unwrap();
    Counting(sqlite, Cell::new(0))
}

#[test]
fn a_page_costs_the_same_with_ten_times_the_jobs() {
    let (all, is) = (JobFilter::default, |text: &str| Some(text.to_owned()));
    let cases = [
        (all(), 50),
        (JobFilter { name: is("rare"), ..all() }, 10),
        (JobFilter { name: is("none"), ..all() }, 0),
        (JobFilter { user: is("rare"), ..all() }, 10),
        (JobFilter { pool: is("ada"), ..all() }, 50),
        (JobFilter { node: is("rare"), states: [JobState::Cancelled].into(), ..all() }, 10),
        (JobFilter { states: [JobState::Running, JobState::Cancelled].into(), ..all() }, 10),
        (JobFilter { user: is("ada"), since: Some(Time(-20)), ..all() }, 10),
        (JobFilter { since: Some(Time(-1_000_000)), ..all() }, 50),
        (JobFilter { user: is("ada"), only_active: true, ..all() }, 0),
    ];
    let stores = [10_000, 100_000].map(history);
    for (at, (filter, expected)) in cases.into_iter().enumerate() {
        let [small, large] = stores.each_ref().map(|store| {
            assert_eq!(
                store.find_jobs(&filter, JobId::MAX, 50).unwrap().jobs.len(),
                expected,
                "case {at}"
            );
            store.1.take()
        });
        println!("case {at}: {small} steps, and {large} with ten times the jobs");
        assert!(
            small > 0 && large <= small + small / 20,
            "case {at}: {small} steps, and then {large}"
        );
    }
}

#[test]
fn short_pages_lead_to_every_job_once() {
    let (store, mut found, mut next) = (history(9000), Vec::new(), Some(JobId::MAX));
    let states = [JobState::Failed, JobState::Queued].into();
    let filter = JobFilter { states, since: Some(Time(-8000)), ..JobFilter::default() };
    while let Some(before) = next {
        let page = store.find_jobs(&filter, before, 1000).unwrap();
        found.extend(page.jobs.into_iter().map(|(id, _)| id.0));
        next = page.next_before;
    }
    assert!(found.into_iter().eq((11..=9000).rev().filter(|id| id % 2 == 0 || *id >= 1000)));
}
