use super::{
    Replies, Reply, Services,
    credential::{Credential, open},
    disk_failed,
    gate::Line,
};
use crate::{
    core::{Job, SessionId},
    data::{Owner, log_dir},
    engine::{Engine, State},
    outputs,
};
use futures_util::StreamExt;
use ranq_proto::v1::{
    AppendLogsRequest, AppendLogsResponse, AttemptId, Blob, Errand, ErrandReply, FromAgent, Hello,
    JoinRequest, JoinResponse, Manifest, ToAgent, TunnelInput, TunnelReply, agents_server::Agents,
    from_agent::Body,
};
use std::{borrow::Cow, net::SocketAddr, sync::Arc};
use tokio::sync::oneshot;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

#[tonic::async_trait]
impl Agents for Services {
    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        let (credential, JoinRequest { name, signing_request_pem }) = open(request);
        let (pool, now) = self
            .engine
            .call(move |state| Ok((credential.joiner(state)?, state.core.now())))
            .await?;
        let (certificate_pem, key_hash) =
            self.authority.sign_node(&name, &pool, now, &signing_request_pem).map_err(|error| {
                Status::invalid_argument(format!("the signing request is unusable: {error}"))
            })?;
        self.engine.call(move |state| Ok(state.core.join(&name, pool, key_hash)?)).await?;
        Ok(Response::new(JoinResponse { certificate_pem }))
    }

    type AttendStream = Replies<ToAgent>;

    async fn attend(&self, request: Request<Streaming<FromAgent>>) -> Reply<Self::AttendStream> {
        let (credential, mut inbound) = open(request);
        let first = inbound.message().await?.and_then(|message| message.body);
        let engine = self.engine.clone();
        // In a task of its own: once a session is open, something must live to close it.
        let connect = tokio::spawn(async move {
            let connect = engine.call(move |state| {
                let node: Arc<str> = credential.node(state)?.into();
                let Some(Body::Hello(hello)) = first else {
                    return Err(Status::invalid_argument("the stream must open with Hello"));
                };
                check_hello(&hello).map_err(Status::invalid_argument)?;
                let session = state.connect(&node, *hello)?;
                Ok((node, session, state.links.open(session)))
            });
            let (node, session, link) = connect.await?;
            tokio::spawn(listen(engine, node, session, inbound, link.closed));
            Ok::<_, Status>(link.messages)
        });
        let messages = connect.await.map_err(std::io::Error::from)??;
        Ok(Response::new(Box::pin(ReceiverStream::new(messages).map(Ok))))
    }

    async fn append_logs(&self, request: Request<AppendLogsRequest>) -> Reply<AppendLogsResponse> {
        let (credential, AppendLogsRequest { id, appends, sync }) = open(request);
        let id = id.unwrap_or_default();
        let streams: Vec<_> =
            appends.iter().map(|append| append.stream.unwrap_or_default()).collect();
        let look = self.engine.call(move |state| {
            let (job, node_rank) = part_in(state, &credential, id)?;
            let attempt = job.attempt(id).filter(|attempt| attempt.outcome.is_none());
            let attempt =
                attempt.ok_or_else(|| Status::failed_precondition("the attempt has ended"))?;
            let ranks = attempt.shares[node_rank].rank_range();
            if !streams.iter().all(|stream| stream.belongs_to(node_rank as u32, &ranks)) {
                return Err(Status::permission_denied("that log is another node's"));
            }
            Ok((
                Owner::of(&job),
                log_dir(id, node_rank),
                state.core.settings().log_limit(&job, attempt),
            ))
        });
        let (owner, path, limit) = look.await?;
        let ends =
            self.data.logs.append(owner, path, appends, limit, sync).await.map_err(disk_failed)?;
        self.watchers.logs_grew(id.job);
        Ok(Response::new(AppendLogsResponse { ends }))
    }

    type RunErrandsStream = Replies<Errand>;

    async fn run_errands(
        &self,
        request: Request<Streaming<ErrandReply>>,
    ) -> Reply<Self::RunErrandsStream> {
        let (credential, mut replies) = open(request);
        self.engine.call(move |state| credential.node(state).map(drop)).await?;
        let ticket = replies.message().await?.unwrap_or_default().ticket;
        Ok(Response::new(Box::pin(self.tickets.errands.redeem(&ticket, replies)?.map(Ok))))
    }

    type ServeTunnelStream = Replies<TunnelInput>;

    async fn serve_tunnel(
        &self,
        request: Request<Streaming<TunnelReply>>,
    ) -> Reply<Self::ServeTunnelStream> {
        let line = Line::of(&request);
        let (credential, mut replies) = open(request);
        self.engine.call(move |state| credential.node(state).map(drop)).await?;
        let ticket = replies.message().await?.unwrap_or_default().ticket;
        Ok(Response::new(Box::pin(self.tickets.tunnels.redeem(&ticket, (replies, line))?.map(Ok))))
    }

    async fn get_earlier_outputs(&self, request: Request<AttemptId>) -> Reply<Blob> {
        let (credential, id) = open(request);
        let look = self.engine.call(move |state| {
            let (job, node_rank) = part_in(state, &credential, id)?;
            Ok((
                Owner::of(&job),
                state.task(&job, id.task)?.last_collected(id.number).cloned(),
                node_rank,
            ))
        });
        let (owner, earlier, node_rank) = look.await?;
        let files =
            outputs::for_retry(self.manifests(&owner.user, earlier.as_ref()).await?, node_rank);
        match self.data.write_manifest(&owner, &Manifest { files }).await.map_err(disk_failed) {
            // An agent that is setting an attempt up waits for this code, and fails it for others.
            Err(full) if full.code() == Code::ResourceExhausted => {
                Err(Status::unavailable(full.message()))
            }
            written => written.map(Response::new),
        }
    }
}

