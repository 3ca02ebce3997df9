//! What goes to the store, and what comes back from it.

use crate::core::model::{
    Cluster, Job, JobId, Meter, Node, Pool, Progress, Removal, Secret, Storage, StoredToken, Task,
    Time, Usage, User,
};
use ranq_proto::v1::{AttemptId, Event};
use std::{collections::BTreeMap, ops::RangeInclusive};

/// What the store keeps, less the jobs that have ended.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub cluster: Cluster,
    pub users: BTreeMap<String, User>,
    pub tokens: BTreeMap<String, StoredToken>,
    pub pools: BTreeMap<String, Pool>,
    pub nodes: BTreeMap<String, Node>,
    pub storage: BTreeMap<String, Storage>,
    pub secrets: BTreeMap<String, Secret>,
    pub usage: BTreeMap<String, Usage>,
    pub removals: BTreeMap<JobId, Removal>,
    /// Boxed, since a map that grows at its end leaves half of each node empty.
    pub jobs: BTreeMap<JobId, Box<Job>>,
    pub meters: BTreeMap<AttemptId, Meter>,
    pub last_event: u64,
}

/// A row to write, or with `None` to delete.
#[derive(Clone, Copy)]
pub enum Row<'a> {
    Cluster(&'a Cluster),
    User(&'a str, Option<&'a User>),
    Token(&'a str, Option<&'a StoredToken>),
    Pool(&'a str, Option<&'a Pool>),
    Node(&'a str, Option<&'a Node>),
    Storage(&'a str, Option<&'a Storage>),
    Secret(&'a str, Option<&'a Secret>),
    Job(&'a Job),
    Task(JobId, &'a Task),
    Progress(JobId, &'a Progress),
    Usage(&'a str, &'a Usage),
    Meter(&'a Meter),
    /// It takes the place of the job's own row and of its progress.
    Removal(JobId, Option<&'a Removal>),
    /// These tasks are deleted, with their meters.
    PurgedTasks(JobId, &'a RangeInclusive<u32>),
    Event(Time, &'a Event),
    /// The events so far under this user's name were someone else's.
    Newcomer(&'a str),
}
