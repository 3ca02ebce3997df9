//! `ranq nodes` and `ranq node`.

mod drain;
mod exec;
mod list;
mod logs;
mod membership;
mod reboot;
mod selection;
mod show;

pub use list::List;
pub use selection::{Selection, select};

use crate::{
    Client,
    error::status_in,
    terminal::{Format, warn},
};
use anyhow::Result;
use futures_util::{StreamExt, stream};
use ranq_proto::v1::{ChangeNodeRequest, Node, NodeChange};
use tonic::{Code, Status};

const CHANGED_AT_ONCE: usize = 16;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// The same as `ranq nodes`
    List(List),
    /// Show nodes' state and hardware
    Show {
        #[command(flatten)]
        nodes: Selection,
        #[command(flatten)]
        format: Format,
    },
    /// Print the log of the pool's prep script, or of the agent
    Logs(logs::Logs),
    /// Run a command on nodes as their agent's account, and fold identical outputs together
    Exec(exec::Exec),
    /// Let their jobs finish, and give them no new ones
    Drain {
        #[command(flatten)]
        nodes: Selection,
        /// Shown in `ranq nodes`
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Undo a drain
    Resume(Selection),
    /// Let new nodes take jobs although they have not passed `ranq pool verify`
    Admit(Selection),
    /// Run the pool's prep script again
    Reprep(Selection),
    /// Let their jobs finish, reboot them and bring them back: one first, then in batches
    Reboot(reboot::Reboot),
    /// Take their hardware as it now is, forget their past faults, and stop jobs that a restored backup lacks
    Reset(Selection),
    /// Lose the files that they keep of ended jobs, and that were never collected
    Discard(Selection),
    /// Put them in another pool, once their jobs have ended
    Move {
        #[command(flatten)]
        nodes: Selection,
        /// The new pool; their own calls off a move that is under way
        #[arg(long, value_name = "POOL")]
        to: String,
    },
    /// Shut them out at once, even if they are busy; their jobs move to other nodes
    Revoke(Selection),
    /// Forget idle or lost nodes; their certificates stop working
    Remove {
        #[command(flatten)]
        nodes: Selection,
        /// Even if they have files that were never collected
        #[arg(short, long)]
        force: bool,
    },
}

impl Command {
    /// Returns the exit code.
    pub async fn execute(self, client: &Client) -> Result<u8> {
        let (nodes, change, reason) = match self {
            Self::List(list) => return list.execute(client).await.map(|()| 0),
            Self::Show { nodes, format } => {
                return show::show_each(client, &nodes, format).await.map(|()| 0);
            }
            Self::Logs(logs) => return logs.execute(client).await,
            Self::Exec(exec) => return exec.execute(client).await,
            Self::Move { nodes, to } => return membership::move_to(client, &nodes, &to).await,
            Self::Revoke(nodes) => return membership::revoke(client, &nodes).await,
            Self::Reboot(reboot) => return reboot.execute(client).await,
            Self::Drain { nodes, reason } => (nodes, NodeChange::Drain, reason),
            Self::Resume(nodes) => (nodes, NodeChange::Resume, None),
            Self::Admit(nodes) => (nodes, NodeChange::Admit, None),
            Self::Reprep(nodes) => (nodes, NodeChange::Reprep, None),
            Self::Reset(nodes) => (nodes, NodeChange::Reset, None),
            Self::Discard(nodes) => (nodes, NodeChange::Discard, None),
            Self::Remove { nodes, force: false } => (nodes, NodeChange::Remove, None),
            Self::Remove { nodes, force: true } => (nodes, NodeChange::ForceRemove, None),
        };
        let (change, reason) = (change.into(), reason.unwrap_or_default());
        let request = ChangeNodeRequest { name: String::new(), change, reason };
        change_each(client, &nodes, request).await
    }
}

/// Makes the request of each node. Returns the exit code.
async fn change_each(
    client: &Client,
    nodes: &Selection,
    mut request: ChangeNodeRequest,
) -> Result<u8> {
    let mut chosen = nodes.resolve(client).await?;
    match (nodes.whole_pool(), request.change()) {
        (Some(pool), NodeChange::Drain) => {
            drain::skip_drained(&mut chosen);
            // It tells this drain from an earlier one that had no reason either.
            if request.reason.is_empty() {
                request.reason = format!("all of pool {pool}");
            }
        }
        (Some(_), NodeChange::Resume) => drain::require_one_reason(&chosen)?,
        _ => {}
    }
    let change = async |name: String| {
        let named = ChangeNodeRequest { name: name.clone(), ..request.clone() };
        client.connection.cluster().change_node(named).await?;
        if request.change() == NodeChange::Resume {
            for node in client.nodes(&name).await?.iter().filter(|node| !node.reasons().is_empty())
            {
                warn(&format!(
                    "node {name} is still {}: {}",
                    node.state_and_drain(),
                    node.reasons()
                ));
            }
        }
        anyhow::Ok(())
    };
    for_each(chosen, change).await
}

/// Returns the exit code. One node's refusal does not spare the others.
async fn for_each(nodes: Vec<Node>, change: impl AsyncFn(String) -> Result<()>) -> Result<u8> {
    let changes = nodes.into_iter().map(|node| change(node.name));
    let (mut results, mut exit_code) = (stream::iter(changes).buffered(CHANGED_AT_ONCE), 0);
    while let Some(result) = results.next().await {
        match result {
            Err(error) if status_in(&error).is_some_and(concerns_all) => return Err(error),
            Err(error) => exit_code = crate::report(&error),
            Ok(()) => {}
        }
    }
    Ok(exit_code)
}

/// Every other node would give the same answer.
fn concerns_all(status: &Status) -> bool {
    matches!(status.code(), Code::PermissionDenied | Code::Unauthenticated | Code::Unavailable)
}
