//! The store. Its rows are kept in memory, which is quick, and read back through their JSON.

use ranq_proto::v1::JobState;
use ranq_scheduler::{
    core::{
        model::{Job, JobId, Pool, Task, TaskId},
        tables::{Row, Snapshot, Tables},
    },
    store::{Sqlite, Store},
};
use serde::{Serialize, de::DeserializeOwned};
use std::collections::{BTreeMap, BTreeSet};

/// How many names `Disk::write` can return.
pub const KINDS_OF_ROW: usize = 15;

pub struct Disk {
    /// With the jobs, tasks and meters that have ended. A job that is marked for removal stays
    /// here, out of sight, until its tasks are gone.
    pub rows: Snapshot,
    /// If there is one, it gets every commit, and a scheduler starts from it.
    sqlite: Option<Sqlite>,
    pub written: BTreeSet<&'static str>,
}

fn json(row: &impl Serialize) -> String {
    serde_json::to_string(row).unwrap()
}

fn reread<T: Serialize + DeserializeOwned>(row: &T) -> T {
    serde_json::from_str(&json(row)).unwrap()
}

fn put<K: Ord, T: Clone>(table: &mut BTreeMap<K, T>, key: impl Into<K>, row: Option<&T>) {
    match row {
        Some(row) => table.insert(key.into(), row.clone()),
        None => table.remove(&key.into()),
    };
}

impl Disk {
    pub fn new(uses_sqlite: bool) -> Self {
        let sqlite = uses_sqlite.then(|| Sqlite::open(":memory:".as_ref()).unwrap());
        Self { rows: Snapshot::default(), sqlite, written: BTreeSet::new() }
    }

