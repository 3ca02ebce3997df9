//! Adds, changes and removes users, and their tokens.

use super::{Reply, Services, acts, credential::open};
use crate::{
    core::{
        model::{Act, Caller, JobId, Millis, TokenGrant},
        reactor, view,
    },
    state::State,
    store::JobFilter,
};
use ranq_proto::{
    Token, TokenKind, random_hex,
    v1::{self, EventKind, create_token_request::Grant},
};
use ranq_spec::DEFAULT_POOL;
use tonic::{Request, Response, Status};

impl Services {
    pub(super) async fn enrol_user(
        &self,
        request: Request<v1::AddUserRequest>,
    ) -> Reply<v1::NewToken> {
        let last_job = self.last_job_of(&request.get_ref().name).await?;
        self.mint(request, move |state, by, request| {
            let v1::AddUserRequest { name, admin, account, ttl_ms, returning } = request;
            // Jobs belong to a name, so a newcomer would get those of a removed user who had it.
            if let Some(job) = last_job.filter(|_| !returning && state.tables().user(&name).is_err()) {
                return Err(Status::failed_precondition(format!(
                    "a removed user {name} left jobs, such as {job}; if this is the same person, add \
                     --returning, and if not, use another name"
                )));
            }
            reactor::on_add_user(&mut state.core,
                &name,
                admin,
                Some(account).filter(|account| !account.is_empty()),
            )?;
            if !returning {
                reactor::on_newcomer(&mut state.core, &name);
            }
            let what = format!("added user {name}, {}", acts::rights(state.tables().user(&name)?));
            reactor::on_act(&mut state.core, by, Act::new(EventKind::UserAdded, what));
            Ok((TokenGrant::Login { user: name }, ttl_ms))
        })
        .await
    }

    pub(super) async fn change_user(
        &self,
        request: Request<v1::UpdateUserRequest>,
    ) -> Reply<v1::User> {
        let update = self.as_admin(request, |core, caller, request| {
            let v1::UpdateUserRequest { name, admin, account } = request;
            let was = acts::rights(core.tables().user(&name)?);
            reactor::on_update_user(core, &name, admin, account)?;
            let user = core.tables().user(&name)?;
            let (view, is) = (view::cluster::user(&name, user), acts::rights(user));
            if is != was {
                let what = format!("made {name} {is}; they were {was}");
                reactor::on_act(core, &caller, Act::new(EventKind::UserChanged, what));
            }
            Ok((view, name == caller.name))
        });
        let (view, is_own) = update.await?.into_inner();
        // That would end this very call, so the caller's own are left to the gate's next round.
        if !is_own {
            self.gate.review().await;
        }
        Ok(Response::new(view))
    }

    pub(super) async fn drop_user(
        &self,
        request: Request<v1::RemoveUserRequest>,
    ) -> Reply<v1::RemoveUserResponse> {
        let ((credential, request), mut before) = (open(request), JobId::MAX);
        let step = move |state: &mut State| {
            let by = credential.user(state)?;
            by.require_admin()?;
            let next = reactor::on_user_leaving(&mut state.core, &request.name, before, &by)?;
            // The user's tokens are gone with the first step.
            if before == JobId::MAX {
                let what = format!("removed user {}", request.name);
                reactor::on_act(&mut state.core, &by, Act::new(EventKind::UserRemoved, what));
            }
            before = next.unwrap_or(before);
            let remove = || reactor::on_remove_user(&mut state.core, &request.name, &by);
            Ok(next.is_none().then(remove).transpose()?)
        };
        // In a task of its own, so that a caller who leaves does not leave it half done.
        let engine = self.engine.clone();
        let removal = tokio::spawn(async move { engine.ask_then(step, |_, ()| ()).await });
        removal
            .await
            .map_err(std::io::Error::from)?
            .map(|()| Response::new(v1::RemoveUserResponse {}))
    }

    pub(super) async fn issue_token(
        &self,
        request: Request<v1::CreateTokenRequest>,
    ) -> Reply<v1::NewToken> {
        self.mint(request, |_, _, request| {
            let grant = match request.grant {
                Some(Grant::User(user)) => TokenGrant::Login { user },
                Some(Grant::Pool(pool)) => TokenGrant::Join { pool },
                None => TokenGrant::Join { pool: DEFAULT_POOL.into() },
            };
            Ok((grant, request.ttl_ms))
        })
        .await
    }

    pub(super) async fn withdraw_token(
        &self,
        request: Request<v1::RevokeTokenRequest>,
    ) -> Reply<v1::RevokeTokenResponse> {
        self.as_admin(request, |core, caller, request| {
            let id = request
                .id
                .parse::<Token>()
                .map_or(request.id, |token| Token::hash_secret(&token.secret));
            let (id, grant) = reactor::on_revoke_token(core, &id)?;
            let what = format!("revoked token {id} of {grant}");
            reactor::on_act(core, &caller, Act::new(EventKind::TokenRevoked, what));
            Ok(v1::RevokeTokenResponse {})
        })
        .await
    }

    /// `prepare` says what the new token is for, and for how long.
    async fn mint<T: Send + 'static>(
        &self,
        request: Request<T>,
        prepare: impl FnOnce(&mut State, &Caller, T) -> Result<(TokenGrant, Option<u64>), Status>
        + Send
        + 'static,
    ) -> Reply<v1::NewToken> {
        let (secret, services) = (random_hex(Token::SECRET_BYTES)?, self.clone());
        let (credential, request) = open(request);
        let mint = self.engine.call(move |state| {
            let by = credential.user(state)?;
            by.require_admin()?;
            let (grant, ttl_ms) = prepare(state, &by, request)?;
            let purpose = grant.to_string();
            let kind = if matches!(grant, TokenGrant::Join { .. }) {
                TokenKind::Join
            } else {
                TokenKind::Login
            };
            let id = reactor::on_add_token(
                &mut state.core,
                Token::hash_secret(&secret),
                grant,
                ttl_ms.map(Millis::from_wire),
                Some(&by),
            )?;
            let what = format!("created token {id} for {purpose}");
            reactor::on_act(&mut state.core, &by, Act::new(EventKind::TokenCreated, what));
            Ok(v1::NewToken {
                id,
                token: services.signpost.posted().token(kind, secret).to_string(),
            })
        });
        mint.await.map(Response::new)
    }

    /// The newest job that a user of this name has.
    async fn last_job_of(&self, name: &str) -> Result<Option<JobId>, Status> {
        let filter = JobFilter { user: Some(name.into()), ..JobFilter::default() };
        let page = self.history.read(move |store| store.find_jobs(&filter, JobId::MAX, 1)).await?;
        Ok(page.jobs.first().map(|(id, _)| *id))
    }
}
