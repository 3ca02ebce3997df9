use super::{JobFilter, Store, TaskKind};
use crate::core::{Job, JobId, Row, Snapshot, Task, Time};
use anyhow::{Context, Result, ensure};
use ranq_proto::v1::JobState;
use rusqlite::{Connection, OptionalExtension, params};
use rusqlite_migration::{M, Migrations};
use serde::{Serialize, de::DeserializeOwned};
use std::{collections::BTreeMap, path::Path};

/// The schema version is the number of these that have run. Add to the end; never edit one.
const MIGRATIONS: &[M<'_>] = &[
    M::up(include_str!("001.sql")),
    M::up(include_str!("002.sql")),
    M::up(include_str!("003.sql")),
];
const CLUSTER_ROW: &str = "cluster";

pub struct Sqlite(Connection);

impl Sqlite {
    pub fn open(path: &Path) -> Result<Self> {
        let mut connection = Connection::open(path)?;
        let version: usize =
            connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(
            version <= MIGRATIONS.len(),
            "it has schema version {version}, and this ranq knows up to {}; run the newer ranq that wrote it",
            MIGRATIONS.len()
        );
        connection.pragma_update(None, "journal_mode", "WAL")?;
        connection.pragma_update(None, "synchronous", "FULL")?;
        Migrations::from_slice(MIGRATIONS).to_latest(&mut connection)?;
        Ok(Self(connection))
    }

    fn table<T: DeserializeOwned>(&self, table: &str) -> Result<BTreeMap<String, T>> {
        let mut select = self.0.prepare(&format!("SELECT name, body FROM {table}"))?;
        let rows =
            select.query_map([], |row| Ok((row.get::<_, String>(0)?, row.get::<_, String>(1)?)))?;
        rows.map(|row| {
            let (name, body) = row?;
            let value = serde_json::from_str(&body)
                .with_context(|| format!("row {name} of {table} is damaged"))?;
            Ok((name, value))
        })
        .collect()
    }
}

fn put(
    connection: &Connection,
    table: &str,
    name: &str,
    value: Option<&impl Serialize>,
) -> Result<usize> {
    Ok(match value {
        Some(value) => connection
            .prepare_cached(&format!("INSERT OR REPLACE INTO {table} VALUES (?, ?)"))?
            .execute([name, &serde_json::to_string(value)?])?,
        None => connection
            .prepare_cached(&format!("DELETE FROM {table} WHERE name = ?"))?
            .execute([name])?,
    })
}

fn write(connection: &Connection, row: &Row<'_>) -> Result<usize> {
    match *row {
        Row::Cluster(cluster) => put(connection, "cluster", CLUSTER_ROW, Some(cluster)),
        Row::User(name, user) => put(connection, "users", name, user),
        Row::Token(hash, token) => put(connection, "tokens", hash, token),
        Row::Pool(name, pool) => put(connection, "pools", name, pool),
        Row::Node(name, node) => put(connection, "nodes", name, node),
        Row::Storage(name, storage) => put(connection, "storage", name, storage),
        Row::Secret(key, secret) => put(connection, "secrets", key, secret),
        Row::Progress(id, progress) => put(connection, "progress", &id.to_string(), Some(progress)),
        Row::Usage(key, account) => put(connection, "usage", key, Some(account)),
        Row::ForgottenJob(id) => {
            put(connection, "progress", &id.to_string(), None::<&()>)?;
            connection.prepare_cached("DELETE FROM tasks WHERE job = ?")?.execute([id])?;
            Ok(connection.prepare_cached("DELETE FROM jobs WHERE id = ?")?.execute([id])?)
        }
        Row::Job(job) => Ok(connection
            .prepare_cached(
                "INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (id) DO UPDATE SET active = ?4, body = ?5",
            )?
            .execute(params![job.id, job.user, job.idempotency_key, job.outcome.is_none(), serde_json::to_string(job)?])?),
        Row::Task(job, task) => {
            let state = task.outcome.as_ref().map_or(0, |outcome| outcome.state as i32);
            let (body, left_files) = (serde_json::to_string(task)?, task.has_left_files());
            let values = params![job, task.index, body, state, left_files || task.outputs().files > 0, left_files];
            Ok(connection.prepare_cached("INSERT OR REPLACE INTO tasks VALUES (?, ?, ?, ?, ?, ?)")?.execute(values)?)
        }
    }
}

