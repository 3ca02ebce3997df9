//! Finds the jobs and tasks that a command line names.

use super::entry::{Entry, STATES};
use crate::{Client, error::status_in, slurm::inside::account};
use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use ranq_proto::v1;
use ranq_spec::{
    Array,
    foreign::slurm::{JobId, getopt::Options, hostlist, units},
};
use std::collections::BTreeSet;

const CALLS_AT_ONCE: usize = 16;

#[derive(Default)]
pub struct Selection {
    pub ids: Vec<JobId>,
    /// Without ids: the jobs that had not ended by then. `None` is those that have not ended.
    pub since: Option<i64>,
    pub names: Vec<String>,
    pub users: Vec<String>,
    pub only_mine: bool,
    pub pools: Vec<String>,
    pub states: Vec<&'static str>,
    pub nodes: Vec<String>,
    pub accounts: Vec<String>,
    pub needs_spec: bool,
    /// Tasks that wait get a line each.
    pub unfolds: bool,
}

/// From lists such as `17,18_3,19_[1-4]`.
pub fn ids_in<'a>(lists: impl IntoIterator<Item = &'a str>) -> Result<Vec<JobId>, String> {
    let mut ids = Vec::new();
    for list in lists {
        let mut is_in_brackets = false;
        let items = list.split(|c| {
            is_in_brackets = (is_in_brackets || c == '[') && c != ']';
            !is_in_brackets && (c == ',' || c == ' ')
        });
        for item in items.filter(|item| !item.is_empty()) {
            match item.split_once("_[") {
                Some((job, indices)) => {
                    let (job, array) =
                        (job.parse::<JobId>()?.job, units::array(indices.trim_end_matches(']'))?);
                    ids.extend(
                        (0..)
                            .map_while(|at| array.index_at(at))
                            .map(|task| JobId { job, task: Some(task) }),
                    );
                }
                None if item.contains('.') => {
                    return Err(format!("{item:.60} is a step, and only whole jobs can be named"));
                }
                None => ids.push(item.strip_suffix("_*").unwrap_or(item).parse()?),
            }
        }
    }
    Ok(ids)
}

pub async fn tasks_of(client: &Client, job: u64) -> Result<Vec<v1::Task>> {
    let (mut tasks, mut next) = (Vec::new(), Some(0));
    while let Some(from) = next {
        let request = v1::ListTasksRequest { job, from, ..Default::default() };
        let page = client
            .retry(async || Ok(client.connection.jobs().list_tasks(request.clone()).await?))
            .await?
            .into_inner();
        tasks.extend(page.tasks);
        next = page.next_from;
    }
    Ok(tasks)
}

impl Selection {
    /// Reads the options that `squeue`, `sacct` and `scancel` have in common.
    pub fn from_options(options: &Options) -> Result<Self, String> {
        let list = |name| Vec::from_iter(options.list(name).into_iter().map(String::from));
        let mut states = Vec::new();
        for word in options.list("states") {
            let is_named = |(long, short): &&(&str, &str)| {
                [*long, short, "all"].iter().any(|it| it.eq_ignore_ascii_case(word))
            };
            let named = Vec::from_iter(STATES.iter().filter(is_named).map(|state| state.0));
            if named.is_empty() {
                return Err(format!(
                    "{word:.60} is not a job's state; write one such as PENDING or R, or all"
                ));
            }
            states.extend(named);
        }
        Ok(Self {
            ids: ids_in(options.iter().filter(|it| it.0 == "jobs").map(|it| it.1))?,
            names: list("name"),
            users: list("user"),
            only_mine: options.has("me"),
            pools: list("partition"),
            nodes: options.read("nodelist", hostlist::expand)?.unwrap_or_default(),
            accounts: list("account"),
            needs_spec: options.has("account"),
            states,
            ..Self::default()
        })
    }

