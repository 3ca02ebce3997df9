//! Ranks that are counted for the whole job: `ranks`, and roles with a command each.

use crate::{Command, Count, Invalid, Job, Launch, check_name, scalar};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

const MOST_RANKS: u32 = 1_000_000;
const MOST_ROLES: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Role {
    /// Its ranks get this as `$RANQ_ROLE`.
    pub name: String,
    /// How many, spread evenly over the nodes.
    #[serde(deserialize_with = "scalar::whole")]
    pub ranks: u32,
    /// The job does not wait for these, and kills them when the others have ended.
    #[serde(
        default,
        deserialize_with = "scalar::switch",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub service: bool,
    /// Text runs in a shell, and a list runs as it is.
    pub command: Command,
}

/// Which of `ranks` a node has, when they are spread evenly and the first nodes get the rest.
pub fn spread(ranks: u32, node: u32, nodes: u32) -> std::ops::Range<u32> {
    let before = |node: u32| node * (ranks / nodes.max(1)) + node.min(ranks % nodes.max(1));
    before(node)..before(node + 1)
}

impl Job {
    /// `None` if its ranks are counted by the node.
    pub fn ranks_on(&self, node: u32) -> Option<u32> {
        let Count::Exactly(nodes) = self.nodes else { return None };
        let totals = self.ranks.into_iter().chain(self.roles.iter().map(|role| role.ranks));
        totals.map(|ranks| spread(ranks, node, nodes).len() as u32).reduce(u32::saturating_add)
    }

    pub(crate) fn check_roles(&self) -> Result<(), Invalid> {
        let has_roles = !self.roles.is_empty();
        let field = match self.ranks {
            _ if has_roles => "roles",
            Some(_) => "ranks",
            None => return Ok(()),
        };
        for role in &self.roles {
            check_name("role", &role.name)
                .map_err(|why| Invalid::new(field, format!("is wrong: {why}")))?;
            role.command
                .check()
                .map_err(|why| Invalid::new(field, format!("has a command that {why}")))?;
        }
        let Count::Exactly(nodes) = self.nodes else {
            return Err(Invalid::new(field, "needs a number of `nodes`"));
        };
        let names = BTreeSet::from_iter(self.roles.iter().map(|role| &role.name));
        let mut totals = self.ranks.into_iter().chain(self.roles.iter().map(|role| role.ranks));
        let counts_twice = self.ranks_per_node.is_some()
            || self.ranks_per_socket.is_some()
            || (has_roles && self.ranks.is_some());
        let rules = [
            (counts_twice, "cannot be used with another way to count ranks; keep one"),
            (
                totals.any(|ranks| !(1..=MOST_RANKS).contains(&ranks))
                    || self.ranks_on(0) > Some(crate::job_checks::MAX_RANKS_PER_NODE),
                "needs at least 1 rank, and at most 4096 on a node",
            ),
            (self.ranks.is_some_and(|ranks| ranks < nodes), "must be at least `nodes`"),
            (
                names.len() < self.roles.len() || names.len() > MOST_ROLES,
                "may have up to 16 roles, each with a name of its own",
            ),
            (
                has_roles && self.roles.iter().all(|role| role.service),
                "needs one that is no `service`",
            ),
            (has_roles && !self.command.is_empty(), "cannot be used with the job's own `command`"),
            (has_roles && self.launch != Launch::Ranks, "needs `launch: ranks`"),
        ];
        rules
            .into_iter()
            .find(|(broken, _)| *broken)
            .map_or(Ok(()), |(_, why)| Err(Invalid::new(field, why)))
    }
}
