//! `ranq node exec`: one command on many nodes, each of which calls back with its result.

use super::{Replies, Reply, Services, acts, produce, tunnels::HangUp};
use crate::core::{
    model::{Node, Refusal},
    reactor,
    tables::Tables,
};
use futures_util::{StreamExt, stream};
use ranq_proto::{
    v1::{CommandQuestion, NodeRun, RunOnNodesRequest, question::Topic},
    word,
};
use std::{collections::BTreeSet, time::Duration};
use tonic::{Request, Status};

const AT_ONCE: usize = 256;
const LONGEST_TIME_LIMIT_MS: u64 = 24 * 3_600_000;
/// It travels on the control stream.
const LONGEST_COMMAND: usize = 64 << 10;
/// For stdout, and for stderr. The caller holds all nodes' outputs, in order to fold them.
const OUTPUT_BYTES_OF_ALL: usize = 64 << 20;
const OUTPUT_BYTES_OF_ONE: usize = 1 << 20;
/// How long after the time limit a result may come.
const PATIENCE: Duration = Duration::from_secs(60);

impl Services {
    pub(super) async fn run_command(
        &self,
        request: Request<RunOnNodesRequest>,
    ) -> Reply<Replies<NodeRun>> {
        let plan = self.as_admin(request, |core, caller, request| {
            check(&request)?;
            let nodes = targets(core.tables(), &request.nodes)?;
            reactor::on_act(core, &caller, acts::node_command(&request));
            let question = CommandQuestion {
                ticket: String::new(),
                most_output_bytes: OUTPUT_BYTES_OF_ONE.min(OUTPUT_BYTES_OF_ALL / nodes.len())
                    as u32,
                command: request.command,
                time_limit_ms: request.time_limit_ms,
                user: caller.name,
            };
            Ok((nodes, question))
        });
        let ((nodes, question), services) = (plan.await?.into_inner(), self.clone());
        produce(|sink| async move {
            let runs = stream::iter(nodes).map(|target| services.run_on(target, &question));
            let mut runs = runs.buffer_unordered(AT_ONCE);
            while let Some(run) = runs.next().await {
                sink.send(run).await?;
            }
            Ok(())
        })
    }

    async fn run_on(&self, target: Target, question: &CommandQuestion) -> NodeRun {
        let node = target.name;
        let limit = Duration::from_millis(question.time_limit_ms) + PATIENCE;
        let result = match target.absence {
            Some(state) => Err(format!("not run: it is {state}")),
            None => tokio::time::timeout(limit, self.ask_to_run(&node, question))
                .await
                .unwrap_or(Err("its agent gave no result".into())),
        };
        NodeRun { node, ..result.unwrap_or_else(|error| NodeRun { error, ..NodeRun::default() }) }
    }

    /// No error names the node, so that those of several nodes fold together.
    async fn ask_to_run(&self, node: &str, question: &CommandQuestion) -> Result<NodeRun, String> {
        let topic = |ticket| Topic::Command(CommandQuestion { ticket, ..question.clone() }.into());
        let unnamed =
            |status: Status| match status.message().strip_prefix(&format!("node {node}: ")) {
                Some(refusal) => format!("not run: {refusal}"),
                None => "it went out of reach, and may have started the command".into(),
            };
        let (_to_node, (mut replies, line)) =
            self.tickets.tunnels.request_call(self, node, topic).await.map_err(unnamed)?;
        let _hang_up = HangUp(line);
        let run = replies.message().await.ok().flatten().and_then(|reply| reply.run);
        let run = run.ok_or("its agent stopped or went out of reach while the command ran")?;
        let most = question.most_output_bytes as usize;
        if run.stdout.len().max(run.stderr.len()) > most || run.error.len() > 2 * LONGEST_COMMAND {
            return Err("its agent sent more than it was asked for".into());
        }
        Ok(*run)
    }
}

struct Target {
    name: String,
    /// Its state, if it cannot be asked. Asking would switch on a node that is off.
    absence: Option<String>,
}

fn targets(t: &Tables, names: &[String]) -> Result<Vec<Target>, Refusal> {
    let target = |node: &Node| Target {
        name: node.name.clone(),
        absence: (!node.is_connected()).then(|| word(node.state())),
    };
    BTreeSet::from_iter(names).into_iter().map(|name| t.node(name).map(target)).collect()
}

fn check(request: &RunOnNodesRequest) -> Result<(), Refusal> {
    let bytes = request.command.as_ref().map_or(0, prost::Message::encoded_len);
    let why = if request.nodes.is_empty() {
        "name at least one node"
    } else if !(1..=LONGEST_COMMAND).contains(&bytes) {
        "give a command of up to 64 KiB"
    } else if !(1..=LONGEST_TIME_LIMIT_MS).contains(&request.time_limit_ms) {
        "give a time limit above zero, and of at most 24h"
    } else {
        return Ok(());
    };
    Err(Refusal::Invalid(why.into()))
}
