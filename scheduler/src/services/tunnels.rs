//! Relays between a user and a running job: `exec`, `attach` and `forward`.

use super::{
    Replies, Reply, Services, Sink,
    credential::{Credential, open},
    gate::Line,
    produce,
};
use crate::{
    core::{
        model::{Act, Caller, JobId},
        reactor,
    },
    state::State,
};
use ranq_proto::v1::{
    AttemptId, EndOfInput, EventKind, Goal, TunnelInput, TunnelOutput, TunnelQuestion, TunnelReply,
    TunnelTarget, question::Topic, tunnel_input::Body, tunnel_target::To, tunnels_server::Tunnels,
};
use tokio::sync::mpsc;
use tonic::{Request, Status, Streaming};

/// Of each message from the user.
pub const MOST_INPUT_BYTES: usize = (1 << 20) + 1024;

/// Closes the node's connection, which is the tunnel's own. The end of a stream would wait behind
/// whatever input the command has not read.
pub(super) struct HangUp(pub Line);

impl Drop for HangUp {
    fn drop(&mut self) {
        self.0.close();
    }
}

#[tonic::async_trait]
impl Tunnels for Services {
    type OpenTunnelStream = Replies<TunnelOutput>;

    async fn open_tunnel(
        &self,
        request: Request<Streaming<TunnelInput>>,
    ) -> Reply<Self::OpenTunnelStream> {
        let (credential, mut inputs) = open(request);
        let first = inputs.message().await?.and_then(|input| input.body);
        let find = self.engine.ask(move |state| {
            let by = credential.user(state)?;
            let Some(Body::Target(target)) = &first else {
                return Err(Status::invalid_argument("the stream must open with `target`"));
            };
            let (attempt, node) = locate(state, &credential, target)?;
            audit(state, &by, target, &node)?;
            Ok(((attempt, node), target.clone()))
        });
        let ((attempt, node), target) = find.await?;
        let question = |ticket| {
            let (attempt, target) = (Some(attempt), Some(target));
            Topic::Tunnel(TunnelQuestion { ticket, attempt, target }.into())
        };
        let (to_node, (replies, line)) =
            self.tickets.tunnels.request_call(self, &node, question).await?;
        let hang_up = HangUp(line);
        produce(|sink| async move {
            let _hang_up = hang_up;
            tokio::select! {
                passed = pass_replies(&node, replies, sink) => passed,
                Err(status) = pass_inputs(inputs, &to_node) => Err(status),
            }
        })
    }
}

/// The running attempt, and the node that has the target's rank.
fn locate(
    state: &State,
    credential: &Credential,
    target: &TunnelTarget,
) -> Result<(AttemptId, String), Status> {
    let (job, id) = (credential.job(state, JobId(target.job))?, target.job);
    let refuse = |why: String| Err(Status::invalid_argument(why));
    match &target.to {
        None => return refuse("the target needs a `command`, a `port` or `console`".into()),
        Some(To::Port(port @ (0 | 65536..))) => {
            return refuse(format!("{port} is no port; give one from 1 to 65535"));
        }
        Some(To::Console(_)) if !job.spec.interactive => {
            return refuse(format!(
                "job {id} is not interactive; `ranq exec {id}` opens a shell in it"
            ));
        }
        Some(To::Console(_)) if target.rank > 0 => return refuse("the console is rank 0's".into()),
        Some(_) => {}
    }
    let task = state.task(&job, target.task)?;
    let (subject, arguments) = job.names_of_task(task.index);
    let running = task.running_attempt().filter(|it| it.goal() < Some(Goal::Finish));
    let Some(attempt) = running else {
        let is_to_come = task.outcome.is_none() && task.running_attempt().is_none();
        return Err(Status::failed_precondition(match is_to_come {
            true => format!("{subject} is not running yet; `ranq why {id}` says why"),
            false => format!(
                "{subject} has ended; `ranq logs {arguments}` and `ranq get {arguments}` have what it left"
            ),
        }));
    };
    let Some(share) = attempt.shares.iter().find(|it| it.rank_range().contains(&target.rank))
    else {
        let last = attempt.shares.last().map_or(0, |it| it.rank_range().end.saturating_sub(1));
        let rank = target.rank;
        return Err(Status::not_found(format!("job {id} has no rank {rank}; its last is {last}")));
    };
    Ok((attempt.id, share.node.clone()))
}

fn audit(state: &mut State, by: &Caller, target: &TunnelTarget, node: &str) -> Result<(), Status> {
    let what = match &target.to {
        Some(To::Command(command)) => format!("ran {} on {node} in", Act::program(command)),
        Some(To::Port(port)) => format!("forwarded port {port} of {node} from"),
        Some(To::Console(_)) | None => "attached to".into(),
    };
    let act = Act::new(EventKind::JobEntered, what).on_node(node);
    let act = act.on_job(&*state.job(JobId(target.job))?, Some(target.task));
    match target.to {
        Some(To::Port(_)) => reactor::on_repeated_act(&mut state.core, by, act),
        _ => reactor::on_act(&mut state.core, by, act),
    }
    Ok(())
}

/// The node's stream stays open afterwards, since its end means that the user has gone.
async fn pass_inputs(
    mut inputs: Streaming<TunnelInput>,
    to_node: &mpsc::Sender<TunnelInput>,
) -> Result<(), Status> {
    while let Some(input) = inputs.message().await? {
        let _ = to_node.send(input).await;
    }
    let _ = to_node.send(Body::End(EndOfInput {}).into()).await;
    Ok(())
}

async fn pass_replies(
    node: &str,
    mut replies: Streaming<TunnelReply>,
    sink: Sink<TunnelOutput>,
) -> Result<(), Status> {
    while let Ok(Some(reply)) = replies.message().await {
        if let Some(output) = reply.output {
            sink.send(output).await?;
        }
        if !reply.error.is_empty() {
            return Err(Status::failed_precondition(reply.error));
        } else if reply.is_last {
            return Ok(());
        }
    }
    Err(Status::unavailable(format!("node {node} broke the connection off")))
}
