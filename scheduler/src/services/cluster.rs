use super::{Replies, Reply, Services, credential::open, list};
use crate::{
    core::{Caller, Core, JobId, Node, Refusal, TokenGrant},
    engine::{State, store_failed},
    store::JobFilter,
};
use ranq_proto::{
    Token, TokenKind, random_hex,
    v1::{self, answer, cluster_server::Cluster, create_token_request::Grant, question::Topic},
};
use ranq_spec::{DEFAULT_POOL, Document};
use tonic::{Request, Response, Status};

const LONGEST_SECRET: usize = 64 << 10;

impl Services {
    pub(super) async fn as_user<T: Send + 'static, R: Send + 'static>(
        &self,
        request: Request<T>,
        work: impl FnOnce(&mut Core, Caller, T) -> Result<R, Refusal> + Send + 'static,
    ) -> Reply<R> {
        let (credential, request) = open(request);
        let call = self.engine.call(move |state| {
            let caller = credential.user(state)?;
            Ok(work(&mut state.core, caller, request)?)
        });
        call.await.map(Response::new)
    }

    pub(super) async fn as_admin<T: Send + 'static, R: Send + 'static>(
        &self,
        request: Request<T>,
        work: impl FnOnce(&mut Core, Caller, T) -> Result<R, Refusal> + Send + 'static,
    ) -> Reply<R> {
        self.as_user(request, |core, caller, request| {
            caller.require_admin().and_then(|()| work(core, caller, request))
        })
        .await
    }

    /// `prepare` says what the new token is for, and for how long.
    async fn mint<T: Send + 'static>(
        &self,
        request: Request<T>,
        prepare: impl FnOnce(&mut State, T) -> Result<(TokenGrant, Option<u64>), Status>
        + Send
        + 'static,
    ) -> Reply<v1::NewToken> {
        let (secret, services) = (random_hex(Token::SECRET_BYTES)?, self.clone());
        let (credential, request) = open(request);
        let mint = self.engine.call(move |state| {
            credential.user(state)?.require_admin()?;
            let (grant, ttl_ms) = prepare(state, request)?;
            let kind = if matches!(grant, TokenGrant::Join { .. }) {
                TokenKind::Join
            } else {
                TokenKind::Login
            };
            let id = state.core.add_token(Token::hash_secret(&secret), grant, ttl_ms)?;
            Ok(v1::NewToken { id, token: services.token(kind, secret).to_string() })
        });
        mint.await.map(Response::new)
    }
}

/// Jobs belong to a name, so a newcomer would get those of a removed user who had it.
fn refuse_to_hand_down_jobs(state: &State, name: &str) -> Result<(), Status> {
    ranq_spec::check_user_name(name).map_err(Status::invalid_argument)?;
    let filter =
        JobFilter { user: Some(name.into()), before: JobId::MAX, limit: 1, only_active: false };
    match state.store.job_ids(&filter).map_err(store_failed)?.first() {
        Some(job) if state.core.user_view(name).is_err() => {
            Err(Status::failed_precondition(format!(
                "a removed user {name} left jobs, such as {job}; if this is the same person, add \
             --returning, and if not, use another name"
            )))
        }
        _ => Ok(()),
    }
}

#[tonic::async_trait]
impl Cluster for Services {
    async fn get_caller(&self, request: Request<v1::GetCallerRequest>) -> Reply<v1::User> {
        self.as_user(request, |core, caller, _| core.user_view(&caller.name)).await
    }

    async fn list_events(
        &self,
        request: Request<v1::ListEventsRequest>,
    ) -> Reply<v1::ListEventsResponse> {
        let (credential, request) = open(request);
        self.events(credential, request).await.map(Response::new)
    }

    type ListNodesStream = Replies<v1::Node>;

    async fn list_nodes(
        &self,
        request: Request<v1::ListNodesRequest>,
    ) -> Reply<Self::ListNodesStream> {
        let nodes = self.as_user(request, |core, _, request| match request.name.as_str() {
            "" => Ok(core.nodes().map(Node::view).collect()),
            name => Ok(vec![core.node(name)?.view()]),
        });
        list(nodes.await?.into_inner())
    }

    async fn change_node(
        &self,
        request: Request<v1::ChangeNodeRequest>,
    ) -> Reply<v1::ChangeNodeResponse> {
        self.as_admin(request, |core, caller, request| {
            let colon = if request.reason.is_empty() { "" } else { ": " };
            let reason = format!("drained by {}{colon}{:.1000}", caller.name, request.reason);
            core.change_node(&request.name, request.change(), reason)
                .map(|()| v1::ChangeNodeResponse {})
        })
        .await
    }

    async fn read_node_log(
        &self,
        request: Request<v1::ReadNodeLogRequest>,
    ) -> Reply<v1::ReadNodeLogResponse> {
        let name = self.as_admin(request, |_, _, request| Ok(request.name)).await?.into_inner();
        match self.ask_node(name, Topic::PrepLog(v1::PrepLogQuestion {})).await? {
            answer::Result::PrepLog(text) => Ok(Response::new(v1::ReadNodeLogResponse { text })),
            _ => Err(Status::internal("the node answered another question")),
        }
    }

