//! Trades a join token for a certificate, and that for one from a new CA. No key leaves the node.

use crate::state_dir::StateDir;
use anyhow::{Context, Result, anyhow, bail};
use ranq_files::write_private;
use ranq_proto::{
    Backoff, Connection, NodeCredential, Route, Token, TokenKind, describe, is_transient,
    sha256_hex,
    v1::{AttemptId, Directions, JoinRequest},
};
use rcgen::{CertificateParams, KeyPair};
use serde::{Deserialize, Serialize};
use std::{fs, io, os::unix::fs::PermissionsExt, path::Path};
use tonic::Code;

const NODE_FILE: &str = "node.json";
const KEY_FILE: &str = "key.pem";
/// Until the join has passed, so that a refused one costs no older identity.
const NEW_KEY_FILE: &str = "new-key.pem";

/// It is in force once `node.json` has its certificate.
const RENEWED_KEY_FILE: &str = "renewed-key.pem";

/// The stored form is `identity/node.json`, with the key beside it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    pub addresses: Vec<String>,
    ca_fingerprint: String,
    certificate_pem: String,
    /// Where this file was written; see `StateDir::machine`.
    pub machine: String,
    /// The CAs that it had before, which its join token may still name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    former_cas: Vec<String>,
    /// The hash of the whole token whose addresses it last took.
    #[serde(default)]
    token_hash: String,
    /// Its key may still be in `RENEWED_KEY_FILE`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_renewed: bool,
    #[serde(skip)]
    key_pem: String,
    /// The id of the token that this agent was started with.
    #[serde(skip)]
    pub join_token: String,
}

impl Identity {
    pub fn load(state: &StateDir) -> Result<Option<Self>> {
        let read = |name| read_text(&state.identity().join(name));
        let stored = match read(NODE_FILE) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            json => json.and_then(|json| {
                let stored: Self = serde_json::from_str(&json)?;
                let renewed = read(RENEWED_KEY_FILE).ok().filter(|_| stored.is_renewed);
                Ok(Self { key_pem: renewed.map_or_else(|| read(KEY_FILE), Ok)?, ..stored })
            }),
        };
        stored
            .map(Some)
            .with_context(|| format!("cannot read this node's identity; {}", way_out(state)))
    }

    fn save(&self, state: &StateDir) -> Result<()> {
        store(&state.identity().join(NODE_FILE), &serde_json::to_vec_pretty(self)?)
    }

    /// Puts a renewed key in its usual place.
    fn settle_key(&mut self, state: &StateDir) -> Result<()> {
        if self.is_renewed {
            store(&state.identity().join(KEY_FILE), self.key_pem.as_bytes())?;
            // Or the next renewal would take it for a new key.
            let _ = fs::remove_file(state.identity().join(RENEWED_KEY_FILE));
            Self { is_renewed: false, ..self.clone() }.save(state)?;
            self.is_renewed = false;
        }
        Ok(())
    }

    /// Takes in what the scheduler has said of itself. For a new CA it gets a new certificate.
    pub async fn follow(
        &mut self,
        heard: &Directions,
        route: &Route,
        state: &StateDir,
    ) -> Result<()> {
        self.settle_key(state)?;
        let mut new =
            Self { addresses: route.merge(&self.addresses, &heard.addresses), ..self.clone() };
        if heard.ca_fingerprint != self.ca_fingerprint {
            let (key, signing_request_pem) = new_key(&state.identity().join(RENEWED_KEY_FILE))?;
            let request = JoinRequest { name: self.name.clone(), signing_request_pem };
            let renewed = Connection::on_route(route).agents().renew_certificate(request).await;
            new.certificate_pem =
                renewed.map_err(|status| anyhow!(describe(&status)))?.into_inner().certificate_pem;
            new.former_cas
                .push(std::mem::replace(&mut new.ca_fingerprint, heard.ca_fingerprint.clone()));
            (new.key_pem, new.is_renewed) = (key.serialize_pem(), true);
        } else if new.addresses == self.addresses {
            return Ok(());
        }
        new.save(state)?;
        route.set(new.directions(), Some(&new.credential()))?;
        tracing::info!(
            "the scheduler is at {}, under CA {:.16}",
            new.addresses.join(" or "),
            new.ca_fingerprint
        );
        *self = new;
        self.settle_key(state)
    }

    /// Whether the token, which names a CA that this node has never had, is from its cluster's next.
    async fn is_known_at(&self, token: &Token) -> Result<bool> {
        let there = Self { addresses: token.addresses.clone(), ..self.clone() }.connect()?;
        let refusal = there.agents().get_earlier_outputs(AttemptId::default()).await.err();
        Ok(!refusal.as_ref().is_some_and(is_transient))
    }

    /// After a join it awaits `end_old_jobs`, since those belong to the identity before.
    pub async fn load_or_join(
        state: &StateDir,
        token_file: Option<&Path>,
        given_name: Option<&str>,
        end_old_jobs: impl Future<Output = ()>,
    ) -> Result<Self> {
        let (name, machine) =
            (given_name.map_or_else(crate::network::host_name, String::from), state.machine());
        token_file.inspect(|file| keep_from_jobs(file));
        let token = token_file
            .context("this node has not joined; give --token-file, from `ranq token create`")
            .and_then(read_token);
        let mut stored = Self::load(state)?;
        if let Some(original) = stored.as_mut().filter(|stored| stored.machine != machine) {
            // The records speak of another agent's processes, which are not ours to end.
            state.set_jobs_aside()?;
            if original.name == name {
                original.machine.clone_from(&machine);
                original.save(state)?;
            } else {
                tracing::warn!(
                    "this folder is a copy of node {}'s, so it must join afresh",
                    original.name
                );
                stored = None;
            }
        }
        let Some(mut identity) = stored else {
            ranq_spec::check_name("node", &name).map_err(|why| anyhow!("{why}; give --name"))?;
            let identity =
                join(&token?, name, machine, &state.identity().join(NEW_KEY_FILE)).await?;
            end_old_jobs.await;
            state.set_jobs_aside()?;
            store(&state.identity().join(KEY_FILE), identity.key_pem.as_bytes())?;
            identity.save(state)?;
            fs::remove_file(state.identity().join(NEW_KEY_FILE))?;
            return Ok(identity);
        };
        if given_name.is_some_and(|name| name != identity.name) {
            bail!("this state folder is node {}'s; {}", identity.name, way_out(state));
        }
        // The token is no longer needed, but a newer one may know where the scheduler has moved.
        if let Ok(token) = token {
            let mut had = identity.former_cas.iter().chain([&identity.ca_fingerprint]);
            if !had.any(|ca| *ca == token.ca_fingerprint) && !identity.is_known_at(&token).await? {
                bail!(
                    "the token is for another cluster than this node has joined, or for a later CA; {}",
                    way_out(state)
                );
            }
            // The same token as before must not undo what the node has learnt since.
            let (token_hash, join_token) = marks_of(&token);
            identity.join_token = join_token;
            if token_hash != identity.token_hash {
                (identity.addresses, identity.token_hash) = (token.addresses, token_hash);
                identity.save(state)?;
            }
        }
        Ok(identity)
    }

    fn directions(&self) -> Directions {
        Directions {
            addresses: self.addresses.clone(),
            ca_fingerprint: self.ca_fingerprint.clone(),
        }
    }

    fn credential(&self) -> NodeCredential {
        NodeCredential {
            certificate_pem: self.certificate_pem.clone(),
            key_pem: self.key_pem.clone(),
        }
    }

    pub fn route(&self) -> Result<Route> {
        Route::new(self.directions(), Some(&self.credential()))
            .context("this node's key is unusable")
    }

    pub fn connect(&self) -> Result<Connection> {
        Ok(Connection::on_route(&self.route()?))
    }
}

