//! The node as a member of its cluster: its way to the scheduler, which follows that to new
//! addresses and a new CA.

use crate::{identity::Identity, state_dir::StateDir};
use anyhow::Result;
use ranq_proto::{Backoff, Connection, Route, v1::Membership};
use tokio::sync::watch;

pub struct Member {
    pub name: String,
    pub route: Route,
    /// The scheduler's last word.
    pub heard: watch::Sender<Membership>,
}

impl Member {
    pub fn new(identity: &Identity) -> Result<Self> {
        Ok(Self {
            name: identity.name.clone(),
            route: identity.route()?,
            heard: Default::default(),
        })
    }

    pub fn connect(&self) -> Connection {
        Connection::on_route(&self.route)
    }

    /// Never returns.
    pub async fn keep_up(&self, mut identity: Identity, state: &StateDir) {
        let (mut heard, mut backoff, mut last_complaint) =
            (self.heard.subscribe(), Backoff::default(), String::new());
        loop {
            let directions = heard.borrow_and_update().directions.clone();
            if let Some(directions) = directions.filter(|it| it.is_whole())
                && let Err(error) = identity.follow(&directions, &self.route, state).await
            {
                if std::mem::replace(&mut last_complaint, format!("{error:#}")) != last_complaint {
                    tracing::warn!(
                        "cannot take the scheduler's new address or CA yet: {last_complaint}"
                    );
                }
                backoff.wait().await;
                continue;
            }
            (backoff, last_complaint) = Default::default();
            let _ = heard.changed().await;
        }
    }
}
