//! The state folder: one scheduler at a time, and a new cluster only where there was none.

use crate::{
    Location,
    authority::Authority,
    core::{
        Core,
        model::{Act, Caller, Cluster, TokenGrant},
        reactor,
        tables::Snapshot,
    },
    data::Ballast,
    store::{Sqlite, Store, TooNew},
    vault::{KEY_BYTES, Vault},
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use ranq_files::{create_private_dir, lock_dir, write_private, write_readable};
use ranq_proto::{Profile, Token, TokenKind, random_hex, v1::EventKind};
use ranq_spec::{Document, to_yaml};
use std::{fs::File, io, os::unix::fs::OpenOptionsExt, path::Path};

const FIRST_ADMIN: &str = "admin";
const RESTORE: &str = "`ranq scheduler restore` brings a backup back";

pub struct StateDir {
    at: Location,
    pub ballast: Ballast,
    _lock: File,
}

impl StateDir {
    pub fn lock(at: &Location) -> Result<Self> {
        let path = &at.state;
        let cannot_use = || format!("cannot use {} as the state folder", path.display());
        std::fs::create_dir_all(path).with_context(cannot_use)?;
        let ballast = Ballast::new(path, at.is_on_sqlite());
        let Some(_lock) = ballast.retry(|| lock_dir(path)).with_context(cannot_use)? else {
            bail!(
                "another ranq daemon is using {}; stop it, or give another --state",
                path.display()
            );
        };
        create_private_dir(&at.data())
            .with_context(|| format!("cannot make {}", at.data().display()))?;
        Ok(Self { at: at.clone(), ballast, _lock })
    }

    fn had_cluster(&self) -> bool {
        // Both are made after the first commit, so they show that there was one.
        self.at.ca_certificate().exists() || self.at.data().join("claims").exists()
    }

    pub fn open_sqlite(&self) -> Result<Sqlite> {
        let path = self.at.sqlite();
        if self.had_cluster() && !path.metadata().is_ok_and(|database| database.len() > 0) {
            bail!(
                "{} is missing or empty, but a cluster has lived here; \
                 give its --database if it has one, or else {RESTORE}",
                path.display()
            );
        }
        // It holds the CA's key. SQLite gives its other files the same mode.
        let make = || File::options().create(true).append(true).mode(0o600).open(&path).map(drop);
        make().with_context(|| format!("cannot open {}", path.display()))?;
        Sqlite::open_with_ballast(&path, self.ballast.clone()).map_err(|error| {
            match error.is::<TooNew>() {
                true => error.context(format!("cannot open {}", path.display())),
                false if Sqlite::is_full(&error) => anyhow!(
                    "cannot open {}: {error:#}; see that its disk has free space",
                    path.display()
                ),
                false => anyhow!("cannot open {}: {error:#}; {RESTORE}", path.display()),
            }
        })
    }

    /// What the store holds, or a new cluster.
    pub fn load(&self, store: &dyn Store) -> Result<Snapshot> {
        let loaded = store.load().with_context(|| format!("cannot read the state ({RESTORE})"))?;
        let snapshot = match loaded {
            Some(snapshot) => self.check_belongs_to(&snapshot.cluster).map(|()| snapshot)?,
            None if self.had_cluster() => bail!(
                "the database is empty, but a cluster has lived here; \
                 `ranq scheduler migrate` moves one from SQLite, and {RESTORE}"
            ),
            None => {
                let (ca_certificate_pem, ca_key_pem) = Authority::generate()?;
                let cluster = Cluster {
                    incarnation: random_hex(8)?,
                    ca_certificate_pem,
                    ca_key_pem,
                    ..Cluster::default()
                };
                Snapshot { cluster, ..Snapshot::default() }
            }
        };
        let (owner, certificate) = (self.at.data_owner(), snapshot.cluster.first_ca());
        self.write(&owner, certificate, write_private)?;
        Ok(snapshot)
    }

    pub fn check_belongs_to(&self, cluster: &Cluster) -> Result<()> {
        self.check_is_not_anothers(cluster).and_then(|()| Self::check_files(&self.at, cluster))
    }

    pub fn check_is_not_anothers(&self, cluster: &Cluster) -> Result<()> {
        for (path, flag) in [(self.at.ca_certificate(), "state"), (self.at.data_owner(), "files")] {
            let is_anothers =
                std::fs::read_to_string(&path).is_ok_and(|known| !cluster.has_had_ca(&known));
            ensure!(!is_anothers, "{} is another cluster's; give another --{flag}", path.display());
        }
        Ok(())
    }

    /// A share that is not mounted looks like a folder that has lost every log and output.
    pub fn check_files(at: &Location, cluster: &Cluster) -> Result<()> {
        let owner = std::fs::read_to_string(at.data_owner()).unwrap_or_default();
        ensure!(
            at.is_one_folder() || owner == cluster.first_ca(),
            "{} does not hold this cluster's files; give every scheduler the same --files, \
             and see that it is mounted",
            at.files().display()
        );
        Ok(())
    }

    /// If the key is gone, a new one: jobs that need no secret must not wait for the old.
    pub fn open_vault(&self, snapshot: &Snapshot) -> Result<Vault> {
        let path = self.at.secrets_key();
        if !path.exists() {
            if !snapshot.secrets.is_empty()
                || snapshot.storage.values().any(|storage| storage.key.is_some())
            {
                tracing::error!(
                    "{} is gone; restore it, or set each secret and storage key again",
                    path.display()
                );
            }
            self.write(&path, &random_hex(KEY_BYTES)?, write_private)?;
        }
        let key = std::fs::read_to_string(&path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        Vault::new(&key).with_context(|| {
            format!(
                "{} is damaged; restore it, or delete it and set each secret again",
                path.display()
            )
        })
    }

    /// The secret in `admin.yaml`. If that file is gone, a new one, which is the way back in.
    pub fn admin_secret(&self, core: &mut Core) -> Result<String> {
        let path = self.at.admin_profile();
        if path.exists() {
            let way_out = || format!("delete {} to have it written afresh", path.display());
            let profile: Profile =
                Document::open(&path).and_then(|file| file.parse()).with_context(way_out)?;
            return Ok(Token::parse_as(&profile.token, TokenKind::Login)
                .with_context(way_out)?
                .secret);
        }
        let admin = core.tables().users.iter().filter(|(_, user)| user.admin).map(|(name, _)| name);
        let admin = admin.min_by_key(|name| *name != FIRST_ADMIN).cloned();
        if admin.is_none() {
            reactor::on_add_user(core, FIRST_ADMIN, true, None)?;
        }
        let secret = random_hex(Token::SECRET_BYTES)?;
        let user = admin.unwrap_or(FIRST_ADMIN.into());
        let by = Caller::new(&user, true);
        let (hash, grant) = (Token::hash_secret(&secret), TokenGrant::Login { user });
        let id = reactor::on_add_token(core, hash, grant, None, None)?;
        if core.tables().cluster.epoch > 1 {
            let what = format!("was given token {id} in admin.yaml, which was missing at a start");
            reactor::on_act(core, &by, Act::new(EventKind::TokenCreated, what));
        }
        Ok(secret)
    }

    /// Written at each start, since the scheduler's addresses and CAs may have changed.
    pub fn publish(&self, admin: &Token, certificates_pem: &str) -> Result<()> {
        let profile = to_yaml(&Profile { token: admin.to_string(), addresses: Vec::new() })?;
        self.write(&self.at.ca_certificate(), certificates_pem, write_readable)?;
        self.write(&self.at.admin_profile(), &profile, write_private)
    }

    /// Leaves a file alone that is right already, so that a start needs little free space.
    fn write(
        &self,
        path: &Path,
        text: &str,
        replace: fn(&Path, &[u8]) -> io::Result<()>,
    ) -> Result<()> {
        if std::fs::read_to_string(path).is_ok_and(|known| known == text) {
            return Ok(());
        }
        let written = self.ballast.retry(|| replace(path, text.as_bytes()));
        written.with_context(|| format!("cannot write {}", path.display()))
    }
}