    /// In order of id. The flag says whether the scheduler knew any of the ids.
    pub async fn entries(mut self, client: &Client) -> Result<(Vec<Entry>, bool)> {
        // `-u $USER` means the caller, whatever their name in ranq.
        let login = [
            account(),
            std::env::var("USER").unwrap_or_default(),
            nix::unistd::getuid().to_string(),
        ];
        if self.only_mine || self.users.iter().any(|user| login.contains(user)) {
            let ask = async || {
                Ok(client.connection.cluster().get_caller(v1::GetCallerRequest {}).await?)
            };
            self.users.push(client.retry(ask).await?.into_inner().name);
        }
        self.ids.sort_unstable();
        let jobs = if self.ids.is_empty() {
            self.listed(client).await?
        } else {
            self.named(client).await?
        };
        let is_any_known = !jobs.is_empty();
        let jobs = jobs.into_iter().filter(|job| {
            allows(&self.names, &job.name)
                && allows(&self.users, &job.user)
                && allows(&self.pools, &job.pool)
        });
        let each =
            stream::iter(jobs).map(|job| self.entries_of(client, job)).buffered(CALLS_AT_ONCE);
        let mut entries: Vec<Entry> = each.try_concat().await?;
        entries.retain(|entry| {
            allows(&self.states, &entry.state())
                && allows(&self.accounts, &entry.get("Account").unwrap_or_default())
                && (self.nodes.is_empty()
                    || (!entry.is_pending()
                        && entry.task.nodes.iter().any(|it| self.nodes.contains(it))))
        });
        Ok((entries, is_any_known))
    }

    async fn named(&self, client: &Client) -> Result<Vec<v1::Job>> {
        let ids = BTreeSet::from_iter(self.ids.iter().map(|id| id.job));
        let each = stream::iter(ids).map(|id| find(client, id)).buffered(CALLS_AT_ONCE);
        Ok(each.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    async fn listed(&self, client: &Client) -> Result<Vec<v1::Job>> {
        let only = |names: &[String]| if let [only] = names { only.clone() } else { String::new() };
        let mut request = v1::ListJobsRequest {
            only_active: self.since.is_none(),
            since: self.since.map(|seconds| prost_types::Timestamp { seconds, nanos: 0 }),
            name: only(&self.names),
            pool: only(&self.pools),
            ..Default::default()
        };
        let mut jobs = Vec::new();
        loop {
            let page = client
                .retry(async || Ok(client.connection.jobs().list_jobs(request.clone()).await?))
                .await?
                .into_inner();
            jobs.extend(page.jobs);
            request.before = page.next_before;
            if request.before == 0 {
                jobs.reverse();
                return Ok(jobs);
            }
        }
    }

    async fn entries_of(&self, client: &Client, mut job: v1::Job) -> Result<Vec<Entry>> {
        if self.needs_spec && job.spec.is_empty() {
            let Some(whole) = find(client, job.id).await? else { return Ok(Vec::new()) };
            job = whole;
        }
        let whole = Entry::of(job);
        let is_named = |id| self.ids.binary_search(&id).is_ok();
        let wants_all = self.ids.is_empty() || is_named(whole.id);
        let Some(counts) = whole.job.tasks else {
            return Ok(Vec::from_iter(wants_all.then_some(whole)));
        };
        // These are read after the job, so a task that starts meanwhile is found twice, and never missed.
        let tasks =
            if counts.started > 0 { tasks_of(client, whole.id.job).await? } else { Vec::new() };
        let started = BTreeSet::from_iter(tasks.iter().map(|task| task.index));
        let mut entries = Vec::from_iter(tasks.into_iter().map(|task| whole.with_task(task)));
        if let Ok(array) = whole.job.unstarted_tasks.parse::<Array>() {
            let rest = whole.unstarted(array.to_string());
            if self.unfolds || !wants_all {
                let indices = (0..)
                    .map_while(|at| array.index_at(at))
                    .filter(|index| !started.contains(index));
                let wanted = indices
                    .filter(|&task| wants_all || is_named(JobId { task: Some(task), ..whole.id }));
                entries.extend(
                    wanted.map(|index| whole.with_task(v1::Task { index, ..rest.task.clone() })),
                );
            } else {
                let mut taken =
                    Vec::from_iter(started.iter().flat_map(|&index| array.position_of(index)));
                taken.push(array.count());
                let gaps =
                    taken.iter().scan(0, |from, &at| Some(std::mem::replace(from, at + 1)..at));
                let left = array.select(gaps);
                entries.extend((left.count() > 0).then(|| whole.unstarted(left.to_string())));
            }
        }
        entries.retain(|entry| wants_all || is_named(entry.id));
        Ok(entries)
    }
}

fn allows<T: PartialEq>(wanted: &[T], value: &T) -> bool {
    wanted.is_empty() || wanted.contains(value)
}

async fn find(client: &Client, id: u64) -> Result<Option<v1::Job>> {
    match client.job(id).await {
        Err(error)
            if status_in(&error).is_some_and(|status| status.code() == tonic::Code::NotFound) =>
        {
            Ok(None)
        }
        found => found.map(Some),
    }
}
