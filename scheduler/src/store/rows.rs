//! Turns the core's state into rows and back.

use super::{
    Database, EventFilter, JobFilter, JobPage, Store, TaskKind, database::Value, events, search,
};
use crate::core::{
    model::{Cluster, Job, JobId, Meter, Task, TaskId, Time},
    tables::{Row, Snapshot},
};
use anyhow::{Context, Result, ensure};
use ranq_proto::v1::{AttemptId, Event, JobState};
use serde::{Serialize, de::DeserializeOwned};
use std::{collections::BTreeMap, str::FromStr};

const CLUSTER_ROW: &str = "cluster";
/// A leader shows that it lives between pages.
const PAGE_LENGTH: u32 = 2000;
const KEYS_PER_QUERY: usize = 250;

macro_rules! values {
    ($($value:expr),*) => { vec![$(Value::from($value)),*] };
}
pub(super) use values;

pub(super) fn json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(value)?)
}

pub(super) fn parse<T: DeserializeOwned>(body: &Value, what: impl FnOnce() -> String) -> Result<T> {
    let parsed = body.text().and_then(|text| Ok(serde_json::from_str(text)?));
    parsed.with_context(|| format!("{} is damaged", what()))
}

pub(super) fn collect<T, All: Default + Extend<T>>(
    database: &dyn Database,
    sql: &str,
    values: Vec<Value>,
    read: impl Fn(&[Value]) -> Result<T>,
) -> Result<All> {
    let mut all = All::default();
    database.query(sql, values, &mut |row| read(&row).map(|item| all.extend([item])))?;
    Ok(all)
}

fn job_ids(database: &dyn Database, sql: &str, values: Vec<Value>) -> Result<Vec<JobId>> {
    collect(database, sql, values, |row| row[0].job())
}

fn table<K: Ord + FromStr, T: DeserializeOwned>(
    database: &dyn Database,
    table: &str,
) -> Result<BTreeMap<K, T>> {
    collect(database, &format!("SELECT name, body FROM {table}"), Vec::new(), |row| {
        let name = row[0].text()?;
        let what = || format!("row {name} of {table}");
        Ok((name.parse().ok().with_context(|| what() + " is damaged")?, parse(&row[1], what)?))
    })
}

fn task_of(job: JobId, body: &Value) -> Result<Task> {
    parse(body, || format!("a task of job {job}"))
}

/// Without their tasks.
fn jobs_where(database: &dyn Database, rest: &str, values: Vec<Value>) -> Result<Vec<Job>> {
    let sql = format!(
        "SELECT id, body, (SELECT body FROM progress WHERE name = CAST(id AS TEXT)) \
         FROM jobs WHERE {rest}"
    );
    collect(database, &sql, values, |row| {
        let id = row[0].number()?;
        let record = || format!("the record of job {id}");
        let mut job: Job = parse(&row[1], record)?;
        if job.spec.has_many_tasks() {
            job.progress = Some(parse(&row[2], record)?);
        }
        Ok(job)
    })
}

fn active_jobs(database: &dyn Database) -> Result<BTreeMap<JobId, Box<Job>>> {
    let mut jobs = BTreeMap::<JobId, Box<Job>>::new();
    loop {
        let after = jobs.last_key_value().map_or(JobId(0), |(id, _)| *id);
        let rest = "active AND id > ?1 ORDER BY id LIMIT ?2";
        let mut page = jobs_where(database, rest, values![after, PAGE_LENGTH])?;
        page.iter_mut().for_each(Job::compact);
        let Some(last) = page.last().map(|job| job.id) else { break };
        jobs.extend(page.into_iter().map(|job| (job.id, job.into())));
        let open = "SELECT job, body FROM tasks WHERE state = 0 AND job > ?1 AND job <= ?2";
        database.query(open, values![after, last], &mut |row| {
            let id = row[0].job()?;
            let task = task_of(id, &row[1])?;
            jobs.get_mut(&id).map(|job| job.tasks.insert(task.index, task.into()));
            Ok(())
        })?;
    }
    for job in jobs.values() {
        let open = job.progress.as_ref().map_or(1, |progress| progress.open());
        ensure!(job.tasks.len() >= open as usize, "job {} is damaged: it lacks tasks", job.id);
    }
    Ok(jobs)
}

