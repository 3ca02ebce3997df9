//! The state folder: one scheduler at a time, and a new cluster only where there was none.

use crate::{
    authority::Authority,
    core::{Cluster, Core, Snapshot, TokenGrant},
    store::{Sqlite, Store},
    vault::{KEY_BYTES, Vault},
};
use anyhow::{Context, Result, bail};
use ranq_files::{create_private_dir, lock_dir, write_private, write_readable};
use ranq_proto::{Profile, Token, TokenKind, random_hex};
use ranq_spec::{Document, to_yaml};
use std::{
    fs::File,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

const DATABASE: &str = "ranq.db";
const ADMIN_PROFILE: &str = "admin.yaml";
const CA_CERTIFICATE: &str = "ca.pem";
const SECRETS_KEY: &str = "secrets.key";
const DATA: &str = "data";
const FIRST_ADMIN: &str = "admin";

pub struct StateDir {
    path: PathBuf,
    _lock: File,
}

impl StateDir {
    pub fn lock(path: &Path) -> Result<Self> {
        let cannot_use = || format!("cannot use {} as the state folder", path.display());
        std::fs::create_dir_all(path)
            .and_then(|()| create_private_dir(&path.join(DATA)))
            .with_context(cannot_use)?;
        let Some(_lock) = lock_dir(path).with_context(cannot_use)? else {
            bail!(
                "another ranq daemon is using {}; stop it, or give another --state",
                path.display()
            );
        };
        Ok(Self { path: path.to_owned(), _lock })
    }

    pub fn data(&self) -> PathBuf {
        self.path.join(DATA)
    }

    pub fn open_store(&self) -> Result<(Sqlite, Snapshot)> {
        let path = self.path.join(DATABASE);
        let cannot_open = || format!("cannot open {}", path.display());
        // The certificate is written after the first commit, so it shows that there was one.
        let had_cluster = self.path.join(CA_CERTIFICATE).exists();
        let lost = || {
            format!(
                "{} is missing or empty, but a cluster has lived here; restore it, or use an empty --state",
                path.display()
            )
        };
        if had_cluster && !path.metadata().is_ok_and(|database| database.len() > 0) {
            bail!(lost());
        }
        // It holds the CA's key. SQLite gives its other files the same mode.
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .with_context(cannot_open)?;
        let store = Sqlite::open(&path).with_context(cannot_open)?;
        let snapshot = match store.load().with_context(cannot_open)? {
            Some(snapshot) => snapshot,
            None if had_cluster => bail!(lost()),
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
        Ok((store, snapshot))
    }

    /// If the key is gone, a new one: jobs that need no secret must not wait for the old.
    pub fn open_vault(&self, snapshot: &Snapshot) -> Result<Vault> {
        let path = self.path.join(SECRETS_KEY);
        if !path.exists() {
            if !snapshot.secrets.is_empty()
                || snapshot.storage.values().any(|storage| storage.key.is_some())
            {
                tracing::error!(
                    "{} is gone; restore it, or set each secret and storage key again",
                    path.display()
                );
            }
            write_private(&path, random_hex(KEY_BYTES)?.as_bytes())
                .with_context(|| format!("cannot write {}", path.display()))?;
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
        let path = self.path.join(ADMIN_PROFILE);
        if path.exists() {
            let way_out = || format!("delete {} to have it written afresh", path.display());
            let profile: Profile =
                Document::open(&path).and_then(|file| file.parse()).with_context(way_out)?;
            return Ok(Token::parse_as(&profile.token, TokenKind::Login)
                .with_context(way_out)?
                .secret);
        }
        let admin = core
            .user_views()
            .into_iter()
            .filter(|user| user.admin)
            .min_by_key(|user| user.name != FIRST_ADMIN);
        if admin.is_none() {
            core.add_user(FIRST_ADMIN, true, None)?;
        }
        let secret = random_hex(Token::SECRET_BYTES)?;
        let user = admin.map_or(FIRST_ADMIN.to_owned(), |user| user.name);
        core.add_token(Token::hash_secret(&secret), TokenGrant::Login { user }, None)?;
        Ok(secret)
    }

    /// Written at each start, since the scheduler's addresses may have changed.
    pub fn publish(&self, admin: &Token, authority: &Authority) -> Result<()> {
        let profile = to_yaml(&Profile { token: admin.to_string(), addresses: Vec::new() })?;
        write_readable(&self.path.join(CA_CERTIFICATE), authority.certificate_pem.as_bytes())
            .and_then(|()| write_private(&self.path.join(ADMIN_PROFILE), profile.as_bytes()))
            .with_context(|| format!("cannot write to {}", self.path.display()))
    }
}
