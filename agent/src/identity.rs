//! Trades a join token for a certificate, once. The key never leaves the node.

use crate::state_dir::StateDir;
use anyhow::{Context, Result, anyhow, bail};
use ranq_files::write_private;
use ranq_proto::{
    Backoff, Connection, NodeCredential, Token, TokenKind, describe, is_transient, v1::JoinRequest,
};
use rcgen::{CertificateParams, KeyPair};
use serde::{Deserialize, Serialize};
use std::{fs, io, path::Path};
use tonic::Code;

const NODE_FILE: &str = "node.json";
const KEY_FILE: &str = "key.pem";
/// Until the join has passed, so that a refused one costs no older identity.
const NEW_KEY_FILE: &str = "new-key.pem";

/// The stored form is `identity/node.json`, with the key beside it.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    pub addresses: Vec<String>,
    ca_fingerprint: String,
    certificate_pem: String,
    /// Where this file was written; see `StateDir::machine`.
    pub machine: String,
    #[serde(skip)]
    key_pem: String,
}

impl Identity {
    pub fn load(state: &StateDir) -> Result<Option<Self>> {
        let read = |name| read_text(&state.identity().join(name));
        let stored = match read(NODE_FILE) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            json => json.and_then(|json| {
                Ok(Self { key_pem: read(KEY_FILE)?, ..serde_json::from_str(&json)? })
            }),
        };
        stored
            .map(Some)
            .with_context(|| format!("cannot read this node's identity; {}", way_out(state)))
    }

    fn save(&self, state: &StateDir) -> Result<()> {
        store(&state.identity().join(NODE_FILE), &serde_json::to_vec_pretty(self)?)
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
            if token.ca_fingerprint != identity.ca_fingerprint {
                bail!(
                    "the token is for another cluster than this node has joined; {}",
                    way_out(state)
                );
            } else if token.addresses != identity.addresses {
                identity.addresses = token.addresses;
                identity.save(state)?;
            }
        }
        Ok(identity)
    }

    pub fn connect(&self) -> Result<Connection> {
        let credential = NodeCredential {
            certificate_pem: self.certificate_pem.clone(),
            key_pem: self.key_pem.clone(),
        };
        Connection::as_node(&self.addresses, &self.ca_fingerprint, &credential)
            .context("this node's key is unusable")
    }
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

async fn join(token: &Token, name: String, machine: String, key_file: &Path) -> Result<Identity> {
    // Stored first, so that a join whose answer is lost can be repeated.
    let key = match read_text(key_file).ok().and_then(|pem| KeyPair::from_pem(&pem).ok()) {
        Some(key) => key,
        None => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?,
    };
    store(key_file, key.serialize_pem().as_bytes())?;
    let signing_request_pem = CertificateParams::default().serialize_request(&key)?.pem()?;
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
    Ok(Identity {
        name,
        addresses,
        ca_fingerprint,
        certificate_pem,
        machine,
        key_pem: key.serialize_pem(),
    })
}
