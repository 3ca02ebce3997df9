use super::{
    Replies, Reply, Services,
    credential::{Credential, open},
    disk_failed,
    gate::Line,
};
use crate::{
    core::{
        model::{Job, Refusal, Saved, SessionId, Task},
        policy::resume,
        reactor, view,
    },
    data::{Owner, log_dir, outputs},
    engine::Engine,
    history,
    state::State,
};
use futures_util::StreamExt;
use ranq_proto::v1::{
    AppendLogsRequest, AppendLogsResponse, AttemptId, Blob, Errand, ErrandReply, FromAgent,
    GetRosterRequest, Hello, JoinRequest, JoinResponse, Manifest, Phase, Roster, ToAgent,
    TunnelInput, TunnelReply, agents_server::Agents, from_agent::Body,
};
use std::{net::SocketAddr, sync::Arc};
use tokio::sync::oneshot;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

#[tonic::async_trait]
impl Agents for Services {
    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        let (credential, JoinRequest { name, signing_request_pem }) = open(request);
        let joiner = credential.clone();
        let (pool, now) =
            self.engine.call(move |state| Ok((joiner.joiner(state)?, state.tables().now))).await?;
        let (certificate_pem, key_hash) = self.sign(&name, &pool, now, &signing_request_pem)?;
        let join = self.engine.call(move |state| {
            reactor::on_join(&mut state.core, &name, &pool, &key_hash)?;
            reactor::on_certified(&mut state.core, &name, Some(credential.secret_hash()?));
            Ok(())
        });
        join.await?;
        Ok(Response::new(JoinResponse { certificate_pem }))
    }

    async fn renew_certificate(&self, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        let (credential, request) = open(request);
        let certificate_pem = self.renew(credential, &request.signing_request_pem).await?;
        Ok(Response::new(JoinResponse { certificate_pem }))
    }

    type AttendStream = Replies<ToAgent>;

    async fn attend(&self, request: Request<Streaming<FromAgent>>) -> Reply<Self::AttendStream> {
        let (credential, mut inbound) = open(request);
        let first = inbound.message().await?.and_then(|message| message.body);
        let engine = self.engine.clone();
        // In a task of its own: once a session is open, something must live to close it.
        let opened = tokio::spawn(async move {
            let opening = engine.ask(move |state| {
                let node: Arc<str> = credential.node(state)?.into();
                let Some(Body::Hello(hello)) = &first else {
                    return Err(Status::invalid_argument("the stream must open with Hello"));
                };
                check_hello(hello).map_err(Status::invalid_argument)?;
                let session = connect(state, &node, (**hello).clone())?;
                reactor::on_key_shown(&mut state.core, &node, &credential.identity()?.key_hash)
                    .map_err(Refusal::from)?;
                Ok((node, session, state.links.open(session)))
            });
            let (node, session, link) = opening.await?;
            tokio::spawn(listen(engine, node, session, inbound, link.closed));
            Ok::<_, Status>(link.messages)
        });
        let messages = opened.await.map_err(std::io::Error::from)??;
        Ok(Response::new(Box::pin(ReceiverStream::new(messages).map(|message| Ok(*message)))))
    }

    /// It does not wait for the engine, so that no flood of logs can delay a lease.
    async fn append_logs(&self, request: Request<AppendLogsRequest>) -> Reply<AppendLogsResponse> {
        let (credential, AppendLogsRequest { id, appends, sync }) = open(request);
        let id = id.unwrap_or_default();
        let (job, task, node_rank) = self.part_in(&credential, id).await?;
        let attempt = task.active_attempt().filter(|attempt| attempt.id == id);
        let attempt =
            attempt.ok_or_else(|| Status::failed_precondition("the attempt has ended"))?;
        let ranks = attempt.shares[node_rank].rank_range();
        if !appends
            .iter()
            .all(|it| it.stream.unwrap_or_default().belongs_to(node_rank as u32, &ranks))
        {
            return Err(Status::permission_denied("that log is another node's"));
        }
        let (owner, path, limit) =
            (Owner::of(&job), log_dir(id, node_rank), self.settings.log_limit(&job, attempt));
        let ends =
            self.data.logs.append(owner, path, appends, limit, sync).await.map_err(disk_failed)?;
        self.watchers.logs_grew(job.id);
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

    async fn get_job_inputs(&self, request: Request<AttemptId>) -> Reply<Blob> {
        let (credential, id) = open(request);
        self.job_inputs(credential, id).await.map(Response::new)
    }

    /// It does not wait for the engine, since every node of a gang may ask.
    async fn get_roster(&self, request: Request<GetRosterRequest>) -> Reply<Roster> {
        let (credential, GetRosterRequest { id, wants_peers }) = open(request);
        let id = id.unwrap_or_default();
        let (job, task, _) = self.part_in(&credential, id).await?;
        let attempt = task.attempt(id.number)?;
        Ok(Response::new(match wants_peers {
            true => Roster { gang: None, peers: attempt.peers(job.spec.launch) },
            false => Roster {
                gang: Some(view::assignment::gang(&job.spec, &attempt.shares)),
                ..Roster::default()
            },
        }))
    }

    async fn get_earlier_outputs(&self, request: Request<AttemptId>) -> Reply<Blob> {
        let (credential, id) = open(request);
        // A node that prefetches asks for the attempt after the one that runs.
        let look = self.engine.call(move |state| {
            let (node, jobs) = (credential.node(state)?, &state.tables().jobs);
            let before = AttemptId { number: id.number.saturating_sub(1), ..id };
            let active = jobs.find_active(id).or_else(|| jobs.find_active(before));
            let Some((job, attempt, node_rank)) =
                active.and_then(|(job, it)| Some((job, it, it.node_rank_in_retry(node)?)))
            else {
                return Err(Status::permission_denied(format!(
                    "node {node} has no part in attempt {id}"
                )));
            };
            let task = job.task(id.task).cloned().unwrap_or_default();
            Ok((resume::of(state.tables(), job, attempt), Owner::of(job), task, node_rank))
        });
        let (restoring, owner, task, node_rank) = look.await?;
        let start = async |task: &Task| {
            self.manifests(
                &owner.user,
                task.start_of(id.number).map(Saved::parts).unwrap_or_default(),
            )
            .await
        };
        let nodes = match start(&task).await {
            // A backup without files may name a save point that has been replaced and freed since.
            Err(status) if status.code() == tonic::Code::NotFound && task.save_point.is_some() => {
                tracing::warn!("attempt {id} starts without its save point, whose files are gone");
                start(&Task { save_point: None, ..task }).await?
            }
            nodes => nodes?,
        };
        let limit = self.settings.work_limit_bytes;
        let choose = move || outputs::for_retry(nodes, node_rank, restoring, limit);
        let files = tokio::task::spawn_blocking(choose).await.map_err(std::io::Error::from)?;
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

/// A restored scheduler takes an attempt for an orphan only if it has no record of its end.
fn connect(state: &mut State, node: &str, mut hello: Hello) -> Result<SessionId, Status> {
    if reactor::is_unheard_since_restore(state.tables(), node) {
        let has_ended = |id: AttemptId| {
            let (job, number) = (state.job(id.into())?, id.number);
            Ok::<_, Status>(state.task(&job, id.task)?.attempt(number)?.has_ended())
        };
        hello.attempts.retain(|&id| !has_ended(id).unwrap_or(false));
        state.check_nothing_missed()?;
    }
    Ok(reactor::on_connect(&mut state.core, node, hello)?)
}

impl Services {
    /// The attempt's job and task, and the calling node's rank in it.
    async fn part_in(
        &self,
        credential: &Credential,
        id: AttemptId,
    ) -> Result<(Arc<Job>, Arc<Task>, usize), Status> {
        let (node, job) = (credential.node_at_gate()?, self.history.job(id.into()).await?);
        let task = history::or_unstarted(self.history.find_task(id.into()).await?, &job, id.task)?;
        let attempt = task.attempt(id.number).ok();
        let found = attempt.and_then(|it| it.node_rank(node).map(|at| (at, &it.shares[at])));
        // A node that is removed or replaced loses its open shares in the same commit. So only
        // without one can the gate's word be out of date.
        if found.is_none_or(|(_, share)| share.has_reached(Phase::Done)) {
            let caller = credential.clone();
            self.engine.call(move |state| caller.node(state).map(drop)).await?;
        }
        match found.map(|(node_rank, _)| node_rank) {
            Some(node_rank) => Ok((job, task, node_rank)),
            None => {
                Err(Status::permission_denied(format!("node {node} has no part in attempt {id}")))
            }
        }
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
            Some(Body::Heartbeat(beat)) => {
                reactor::on_heartbeat(&mut state.core, &node, session, beat)
            }
            Some(Body::Prep(status)) => {
                reactor::on_prep_status(&mut state.core, &node, session, status)
            }
            Some(Body::Status(status)) => {
                reactor::on_status(&mut state.core, &node, session, *status)
            }
            Some(Body::Report(report)) => {
                reactor::on_report(&mut state.core, &node, session, *report)
            }
            Some(Body::Sample(sample)) => {
                reactor::on_sample(&mut state.core, &node, session, *sample)
            }
            Some(Body::Unsaved(id)) => reactor::on_unsaved(&mut state.core, &node, session, id),
            Some(Body::GivenBack(id)) => {
                reactor::on_given_back(&mut state.core, &node, session, id)
            }
            Some(Body::RebootFailure(how)) => {
                reactor::on_reboot_failed(&mut state.core, &node, session, &how)
            }
            Some(Body::Answer(answer)) => state.links.answered(session, answer),
            // A newer agent may say things that this scheduler has no use for.
            Some(Body::Hello(_)) | None => {}
        };
        engine.tell(hear).await;
    }
    engine
        .tell(move |state| {
            reactor::on_disconnect(&mut state.core, &node, session, "its connection closed")
        })
        .await;
}
