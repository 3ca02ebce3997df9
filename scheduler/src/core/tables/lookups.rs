//! Finds rows by the names that users type, with words for those that are not there.

use super::{Table, Tables};
use crate::core::model::{Caller, Job, Node, Pool, Refusal, Secret, Storage, User};
use ranq_spec::did_you_mean;
use std::collections::BTreeMap;

fn named<'a, V>(
    rows: &'a BTreeMap<String, V>,
    name: &str,
    (kind, command): (&str, &str),
) -> Result<&'a V, Refusal> {
    rows.get(name).ok_or_else(|| {
        let hint = did_you_mean(name, rows.keys().map(String::as_str));
        Refusal::NotFound(format!("there is no {kind} {name:?} in `ranq {command}`{hint}"))
    })
}

impl Tables {
    pub fn user(&self, name: &str) -> Result<&User, Refusal> {
        named(&self.users, name, ("user", "user list"))
    }

    /// The user, with the rights that they have now.
    pub fn caller(&self, name: &str) -> Result<Caller, Refusal> {
        Ok(Caller::new(name, self.user(name)?.admin))
    }

    /// The rights with which the job starts now.
    pub fn owner(&self, job: &Job) -> Result<Caller, Refusal> {
        self.caller(&job.user).map(|user| Caller { admin: user.admin && !job.is_from_job, ..user })
    }

    pub fn pool(&self, name: &str) -> Result<&Pool, Refusal> {
        named(&self.pools, name, ("pool", "pools"))
    }

    pub fn node(&self, name: &str) -> Result<&Node, Refusal> {
        named(self.nodes.by_name(), name, ("node", "nodes"))
    }

    pub fn storage(&self, name: &str, caller: &Caller) -> Result<&Storage, Refusal> {
        match self.storage.get(name) {
            Some(storage) if storage.admits(caller) => Ok(storage),
            Some(_) => Err(Refusal::Forbidden(format!(
                "{} may not use storage {name}; an admin says who may with `ranq storage add --users`",
                caller.name
            ))),
            None => {
                let known = self.storage.iter().filter(|(_, storage)| storage.admits(caller));
                let hint = did_you_mean(name, known.map(|(name, _)| name.as_str()));
                Err(Refusal::NotFound(format!(
                    "there is no storage {name}; an admin adds it with `ranq storage add {name} SOURCE`{hint}"
                )))
            }
        }
    }
}

impl Table<String, Secret> {
    /// The owner of the shared secrets is the empty name.
    pub fn names_of(&self, owner: &str) -> impl Iterator<Item = &str> {
        let prefix = format!("{owner}/");
        self.range(prefix.clone()..).map_while(move |(key, _)| key.strip_prefix(&prefix))
    }
}
