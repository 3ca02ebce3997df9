//! The way to the scheduler, and how it follows the scheduler to new addresses and a new CA.

use crate::{NodeCredential, Token, connect::tls_config, v1::Directions};
use rustls::ClientConfig;
use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};
use tokio::sync::watch;
use tonic::codegen::http::{HeaderMap, HeaderValue};

const ADDRESSES: &str = "ranq-addresses";
const CA: &str = "ranq-ca";
/// Of the addresses that are no longer advertised, this many are kept.
const MOST_UNADVERTISED: usize = 4;

impl Directions {
    pub fn to_headers(&self) -> io::Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        for (name, value) in [(ADDRESSES, &self.addresses.join(" ")), (CA, &self.ca_fingerprint)] {
            headers.insert(name, value.parse().map_err(io::Error::other)?);
        }
        Ok(headers)
    }

    pub(crate) fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let text = |name| headers.get(name)?.to_str().ok();
        let addresses = text(ADDRESSES)?.split_whitespace().map(String::from).collect();
        Some(Self { addresses, ca_fingerprint: text(CA)?.into() }).filter(Self::is_whole)
    }

    pub fn is_whole(&self) -> bool {
        !self.addresses.is_empty()
            && hex::decode(&self.ca_fingerprint).is_ok_and(|hash| hash.len() == 32)
    }
}

/// How the last dial went.
#[derive(Clone, Default)]
pub(crate) struct Reached {
    pub address: String,
    /// It led to this machine, as a tunnel does too.
    pub is_local: bool,
    /// These had failed by the time that it answered.
    pub failed: Vec<String>,
}

fn is_loopback(address: &str) -> bool {
    address.starts_with("localhost:")
        || address.parse::<SocketAddr>().is_ok_and(|it| it.ip().to_canonical().is_loopback())
}

impl Reached {
    /// The known ones keep their order, since a node's own address follows from the first.
    fn merge(&self, known: &[String], advertised: &[String]) -> Vec<String> {
        let is_schedulers_machine = self.is_local && advertised.contains(&self.address);
        let is_meant = |address: &str| is_schedulers_machine || !is_loopback(address);
        let new = advertised.iter().filter(|it| !known.contains(it) && is_meant(it));
        let (current, others): (Vec<_>, Vec<_>) =
            known.iter().partition(|it| advertised.contains(it));
        let (in_use, mut others): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|it| **it == self.address);
        // A tunnel that is down now may be needed another day.
        others.retain(|it| !(self.failed.contains(it) && is_meant(it)));
        others.truncate(MOST_UNADVERTISED);
        in_use.into_iter().chain(current).chain(new).chain(others).cloned().collect()
    }
}

/// What each dial of its connections uses. Clones share it.
#[derive(Clone)]
pub struct Route {
    directions: watch::Sender<Directions>,
    dialling: Arc<Mutex<(Arc<ClientConfig>, Reached)>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn tls_for(to: &Directions, credential: Option<&NodeCredential>) -> io::Result<Arc<ClientConfig>> {
    tls_config(&to.ca_fingerprint, credential).map(Arc::new).map_err(io::Error::other)
}

impl Route {
    pub fn new(directions: Directions, credential: Option<&NodeCredential>) -> io::Result<Self> {
        let dialling = Mutex::new((tls_for(&directions, credential)?, Reached::default())).into();
        Ok(Self { directions: watch::Sender::new(directions), dialling })
    }

    /// The connections that are open stay as they are.
    pub fn set(
        &self,
        directions: Directions,
        credential: Option<&NodeCredential>,
    ) -> io::Result<()> {
        let (tls, mut dialling) = (tls_for(&directions, credential)?, lock(&self.dialling));
        dialling.0 = tls;
        self.directions.send_replace(directions);
        Ok(())
    }

