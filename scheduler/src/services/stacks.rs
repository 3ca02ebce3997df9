//! Takes the stacks of an attempt's ranks: for a user, or before the attempt is stopped.

use super::{Services, control::audit, credential::Credential};
use crate::core::{model::JobId, reactor};
use futures_util::future::join_all;
use ranq_proto::{
    group_stacks,
    v1::{AttemptId, EventKind, GetStacksRequest, StackGroup, Stacks, answer, question::Topic},
};
use ranq_spec::Launch;
use std::time::Duration;
use tokio::{sync::mpsc, time::timeout};
use tonic::Status;

/// A node gives up on its own after less than this.
const PATIENCE: Duration = Duration::from_secs(25);

impl Services {
    pub(super) async fn stacks(
        &self,
        credential: Credential,
        request: GetStacksRequest,
    ) -> Result<Stacks, Status> {
        let look = self.engine.ask(move |state| {
            let (id, job) = (request.job, credential.job(state, JobId(request.job))?);
            if job.progress.is_some() && request.task.is_none() {
                let why = format!("job {id} has many tasks; name one with --task");
                return Err(Status::invalid_argument(why));
            }
            let task = state.task(&job, request.task())?;
            let attempt = match request.attempt {
                0 => task.begun_attempts().last(),
                number => Some(task.attempt(number)?),
            };
            let none = || {
                let (subject, arguments) = job.names_of_task(task.index);
                Status::failed_precondition(format!(
                    "{subject} has no ranks running; `ranq show {arguments}` says why"
                ))
            };
            let attempt = attempt.ok_or_else(none)?;
            let runs = !attempt.has_ended() && attempt.busy_node_ranks().next().is_some();
            let past = (!runs).then(|| attempt.stacks.clone().ok_or_else(none)).transpose()?;
            let attempt = attempt.id;
            if past.is_none() {
                let (by, target) = (credential.user(state)?, (JobId(id), request.task));
                audit(state, &by, target, EventKind::JobEntered, "read the stacks of")?;
            }
            Ok((attempt, past))
        });
        match look.await? {
            (id, None) => self.take_stacks(id).await,
            (id, Some(past)) => Ok(Stacks {
                attempt: id.number,
                taken_at: Some(past.taken_at.timestamp()),
                groups: past.groups,
                problems: past.problems,
                is_past: true,
            }),
        }
    }

    async fn take_stacks(&self, id: AttemptId) -> Result<Stacks, Status> {
        let nodes = self.engine.call(move |state| {
            let attempt = state.tables().jobs.find_active(id).map(|(_, attempt)| attempt);
            let busy = attempt.iter().flat_map(|it| it.busy_node_ranks().map(|at| &it.shares[at]));
            let nodes = Vec::from_iter(busy.map(|share| share.node.clone()));
            // On one machine, the first node's mpirun starts the other nodes' ranks too.
            let of_mpi = state
                .tables()
                .jobs
                .find_active(id)
                .filter(|(job, _)| job.spec.launch == Launch::Mpi);
            let shares = of_mpi.iter().flat_map(|(_, attempt)| &attempt.shares);
            Ok((
                nodes,
                Vec::from_iter(shares.map(|share| (share.rank_range(), share.node.clone()))),
            ))
        });
        let ((nodes, homes), taken_at) = (nodes.await?, Some(self.clock.now().timestamp()));
        let ask = |node: &String| timeout(PATIENCE, self.ask_node(node.clone(), Topic::Stacks(id)));
        let (mut parts, mut problems) = (Vec::new(), Vec::new());
        for (answer, node) in join_all(nodes.iter().map(ask)).await.into_iter().zip(&nodes) {
            match answer {
                Ok(Ok(answer::Result::Stacks(mut own))) => {
                    let home = |rank| {
                        homes.iter().find(|it| it.0.contains(rank)).map_or(node, |it| &it.1).clone()
                    };
                    for StackGroup { ranks, nodes, .. } in &mut own.groups {
                        *nodes = ranks.iter().map(home).collect();
                    }
                    parts.extend(own.groups);
                }
                Ok(Err(status)) => problems.push(status.message().into()),
                _ => problems.push(format!("node {node} did not answer")),
            }
        }
        let groups = group_stacks(parts);
        Ok(Stacks { attempt: id.number, taken_at, groups, problems, is_past: false })
    }

    /// Never returns.
    pub async fn take_last_stacks(&self, mut wanted: mpsc::Receiver<AttemptId>) {
        while let Some(id) = wanted.recv().await {
            let services = self.clone();
            tokio::spawn(async move {
                let Stacks { groups, problems, .. } =
                    services.take_stacks(id).await.unwrap_or_default();
                let tell = move |state: &mut crate::state::State| {
                    reactor::on_stacks(&mut state.core, id, groups, problems)
                };
                services.engine.tell(tell).await;
            });
        }
        std::future::pending().await
    }
}