/// It is stored, and Prometheus is sent to its address.
fn check_hello(hello: &Hello) -> Result<(), String> {
    let words = [&hello.version, &hello.instance, &hello.boot_id, &hello.machine];
    if words.iter().any(|word| word.len() > 1000) {
        Err("a node's version and ids may have up to 1000 bytes each".into())
    } else if !hello.http_address.is_empty() && hello.http_address.parse::<SocketAddr>().is_err() {
        Err("a node's `http_address` must be IP:PORT".into())
    } else {
        ranq_spec::check_labels(&hello.labels)
    }
}

/// The job, and the calling node's place in that attempt of it.
fn part_in<'a>(
    state: &'a State,
    credential: &Credential,
    id: AttemptId,
) -> Result<(Cow<'a, Job>, usize), Status> {
    let node = credential.node(state)?;
    let job = state.job(id.job)?;
    let node_rank = state
        .task(&job, id.task)?
        .get_attempt(id.number)
        .ok()
        .and_then(|attempt| attempt.node_rank(node));
    match node_rank {
        Some(node_rank) => Ok((job, node_rank)),
        None => Err(Status::permission_denied(format!("node {node} has no part in attempt {id}"))),
    }
}

async fn listen(
    engine: Engine,
    node: Arc<str>,
    session: SessionId,
    mut inbound: Streaming<FromAgent>,
    mut closed: oneshot::Receiver<()>,
) {
    loop {
        let message = tokio::select! {
            message = inbound.message() => message,
            _ = &mut closed => break,
        };
        let Ok(Some(message)) = message else { break };
        let node = node.clone();
        let hear = move |state: &mut State| match message.body {
            Some(Body::Heartbeat(beat)) => state.core.heartbeat(&node, session, beat),
            Some(Body::Prep(status)) => state.core.prep_reported(&node, session, status),
            Some(Body::Status(status)) => state.core.status_reported(&node, session, *status),
            Some(Body::Report(report)) => state.core.reported(&node, session, *report),
            Some(Body::Sample(sample)) => state.core.sampled(&node, session, *sample),
            Some(Body::Answer(answer)) => state.links.answered(session, answer),
            // A newer agent may say things that this scheduler has no use for.
            Some(Body::Hello(_)) | None => {}
        };
        engine.tell(hear).await;
    }
    engine.tell(move |state| state.core.disconnect(&node, session, "its connection closed")).await;
}
