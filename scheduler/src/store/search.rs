//! Finds jobs by their user, name, pool, state, nodes and age. One call looks at no more than a
//! window of ids, however long the history is.

use super::{
    Database, Store, TaskKind,
    database::Value,
    rows::{collect, values},
};
use crate::core::model::{Job, JobId, Task, Time};
use anyhow::Result;
use ranq_proto::v1::JobState;
use std::collections::BTreeSet;

const WINDOW: usize = 2000;
const IDS_PER_QUERY: usize = 100;
/// Of an older release's array, only the nodes of this many tasks are filled in.
const TASKS_FILLED_IN: u32 = 1000;

/// These numbers are stored. The kinds up to `Started` follow from the job's own row.
#[derive(Clone, Copy)]
enum Kind {
    Name = 1,
    Pool = 2,
    EndedAs = 3,
    CancelledFor = 4,
    /// It has had an attempt, and has not ended.
    Started = 5,
    Node = 6,
}

/// A job must pass all that are set.
#[derive(Clone, Default)]
pub struct JobFilter {
    pub user: Option<String>,
    pub name: Option<String>,
    pub pool: Option<String>,
    pub node: Option<String>,
    /// Any of them. The store cannot tell apart the states of jobs that have not ended, so it may
    /// give too many of those.
    pub states: BTreeSet<JobState>,
    /// It had not ended by then.
    pub since: Option<Time>,
    pub only_active: bool,
}

pub struct JobPage {
    /// Newest first, each with whether it has ended.
    pub jobs: Vec<(JobId, bool)>,
    /// Where the next page begins, unless this is the last.
    pub next_before: Option<JobId>,
}

/// Something that an index can list the jobs of.
#[derive(Clone)]
enum Term {
    Any,
    Active,
    User(String),
    Key(Kind, String),
    EndedSince(Time),
}

/// A job passes if any of these terms holds.
type Clause = Vec<Term>;

impl JobFilter {
    fn clauses(&self) -> Vec<Clause> {
        let key = |kind, value: &Option<String>| Some(vec![Term::Key(kind, value.clone()?)]);
        let of_state = |state: &JobState| match state {
            JobState::Queued => Term::Active,
            ended if ended.has_ended() => Term::Key(Kind::EndedAs, ranq_proto::word(ended)),
            _ => Term::Key(Kind::Started, String::new()),
        };
        let clauses = [
            self.user.clone().map(|user| vec![Term::User(user)]),
            key(Kind::Name, &self.name),
            key(Kind::Pool, &self.pool),
            key(Kind::Node, &self.node),
            (!self.states.is_empty()).then(|| self.states.iter().map(of_state).collect()),
            self.since.map(|since| vec![Term::Active, Term::EndedSince(since)]),
            self.only_active.then(|| vec![Term::Active]),
        ];
        clauses.into_iter().flatten().collect()
    }
}

impl Term {
    /// Its newest jobs, up to a window's worth. `None` if its index cannot tell which those are.
    fn newest(&self, database: &dyn Database, before: JobId) -> Result<Option<Vec<JobId>>> {
        let mut values = values![before];
        let (id, rest) = match self {
            Self::EndedSince(since) => {
                let sql = format!(
                    "SELECT id FROM jobs WHERE ended_at >= ?1 ORDER BY ended_at LIMIT {WINDOW}"
                );
                let all: Vec<_> = collect(database, &sql, values![*since], |row| row[0].job())?;
                let is_whole = all.len() < WINDOW;
                return Ok(is_whole.then(|| all.into_iter().filter(|id| *id < before).collect()));
            }
            Self::Key(kind, value) => {
                values.push(value.as_str().into());
                ("job", format!("job_keys WHERE kind = {} AND value = ?2", *kind as u32))
            }
            _ => ("id", format!("jobs WHERE {}", self.condition(&mut values))),
        };
        let sql =
            format!("SELECT {id} FROM {rest} AND {id} < ?1 ORDER BY {id} DESC LIMIT {WINDOW}");
        collect(database, &sql, values, |row| row[0].job()).map(Some)
    }

