//! What a request came with: a bearer token, a node's certificate, or neither.

use crate::{
    authority::NodeIdentity,
    core::{Caller, Job, JobId},
    engine::State,
    store::TaskKind,
};
use ranq_proto::Token;
use std::{borrow::Cow, sync::Arc};
use tonic::{Request, Status};

#[derive(Clone)]
pub struct Credential {
    secret_hash: Result<String, String>,
    node: Option<Arc<NodeIdentity>>,
}

/// Splits a request into who sent it and what it says.
pub fn open<T>(request: Request<T>) -> (Credential, T) {
    let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
    let secret_hash = match header.and_then(|header| header.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token
            .parse::<Token>()
            .map(|token| Token::hash_secret(&token.secret))
            .map_err(|error| error.to_string()),
        _ => Err("this call needs the header `authorization: Bearer TOKEN`".to_owned()),
    };
    let node = request.peer_certs().and_then(|chain| NodeIdentity::of(chain.first()?));
    (Credential { secret_hash, node: node.map(Arc::new) }, request.into_inner())
}

impl Credential {
    fn secret_hash(&self) -> Result<&str, Status> {
        self.secret_hash.as_deref().map_err(Status::unauthenticated)
    }

    pub fn user(&self, state: &State) -> Result<Caller, Status> {
        Ok(state.core.authenticate_user(self.secret_hash()?)?)
    }

    /// The pool that its join token is for.
    pub fn joiner(&self, state: &State) -> Result<String, Status> {
        Ok(state.core.authenticate_joiner(self.secret_hash()?)?)
    }

    /// See `Core::readmit`.
    pub fn readmit(&self, state: &mut State) {
        if let Some(node) = &self.node {
            state.core.readmit(&node.name, &node.pool, &node.key_hash, node.joined_at);
        }
    }

    pub fn node(&self, state: &State) -> Result<&str, Status> {
        let node = self
            .node
            .as_ref()
            .ok_or_else(|| Status::unauthenticated("this call needs a node's certificate"))?;
        state.core.authenticate_node(&node.name, &node.key_hash)?;
        Ok(&node.name)
    }

    /// The job, if the calling user may see it.
    pub fn job<'a>(&self, state: &'a State, id: JobId) -> Result<Cow<'a, Job>, Status> {
        let caller = self.user(state)?;
        let job = state.job(id)?;
        caller.require_access(&job)?;
        Ok(job)
    }

    /// The user whose blobs the caller may reach by naming this job, and the job's key for claims.
    pub fn blob_owner(
        &self,
        state: &State,
        job: JobId,
    ) -> Result<(String, Option<String>), Status> {
        let owner = |job: Cow<'_, Job>| (job.user.clone(), Some(job.claim_key()));
        if self.node.is_none() {
            return Ok(if job == 0 {
                (self.user(state)?.name, None)
            } else {
                owner(self.job(state, job)?)
            });
        }
        let node = self.node(state)?;
        let job = state.job(job)?;
        let has_left_files = || {
            let tasks =
                state.store.tasks(job.id, TaskKind::WithLeftFiles, 0, u32::MAX).unwrap_or_default();
            tasks
                .iter()
                .flat_map(|task| &task.attempts)
                .any(|attempt| attempt.node_rank(node).is_some())
        };
        if !job.ran_on(node) && !has_left_files() {
            return Err(Status::permission_denied(format!(
                "node {node} has no part in job {}",
                job.id
            )));
        }
        Ok(owner(job))
    }
}