impl Store for Sqlite {
    fn load(&self) -> Result<Option<Snapshot>> {
        let Some(cluster) = self.table("cluster")?.remove(CLUSTER_ROW) else { return Ok(None) };
        let active =
            JobFilter { user: None, before: JobId::MAX, limit: u32::MAX, only_active: true };
        let mut jobs = BTreeMap::new();
        for id in self.job_ids(&active)? {
            jobs.extend(self.job(id)?.map(|job| (id, job)));
        }
        Ok(Some(Snapshot {
            cluster,
            users: self.table("users")?,
            tokens: self.table("tokens")?,
            pools: self.table("pools")?,
            nodes: self.table("nodes")?,
            storage: self.table("storage")?,
            secrets: self.table("secrets")?,
            usage: self.table("usage")?,
            jobs,
        }))
    }

    fn commit(&mut self, rows: &[Row<'_>]) -> Result<()> {
        let transaction = self.0.transaction()?;
        for row in rows {
            write(&transaction, row)?;
        }
        Ok(transaction.commit()?)
    }

    fn job(&self, id: JobId) -> Result<Option<Job>> {
        let Ok(id) = i64::try_from(id) else { return Ok(None) };
        let damaged = || format!("the record of job {id} is damaged");
        let mut select = self.0.prepare_cached("SELECT body FROM jobs WHERE id = ?")?;
        let Some(body) = select.query_one([id], |row| row.get::<_, String>(0)).optional()? else {
            return Ok(None);
        };
        let mut job: Job = serde_json::from_str(&body).with_context(damaged)?;
        if job.spec.has_many_tasks() {
            let mut select = self.0.prepare_cached("SELECT body FROM progress WHERE name = ?")?;
            let body: String =
                select.query_one([id.to_string()], |row| row.get(0)).with_context(damaged)?;
            job.progress = Some(serde_json::from_str(&body).with_context(damaged)?);
        }
        let kind = if job.progress.is_some() { TaskKind::Open } else { TaskKind::Any };
        job.tasks = self
            .tasks(job.id, kind, 0, u32::MAX)?
            .into_iter()
            .map(|task| (task.index, task.into()))
            .collect();
        Ok(Some(job))
    }

    fn tasks(&self, job: JobId, kind: TaskKind, from: u32, limit: u32) -> Result<Vec<Task>> {
        let (failed, cancelled) = (JobState::Failed as i32, JobState::Cancelled as i32);
        let only = match kind {
            TaskKind::Any => "TRUE".into(),
            TaskKind::Open => "state = 0".into(),
            TaskKind::Failed => format!("state = {failed}"),
            TaskKind::Unsuccessful => format!("state IN ({failed}, {cancelled})"),
            TaskKind::WithFiles => "has_files".into(),
            TaskKind::WithLeftFiles => "left_files".into(),
        };
        let mut select = self.0.prepare_cached(&format!(
            "SELECT body FROM tasks WHERE job = ? AND task >= ? AND {only} ORDER BY task LIMIT ?"
        ))?;
        let bodies = select.query_map(params![job, from, limit], |row| row.get::<_, String>(0))?;
        bodies
            .map(|body| {
                serde_json::from_str(&body?)
                    .with_context(|| format!("a task of job {job} is damaged"))
            })
            .collect()
    }

    fn job_ids(&self, filter: &JobFilter) -> Result<Vec<JobId>> {
        let user = if filter.user.is_some() { "user = ?2" } else { "?2 IS NULL" };
        let active = if filter.only_active { "AND active" } else { "" };
        let query = format!(
            "SELECT id FROM jobs WHERE id < ?1 AND {user} {active} ORDER BY id DESC LIMIT ?3"
        );
        let before = i64::try_from(filter.before).unwrap_or(i64::MAX);
        let mut select = self.0.prepare_cached(&query)?;
        let ids = select.query_map(params![before, filter.user, filter.limit], |row| row.get(0))?;
        Ok(ids.collect::<Result<_, _>>()?)
    }

    fn jobs_ended_before(&self, time: Time) -> Result<Vec<JobId>> {
        let mut select = self.0.prepare_cached(
            "SELECT id FROM jobs WHERE NOT active AND body ->> '$.outcome.at' < ?",
        )?;
        Ok(select.query_map([time], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    fn job_with_key(&self, user: &str, idempotency_key: &str) -> Result<Option<JobId>> {
        let mut select =
            self.0.prepare_cached("SELECT id FROM jobs WHERE user = ? AND idempotency_key = ?")?;
        Ok(select.query_one([user, idempotency_key], |row| row.get(0)).optional()?)
    }
}