    /// For a row of `jobs`. It adds the value that it refers to.
    fn condition(&self, values: &mut Vec<Value>) -> String {
        let mut place = |value: Value| {
            values.push(value);
            format!("?{}", values.len())
        };
        match self {
            Self::Any => "TRUE".into(),
            Self::Active => "active".into(),
            Self::User(user) => format!(r#""user" = {}"#, place(user.as_str().into())),
            Self::Key(kind, value) => format!(
                "EXISTS (SELECT 1 FROM job_keys WHERE job = id AND kind = {} AND value = {})",
                *kind as u32,
                place(value.as_str().into())
            ),
            Self::EndedSince(since) => format!("ended_at >= {}", place((*since).into())),
        }
    }
}

/// The newest jobs that pass one clause.
struct Window {
    ids: Vec<JobId>,
    /// Set if older ones may pass it too.
    oldest: Option<JobId>,
}

fn window(database: &dyn Database, clause: &[Term], before: JobId) -> Result<Option<Window>> {
    let mut all = BTreeSet::new();
    for term in clause {
        let Some(ids) = term.newest(database, before)? else { return Ok(None) };
        all.extend(ids);
    }
    let ids = Vec::from_iter(all.into_iter().rev().take(WINDOW));
    Ok(Some(Window { oldest: ids.get(WINDOW - 1).copied(), ids }))
}

/// Takes the jobs of the clause that reaches furthest back, and checks the others on those.
pub(super) fn find(
    database: &dyn Database,
    filter: &JobFilter,
    before: JobId,
    limit: usize,
) -> Result<JobPage> {
    let (clauses, mut best) = (filter.clauses(), None::<Window>);
    for clause in &clauses {
        let found = window(database, clause, before)?;
        best = best.into_iter().chain(found).min_by_key(|window| window.oldest);
    }
    if best.is_none() {
        best = window(database, &[Term::Any], before)?;
    }
    let (ids, oldest) = best.map(|best| (best.ids, best.oldest)).unwrap_or_default();
    let mut jobs = Vec::new();
    for part in ids.chunks(IDS_PER_QUERY) {
        jobs.extend(passing(database, &clauses, part)?);
        if let Some(&(last, _)) = jobs.get(limit.saturating_sub(1)) {
            jobs.truncate(limit);
            return Ok(JobPage { jobs, next_before: Some(last) });
        }
    }
    Ok(JobPage { jobs, next_before: oldest })
}

fn passing(
    database: &dyn Database,
    clauses: &[Clause],
    ids: &[JobId],
) -> Result<Vec<(JobId, bool)>> {
    // The list always has the same length, so that few statements need to be prepared.
    let mut values = Vec::from_iter(ids.iter().cycle().take(IDS_PER_QUERY).map(|&id| id.into()));
    let places = Vec::from_iter((1..=IDS_PER_QUERY).map(|at| format!("?{at}"))).join(", ");
    let mut passes = "TRUE".to_owned();
    for clause in clauses {
        let terms = Vec::from_iter(clause.iter().map(|term| term.condition(&mut values)));
        passes += &format!(" AND ({})", terms.join(" OR "));
    }
    // Within CASE the conditions cannot lead the planner to an index that covers more rows.
    let sql = format!(
        "SELECT id, active FROM jobs WHERE id IN ({places}) \
         AND CASE WHEN {passes} THEN TRUE ELSE FALSE END ORDER BY id DESC"
    );
    collect(database, &sql, values, |row| Ok((row[0].job()?, row[1].number()? == 0)))
}

pub(super) fn cancelled_for(database: &dyn Database, id: JobId) -> Result<Vec<JobId>> {
    let sql = "SELECT job FROM job_keys WHERE kind = ?1 AND value = ?2";
    collect(database, sql, values![Kind::CancelledFor as u32, id.to_string()], |row| row[0].job())
}

fn add(database: &dyn Database, job: JobId, kind: Kind, value: &str) -> Result<()> {
    let sql = "INSERT INTO job_keys VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING";
    database.execute(sql, values![job, kind as u32, value])
}

pub(super) fn index_job(database: &dyn Database, job: &Job) -> Result<()> {
    let last_replaced = if job.outcome.is_some() { Kind::Started } else { Kind::CancelledFor };
    let forget = "DELETE FROM job_keys WHERE job = ?1 AND kind <= ?2";
    database.execute(forget, values![job.id, last_replaced as u32])?;
    add(database, job.id, Kind::Name, &job.spec.display_name())?;
    add(database, job.id, Kind::Pool, &job.spec.pool)?;
    let Some(outcome) = &job.outcome else { return Ok(()) };
    add(database, job.id, Kind::EndedAs, &ranq_proto::word(outcome.state))?;
    job.cancelled_for
        .map_or(Ok(()), |it| add(database, job.id, Kind::CancelledFor, &it.to_string()))
}

/// An attempt is first stored before any of its nodes has reported, so later rows can skip this.
pub(super) fn index_task(database: &dyn Database, job: JobId, task: &Task) -> Result<()> {
    let new = task.running_attempt().filter(|it| it.shares.iter().all(|it| it.report.id.is_none()));
    let Some(attempt) = new else { return Ok(()) };
    add(database, job, Kind::Started, "")?;
    attempt.shares.iter().try_for_each(|share| add(database, job, Kind::Node, &share.node))
}

pub(super) fn forget_job(database: &dyn Database, job: JobId) -> Result<()> {
    database.execute("DELETE FROM job_keys WHERE job = ?1", values![job])
}

/// Indexes the jobs of an older release, a page for each commit, so that it can go on after a crash.
pub fn index_old_jobs(store: &dyn Store) -> Result<()> {
    let sql = "SELECT id FROM jobs WHERE id > (SELECT COALESCE(MAX(job), 0) FROM job_keys) \
               ORDER BY id LIMIT 500";
    loop {
        let page: Vec<_> = collect(store, sql, Vec::new(), |row| row[0].job())?;
        if page.is_empty() {
            return Ok(());
        }
        let read = |id| Ok((store.job(id)?, store.tasks(id, TaskKind::Any, 0, TASKS_FILLED_IN)?));
        let jobs = Vec::from_iter(page.into_iter().map(|id| (id, read(id))));
        store.begin()?;
        for (id, found) in jobs {
            match found as Result<(Option<Job>, Vec<Task>)> {
                Ok((Some(job), tasks)) => index_whole(store, &job, &tasks)?,
                // A damaged row must not keep the scheduler from starting. It is named when it is read.
                _ => add(store, id, Kind::Name, "")?,
            }
        }
        store.finish()?;
    }
}

fn index_whole(database: &dyn Database, job: &Job, tasks: &[Task]) -> Result<()> {
    index_job(database, job)?;
    let shares = tasks.iter().flat_map(|task| &task.attempts).flat_map(|attempt| &attempt.shares);
    let nodes = BTreeSet::from_iter(shares.map(|share| &share.node));
    if job.outcome.is_none() && !nodes.is_empty() {
        add(database, job.id, Kind::Started, "")?;
    }
    nodes.into_iter().try_for_each(|node| add(database, job.id, Kind::Node, node))
}
