//! What a request came with: a bearer token, a node's certificate, or neither.

use crate::{
    authority::NodeIdentity,
    core::{
        model::{Caller, Job, JobId, TokenGrant, Via},
        policy::access,
        reactor,
    },
    state::{Found, State},
};
use hyper::{HeaderMap, header::AUTHORIZATION};
use ranq_proto::{Token, v1::AttemptId};
use std::{fmt, sync::Arc};
use tonic::{Request, Status};

const TOKEN_WANTED: &str = "this call needs the header `authorization: Bearer TOKEN`";
/// All that a job's token may call. One that ends with `/` is a whole service.
const OPEN_TO_JOBS: [&str; 6] = [
    "/ranq.v1.Jobs/",
    "/ranq.v1.Blobs/",
    "/ranq.v1.Cluster/GetCaller",
    "/ranq.v1.Cluster/ListNodes",
    "/ranq.v1.Cluster/ListPools",
    "/ranq.v1.Storage/ListStorage",
];

/// Never two at once, so that the one which a service trusts is the one that the gate watches.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub enum Credential {
    #[default]
    Absent,
    Token {
        secret_hash: String,
    },
    /// It stands for the job's user, but never for an admin.
    JobToken {
        attempt: AttemptId,
        secret_hash: String,
    },
    Node(Arc<NodeIdentity>),
}

/// Whose allowance a call comes out of.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Holder {
    User(String),
    Node(String),
    /// Of this pool.
    Joiner(String),
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(name) => write!(f, "user {name}"),
            Self::Node(name) => write!(f, "node {name}"),
            Self::Joiner(pool) => write!(f, "the join token of pool {pool}"),
        }
    }
}

/// Splits a request into who sent it and what it says.
pub fn open<T>(mut request: Request<T>) -> (Credential, T) {
    (request.extensions_mut().remove().unwrap_or_default(), request.into_inner())
}

impl Credential {
    /// With a token comes the fingerprint of the CA that its holder trusts.
    pub fn of(
        node: Option<Arc<NodeIdentity>>,
        headers: &HeaderMap,
    ) -> Result<(Self, Option<String>), Status> {
        let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        match (node, header.and_then(|header| header.split_once(' '))) {
            (Some(node), _) => Ok((Self::Node(node), None)),
            (None, Some((scheme, token))) if scheme.eq_ignore_ascii_case("bearer") => {
                let token = token.parse::<Token>();
                let token = token.map_err(|error| Status::unauthenticated(error.to_string()))?;
                let credential = match (token.attempt(), Token::hash_secret(&token.secret)) {
                    (Some(attempt), secret_hash) => Self::JobToken { attempt, secret_hash },
                    (None, secret_hash) => Self::Token { secret_hash },
                };
                Ok((credential, Some(token.ca_fingerprint)))
            }
            _ => Err(Status::unauthenticated(format!("{TOKEN_WANTED}, or a node's certificate"))),
        }
    }

    /// Refuses the methods that are closed to its kind.
    pub fn check_method(&self, path: &str) -> Result<(), Status> {
        let is_it = |open: &&str| *open == path || (open.ends_with('/') && path.starts_with(open));
        if !self.is_job() || OPEN_TO_JOBS.iter().any(is_it) {
            return Ok(());
        }
        Err(Status::permission_denied(
            "a job's token is only for submitting, listing and changing jobs; use your own login",
        ))
    }

    pub fn is_job(&self) -> bool {
        matches!(self, Self::JobToken { .. })
    }

    /// The job whose token it is, if it is a job's.
    pub fn calling_job<'a>(&self, state: &'a State) -> Result<Option<&'a Job>, Status> {
        let Self::JobToken { attempt, secret_hash } = self else { return Ok(None) };
        Ok(Some(access::authenticate_job(state.tables(), *attempt, secret_hash)?))
    }

    /// The reverse of `open`, for one service to call another in its caller's name.
    pub fn sign<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.extensions_mut().insert(self.clone());
        request
    }

    pub fn holder(&self, state: &State) -> Result<Holder, Status> {
        if let Self::Node(_) = self {
            return Ok(Holder::Node(self.node(state)?.to_owned()));
        } else if self.is_job() {
            return Ok(Holder::User(self.user(state)?.name));
        }
        Ok(match access::grant(state.tables(), self.secret_hash()?)?.clone() {
            TokenGrant::Login { user } => Holder::User(user),
            TokenGrant::Join { pool } => Holder::Joiner(pool),
        })
    }

    pub fn secret_hash(&self) -> Result<&str, Status> {
        match self {
            Self::Token { secret_hash } => Ok(secret_hash),
            _ => Err(Status::unauthenticated(TOKEN_WANTED)),
        }
    }

    pub fn is_node(&self) -> bool {
        matches!(self, Self::Node(_))
    }

    pub fn user(&self, state: &State) -> Result<Caller, Status> {
        if let Some(job) = self.calling_job(state)? {
            return Ok(Caller {
                admin: false,
                via: Via::Job(job.id),
                ..state.tables().caller(&job.user)?
            });
        }
        Ok(access::authenticate_user(state.tables(), self.secret_hash()?)?)
    }

    /// The pool that its join token is for.
    pub fn joiner(&self, state: &State) -> Result<String, Status> {
        Ok(access::authenticate_joiner(state.tables(), self.secret_hash()?)?)
    }

    /// See `reactor::on_unknown_node`.
    pub fn readmit(&self, state: &mut State) {
        if let Self::Node(node) = self {
            reactor::on_unknown_node(
                &mut state.core,
                &node.name,
                &node.pool,
                &node.key_hash,
                node.joined_at,
            );
        }
    }

    pub fn identity(&self) -> Result<&NodeIdentity, Status> {
        let Self::Node(node) = self else {
            return Err(Status::unauthenticated("this call needs a node's certificate"));
        };
        Ok(node)
    }

    pub fn node(&self, state: &State) -> Result<&str, Status> {
        let node = self.identity()?;
        access::authenticate_node(state.tables(), &node.name, &node.key_hash)?;
        Ok(&node.name)
    }

    /// The node's name on the gate's word, which may be a second old.
    pub fn node_at_gate(&self) -> Result<&str, Status> {
        Ok(&self.identity()?.name)
    }

    /// The job, if the calling user may see it. It can miss, as `State::job` does.
    pub fn job<'a>(&self, state: &'a State, id: JobId) -> Result<Found<'a, Job>, Status> {
        let caller = self.user(state)?;
        let job = state.job(id)?;
        caller.require_access(id, &job.user)?;
        Ok(job)
    }
}