    pub fn directions(&self) -> Directions {
        self.directions.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Directions> {
        self.directions.subscribe()
    }

    /// The addresses to keep, now that the scheduler has said which it advertises.
    pub fn merge(&self, known: &[String], advertised: &[String]) -> Vec<String> {
        lock(&self.dialling).1.merge(known, advertised)
    }

    pub(crate) fn to_dial(&self) -> (Directions, Arc<ClientConfig>) {
        let dialling = lock(&self.dialling);
        (self.directions(), dialling.0.clone())
    }

    pub(crate) fn note(&self, reached: Reached) {
        lock(&self.dialling).1 = reached;
    }
}

type Save = Box<dyn Fn(&Token) -> bool + Send + Sync>;

/// A token, which learns from the headers of the scheduler's answers.
pub(crate) struct Login {
    pub route: Route,
    fixed: Vec<String>,
    /// As it has learnt, and as it was last saved. The scheduler is shown the latter.
    token: Mutex<(Token, HeaderValue)>,
    save: Save,
}

fn bearer(token: &Token) -> io::Result<HeaderValue> {
    let mut bearer: HeaderValue = format!("Bearer {token}").parse().map_err(io::Error::other)?;
    bearer.set_sensitive(true);
    Ok(bearer)
}

fn to_dial(token: &Token, fixed: &[String]) -> Directions {
    let addresses = if fixed.is_empty() { &token.addresses } else { fixed };
    Directions { addresses: addresses.into(), ..token.directions() }
}

impl Login {
    pub fn new(token: &Token, fixed: &[String], save: Save) -> io::Result<Self> {
        let route = Route::new(to_dial(token, fixed), None)?;
        Ok(Self { route, fixed: fixed.into(), token: (token.clone(), bearer(token)?).into(), save })
    }

    pub fn bearer(&self) -> HeaderValue {
        lock(&self.token).1.clone()
    }

    /// Returns whether a new CA has been saved.
    pub fn learn(&self, heard: Directions) -> bool {
        let (known, shown) = &mut *lock(&self.token);
        let addresses = self.route.merge(&known.addresses, &heard.addresses);
        let new = known.clone().redirected(Directions { addresses, ..heard });
        if new == *known
            || new.addresses.is_empty()
            || self.route.set(to_dial(&new, &self.fixed), None).is_err()
        {
            return false;
        }
        let old = std::mem::replace(known, new);
        let Some(saved) = bearer(known).ok().filter(|_| (self.save)(known)) else { return false };
        *shown = saved;
        old.ca_fingerprint != known.ca_fingerprint
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_addresses_are_learnt_and_those_that_may_work_are_kept() {
        // What is known, what is advertised, the one that answered and those that failed, and the result.
        for (known, advertised, dialled, wanted) in [
            ("old:1", "new:1 old:1", "old:1", "old:1 new:1"),
            ("old:1 new:1", "new:1", "new:1 old:1", "new:1"),
            ("old:1 new:1", "new:1", "new:1", "new:1 old:1"),
            ("a:1 balancer:1", "a:1 b:1", "balancer:1 a:1", "balancer:1 a:1 b:1"),
            ("a:1 b:1", "b:1 a:1", "b:1 a:1", "a:1 b:1"),
            ("a:1", "a:1 127.0.0.1:1 [::1]:1 localhost:1", "a:1", "a:1"),
            ("localhost:9", "a:1 127.0.0.1:1", "localhost:9", "localhost:9 a:1"),
            ("localhost:9 a:1", "a:1", "a:1 localhost:9", "a:1 localhost:9"),
            ("127.0.0.1:1", "127.0.0.1:1 127.0.0.2:1", "127.0.0.1:1", "127.0.0.1:1 127.0.0.2:1"),
            ("a:1 b:1 c:1 d:1 e:1 f:1", "f:1", "f:1", "f:1 a:1 b:1 c:1 d:1"),
        ] {
            let list = |text: &str| Vec::from_iter(text.split(' ').map(String::from));
            let mut failed = list(dialled);
            let address = failed.remove(0);
            let reached = Reached { is_local: is_loopback(&address), address, failed };
            assert_eq!(reached.merge(&list(known), &list(advertised)), list(wanted), "{known}");
        }
    }
}
