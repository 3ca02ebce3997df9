//! Pages of a job's tasks, in order of index or of a metric.

use super::{Services, credential::Credential, listing::fitting};
use crate::{
    core::{
        model::{JobId, Task},
        view,
    },
    state::State,
    store::{Store, TaskKind},
};
use futures_util::TryStreamExt;
use ranq_proto::v1::{ListTasksRequest, ListTasksResponse};
use ranq_spec::did_you_mean;
use std::collections::BTreeSet;
use tonic::Status;

const TASKS_PER_PAGE: usize = 1000;
/// Each page of a sort reads every task.
const MOST_SORTED: u32 = 100_000;
const METRICS_NAMED: usize = 20;

/// Each has its place in the order, from which a page can go on.
type Placed = Vec<(u32, Task)>;

impl Services {
    pub(super) async fn task_page(
        &self,
        credential: Credential,
        request: ListTasksRequest,
    ) -> Result<ListTasksResponse, Status> {
        let id = JobId(request.job);
        let look = self.engine.ask(move |state| {
            let job = credential.job(state, id)?;
            Ok((job.spec.output_to.is_some(), job.progress.as_ref().map_or(1, |it| it.started)))
        });
        let (is_on_storage, started) = look.await?;
        let kind = match request {
            ListTasksRequest { only_failed: true, .. } => TaskKind::Failed,
            ListTasksRequest { only_with_files: true, .. } if !is_on_storage => TaskKind::WithFiles,
            _ => TaskKind::Any,
        };
        let limit =
            Some(request.limit as usize).filter(|limit| (1..TASKS_PER_PAGE).contains(limit));
        let (from, limit) = (request.from, limit.unwrap_or(TASKS_PER_PAGE));
        // One more shows where the next page begins.
        let mut stored: Placed = if request.sort_by.is_empty() {
            let read = move |store: &dyn Store| store.tasks(id, kind, from, limit as u32 + 1);
            self.history.read(read).await?.into_iter().map(|task| (task.index, task)).collect()
        } else if started > MOST_SORTED {
            return Err(Status::failed_precondition(format!(
                "job {id} has more than {MOST_SORTED} tasks to sort; sort `ranq tasks {id} --json` yourself"
            )));
        } else {
            self.sorted_tasks(kind, &request, limit + 1).await?
        };
        let places = Vec::from_iter(stored.iter().map(|(place, _)| *place));
        stored.truncate(limit);
        let line = move |state: &State, (_, stored): &(u32, Task)| {
            let job = state.job(id)?;
            Ok(view::job::task_line(state.tables(), &job, job.task(stored.index).unwrap_or(stored)))
        };
        let mut tasks = self.engine.map(stored, line).await?;
        tasks.truncate(fitting(&tasks));
        let next_from = places.get(tasks.len()).copied();
        // A task's row reads failed until a retry has come to it.
        tasks.retain(|task| !request.only_failed || task.state().has_ended());
        // A removal may have taken the rest of the tasks, and then this page must not pass for the last.
        if next_from.is_none() {
            self.engine.ask(move |state| state.job(id).map(drop)).await?;
        }
        Ok(ListTasksResponse { tasks, next_from })
    }

    async fn sorted_tasks(
        &self,
        kind: TaskKind,
        request: &ListTasksRequest,
        count: usize,
    ) -> Result<Placed, Status> {
        let (id, name) = (JobId(request.job), &request.sort_by);
        let (mut valued, mut others, mut known) = (Vec::new(), Vec::new(), BTreeSet::new());
        let mut tasks = self.history.tasks(id, kind);
        while let Some(task) = tasks.try_next().await? {
            match task.metrics().and_then(|metrics| metrics.get(name)) {
                Some(&value) => {
                    valued.push((if request.descending { -value } else { value }, task.index))
                }
                None => others.push(task.index),
            }
            if known.len() < METRICS_NAMED {
                known.extend(task.metrics().into_iter().flat_map(|it| it.keys().cloned()));
            }
        }
        if valued.is_empty() && !known.is_empty() {
            let hint = did_you_mean(name, known.iter().map(String::as_str));
            let known = Vec::from_iter(known.into_iter().take(METRICS_NAMED)).join(", ");
            return Err(Status::invalid_argument(format!(
                "no task of job {id} has the metric {name:.100}; they have {known}{hint}"
            )));
        }
        valued.sort_by(|a, b| a.0.total_cmp(&b.0));
        let order = (0..).zip(valued.into_iter().map(|(_, index)| index).chain(others));
        let page = Vec::from_iter(order.skip(request.from as usize).take(count));
        let read = move |store: &dyn Store| {
            let with_task = |(place, index)| Ok(store.task(id.task(index))?.map(|it| (place, it)));
            page.into_iter().map(with_task).filter_map(Result::transpose).collect()
        };
        self.history.read(read).await
    }
}