fn meters_where(
    database: &dyn Database,
    rest: &str,
    values: Vec<Value>,
) -> Result<BTreeMap<AttemptId, Meter>> {
    collect(database, &format!("SELECT job, body FROM meters WHERE {rest}"), values, |row| {
        let job = row[0].number()?;
        let meter: Meter = parse(&row[1], || format!("the record of what job {job} used"))?;
        Ok((meter.id, meter))
    })
}

fn put(
    database: &dyn Database,
    table: &str,
    name: &str,
    value: Option<&impl Serialize>,
) -> Result<()> {
    let Some(value) = value else {
        return database.execute(&format!("DELETE FROM {table} WHERE name = ?1"), values![name]);
    };
    database.execute(
        &format!("INSERT INTO {table} VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET body = ?2"),
        values![name, json(value)?],
    )
}

pub fn write(database: &dyn Database, row: &Row<'_>) -> Result<()> {
    match *row {
        Row::Cluster(cluster) => put(database, "cluster", CLUSTER_ROW, Some(cluster)),
        Row::User(name, user) => put(database, "users", name, user),
        Row::Token(hash, token) => put(database, "tokens", hash, token),
        Row::Pool(name, pool) => put(database, "pools", name, pool),
        Row::Node(name, node) => put(database, "nodes", name, node),
        Row::Storage(name, storage) => put(database, "storage", name, storage),
        Row::Secret(key, secret) => put(database, "secrets", key, secret),
        Row::Progress(id, progress) => put(database, "progress", &id.to_string(), Some(progress)),
        Row::Usage(key, usage) => put(database, "usage", key, Some(usage)),
        Row::Event(at, event) => events::add(database, at, event),
        Row::Newcomer(name) => events::disown(database, name),
        Row::Meter(meter) => {
            let AttemptId { job, task, number } = meter.id;
            database.execute(
                "INSERT INTO meters VALUES (?1, ?2, ?3, ?4, ?5) \
                 ON CONFLICT (job, task, attempt) DO UPDATE SET active = ?4, body = ?5",
                values![job, task, number, meter.is_active(), json(meter)?],
            )
        }
        Row::Removal(id, removal) => {
            database.execute("DELETE FROM jobs WHERE id = ?1", values![id])?;
            search::forget_job(database, id)?;
            put(database, "progress", &id.to_string(), None::<&()>)?;
            put(database, "removals", &id.to_string(), removal)
        }
        Row::PurgedTasks(job, tasks) => ["meters", "tasks"].iter().try_for_each(|table| {
            let sql = format!("DELETE FROM {table} WHERE job = ?1 AND task BETWEEN ?2 AND ?3");
            database.execute(&sql, values![job, *tasks.start(), *tasks.end()])
        }),
        Row::Job(job) => {
            search::index_job(database, job)?;
            let (key, ended_at) =
                (job.idempotency_key.as_deref(), job.outcome.as_ref().map(|outcome| outcome.at));
            database.execute(
                "INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, ?6) \
                 ON CONFLICT (id) DO UPDATE SET active = ?4, body = ?5, ended_at = ?6",
                values![job.id, &*job.user, key, ended_at.is_none(), json(job)?, ended_at],
            )
        }
        Row::Task(job, task) => {
            search::index_task(database, job, task)?;
            let state = task.outcome.as_ref().map_or(0, |outcome| outcome.state as u32);
            let left_files = task.has_left_files();
            let has_files = left_files || task.outputs().files > 0;
            database.execute(
                "INSERT INTO tasks VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (job, task) \
                 DO UPDATE SET body = ?3, state = ?4, has_files = ?5, left_files = ?6",
                values![job, task.index, json(task)?, state, has_files, left_files],
            )
        }
    }
}

impl<D: Database> Store for D {
    fn load(&self) -> Result<Option<Snapshot>> {
        let Some(cluster) = self.cluster()? else { return Ok(None) };
        Ok(Some(Snapshot {
            cluster,
            users: table(self, "users")?,
            tokens: table(self, "tokens")?,
            pools: table(self, "pools")?,
            nodes: table(self, "nodes")?,
            storage: table(self, "storage")?,
            secrets: table(self, "secrets")?,
            usage: table(self, "usage")?,
            removals: table(self, "removals")?,
            jobs: active_jobs(self)?,
            meters: meters_where(self, "active", Vec::new())?,
            last_event: events::last_id(self)?,
        }))
    }

