//! Fetches the lists of a gang's nodes that the scheduler has left out, and passes them on downstream.
//!
//! The rest of the agent sees a whole assignment, and hears the goal to run only together with the
//! peers. If no node above has a list, the scheduler is asked.

use super::{
    serve, take,
    wire::{self, Link, Route, SILENCE, Service},
};
use crate::{
    attempt::{guard, record::Record},
    node::Node,
    reconcile::Orders,
};
use anyhow::{Context, Result};
use futures_util::{FutureExt, future::pending};
use ranq_proto::{
    Backoff, NODES_SENT_ROSTER,
    v1::{Assignment, AttemptId, GetRosterRequest, Goal, Peer, Peers, Roster},
};
use std::{io, pin::pin, sync::Arc};
use tokio::{sync::watch, time::timeout};

/// Returns once `assignment` has its gang. It serves the nodes below until the attempt is retired.
pub async fn complete(
    node: &Arc<Node>,
    record: &Record,
    assignment: &mut Assignment,
    orders: &mut watch::Receiver<Orders>,
) {
    let Some(mut route) = Route::of(assignment, Service::Roster) else { return };
    // A job that runs already is waiting for its lease, which a silent node must not delay.
    if record.was_started() {
        route.sources.clear();
    }
    let known = watch::Sender::new(Roster { gang: assignment.gang.clone(), ..Roster::default() });
    if route.nodes > NODES_SENT_ROSTER {
        let (known, mut orders) = (known.subscribe(), orders.clone());
        let serving = serve::listen(route.clone(), move |link| pass_on(link, known.clone()));
        let retired = async move { while orders.changed().await.is_ok() {} };
        tokio::spawn(async move {
            tokio::select! {
                () = retired => {}
                never = serving => match never {},
            }
        });
    }
    let mut fetcher = Fetcher { node: node.clone(), id: record.id, route, known };
    if assignment.gang.is_none() {
        let guarding = guard::while_unclaimed(record.clone()).then(|()| pending());
        assignment.gang = tokio::select! {
            roster = Box::pin(fetcher.fetch(false)) => roster.gang,
            never = Box::pin(guarding) => never,
        };
        fetcher.known.send_modify(|known| known.gang.clone_from(&assignment.gang));
    }
    let whole = watch::Sender::new(with_peers(&orders.borrow(), &[]));
    tokio::spawn(fetcher.add_peers(std::mem::replace(orders, whole.subscribe()), whole));
}

/// The leases pass even while the peers are missing.
fn with_peers(orders: &Orders, fetched: &[Peer]) -> Orders {
    match lacks_peers(orders) {
        true if fetched.is_empty() => Orders { goal: Goal::Prepare, ..orders.clone() },
        true => Orders { peers: fetched.into(), ..orders.clone() },
        false => orders.clone(),
    }
}

fn lacks_peers(orders: &Orders) -> bool {
    orders.goal == Goal::Run && orders.peers.is_empty()
}

/// `None` unless it has that list.
fn part_of(roster: &Roster, wants_peers: bool) -> Option<Roster> {
    let part = match wants_peers {
        true => Roster { peers: roster.peers.clone(), ..Roster::default() },
        false => Roster { gang: roster.gang.clone(), ..Roster::default() },
    };
    (part != Roster::default()).then_some(part)
}

async fn pass_on(mut link: Link, mut known: watch::Receiver<Roster>) -> io::Result<()> {
    let GetRosterRequest { wants_peers, .. } = wire::receive(&mut link).await?;
    let passing = async {
        loop {
            let part = part_of(&known.borrow_and_update(), wants_peers);
            match part {
                Some(part) => return wire::send(&mut link, &part).await,
                None => known.changed().await.map_err(io::Error::other)?,
            }
        }
    };
    timeout(SILENCE, passing).await?
}

struct Fetcher {
    node: Arc<Node>,
    id: AttemptId,
    route: Route,
    /// What this node can pass on.
    known: watch::Sender<Roster>,
}

impl Fetcher {
    async fn add_peers(mut self, mut heard: watch::Receiver<Orders>, whole: watch::Sender<Orders>) {
        let known = self.known.clone();
        let mut fetching = pin!(self.fetch(true).fuse());
        let mut fetched = Vec::new();
        loop {
            let orders = heard.borrow_and_update().clone();
            if !orders.peers.is_empty() && known.borrow().peers.is_empty() {
                known.send_modify(|known| known.peers = Peers::pack(orders.peers.clone()));
            }
            whole.send_replace(with_peers(&orders, &fetched));
            tokio::select! {
                changed = heard.changed() => if changed.is_err() { return },
                Roster { peers, .. } = &mut fetching, if lacks_peers(&orders) => {
                    known.send_modify(|known| known.peers = peers.clone());
                    fetched = Peers::unpack(&peers).unwrap_or_default();
                }
            }
        }
    }

    /// It tries for as long as it takes, since the scheduler may be restarting.
    async fn fetch(&mut self, wants_peers: bool) -> Roster {
        let (request, mut backoff) =
            (GetRosterRequest { id: Some(self.id), wants_peers }, Backoff::default());
        match self.ask_upstream(request).await {
            Ok(roster) => return roster,
            Err(why) => tracing::info!("asks the scheduler for attempt {}'s nodes: {why}", self.id),
        }
        let mut last_complaint = String::new();
        loop {
            let complaint = match self.ask_scheduler(request).await {
                Ok(roster) => return roster,
                Err(error) => format!("{error:#}"),
            };
            if std::mem::replace(&mut last_complaint, complaint) != last_complaint {
                tracing::warn!(
                    "attempt {} has no list of its nodes yet: {last_complaint}",
                    self.id
                );
            }
            backoff.wait().await;
        }
    }

    async fn ask_upstream(&mut self, request: GetRosterRequest) -> Result<Roster> {
        let mut link = take::connect(&mut self.route).await.context("it has no other source")?;
        wire::send(&mut link, &request).await?;
        Ok(wire::receive(&mut link).await?)
    }

    async fn ask_scheduler(&self, request: GetRosterRequest) -> Result<Roster> {
        let roster = self.node.data.agents().get_roster(request).await?.into_inner();
        part_of(&roster, request.wants_peers).context("the scheduler has none")
    }
}
