//! The credentials that were good when the core was last asked, and what their holders have open.

use super::{lock, peers::Peer};
use crate::{
    engine::Engine,
    services::credential::{Credential, Holder},
    state::State,
};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tonic::Status;

/// Of calls, and of connections. `ranq run` holds two calls.
const MOST_PER_CALLER: usize = 2048;
/// All the nodes of a pool may join at once.
const MOST_JOINING: usize = 16_384;
/// Wrong tokens get no more of the engine's queue than this.
const LOOKUPS_AT_ONCE: usize = 256;

pub struct Passes {
    known: Mutex<Known>,
    lookups: Semaphore,
}

#[derive(Default)]
struct Known {
    passes: HashMap<Credential, Arc<Pass>>,
    /// All of a user's tokens share one.
    allowances: HashMap<Holder, Arc<Allowance>>,
}

pub struct Pass {
    allowance: Arc<Allowance>,
    why_ended: watch::Sender<Option<Status>>,
    peers: Mutex<Vec<Weak<Peer>>>,
}

struct Allowance {
    holder: Holder,
    most: usize,
    calls: Arc<Semaphore>,
    connections: Arc<Semaphore>,
}

impl Default for Passes {
    fn default() -> Self {
        Self { known: Mutex::default(), lookups: Semaphore::new(LOOKUPS_AT_ONCE) }
    }
}

impl Passes {
    /// Only a credential's first call waits for the engine.
    pub async fn get(
        self: &Arc<Self>,
        engine: &Engine,
        credential: &Credential,
    ) -> Result<Arc<Pass>, Status> {
        if let Some(pass) = lock(&self.known).passes.get(credential) {
            return Ok(pass.clone());
        }
        let _turn = self.lookups.acquire().await;
        let (passes, credential) = (self.clone(), credential.clone());
        engine.call(move |state| passes.issue(state, credential)).await
    }

    fn issue(&self, state: &mut State, credential: Credential) -> Result<Arc<Pass>, Status> {
        credential.readmit(state);
        let holder = credential.holder(state)?;
        let Known { passes, allowances } = &mut *lock(&self.known);
        let allowance = allowances.entry(holder).or_insert_with_key(Allowance::new).clone();
        Ok(passes.entry(credential).or_insert_with(|| Pass::new(allowance)).clone())
    }

    /// Ends their calls, and returns them.
    pub async fn end_the_invalid(self: &Arc<Self>, engine: &Engine) -> Vec<Arc<Pass>> {
        let passes = self.clone();
        let review = move |state: &State, ()| {
            let (mut known, mut ended) = (lock(&passes.known), Vec::new());
            known.allowances.retain(|_, allowance| Arc::strong_count(allowance) > 1);
            known.passes.retain(|credential, pass| {
                let Err(why) = credential.holder(state) else { return true };
                pass.why_ended.send_replace(Some(why));
                ended.push(pass.clone());
                false
            });
            Ok(ended)
        };
        engine.call_then(|_| Ok(()), review).await.unwrap_or_default()
    }
}

impl Allowance {
    fn new(holder: &Holder) -> Arc<Self> {
        let most = if let Holder::Joiner(_) = holder { MOST_JOINING } else { MOST_PER_CALLER };
        let [calls, connections] = [(); 2].map(|()| Arc::new(Semaphore::new(most)));
        Arc::new(Self { holder: holder.clone(), most, calls, connections })
    }

    fn take(&self, from: &Arc<Semaphore>, what: &str) -> Result<OwnedSemaphorePermit, Status> {
        from.clone().try_acquire_owned().map_err(|_| {
            Status::resource_exhausted(format!(
                "{} has {} {what} open, which is the limit; end some. \
                 One `ranq wait` can wait for many jobs",
                self.holder, self.most
            ))
        })
    }
}

impl Pass {
    fn new(allowance: Arc<Allowance>) -> Arc<Self> {
        Arc::new(Self { allowance, why_ended: Default::default(), peers: Mutex::default() })
    }

    /// Counts the connection against the holder, if this is its first call with this pass.
    pub fn admit(self: &Arc<Self>, peer: &Arc<Peer>) -> Result<(), Status> {
        peer.admit(self, || {
            let slot = self.allowance.take(&self.allowance.connections, "connections")?;
            let mut peers = lock(&self.peers);
            if peers.len() == peers.capacity() {
                peers.retain(|peer| peer.strong_count() > 0);
            }
            peers.push(Arc::downgrade(peer));
            Ok(slot)
        })
    }

    pub fn call(&self) -> Result<OwnedSemaphorePermit, Status> {
        self.allowance.take(&self.allowance.calls, "calls")
    }

    /// Resolves, with the reason, once the credential is no longer good.
    pub fn ended(&self) -> impl Future<Output = Status> + use<> {
        let mut why_ended = self.why_ended.subscribe();
        async move {
            let why = why_ended.wait_for(Option::is_some).await.ok().and_then(|why| why.clone());
            why.unwrap_or_else(|| Status::unavailable("the scheduler is stopping"))
        }
    }

    pub fn close_connections(&self) {
        lock(&self.peers).iter().filter_map(Weak::upgrade).for_each(|peer| peer.close());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_counts_once_and_until_it_closes() {
        for (holder, most) in [
            (Holder::User("ada".into()), MOST_PER_CALLER),
            (Holder::Joiner("p".into()), MOST_JOINING),
        ] {
            let pass = Pass::new(Allowance::new(&holder));
            let mut peers = Vec::from_iter((0..most).map(|_| Arc::<Peer>::default()));
            peers.iter().chain(&peers).for_each(|peer| pass.admit(peer).unwrap());
            let refusal = pass.admit(&Arc::default()).unwrap_err();
            assert!(refusal.message().contains(&format!("{most} connections open")));
            peers.pop();
            pass.admit(&Arc::default()).unwrap();
        }
    }
}
