//! The state in memory. A table knows nothing of the others.

mod backlog;
mod jobs;
mod ledger;
mod lookups;
mod meters;
mod nodes;
mod queue;
mod rows;
mod table;

pub use jobs::Jobs;
pub use ledger::Ledger;
pub use meters::Meters;
pub use nodes::Nodes;
pub use queue::{PoolQueue, Queue, Reservation, UserQueue};
pub use rows::{Row, Snapshot};
pub use table::{Single, Table};

use super::model::{
    Cluster, JobId, Pool, Removal, Secret, Settings, Storage, StoreRoom, StoredToken, Time, User,
};
use std::{collections::BTreeSet, ops::RangeInclusive};

pub struct Tables {
    pub settings: Settings,
    pub now: Time,
    /// When this scheduler started.
    pub started_at: Time,
    pub store_room: StoreRoom,
    /// A login token without its secret, which says how jobs reach this scheduler.
    pub blank_token: Option<ranq_proto::Token>,
    /// The fingerprint of the last CA that was made since the start. `blank_token` has it only once
    /// TLS serves it.
    pub newest_ca: Option<String>,
    pub cluster: Single<Cluster>,
    pub users: Table<String, User>,
    pub tokens: Table<String, StoredToken>,
    pub pools: Table<String, Pool>,
    pub storage: Table<String, Storage>,
    pub secrets: Table<String, Secret>,
    pub removals: Table<JobId, Removal>,
    pub nodes: Nodes,
    pub jobs: Jobs,
    pub ledger: Ledger,
    pub meters: Meters,
    /// Tasks of removed jobs, which the next commit deletes.
    purged: Vec<(JobId, RangeInclusive<u32>)>,
}

impl Tables {
    pub fn new(settings: Settings, stored: Snapshot, now: Time) -> Self {
        Self {
            settings,
            now,
            started_at: now,
            store_room: StoreRoom::Plenty,
            blank_token: None,
            newest_ca: None,
            cluster: Single::new(stored.cluster),
            users: stored.users.into(),
            tokens: stored.tokens.into(),
            pools: stored.pools.into(),
            storage: stored.storage.into(),
            secrets: stored.secrets.into(),
            removals: stored.removals.into(),
            nodes: Nodes::new(stored.nodes),
            jobs: Jobs::new(stored.jobs, now),
            ledger: Ledger::new(stored.usage, now),
            meters: Meters::new(stored.meters),
            purged: Vec::new(),
        }
    }

    pub fn set_time(&mut self, now: Time) {
        self.now = self.now.max(now);
        self.jobs.set_time(self.now);
        self.ledger.set_time(self.now);
    }

    pub fn is_present_ca(&self, fingerprint: &str) -> bool {
        let served = self.blank_token.as_ref().map(|it| &*it.ca_fingerprint);
        self.newest_ca.as_deref().or(served) == Some(fingerprint)
    }

    pub fn purge_tasks(&mut self, job: JobId, tasks: RangeInclusive<u32>) {
        self.purged.push((job, tasks));
    }

    pub fn changed_rows(&self) -> impl Iterator<Item = Row<'_>> {
        let purged = self.purged.iter().map(|(job, tasks)| Row::PurgedTasks(*job, tasks));
        (self.cluster.changed().map(Row::Cluster).into_iter())
            .chain(self.users.changed().map(|(name, row)| Row::User(name, row)))
            .chain(self.tokens.changed().map(|(hash, row)| Row::Token(hash, row)))
            .chain(self.pools.changed().map(|(name, row)| Row::Pool(name, row)))
            .chain(self.storage.changed().map(|(name, row)| Row::Storage(name, row)))
            .chain(self.secrets.changed().map(|(key, row)| Row::Secret(key, row)))
            .chain(self.nodes.changed_rows())
            .chain(self.jobs.changed_rows())
            .chain(self.ledger.changed_rows())
            .chain(self.meters.changed_rows())
            .chain(self.removals.changed().map(|(id, row)| Row::Removal(*id, row)))
            .chain(purged)
    }

    /// Returns the jobs that look different to their users now.
    pub fn committed(&mut self) -> BTreeSet<JobId> {
        self.cluster.committed();
        self.users.committed();
        self.tokens.committed();
        self.pools.committed();
        self.storage.committed();
        self.secrets.committed();
        self.nodes.committed();
        self.ledger.committed();
        self.meters.committed();
        self.purged.clear();
        let mut jobs = self.jobs.committed();
        jobs.extend(self.removals.committed());
        jobs
    }
}
