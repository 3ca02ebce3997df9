//! Runs the command of `ranq node exec`. Its result goes back on a connection of its own, so that
//! no amount of output can hold up a heartbeat.

use crate::{
    node::Node,
    shell::{KillGroup, argv, exit_of},
};
use anyhow::{Context, Result, anyhow};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use ranq_proto::v1::{CommandQuestion, Exit, NodeRun, TunnelReply};
use std::{collections::VecDeque, process::Stdio, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Child,
    sync::{Semaphore, mpsc},
    time::{sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;

const MOST_COMMANDS: usize = 32;
static COMMANDS: Semaphore = Semaphore::const_new(MOST_COMMANDS);
/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
/// A daemon that the command has left behind may hold its pipes open for ever.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

/// Returns once the scheduler has the other end. Only then does the command start.
pub async fn serve(node: &Node, question: CommandQuestion) -> Result<()> {
    let slot = COMMANDS.try_acquire().ok().with_context(|| {
        format!("it runs {MOST_COMMANDS} commands of `ranq node exec` already; end some")
    })?;
    let (replies, outbound) = mpsc::channel(2);
    replies.try_send(TunnelReply { ticket: question.ticket.clone(), ..TunnelReply::default() })?;
    let mut scheduler = node.identity.connect().agents();
    let mut inputs = scheduler.serve_tunnel(ReceiverStream::new(outbound)).await?.into_inner();
    let (name, keeps_node_on) = (node.identity.name.clone(), node.transfers.subscribe());
    // The command itself may hold a secret.
    tracing::info!("running a command for {}", question.user);
    tokio::spawn(async move {
        let _held = (slot, keeps_node_on);
        let mut hung_up = async || while let Ok(Some(_)) = inputs.message().await {};
        let run = run(&name, question, hung_up()).await.into();
        let _ = replies.try_send(TunnelReply { run: Some(run), ..TunnelReply::default() });
        // Dropping `inputs` sooner would lose that reply.
        hung_up().await;
    });
    Ok(())
}

async fn run(node: &str, question: CommandQuestion, hung_up: impl Future<Output = ()>) -> NodeRun {
    let words = argv(&question.command.unwrap_or_default());
    let mut command = crate::tool::command(&words[0]);
    command.args(&words[1..]).env("RANQ_NODE", node).process_group(0);
    let mut child = match command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn() {
        Ok(child) => child,
        Err(error) => {
            return NodeRun {
                error: format!("cannot run {}: {error}", words[0]),
                ..NodeRun::default()
            };
        }
    };
    let (pipes, most) = ((child.stdout.take(), child.stderr.take()), question.most_output_bytes);
    let (mut stdout, mut stderr) = (Tail::default(), Tail::default());
    let ending = {
        let mut reading = std::pin::pin!(async {
            tokio::join!(stdout.fill(pipes.0, most), stderr.fill(pipes.1, most));
        });
        let mut ending = std::pin::pin!(wait(child, question.time_limit_ms, hung_up));
        tokio::select! {
            () = &mut reading => ending.await,
            ending = &mut ending => {
                let _ = timeout(LAST_OUTPUT, reading).await;
                ending
            }
        }
    };
    NodeRun {
        node: node.into(),
        error: ending.as_ref().err().map(ToString::to_string).unwrap_or_default(),
        exit: ending.ok(),
        stdout: stdout.bytes.into(),
        stderr: stderr.bytes.into(),
        stdout_cut_bytes: stdout.cut_bytes,
        stderr_cut_bytes: stderr.cut_bytes,
    }
}

/// What a command leaves running after an end of its own is left alone.
async fn wait(mut child: Child, limit_ms: u64, hung_up: impl Future<Output = ()>) -> Result<Exit> {
    let mut group = KillGroup(child.id().map(|pid| pid as i32));
    let why = tokio::select! {
        status = child.wait() => {
            group.0 = None;
            return Ok(exit_of(status?));
        }
        () = sleep(Duration::from_millis(limit_ms)) => {
            anyhow!("timed out at {}", ranq_spec::Duration::from_millis(limit_ms))
        }
        () = hung_up => anyhow!("its caller has gone"),
    };
    // The leader is not waited for, so its id cannot pass to another group meanwhile.
    group.0.map(|leader| killpg(Pid::from_raw(leader), Signal::SIGTERM));
    sleep(GRACE).await;
    Err(why)
}

/// The end of what has come through a pipe.
#[derive(Default)]
struct Tail {
    bytes: VecDeque<u8>,
    cut_bytes: u64,
}

impl Tail {
    async fn fill(&mut self, pipe: Option<impl AsyncRead + Unpin>, most: u32) {
        let (Some(mut pipe), mut chunk) = (pipe, vec![0; 64 << 10]) else { return };
        while let Ok(length @ 1..) = pipe.read(&mut chunk).await {
            self.bytes.extend(&chunk[..length]);
            let extra = self.bytes.len().saturating_sub(most as usize);
            self.bytes.drain(..extra);
            self.cut_bytes += extra as u64;
        }
    }
}
