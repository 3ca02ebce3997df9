//! The credentials that were good when the core was last asked, and what their holders have open.

use super::{lock, peers::Peer};
use crate::{
    core::reactor,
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
    /// Whether its user was an admin at the last review, and their account.
    rights: Mutex<Option<(bool, String)>>,
    /// The CA in the token of its last call, if it has made one since the last review.
    used_under: Mutex<Option<String>>,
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
        let rights = rights_of(state, &credential);
        Ok(passes.entry(credential).or_insert_with(|| Pass::new(allowance, rights)).clone())
    }

    /// Notes the use of tokens. Ends the calls of the passes that no longer hold, and returns those.
    pub async fn review(self: &Arc<Self>, engine: &Engine) -> Vec<Arc<Pass>> {
        let passes = self.clone();
        let note_uses = move |state: &mut State| {
            for (credential, pass) in &lock(&passes.known).passes {
                if let Credential::Token { secret_hash } = credential
                    && let Some(ca) = lock(&pass.used_under).take()
                {
                    reactor::on_token_used(&mut state.core, secret_hash, &ca);
                }
            }
            Ok(())
        };
        let passes = self.clone();
        let review = move |state: &State, ()| {
            let (mut known, mut ended) = (lock(&passes.known), Vec::new());
            known.allowances.retain(|_, allowance| Arc::strong_count(allowance) > 1);
            known.passes.retain(|credential, pass| {
                let holds = credential.holder(state).and_then(|_| pass.check(state, credential));
                let Err(why) = holds else { return true };
                pass.why_ended.send_replace(Some(why));
                ended.push(pass.clone());
                false
            });
            Ok(ended)
        };
        engine.call_then(note_uses, review).await.unwrap_or_default()
    }
}

/// `None` unless it is a login token. A job's token has no rights that can change.
fn rights_of(state: &State, credential: &Credential) -> Option<(bool, String)> {
    let caller = credential.user(state).ok().filter(|_| !credential.is_job())?;
    Some((caller.admin, state.tables().user(&caller.name).ok()?.account.name.clone()))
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
    fn new(allowance: Arc<Allowance>, rights: Option<(bool, String)>) -> Arc<Self> {
        Arc::new(Self {
            allowance,
            why_ended: Default::default(),
            peers: Mutex::default(),
            rights: rights.into(),
            used_under: Mutex::default(),
        })
    }

    /// A stream is judged when it opens, so it must open again after its user has lost a right.
    fn check(&self, state: &State, credential: &Credential) -> Result<(), Status> {
        let mut rights = lock(&self.rights);
        match (std::mem::replace(&mut *rights, rights_of(state, credential)), &*rights) {
            (Some((was_admin, old)), Some((is_admin, new)))
                if (was_admin && !is_admin) || old != *new =>
            {
                Err(Status::unavailable("an admin has changed your rights; make the call again"))
            }
            _ => Ok(()),
        }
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

    pub fn call(&self, ca_fingerprint: Option<String>) -> Result<OwnedSemaphorePermit, Status> {
        *lock(&self.used_under) = ca_fingerprint;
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
            let pass = Pass::new(Allowance::new(&holder), None);
            let mut peers = Vec::from_iter((0..most).map(|_| Arc::<Peer>::default()));
            peers.iter().chain(&peers).for_each(|peer| pass.admit(peer).unwrap());
            let refusal = pass.admit(&Arc::default()).unwrap_err();
            assert!(refusal.message().contains(&format!("{most} connections open")));
            peers.pop();
            pass.admit(&Arc::default()).unwrap();
        }
    }
}