    async fn list_pools(
        &self,
        request: Request<v1::ListPoolsRequest>,
    ) -> Reply<v1::ListPoolsResponse> {
        self.as_user(request, |core, caller, _| {
            Ok(v1::ListPoolsResponse { pools: core.pool_views(caller.admin) })
        })
        .await
    }

    async fn apply_pool(&self, request: Request<v1::ApplyPoolRequest>) -> Reply<v1::Pool> {
        self.as_admin(request, |core, caller, request| {
            let spec = Document::from_bytes("pool_file", request.pool_file.as_bytes())
                .and_then(|file| file.parse_checked(ranq_spec::Pool::check))
                .map_err(|error| Refusal::Invalid(error.to_string()))?;
            let name = spec.name.clone();
            core.apply_pool(spec, &caller)?;
            core.pool_view(&name, true)
        })
        .await
    }

    async fn resize_pool(&self, request: Request<v1::ResizePoolRequest>) -> Reply<v1::Pool> {
        self.as_admin(request, |core, _, request| {
            core.resize_pool(&request.name, request.size)
                .and_then(|()| core.pool_view(&request.name, true))
        })
        .await
    }

    async fn get_usage(
        &self,
        request: Request<v1::GetUsageRequest>,
    ) -> Reply<v1::GetUsageResponse> {
        self.as_user(request, |core, caller, request| {
            Ok(v1::GetUsageResponse { usage: core.usage(&caller, request.since_ms) })
        })
        .await
    }

    async fn remove_pool(
        &self,
        request: Request<v1::RemovePoolRequest>,
    ) -> Reply<v1::RemovePoolResponse> {
        self.as_admin(request, |core, _, request| {
            core.remove_pool(&request.name).map(|()| v1::RemovePoolResponse {})
        })
        .await
    }

    async fn list_users(
        &self,
        request: Request<v1::ListUsersRequest>,
    ) -> Reply<v1::ListUsersResponse> {
        self.as_admin(request, |core, _, _| Ok(v1::ListUsersResponse { users: core.user_views() }))
            .await
    }

    async fn add_user(&self, request: Request<v1::AddUserRequest>) -> Reply<v1::NewToken> {
        self.mint(request, |state, request| {
            let v1::AddUserRequest { name, admin, account, ttl_ms, returning } = request;
            if !returning {
                refuse_to_hand_down_jobs(state, &name)?;
            }
            state.core.add_user(
                &name,
                admin,
                Some(account).filter(|account| !account.is_empty()),
            )?;
            Ok((TokenGrant::Login { user: name }, ttl_ms))
        })
        .await
    }

    async fn remove_user(
        &self,
        request: Request<v1::RemoveUserRequest>,
    ) -> Reply<v1::RemoveUserResponse> {
        self.as_admin(request, |core, caller, request| {
            core.remove_user(&request.name, &caller).map(|()| v1::RemoveUserResponse {})
        })
        .await
    }

    async fn list_secrets(
        &self,
        request: Request<v1::ListSecretsRequest>,
    ) -> Reply<v1::ListSecretsResponse> {
        self.as_user(request, |core, caller, _| {
            Ok(v1::ListSecretsResponse { secrets: core.secret_views(&caller) })
        })
        .await
    }

    async fn set_secret(
        &self,
        request: Request<v1::SetSecretRequest>,
    ) -> Reply<v1::SetSecretResponse> {
        let sealed = self.vault.seal(&request.get_ref().value)?;
        self.as_user(request, |core, caller, v1::SetSecretRequest { secret, value }| {
            if value.is_empty() || value.len() > LONGEST_SECRET || value.contains('\0') {
                return Err(Refusal::Invalid(
                    "a secret is text of 1 byte to 64 KiB, with no NUL".into(),
                ));
            }
            core.set_secret(&secret.unwrap_or_default(), sealed, &caller)
                .map(|()| v1::SetSecretResponse {})
        })
        .await
    }

    async fn remove_secret(
        &self,
        request: Request<v1::SecretName>,
    ) -> Reply<v1::RemoveSecretResponse> {
        self.as_user(request, |core, caller, secret| {
            core.remove_secret(&secret, &caller).map(|()| v1::RemoveSecretResponse {})
        })
        .await
    }

    async fn list_tokens(
        &self,
        request: Request<v1::ListTokensRequest>,
    ) -> Reply<v1::ListTokensResponse> {
        self.as_admin(request, |core, _, _| {
            Ok(v1::ListTokensResponse { tokens: core.token_views() })
        })
        .await
    }

    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Reply<v1::NewToken> {
        self.mint(request, |_, request| {
            let grant = match request.grant {
                Some(Grant::User(user)) => TokenGrant::Login { user },
                Some(Grant::Pool(pool)) => TokenGrant::Join { pool },
                None => TokenGrant::Join { pool: DEFAULT_POOL.into() },
            };
            Ok((grant, request.ttl_ms))
        })
        .await
    }

    async fn revoke_token(
        &self,
        request: Request<v1::RevokeTokenRequest>,
    ) -> Reply<v1::RevokeTokenResponse> {
        self.as_admin(request, |core, _, request| {
            let id = request
                .id
                .parse::<Token>()
                .map_or(request.id, |token| Token::hash_secret(&token.secret));
            core.revoke_token(&id).map(|()| v1::RevokeTokenResponse {})
        })
        .await
    }
}
