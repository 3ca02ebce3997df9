//! Has a node work on a folder of storage. The scheduler mounts nothing, and only relays.

use super::{Services, credential::Credential};
use crate::{
    core::{
        model::{Act, JobId},
        policy::{access, admission, storage},
        reactor,
    },
    state::State,
};
use ranq_proto::v1::{
    Errand, ErrandReply, EventKind, Place, StorageQuestion, errand::Work, question::Topic,
};
use ranq_spec::StoragePath;
use tokio::sync::mpsc;
use tonic::{Status, Streaming};

pub struct Relay {
    node: String,
    sender: mpsc::Sender<Errand>,
    replies: Streaming<ErrandReply>,
    is_answered: bool,
}

impl Relay {
    pub async fn send(&mut self, work: Work) -> Result<(), Status> {
        self.is_answered = false;
        tokio::select! {
            biased;
            Ok(()) = self.sender.send(Errand { work: Some(work) }) => Ok(()),
            // A node that takes no more has said why.
            reply = self.replies.message() => self.judge(reply).and(Err(self.broke_off())),
        }
    }

    /// `None` after the request's last reply.
    pub async fn reply(&mut self) -> Result<Option<ErrandReply>, Status> {
        if self.is_answered {
            return Ok(None);
        }
        let reply = self.replies.message().await;
        let reply = self.judge(reply)?;
        self.is_answered = reply.is_last;
        Ok(Some(reply))
    }

    fn judge(&self, reply: Result<Option<ErrandReply>, Status>) -> Result<ErrandReply, Status> {
        match reply.ok().flatten().ok_or_else(|| self.broke_off())? {
            reply if reply.is_missing => Err(Status::not_found(reply.error)),
            reply if reply.error.is_empty() => Ok(reply),
            reply => {
                Err(Status::failed_precondition(format!("node {}: {}", self.node, reply.error)))
            }
        }
    }

    fn broke_off(&self) -> Status {
        Status::unavailable(format!("node {} broke the transfer off", self.node))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

impl Services {
    pub(super) async fn relay(
        &self,
        credential: Credential,
        place: Option<Place>,
        access: Access,
    ) -> Result<Relay, Status> {
        let place = place.unwrap_or_default();
        let plan = move |state: &mut State| plan(state, &credential, &place, access);
        let (question, nodes) = self.engine.ask(plan).await?;
        let mut first_failure = None;
        for node in nodes {
            let topic =
                |ticket| Topic::Storage(Box::new(StorageQuestion { ticket, ..question.clone() }));
            match self.tickets.errands.request_call(self, &node, topic).await {
                Err(status) => drop(first_failure.get_or_insert(status)),
                Ok((sender, replies)) => {
                    return Ok(Relay { node, sender, replies, is_answered: false });
                }
            }
        }
        Err(first_failure.unwrap_or_else(|| Status::internal("no node was asked")))
    }
}

/// The question, with no ticket yet, and the nodes to put it to.
fn plan(
    state: &mut State,
    credential: &Credential,
    place: &Place,
    access: Access,
) -> Result<(StorageQuestion, Vec<String>), Status> {
    let (t, caller) = (state.tables(), credential.user(state)?);
    let (folder, account, known_good) = if place.job == 0 {
        let folder: StoragePath = place.path.parse().map_err(Status::invalid_argument)?;
        (folder, t.user(&caller.name)?.account.clone(), Vec::new())
    } else {
        let job = credential.job(state, JobId(place.job))?;
        let folder =
            job.output_folder(place.task).filter(|_| access == Access::Read).ok_or_else(|| {
                Status::invalid_argument(
                    "only a job with `output_to` is a place, and only for reading",
                )
            })?;
        let task = state.task(&job, place.task)?;
        let shares = task.attempts.last().into_iter().flat_map(|last| &last.shares);
        (
            folder,
            access::reader_of_outputs(t, &job, &caller)?,
            shares.map(|share| share.node.clone()).collect(),
        )
    };
    let mount = match access {
        Access::Read => storage::mount(t, &folder, &caller)?,
        Access::Write => storage::writable_mount(t, &folder, &caller)?,
    };
    // Someone who is taken off a pool can still fetch what their jobs wrote.
    let user = (place.job == 0).then_some(&*caller.name);
    let nodes = storage::gateways(t, &folder.storage, &place.pool, user, &known_good)?;
    if nodes.is_empty() {
        let is_closed = |pool: &String| user.is_some_and(|user| !admission::admits(t, pool, user));
        let why = if place.pool.is_empty() && t.pools.keys().any(is_closed) {
            "only the pools that you may use count, and `ranq pools` shows those"
        } else {
            "`ranq nodes` says why"
        };
        let advice = reactor::on_transfer_wanted(&mut state.core, None, &place.pool, user)
            .map_or(why.into(), |node| {
                format!("{node} is being switched on, so try again when it is ready")
            });
        return Err(Status::failed_precondition(format!(
            "files on storage {} pass through a node, and none is up; {advice}",
            folder.storage
        )));
    }
    if access == Access::Write {
        let act = Act::new(EventKind::StorageWritten, format!("wrote to {folder}"));
        reactor::on_repeated_act(&mut state.core, &caller, act.for_user(&caller.name));
    }
    Ok((
        StorageQuestion {
            ticket: String::new(),
            mount: Some(mount),
            account: Some(account),
            follows_no_link: place.job != 0,
        },
        nodes,
    ))
}
