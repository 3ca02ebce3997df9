//! Who knows only the CA that is being replaced.

use crate::core::{
    model::{Node, StoredToken, TokenGrant},
    policy::access,
    tables::Tables,
};
use ranq_proto::{v1::Straggler, word};

fn of_node(node: &Node) -> Straggler {
    let is_moving = node.is_connected() && node.live.can_renew;
    let reason = match node.is_connected() {
        true if is_moving => {
            "is getting its certificate; if this lasts, see its agent's log".into()
        }
        true => "its agent is too old; upgrade it".into(),
        false => format!("is {}; it moves when it connects", word(node.state())),
    };
    Straggler { node: Some(node.name.clone()), token: None, reason, is_moving, blocks: true }
}

fn of_token(t: &Tables, hash: &str, grant: &TokenGrant) -> Straggler {
    let id = StoredToken::id(hash);
    let (reason, blocks) = match grant {
        TokenGrant::Login { user } => {
            (format!("is a login of {user}; it moves with their next command"), false)
        }
        // Such a pool makes VMs by itself, and none of those could join.
        TokenGrant::Join { pool } => (
            format!("joins pool {pool}; put a new one in its images, and `ranq token revoke {id}`"),
            t.pools.get(pool).is_some_and(|it| it.spec.power.is_some()),
        ),
    };
    Straggler { node: None, token: Some(id.into()), reason, is_moving: false, blocks }
}

pub fn stragglers(t: &Tables) -> Vec<Straggler> {
    if t.cluster.old_ca().is_none() {
        return Vec::new();
    }
    let old = t.tokens.iter().filter(|(_, token)| token.is_on_old_ca);
    let tokens = old.filter_map(|(hash, _)| Some(of_token(t, hash, access::grant(t, hash).ok()?)));
    t.nodes.iter().filter(|node| node.needs_old_ca()).map(of_node).chain(tokens).collect()
}