    fn cluster(&self) -> Result<Option<Cluster>> {
        Ok(table::<String, _>(self, "cluster")?.remove(CLUSTER_ROW))
    }

    fn commit(&mut self, rows: &[Row<'_>]) -> Result<()> {
        let commit = || {
            self.begin()?;
            rows.iter().try_for_each(|row| write(self, row))?;
            if rows.iter().any(|row| matches!(row, Row::PurgedTasks(..))) {
                self.shrink()?;
            }
            self.finish()
        };
        let mut is_first_try = true;
        loop {
            match commit() {
                Err(failure) if self.make_room(&failure, is_first_try) => is_first_try = false,
                done => return done,
            }
        }
    }

    fn job(&self, id: JobId) -> Result<Option<Job>> {
        let Some(mut job) = jobs_where(self, "id = ?1", values![id])?.pop() else {
            return Ok(None);
        };
        if job.progress.is_none() {
            job.tasks.extend(self.task(id.task(0))?.map(|task| (0, task.into())));
        }
        Ok(Some(job))
    }

    fn task(&self, TaskId { job, index }: TaskId) -> Result<Option<Task>> {
        let sql = "SELECT body FROM tasks WHERE job = ?1 AND task = ?2";
        collect::<_, Vec<_>>(self, sql, values![job, index], |row| task_of(job, &row[0]))
            .map(|mut it| it.pop())
    }

    fn task_after(&self, from: TaskId, count: u32) -> Result<Option<u32>> {
        let sql =
            "SELECT task FROM tasks WHERE job = ?1 AND task >= ?2 ORDER BY task LIMIT 1 OFFSET ?3";
        let found: Vec<_> =
            collect(self, sql, values![from.job, from.index, count], |row| row[0].number())?;
        Ok(found.first().map(|&index| index as u32))
    }

    fn tasks(&self, job: JobId, kind: TaskKind, from: u32, limit: u32) -> Result<Vec<Task>> {
        // Each condition is written as its index has it.
        let failed = JobState::Failed as i32;
        let only = match kind {
            TaskKind::Any => "TRUE".into(),
            TaskKind::Failed => format!("state = {failed}"),
            TaskKind::Unsuccessful => format!("state >= {failed}"),
            TaskKind::WithFiles => "has_files".into(),
            TaskKind::WithLeftFiles => "left_files".into(),
        };
        let sql = format!(
            "SELECT body FROM tasks WHERE job = ?1 AND task >= ?2 AND {only} ORDER BY task LIMIT ?3"
        );
        collect(self, &sql, values![job, from, limit], |row| task_of(job, &row[0]))
    }

    fn find_jobs(&self, filter: &JobFilter, before: JobId, limit: usize) -> Result<JobPage> {
        search::find(self, filter, before, limit)
    }

    fn jobs_cancelled_for(&self, id: JobId) -> Result<Vec<JobId>> {
        search::cancelled_for(self, id)
    }

    fn jobs_ended_before(&self, time: Time) -> Result<Vec<JobId>> {
        job_ids(self, "SELECT id FROM jobs WHERE ended_at < ?1", values![time])
    }

    fn jobs_with_keys(&self, user: &str, keys: &[&str]) -> Result<BTreeMap<String, JobId>> {
        let mut found = BTreeMap::new();
        for page in keys.chunks(KEYS_PER_QUERY) {
            let places = Vec::from_iter((2..page.len() + 2).map(|at| format!("?{at}"))).join(", ");
            let sql = format!(
                r#"SELECT idempotency_key, id FROM jobs WHERE "user" = ?1 AND idempotency_key IN ({places})"#
            );
            let values = Vec::from_iter([user].iter().chain(page).map(|&text| Value::from(text)));
            let read = |row: &[Value]| Ok((row[0].text()?.to_owned(), row[1].job()?));
            found.append(&mut collect(self, &sql, values, read)?);
        }
        Ok(found)
    }

    fn meter(&self, id: AttemptId) -> Result<Option<Meter>> {
        let key = "job = ?1 AND task = ?2 AND attempt = ?3";
        Ok(meters_where(self, key, values![id.job, id.task, id.number])?.remove(&id))
    }

    fn events(&self, filter: &EventFilter) -> Result<Vec<Event>> {
        events::list(self, filter)
    }
}
