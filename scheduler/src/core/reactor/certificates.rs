//! Revokes a node's certificate, and replaces the CA.
//!
//! The new CA is trusted beside the old one. Each node then trades its certificate for one from the
//! new CA, with a new key, and attends with that. Retiring the old CA forgets its key.

use super::{for_each, nodes};
use crate::core::{
    Core,
    model::{Checked, Extension, Node, Refusal},
    view,
};
use ranq_proto::count;

/// Its jobs are written off when its lease has run out, since they may run until then.
pub fn on_revoke_node(core: &mut Core, name: &str, why: String) -> Result<(), Refusal> {
    if core.tables.node(name)?.key_hash.is_empty() {
        return Err(Refusal::NotNow(format!(
            "node {name} has never joined, so it has no certificate"
        )));
    }
    Ok(revoke(core, name, why)?)
}

fn revoke(core: &mut Core, name: &str, why: String) -> Checked {
    let node = core.tables.nodes.edit(name)?;
    node.revoked.get_or_insert(why);
    node.is_on_old_ca = false;
    if let Extension::Granted(_) = node.live.extension {
        node.live.extension = Extension::Undecided;
    }
    match node.is_connected() {
        true => nodes::disconnect(core, name, "its certificate was revoked"),
        false => nodes::touch_jobs(&mut core.tables, name),
    }
}

pub fn on_rotate_ca(
    core: &mut Core,
    certificate_pem: String,
    key_pem: String,
    fingerprint: String,
) -> Result<(), Refusal> {
    let t = &mut core.tables;
    if t.cluster.old_ca().is_some() {
        return Err(Refusal::NotNow(
            "the CA is being replaced already; see `ranq ca status`, and end that with `ranq ca retire`".into(),
        ));
    }
    t.newest_ca = Some(fingerprint);
    let cluster = t.cluster.edit();
    cluster.former_cas.push(std::mem::replace(&mut cluster.ca_certificate_pem, certificate_pem));
    cluster.old_ca_key_pem = Some(std::mem::replace(&mut cluster.ca_key_pem, key_pem));
    for hash in Vec::from_iter(t.tokens.keys().cloned()) {
        t.tokens.edit(&hash).into_iter().for_each(|token| token.is_on_old_ca = true);
    }
    for name in t.nodes.names_where(|node| !node.key_hash.is_empty() && node.revoked.is_none()) {
        t.nodes.edit(&name)?.is_on_old_ca = true;
    }
    Ok(())
}

/// The old key goes on working, since the node may never get the answer.
pub fn on_renew(core: &mut Core, name: &str, key_hash: String) -> Result<(), Refusal> {
    if !core.tables.node(name)?.is_on_old_ca {
        return Err(Refusal::NotNow(format!("node {name} is under the present CA already")));
    }
    core.tables.nodes.edit(name)?.next_key_hash = Some(key_hash);
    Ok(())
}

/// The node attends with this key. If that is its new one, the old one ends.
pub fn on_key_shown(core: &mut Core, name: &str, key_hash: &str) -> Checked {
    let is_new = core.tables.nodes.get(name)?.next_key_hash.as_deref() == Some(key_hash);
    if is_new {
        let node = core.tables.nodes.edit(name)?;
        node.last_key_hash = Some(std::mem::replace(&mut node.key_hash, key_hash.into()));
        node.next_key_hash = None;
    }
    Ok(())
}

/// Returns how many nodes it has stranded.
pub fn on_retire_ca(core: &mut Core, is_forced: bool) -> Result<usize, Refusal> {
    let t = &mut core.tables;
    if t.cluster.old_ca().is_none() {
        return Err(Refusal::NotNow("there is no old CA; `ranq ca rotate` makes a new one".into()));
    }
    let blocking = Vec::from_iter(view::ca::stragglers(t).into_iter().filter(|it| it.blocks));
    if let Some(first) = blocking.first().filter(|_| !is_forced) {
        let name = first
            .node
            .as_ref()
            .map_or(format!("token {}", first.token()), |it| format!("node {it}"));
        let others = match blocking.len() - 1 {
            0 => String::new(),
            more => format!(" and {}", count(more, "other")),
        };
        return Err(Refusal::NotNow(format!(
            "that would strand {name}{others}; `ranq ca status` says what each needs, \
             and with --force they must join afresh"
        )));
    }
    t.cluster.edit().old_ca_key_pem = None;
    let stranded = t.nodes.names_where(Node::needs_old_ca);
    for name in t.nodes.names_where(|node| node.is_on_old_ca) {
        t.nodes.edit(&name)?.is_on_old_ca = false;
    }
    for_each(core, &stranded, |core, name| revoke(core, name, "its CA was retired".into()));
    Ok(stranded.len())
}