    pub fn commit(&mut self, rows: &[Row<'_>]) {
        self.sqlite.iter_mut().for_each(|sqlite| sqlite.commit(rows).unwrap());
        for &row in rows {
            let kind = self.write(row);
            self.written.insert(kind);
        }
    }

    /// Returns the kind of row.
    fn write(&mut self, row: Row<'_>) -> &'static str {
        let kept = &mut self.rows;
        let (kind, ()) = match row {
            Row::Cluster(cluster) => ("cluster", kept.cluster = cluster.clone()),
            Row::User(name, user) => ("user", put(&mut kept.users, name, user)),
            Row::Token(hash, token) => ("token", put(&mut kept.tokens, hash, token)),
            Row::Pool(name, pool) => ("pool", put(&mut kept.pools, name, pool)),
            Row::Node(name, node) => ("node", put(&mut kept.nodes, name, node)),
            Row::Storage(name, storage) => ("storage", put(&mut kept.storage, name, storage)),
            Row::Secret(key, secret) => ("secret", put(&mut kept.secrets, key, secret)),
            Row::Usage(key, usage) => ("usage", put(&mut kept.usage, key, Some(usage))),
            Row::Meter(meter) => ("meter", put(&mut kept.meters, meter.id, Some(meter))),
            Row::Job(job) => {
                let Job { tasks, progress, .. } = *kept.jobs.remove(&job.id).unwrap_or_default();
                kept.jobs.insert(job.id, Job { tasks, progress, ..job.clone() }.into());
                ("job", ())
            }
            Row::Task(id, task) => {
                kept.jobs.get_mut(&id).unwrap().tasks.insert(task.index, task.clone().into());
                ("task", ())
            }
            Row::Progress(id, progress) => (
                "progress",
                kept.jobs.get_mut(&id).unwrap().progress = Some(progress.clone().into()),
            ),
            Row::Removal(id, removal) => {
                if removal.is_none() {
                    assert!(
                        kept.jobs.remove(&id).unwrap().tasks.is_empty(),
                        "job {id} leaves tasks"
                    );
                }
                ("removal", put(&mut kept.removals, id, removal))
            }
            Row::PurgedTasks(id, tasks) => {
                kept.jobs.get_mut(&id).unwrap().tasks.retain(|index, _| !tasks.contains(index));
                kept.meters.retain(|it, _| it.job != id.0 || !tasks.contains(&it.task));
                ("purge", ())
            }
            Row::Newcomer(_) => ("event", ()),
            Row::Event(_, event) => {
                assert_eq!(event.id, kept.last_event + 1);
                ("event", kept.last_event = event.id)
            }
        };
        kind
    }

    pub fn load(&self) -> Snapshot {
        if let Some(sqlite) = &self.sqlite {
            return sqlite.load().unwrap().unwrap_or_default();
        }
        let rows = &self.rows;
        let active = self.jobs().filter(|job| job.outcome.is_none());
        let meters = rows.meters.values().filter(|meter| meter.is_active());
        Snapshot {
            cluster: reread(&rows.cluster),
            users: reread(&rows.users),
            tokens: reread(&rows.tokens),
            pools: reread(&rows.pools),
            nodes: reread(&rows.nodes),
            storage: reread(&rows.storage),
            secrets: reread(&rows.secrets),
            usage: reread(&rows.usage),
            removals: reread(&rows.removals),
            jobs: active.map(|job| (job.id, as_loaded(job).into())).collect(),
            meters: meters.map(|meter| (meter.id, reread(meter))).collect(),
            last_event: rows.last_event,
        }
    }

    /// The first table in which a change was not marked. Reports, meters and usage are left out,
    /// since they are stored only from time to time.
    pub fn differs_from(&self, t: &Tables) -> Option<&'static str> {
        let rows = &self.rows;
        let outline = |job: &Job| {
            let open = job.tasks.values().filter(|task| task.outcome.is_none());
            let goals = |task: &Task| Vec::from_iter(task.attempts.iter().map(|it| it.goal()));
            let tasks = Vec::from_iter(open.map(|task| (task.index, task.not_before, goals(task))));
            json(&(job, &job.progress, tasks))
        };
        let active = self.jobs().filter(|job| job.outcome.is_none());
        let are_equal = [
            ("the clusters", json(&rows.cluster) == json(&*t.cluster)),
            ("the users", json(&rows.users) == json(&*t.users)),
            ("the tokens", json(&rows.tokens) == json(&*t.tokens)),
            ("the pools", json(&rows.pools) == json(&*t.pools)),
            ("the storages", json(&rows.storage) == json(&*t.storage)),
            ("the secrets", json(&rows.secrets) == json(&*t.secrets)),
            ("the removals", json(&rows.removals) == json(&*t.removals)),
            ("the nodes", rows.nodes.values().map(json).eq(t.nodes.iter().map(json))),
            ("the jobs", active.map(outline).eq(t.jobs.iter().map(outline))),
        ];
        are_equal.into_iter().find(|(_, is_equal)| !is_equal).map(|(what, _)| what)
    }

    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.rows.pools.values()
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.rows.jobs.keys().filter_map(|&id| self.job(id))
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.rows.jobs.get(&id).map(|job| &**job).filter(|_| !self.rows.removals.contains_key(&id))
    }

    pub fn unsuccessful_tasks(&self, from: TaskId, most: u32) -> Vec<Task> {
        let tasks = self.rows.jobs[&from.job].tasks.range(from.index..).map(|(_, task)| &**task);
        let has_failed =
            |task: &&Task| task.outcome.as_ref().is_some_and(|it| it.state != JobState::Succeeded);
        tasks.filter(has_failed).take(most as usize).map(reread).collect()
    }

    pub fn first_task(&self, job: JobId) -> Option<&Task> {
        self.rows.jobs[&job].tasks.values().next().map(|task| &**task)
    }

    pub fn is_removing(&self) -> bool {
        !self.rows.removals.is_empty()
    }
}

/// As `Store::job` gives it.
pub fn as_loaded(job: &Job) -> Job {
    let is_loaded = |task: &Task| job.progress.is_none() || task.outcome.is_none();
    let tasks = job.tasks.values().filter(|task| is_loaded(task));
    Job {
        tasks: tasks.map(|task| (task.index, reread(task))).collect(),
        progress: reread(&job.progress),
        ..reread(job)
    }
}
