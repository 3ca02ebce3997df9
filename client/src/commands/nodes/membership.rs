//! `node move` and `node revoke`.

use super::{Selection, for_each};
use crate::{Client, terminal::say};
use anyhow::Result;
use ranq_proto::{
    count,
    v1::{ListTokensRequest, MoveNodeRequest, RevokeNodeRequest},
};

pub async fn move_to(client: &Client, nodes: &Selection, pool: &str) -> Result<u8> {
    client.pool(pool).await?;
    let move_one = async |name: String| {
        let request = MoveNodeRequest { name: name.clone(), pool: pool.into() };
        let node = client.connection.cluster().move_node(request).await?.into_inner();
        say(&match node.pool == pool {
            true => format!("node {name} is in pool {pool}"),
            false => format!(
                "node {name} takes no more jobs, and moves to pool {pool} when it has finished {}",
                count(node.jobs.len(), "job")
            ),
        });
        Ok(())
    };
    for_each(nodes.resolve(client).await?, move_one).await
}

pub async fn revoke(client: &Client, nodes: &Selection) -> Result<u8> {
    let nodes = nodes.resolve(client).await?;
    let mut tokens =
        client.connection.cluster().list_tokens(ListTokensRequest {}).await?.into_inner().tokens;
    let now = jiff::Timestamp::now().as_second();
    tokens.retain(|token| {
        nodes.iter().any(|node| token.pool.as_ref() == Some(&node.pool))
            && token.expires_at.is_none_or(|end| end.seconds > now)
    });
    let revoke_one = async |name: String| {
        let request = RevokeNodeRequest { name: name.clone() };
        let node = client.connection.cluster().revoke_node(request).await?.into_inner();
        let jobs =
            if node.jobs.is_empty() { "" } else { "; its jobs move on when its lease has run out" };
        say(&format!("node {name} is shut out{jobs}"));
        Ok(())
    };
    let exit_code = for_each(nodes, revoke_one).await?;
    say(
        "to let a node back in, delete `identity` in its agent's --state, and start that with a join token",
    );
    if !tokens.is_empty() {
        let ids = Vec::from_iter(tokens.iter().map(|token| &*token.id)).join(", ");
        say(&format!(
            "whoever has one of these join tokens can do that too, until you `ranq token revoke` it: {ids}"
        ));
    }
    Ok(exit_code)
}
