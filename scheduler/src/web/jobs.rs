//! A job and its tasks, in the form that `--json` prints.

use super::{
    PAGE_LENGTH, PageRequest,
    answer::{self, Answer},
};
use ranq_proto::v1::{
    GetJobRequest, GetResourceUseRequest, JobState, ListTasksRequest, Task, jobs_server::Jobs,
};
use serde_json::json;
use tonic::Status;

impl PageRequest<'_> {
    pub(super) fn job_or_task(&self) -> Result<GetJobRequest, Status> {
        Ok(GetJobRequest { job: self.query.required("job")?, task: self.query.optional("task")? })
    }

    pub(super) async fn job(&self) -> Answer {
        let request = self.job_or_task()?;
        let job = self.services.get_job(self.ask(request)).await?.into_inner();
        let why = match job.state() {
            JobState::Queued => Some(self.services.explain_job(self.ask(request)).await?),
            _ => None,
        };
        let spec = serde_json::from_str::<ranq_spec::Job>(&job.spec).ok();
        let command = spec.map(|spec| spec.command.to_string());
        answer::json(&json!({"job": job, "command": command, "why": why.map(|it| it.into_inner())}))
    }

    pub(super) async fn resource_use(&self) -> Answer {
        let GetJobRequest { job, task } = self.job_or_task()?;
        let request =
            GetResourceUseRequest { job, task, attempt: self.query.or_default("attempt")? };
        let mut used = self.services.get_resource_use(self.ask(request)).await?.into_inner();
        // The plots are of all nodes together, and there may be thousands.
        used.nodes.clear();
        answer::json(&used)
    }

    pub(super) async fn tasks(&self) -> Answer {
        let request = ListTasksRequest {
            job: self.query.required("job")?,
            from: self.query.or_default("from")?,
            only_failed: self.query.has("failed"),
            sort_by: self.query.or_default("sort")?,
            descending: self.query.has("descending"),
            // One more shows whether there is another page.
            limit: PAGE_LENGTH as u32 + 1,
            ..Default::default()
        };
        let (from, is_sorted) = (request.from, !request.sort_by.is_empty());
        let page = self.services.list_tasks(self.ask(request)).await?.into_inner();
        let mut tasks = page.tasks;
        let start_of = |task: &Task| if is_sorted { from + PAGE_LENGTH as u32 } else { task.index };
        let next = tasks.get(PAGE_LENGTH).map(start_of).or(page.next_from);
        tasks.truncate(PAGE_LENGTH);
        answer::json(&json!({"tasks": tasks, "next": next}))
    }
}
