//! The store. Its rows are kept in memory, which is quick, and read back through their JSON.

use crate::{
    core::{Job, JobId, Row, Snapshot, Task},
    store::{Sqlite, Store},
};
use serde::{Serialize, de::DeserializeOwned};
use std::collections::BTreeMap;

pub struct Disk {
    /// With the jobs and tasks that have ended.
    rows: Snapshot,
    /// If there is one, it gets every commit, and a scheduler starts from it.
    sqlite: Option<Sqlite>,
}

fn reread<T: Serialize + DeserializeOwned>(row: &T) -> T {
    serde_json::from_str(&serde_json::to_string(row).unwrap()).unwrap()
}

fn put<T: Clone>(table: &mut BTreeMap<String, T>, name: &str, row: Option<&T>) {
    match row {
        Some(row) => table.insert(name.into(), row.clone()),
        None => table.remove(name),
    };
}

impl Disk {
    pub fn new(uses_sqlite: bool) -> Self {
        let sqlite = uses_sqlite.then(|| Sqlite::open(":memory:".as_ref()).unwrap());
        Self { rows: Snapshot::default(), sqlite }
    }

    pub fn commit(&mut self, rows: &[Row<'_>]) {
        self.sqlite.iter_mut().for_each(|sqlite| sqlite.commit(rows).unwrap());
        let kept = &mut self.rows;
        for row in rows {
            match *row {
                Row::Cluster(cluster) => kept.cluster = cluster.clone(),
                Row::User(name, user) => put(&mut kept.users, name, user),
                Row::Pool(name, pool) => put(&mut kept.pools, name, pool),
                Row::Node(name, node) => put(&mut kept.nodes, name, node),
                Row::Usage(key, account) => put(&mut kept.usage, key, Some(account)),
                Row::Job(job) => {
                    let Job { tasks, progress, .. } =
                        *kept.jobs.remove(&job.id).unwrap_or_default();
                    kept.jobs.insert(job.id, Job { tasks, progress, ..job.clone() }.into());
                }
                Row::Task(id, task) => {
                    kept.jobs.get_mut(&id).unwrap().tasks.insert(task.index, task.clone().into());
                }
                Row::Progress(id, progress) => {
                    kept.jobs.get_mut(&id).unwrap().progress = Some(progress.clone().into());
                }
                Row::Event(_, event) => {
                    assert_eq!(event.id, kept.last_event + 1);
                    kept.last_event = event.id;
                }
                _ => unimplemented!("no history writes such a row"),
            }
        }
    }

    pub fn load(&self) -> Snapshot {
        if let Some(sqlite) = &self.sqlite {
            return sqlite.load().unwrap().unwrap_or_default();
        }
        let rows = &self.rows;
        let active = self.jobs().filter(|job| job.outcome.is_none());
        Snapshot {
            cluster: reread(&rows.cluster),
            users: reread(&rows.users),
            pools: reread(&rows.pools),
            nodes: reread(&rows.nodes),
            usage: reread(&rows.usage),
            jobs: active.map(|job| (job.id, as_loaded(job).into())).collect(),
            last_event: rows.last_event,
            ..Snapshot::default()
        }
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.rows.jobs.values().map(|job| &**job)
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.rows.jobs.get(&id).map(|job| &**job)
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
