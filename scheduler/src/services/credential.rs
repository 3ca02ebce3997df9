//! What a request came with: a bearer token, a node's certificate, or neither.

use crate::{
    authority::NodeIdentity,
    core::{
        model::{Caller, Job, JobId, TokenGrant},
        policy::access,
        reactor,
    },
    state::{Found, State},
};
use hyper::{HeaderMap, header::AUTHORIZATION};
use ranq_proto::Token;
use std::{fmt, sync::Arc};
use tonic::{Request, Status};

const TOKEN_WANTED: &str = "this call needs the header `authorization: Bearer TOKEN`";

/// Never two at once, so that the one which a service trusts is the one that the gate watches.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub enum Credential {
    #[default]
    Absent,
    Token {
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
    pub fn of(node: Option<Arc<NodeIdentity>>, headers: &HeaderMap) -> Result<Self, Status> {
        let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        match (node, header.and_then(|header| header.split_once(' '))) {
            (Some(node), _) => Ok(Self::Node(node)),
            (None, Some((scheme, token))) if scheme.eq_ignore_ascii_case("bearer") => token
                .parse::<Token>()
                .map(|token| Self::Token { secret_hash: Token::hash_secret(&token.secret) })
                .map_err(|error| Status::unauthenticated(error.to_string())),
            _ => Err(Status::unauthenticated(format!("{TOKEN_WANTED}, or a node's certificate"))),
        }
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
        }
        Ok(match access::grant(state.tables(), self.secret_hash()?)?.clone() {
            TokenGrant::Login { user } => Holder::User(user),
            TokenGrant::Join { pool } => Holder::Joiner(pool),
        })
    }

    fn secret_hash(&self) -> Result<&str, Status> {
        match self {
            Self::Token { secret_hash } => Ok(secret_hash),
            _ => Err(Status::unauthenticated(TOKEN_WANTED)),
        }
    }

    pub fn is_node(&self) -> bool {
        matches!(self, Self::Node(_))
    }

    pub fn user(&self, state: &State) -> Result<Caller, Status> {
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

    fn identity(&self) -> Result<&NodeIdentity, Status> {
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
