//! `ca`: replaces the cluster's certificate authority.

use crate::{
    Client,
    terminal::{Format, print, print_json, print_table, say},
};
use anyhow::Result;
use ranq_proto::v1::{Ca, GetCaRequest, RetireCaRequest, RotateCaRequest, Straggler};
use std::time::{Duration, Instant};

/// For one more of the connected nodes to move.
const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Make a new CA beside the old one, and wait for the connected nodes to move to it
    Rotate,
    /// Show the CA, and the nodes and tokens that know only the old one
    Status(Format),
    /// Stop trusting the old CA
    Retire {
        /// Even if nodes have not moved; they are shut out, and must join afresh
        #[arg(long)]
        force: bool,
    },
}

async fn status(client: &Client) -> Result<Ca> {
    let ask = async || Ok(client.connection.cluster().get_ca(GetCaRequest {}).await?.into_inner());
    client.retry(ask).await
}

fn show(ca: &Ca) -> Result<()> {
    print(&format!("CA:      {}", ca.fingerprint))?;
    let Some(old) = &ca.old_fingerprint else { return Ok(()) };
    print(&format!("old CA:  {old}"))?;
    let row = |it: &Straggler| {
        let name =
            it.node.as_ref().map_or(format!("token {}", it.token()), |it| format!("node {it}"));
        vec![name, it.reason.clone()]
    };
    if !ca.stragglers.is_empty() {
        print("")?;
        print_table("NOT-MOVED WHY", ca.stragglers.iter().map(row))?;
    }
    say(match (ca.stragglers.is_empty(), ca.stragglers.iter().any(|it| it.blocks)) {
        (true, _) => "all have moved; `ranq ca retire` ends the old CA",
        (_, false) => {
            "all nodes have moved; after `ranq ca retire`, these tokens no longer recognise the scheduler, but are not revoked"
        }
        (_, true) => "once these have moved, `ranq ca retire` ends the old CA",
    });
    Ok(())
}

impl Command {
    pub async fn execute(self, client: &Client) -> Result<()> {
        match self {
            Self::Status(format) if format.json => print_json(&status(client).await?),
            Self::Status(_) => show(&status(client).await?),
            Self::Rotate => {
                client.connection.cluster().rotate_ca(RotateCaRequest {}).await?;
                say(
                    "make a backup now: nodes and users that have moved to the new CA refuse a scheduler that is restored from an older one",
                );
                let (mut fewest, mut since) = (usize::MAX, Instant::now());
                loop {
                    let ca = status(client).await?;
                    let moving = ca.stragglers.iter().filter(|it| it.is_moving).count();
                    if moving == 0 || since.elapsed() > PATIENCE {
                        return show(&ca);
                    } else if moving < fewest {
                        (fewest, since) = (moving, Instant::now());
                    }
                    tokio::time::sleep(POLL).await;
                }
            }
            Self::Retire { force } => {
                client.connection.cluster().retire_ca(RetireCaRequest { force }).await?;
                say(
                    "the old CA is retired; make another backup, since an older one brings it back",
                );
                Ok(())
            }
        }
    }
}