/// The hash of the whole token, and its id.
fn marks_of(token: &Token) -> (String, String) {
    let id = Token::id_of(&Token::hash_secret(&token.secret)).into();
    (sha256_hex(token.to_string().as_bytes()), id)
}

/// Returns it with its signing request. It is stored first, so that a call whose answer is lost can
/// be repeated.
fn new_key(file: &Path) -> Result<(KeyPair, String)> {
    let key = match read_text(file).ok().and_then(|pem| KeyPair::from_pem(&pem).ok()) {
        Some(key) => key,
        None => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?,
    };
    store(file, key.serialize_pem().as_bytes())?;
    let signing_request_pem = CertificateParams::default().serialize_request(&key)?.pem()?;
    Ok((key, signing_request_pem))
}

fn read_text(file: &Path) -> io::Result<String> {
    String::from_utf8(ranq_spec::input::read_file(file)?).map_err(io::Error::other)
}

fn store(file: &Path, contents: &[u8]) -> Result<()> {
    write_private(file, contents).map_err(|error| {
        anyhow!("cannot write {}: {error}; mend that, and start the agent again", file.display())
    })
}

pub fn way_out(state: &StateDir) -> String {
    format!("to join afresh, delete {}", state.identity().display())
}

pub fn read_token(file: &Path) -> Result<Token> {
    let text = read_text(file)
        .map_err(|error| anyhow!("{error}; put there what `ranq token create` prints"));
    let token = text.and_then(|text| Ok(Token::parse_as(&text, TokenKind::Join)?));
    token.with_context(|| format!("cannot use the token in {}", file.display()))
}

/// A shell's `>` lets all accounts read it, and with it a job could join a node of its own.
fn keep_from_jobs(token_file: &Path) {
    const OTHERS: u32 = 0o007;
    let Some(found) = token_file.metadata().ok().filter(fs::Metadata::is_file) else { return };
    let (mode, path) = (found.permissions().mode(), token_file.display());
    if mode & OTHERS != 0 {
        match fs::set_permissions(token_file, fs::Permissions::from_mode(mode & !OTHERS)) {
            Ok(()) => tracing::info!("other accounts can no longer read {path}"),
            Err(error) => {
                tracing::warn!("jobs can read {path}; `chmod o=` it, as ranq cannot: {error}")
            }
        }
    }
}

async fn join(token: &Token, name: String, machine: String, key_file: &Path) -> Result<Identity> {
    let (key, signing_request_pem) = new_key(key_file)?;
    let request = JoinRequest { name: name.clone(), signing_request_pem };
    let (mut backoff, mut last_complaint) = (Backoff::default(), String::new());
    let certificate_pem = loop {
        match Connection::with_token(token)?.agents().join(request.clone()).await {
            Ok(joined) => break joined.into_inner().certificate_pem,
            Err(status) if is_transient(&status) || status.code() == Code::FailedPrecondition => {
                if std::mem::replace(&mut last_complaint, describe(&status)) != last_complaint {
                    tracing::warn!("cannot join yet, and will keep trying: {last_complaint}");
                }
                backoff.wait().await;
            }
            Err(status) => {
                bail!("the scheduler refused to let this node join: {}", describe(&status))
            }
        }
    };
    tracing::info!("joined as node {name}");
    let Token { addresses, ca_fingerprint, .. } = token.clone();
    let (token_hash, join_token) = marks_of(token);
    Ok(Identity {
        token_hash,
        join_token,
        name,
        addresses,
        ca_fingerprint,
        certificate_pem,
        machine,
        key_pem: key.serialize_pem(),
        ..Identity::default()
    })
}
