//! The `Cluster` service: nodes, pools and secrets. Its longer calls have modules of their own.

use super::{Replies, Reply, Services, acts, credential::open, list};
use crate::{
    core::{
        Core,
        model::{Act, Caller, Millis, Refusal, Time, Usage},
        reactor, view,
    },
    state::State,
};
use ranq_proto::v1::{self, EventKind, answer, cluster_server::Cluster, question::Topic};
use ranq_spec::{Document, foreign::slurm::hostlist};
use tonic::{Request, Response, Status};

const LONGEST_SECRET: usize = 64 << 10;

fn pool_in(request: &v1::ApplyPoolRequest) -> Result<ranq_spec::Pool, Refusal> {
    Document::from_bytes("pool_file", request.pool_file.as_bytes())
        .and_then(|file| file.parse_checked(ranq_spec::Pool::check))
        .map_err(|error| Refusal::Invalid(error.to_string()))
}

fn pool_view(core: &Core, name: &str, caller: &Caller) -> Result<v1::Pool, Refusal> {
    Ok(view::cluster::pool(core.tables(), core.tables().pool(name)?, caller))
}

#[tonic::async_trait]
impl Cluster for Services {
    async fn get_caller(&self, request: Request<v1::GetCallerRequest>) -> Reply<v1::User> {
        self.as_user(request, |core, caller, _| {
            Ok(view::cluster::user(&caller.name, core.tables().user(&caller.name)?))
        })
        .await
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
            "" => Ok(core.tables().nodes.iter().map(view::node::whole).collect()),
            name => Ok(vec![view::node::whole(core.tables().node(name)?)]),
        });
        list(nodes.await?.into_inner())
    }

    async fn change_node(
        &self,
        request: Request<v1::ChangeNodeRequest>,
    ) -> Reply<v1::ChangeNodeResponse> {
        self.as_admin(request, |core, caller, request| {
            let colon = if request.reason.is_empty() { "" } else { ": " };
            let reason = match request.change() {
                v1::NodeChange::Reject | v1::NodeChange::Defer => request.reason.clone(),
                _ => format!("drained by {}{colon}{:.1000}", caller.name, request.reason),
            };
            reactor::on_node_change(core, &request.name, request.change(), reason)?;
            reactor::on_act(core, &caller, acts::node_change(&request));
            Ok(v1::ChangeNodeResponse {})
        })
        .await
    }

    async fn read_node_log(
        &self,
        request: Request<v1::ReadNodeLogRequest>,
    ) -> Reply<v1::ReadNodeLogResponse> {
        let request = self.as_admin(request, |_, _, request| Ok(request)).await?.into_inner();
        let topic = match request.agent {
            true => Topic::AgentLog(v1::AgentLogQuestion {}),
            false => Topic::PrepLog(v1::PrepLogQuestion {}),
        };
        match self.ask_node(request.name, topic).await? {
            answer::Result::PrepLog(text) => Ok(Response::new(v1::ReadNodeLogResponse { text })),
            _ => Err(Status::internal("the node answered another question")),
        }
    }

    type RunOnNodesStream = Replies<v1::NodeRun>;

    async fn run_on_nodes(
        &self,
        request: Request<v1::RunOnNodesRequest>,
    ) -> Reply<Self::RunOnNodesStream> {
        self.run_command(request).await
    }

    async fn move_node(&self, request: Request<v1::MoveNodeRequest>) -> Reply<v1::Node> {
        let (credential, v1::MoveNodeRequest { name, pool }) = open(request);
        let order = move |state: &mut State| {
            let by = credential.user(state)?;
            by.require_admin()?;
            reactor::on_move_node(&mut state.core, &name, &pool)?;
            let act = Act::new(EventKind::NodeChanged, format!("moved node {name} to pool {pool}"));
            reactor::on_act(&mut state.core, &by, act.on_node(&name));
            Ok(name)
        };
        let look = |state: &State, name: String| Ok(view::node::whole(state.tables().node(&name)?));
        self.engine.call_then(order, look).await.map(Response::new)
    }

    async fn revoke_node(&self, request: Request<v1::RevokeNodeRequest>) -> Reply<v1::Node> {
        let revoke = self.as_admin(request, |core, by, v1::RevokeNodeRequest { name }| {
            reactor::on_revoke_node(core, &name, format!("{} revoked its certificate", by.name))?;
            let what = format!("revoked the certificate of node {name}");
            reactor::on_act(core, &by, Act::new(EventKind::NodeChanged, what).on_node(&name));
            Ok(view::node::whole(core.tables().node(&name)?))
        });
        let node = revoke.await?;
        self.gate.review().await;
        Ok(node)
    }

    async fn get_ca(&self, request: Request<v1::GetCaRequest>) -> Reply<v1::Ca> {
        self.ca(open(request).0).await
    }

    async fn rotate_ca(&self, request: Request<v1::RotateCaRequest>) -> Reply<v1::Ca> {
        self.rotate(open(request).0).await
    }

    async fn retire_ca(&self, request: Request<v1::RetireCaRequest>) -> Reply<v1::Ca> {
        let (credential, request) = open(request);
        self.retire(credential, request.force).await
    }

    async fn list_pools(
        &self,
        request: Request<v1::ListPoolsRequest>,
    ) -> Reply<v1::ListPoolsResponse> {
        self.as_user(request, |core, caller, _| {
            let t = core.tables();
            Ok(v1::ListPoolsResponse {
                pools: t.pools.values().map(|pool| view::cluster::pool(t, pool, &caller)).collect(),
            })
        })
        .await
    }

    async fn apply_pool(&self, request: Request<v1::ApplyPoolRequest>) -> Reply<v1::Pool> {
        self.as_admin(request, |core, caller, request| {
            let spec = pool_in(&request)?;
            let name = spec.name.clone();
            reactor::on_apply_pool(core, spec, &caller)?;
            if request.all_at_once {
                reactor::on_roll_out_at_once(core, &name)?;
            }
            let how = if request.all_at_once { " to all nodes at once" } else { "" };
            reactor::on_act(core, &caller, acts::pool_change("applied", &name, how));
            pool_view(core, &name, &caller)
        })
        .await
    }

    async fn check_pool(
        &self,
        request: Request<v1::ApplyPoolRequest>,
    ) -> Reply<v1::CheckPoolResponse> {
        self.as_admin(request, |core, caller, request| {
            reactor::check_pool(core.tables(), &pool_in(&request)?, &caller)?;
            Ok(v1::CheckPoolResponse {})
        })
        .await
    }

    async fn resume_rollout(&self, request: Request<v1::ResumeRolloutRequest>) -> Reply<v1::Pool> {
        self.as_admin(request, |core, caller, request| {
            reactor::on_resume_rollouts(core, &request.pool)?;
            let act = acts::pool_change("resumed what had stopped in", &request.pool, "");
            reactor::on_act(core, &caller, act);
            pool_view(core, &request.pool, &caller)
        })
        .await
    }

    async fn reboot_nodes(
        &self,
        request: Request<v1::RebootNodesRequest>,
    ) -> Reply<v1::RebootNodesResponse> {
        self.as_admin(request, |core, caller, request| {
            let order = if request.cancel { reactor::on_cancel_reboot } else { reactor::on_reboot };
            let left_out = order(core, &request.names)?;
            reactor::on_act(core, &caller, acts::reboot(&request, &left_out));
            Ok(v1::RebootNodesResponse { left_out })
        })
        .await
    }

    async fn resize_pool(&self, request: Request<v1::ResizePoolRequest>) -> Reply<v1::Pool> {
        self.as_admin(request, |core, caller, request| {
            reactor::on_resize_pool(core, &request.name, request.size)?;
            let size = request.size.map_or(" by its queue".into(), |size| format!(" to {size}"));
            reactor::on_act(core, &caller, acts::pool_change("resized", &request.name, &size));
            pool_view(core, &request.name, &caller)
        })
        .await
    }

    async fn get_usage(
        &self,
        request: Request<v1::GetUsageRequest>,
    ) -> Reply<v1::GetUsageResponse> {
        self.as_user(request, |core, caller, request| {
            if request.now {
                let current = view::cluster::current_use(core.tables());
                return Ok(v1::GetUsageResponse { current, ..Default::default() });
            }
            reactor::on_usage_wanted(core);
            let now = core.tables().now;
            let since = now - Millis::from_wire(request.since_ms);
            let days = (
                request.first_day.map_or(since, Time::from),
                request.last_day.map_or(Time::MAX, Time::from),
            );
            Ok(v1::GetUsageResponse {
                usage: view::cluster::usage(core.tables(), &caller, days),
                kept_from: Some(Usage::kept_from(now).timestamp()),
                current: Vec::new(),
            })
        })
        .await
    }

    async fn remove_pool(
        &self,
        request: Request<v1::RemovePoolRequest>,
    ) -> Reply<v1::RemovePoolResponse> {
        self.as_admin(request, |core, caller, request| {
            reactor::on_remove_pool(core, &request.name)?;
            let act = Act::new(EventKind::PoolRemoved, format!("removed pool {}", request.name));
            reactor::on_act(core, &caller, act.in_pool(&request.name));
            Ok(v1::RemovePoolResponse {})
        })
        .await
    }

    async fn list_windows(
        &self,
        request: Request<v1::ListWindowsRequest>,
    ) -> Reply<v1::ListWindowsResponse> {
        self.as_user(request, |core, _, _| {
            Ok(v1::ListWindowsResponse {
                windows: view::maintenance::windows(core.tables(), |_| true),
            })
        })
        .await
    }

    async fn add_window(&self, request: Request<v1::AddWindowRequest>) -> Reply<v1::Window> {
        self.as_admin(request, |core, caller, request| {
            let window = reactor::on_add_window(core, &request)?;
            let names = hostlist::fold_sorted(&request.nodes);
            let covered = request.pool.as_ref().map_or(names, |pool| format!("pool {pool}"));
            let what = format!("planned {window}, for {covered:.1000}");
            let act = Act::new(EventKind::WindowAdded, what);
            reactor::on_act(core, &caller, act.in_pool(request.pool()));
            Ok(view::maintenance::windows(core.tables(), |id| id == window.id)
                .pop()
                .unwrap_or_default())
        })
        .await
    }

    async fn remove_window(
        &self,
        request: Request<v1::RemoveWindowRequest>,
    ) -> Reply<v1::RemoveWindowResponse> {
        self.as_admin(request, |core, caller, request| {
            reactor::on_remove_window(core, request.id)?;
            let what = format!("removed maintenance window {}", request.id);
            reactor::on_act(core, &caller, Act::new(EventKind::WindowRemoved, what));
            Ok(v1::RemoveWindowResponse {})
        })
        .await
    }

    async fn list_users(
        &self,
        request: Request<v1::ListUsersRequest>,
    ) -> Reply<v1::ListUsersResponse> {
        self.as_admin(request, |core, _, _| {
            let users =
                core.tables().users.iter().map(|(name, user)| view::cluster::user(name, user));
            Ok(v1::ListUsersResponse { users: users.collect() })
        })
        .await
    }

    async fn add_user(&self, request: Request<v1::AddUserRequest>) -> Reply<v1::NewToken> {
        self.enrol_user(request).await
    }

    async fn update_user(&self, request: Request<v1::UpdateUserRequest>) -> Reply<v1::User> {
        self.change_user(request).await
    }

    async fn remove_user(
        &self,
        request: Request<v1::RemoveUserRequest>,
    ) -> Reply<v1::RemoveUserResponse> {
        self.drop_user(request).await
    }

    async fn list_secrets(
        &self,
        request: Request<v1::ListSecretsRequest>,
    ) -> Reply<v1::ListSecretsResponse> {
        self.as_user(request, |core, caller, _| {
            Ok(v1::ListSecretsResponse { secrets: view::cluster::secrets(core.tables(), &caller) })
        })
        .await
    }

    async fn set_secret(
        &self,
        request: Request<v1::SetSecretRequest>,
    ) -> Reply<v1::SetSecretResponse> {
        let sealed = self.settings.vault.seal(&request.get_ref().value)?;
        self.as_user(request, |core, caller, v1::SetSecretRequest { secret, value }| {
            if value.is_empty() || value.len() > LONGEST_SECRET || value.contains('\0') {
                return Err(Refusal::Invalid(
                    "a secret is text of 1 byte to 64 KiB, with no NUL".into(),
                ));
            }
            let secret = secret.unwrap_or_default();
            reactor::on_set_secret(core, &secret, sealed, &caller)?;
            let act = acts::secret(core.tables(), (EventKind::SecretSet, "set"), &secret, &caller)?;
            reactor::on_act(core, &caller, act);
            Ok(v1::SetSecretResponse {})
        })
        .await
    }

    async fn remove_secret(
        &self,
        request: Request<v1::SecretName>,
    ) -> Reply<v1::RemoveSecretResponse> {
        self.as_user(request, |core, caller, secret| {
            reactor::on_remove_secret(core, &secret, &caller)?;
            let verb = (EventKind::SecretRemoved, "removed");
            let act = acts::secret(core.tables(), verb, &secret, &caller)?;
            reactor::on_act(core, &caller, act);
            Ok(v1::RemoveSecretResponse {})
        })
        .await
    }

    async fn list_tokens(
        &self,
        request: Request<v1::ListTokensRequest>,
    ) -> Reply<v1::ListTokensResponse> {
        self.gate.review().await;
        self.as_admin(request, |core, _, _| {
            Ok(v1::ListTokensResponse { tokens: view::cluster::tokens(core.tables()) })
        })
        .await
    }

    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Reply<v1::NewToken> {
        self.issue_token(request).await
    }

    async fn revoke_token(
        &self,
        request: Request<v1::RevokeTokenRequest>,
    ) -> Reply<v1::RevokeTokenResponse> {
        self.withdraw_token(request).await
    }
}
