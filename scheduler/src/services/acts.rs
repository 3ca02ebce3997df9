//! The words of the audit events that an admin's calls write.

use crate::core::{
    model::{Act, Caller, Refusal, User},
    policy::access,
    tables::Tables,
};
use ranq_proto::{
    count,
    v1::{
        ChangeNodeRequest, EventKind, NodeChange, RebootNodesRequest, RunOnNodesRequest, SecretName,
    },
};
use ranq_spec::foreign::slurm::hostlist;
use std::collections::BTreeSet;

pub fn node_change(request: &ChangeNodeRequest) -> Act {
    let ChangeNodeRequest { name, reason, .. } = request;
    let what = match request.change() {
        NodeChange::Drain => format!("drained node {name}"),
        NodeChange::Resume => format!("resumed node {name}"),
        NodeChange::Admit => format!("admitted node {name}"),
        NodeChange::Reject => format!("reported that node {name} failed `pool verify`"),
        NodeChange::Defer => format!("reported no result of `pool verify` for node {name}"),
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

/// Only admins see it. It has the whole command, since that may have done anything to the nodes.
pub fn node_command(request: &RunOnNodesRequest) -> Act {
    let nodes = Vec::from_iter(BTreeSet::from_iter(&request.nodes));
    let command = match request.command.clone().unwrap_or_default() {
        command if command.argv.is_empty() => command.script,
        command => ranq_spec::Command::Argv(command.argv).to_string(),
    };
    let (number, names) = (count(nodes.len(), "node"), hostlist::fold_sorted(&nodes));
    let what = format!("ran a command on {number} ({names:.300}): {command}");
    let act = Act::new(EventKind::NodeEntered, what);
    if let [only] = nodes[..] { act.on_node(only) } else { act }
}

pub fn reboot(request: &RebootNodesRequest, left_out: &[String]) -> Act {
    let left_out = BTreeSet::from_iter(left_out);
    let names = Vec::from_iter(request.names.iter().filter(|name| !left_out.contains(name)));
    let verb = if request.cancel { "called off" } else { "ordered" };
    let act = |of: String| Act::new(EventKind::NodeChanged, format!("{verb} the reboot of {of}"));
    match names[..] {
        [] => act("no node".into()),
        [only] => act(format!("node {only}")).on_node(only),
        _ => act(format!("nodes {}", hostlist::fold_sorted(&names))),
    }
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
