//! Secrets: each user's own, and those that an admin shares with all.

use super::{Caller, Core, Refusal, RowKey, Time, view::timestamp};
use crate::vault::Sealed;
use ranq_proto::v1::{self, Hidden, SecretName, secret_name::Owner};
use ranq_spec::{check_secret_name, did_you_mean};
use serde::{Deserialize, Serialize};

const MOST_PER_OWNER: usize = 1000;

/// Keyed by `USER/NAME`, or `/NAME` if shared.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Secret {
    value: Sealed,
    set_at: Time,
}

impl Core {
    fn secrets_of(&self, owner: &str) -> impl Iterator<Item = (&str, &Secret)> {
        let prefix = format!("{owner}/");
        let from_first = self.state.secrets.range(prefix.clone()..);
        from_first.map_while(move |(key, secret)| Some((key.strip_prefix(&prefix)?, secret)))
    }

    /// Empty for a shared one.
    fn secret_owner(&self, secret: &SecretName, caller: &Caller) -> Result<String, Refusal> {
        check_secret_name(&secret.name).map_err(Refusal::Invalid)?;
        match &secret.owner {
            Some(Owner::Shared(true)) => caller.require_admin().map(|()| String::new()),
            Some(Owner::User(user)) if *user != caller.name => {
                caller.require_admin().and_then(|()| self.user(user)).map(|_| user.clone())
            }
            _ => Ok(caller.name.clone()),
        }
    }

    pub fn set_secret(
        &mut self,
        secret: &SecretName,
        value: Sealed,
        by: &Caller,
    ) -> Result<(), Refusal> {
        let owner = self.secret_owner(secret, by)?;
        if self.secrets_of(&owner).filter(|(name, _)| *name != secret.name).count()
            >= MOST_PER_OWNER
        {
            let why =
                format!("there are {MOST_PER_OWNER} secrets already; `ranq secret remove` some");
            return Err(Refusal::Invalid(why));
        }
        let key = format!("{owner}/{}", secret.name);
        self.state.secrets.insert(key.clone(), Secret { value, set_at: self.now });
        self.changed.insert(RowKey::Secret(key));
        self.resend_pool_settings(|pool| {
            pool.containers.logins.values().any(|name| *name == secret.name)
        });
        Ok(())
    }

    pub fn remove_secret(&mut self, secret: &SecretName, by: &Caller) -> Result<(), Refusal> {
        let key = format!("{}/{}", self.secret_owner(secret, by)?, secret.name);
        if self.state.secrets.remove(&key).is_none() {
            return Err(Refusal::NotFound(format!(
                "there is no secret {} of that owner; `ranq secret list` shows whose each is",
                secret.name
            )));
        }
        self.changed.insert(RowKey::Secret(key));
        Ok(())
    }

    pub(super) fn remove_secrets_of(&mut self, user: &str) {
        let prefix = format!("{user}/");
        let removed = self.state.secrets.extract_if(.., |key, _| key.starts_with(&prefix));
        self.changed.extend(removed.map(|(key, _)| RowKey::Secret(key)));
    }

    /// The user's own wins over a shared one.
    pub(super) fn secret(&self, user: &str, name: &str) -> Result<Hidden, Refusal> {
        let found =
            [user, ""].iter().find_map(|owner| self.state.secrets.get(&format!("{owner}/{name}")));
        let Some(secret) = found else {
            let known = self.secrets_of(user).chain(self.secrets_of("")).map(|(name, _)| name);
            let hint = did_you_mean(name, known);
            return Err(Refusal::NotFound(format!(
                "{user} has no secret {name}; `ranq secret set {name}` sets it{hint}"
            )));
        };
        self.unseal(&secret.value, &format!("secret {name}"))
    }

    pub(super) fn unseal(&self, sealed: &Sealed, what: &str) -> Result<Hidden, Refusal> {
        self.settings.vault.open(sealed).ok_or_else(|| {
            Refusal::NotNow(format!(
                "{what} cannot be decrypted; set it again, or restore the scheduler's secrets.key"
            ))
        })
    }

    pub fn secret_views(&self, caller: &Caller) -> Vec<v1::Secret> {
        let view = |(key, secret): (&String, &Secret)| {
            let (owner, name) = key.split_once('/')?;
            (caller.admin || owner.is_empty() || owner == caller.name).then(|| v1::Secret {
                name: name.into(),
                user: (!owner.is_empty()).then(|| owner.into()),
                set_at: Some(timestamp(secret.set_at)),
            })
        };
        self.state.secrets.iter().filter_map(view).collect()
    }
}
