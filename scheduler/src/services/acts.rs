//! The words of the audit events that an admin's calls write.

use crate::core::{
    model::{Act, Caller, Refusal, User},
    policy::access,
    tables::Tables,
};
use ranq_proto::v1::{ChangeNodeRequest, EventKind, NodeChange, SecretName};

pub fn node_change(request: &ChangeNodeRequest) -> Act {
    let ChangeNodeRequest { name, reason, .. } = request;
    let what = match request.change() {
        NodeChange::Drain => format!("drained node {name}"),
        NodeChange::Resume => format!("resumed node {name}"),
        NodeChange::Reprep => format!("had node {name} run its prep again"),
        NodeChange::Reset => format!("reset node {name}"),
        NodeChange::Discard => format!("discarded the files that node {name} kept"),
        NodeChange::Remove => format!("removed node {name}"),
        NodeChange::ForceRemove => format!("removed node {name} with --force"),
        NodeChange::Unspecified => format!("changed node {name}"),
    };
    let what = if reason.is_empty() { what } else { format!("{what}: {reason:.1000}") };
    Act::new(EventKind::NodeChanged, what).on_node(name)
}

pub fn pool_change(verb: &str, name: &str, rest: &str) -> Act {
    Act::new(EventKind::PoolChanged, format!("{verb} pool {name}{rest}")).in_pool(name)
}

pub fn rights(user: &User) -> String {
    let role = if user.admin { "an admin" } else { "a user" };
    format!("{role} with account {}", user.account.name)
}

pub fn secret(
    t: &Tables,
    (kind, verb): (EventKind, &str),
    secret: &SecretName,
    by: &Caller,
) -> Result<Act, Refusal> {
    let (name, owner) = (&secret.name, access::secret_owner(t, secret, by)?);
    Ok(match owner.is_empty() {
        true => Act::new(kind, format!("{verb} the shared secret {name}")),
        false => Act::new(kind, format!("{verb} secret {name} of {owner}")).for_user(&owner),
    })
}
