//! Trades a join token for a certificate, once. The key never leaves the node.

use crate::{attempt, state_dir::StateDir};
use anyhow::{Context, Result, anyhow, bail};
use ranq_files::write_private;
use ranq_proto::{
    Backoff, Connection, NodeCredential, Token, TokenKind, describe, is_transient, v1::JoinRequest,
};
use rcgen::{CertificateParams, KeyPair};
use serde::{Deserialize, Serialize};
use std::{fs, io, path::Path};
use tonic::Code;

/// The stored form is `identity/node.json`, with the key beside it.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    pub addresses: Vec<String>,
    ca_fingerprint: String,
    certificate_pem: String,
    #[serde(skip)]
    key_pem: String,
}

impl Identity {
    pub async fn load_or_join(
        state: &StateDir,
        token_file: Option<&Path>,
        name: Option<&str>,
    ) -> Result<Self> {
        let (node_file, key_file) =
            (state.identity().join("node.json"), state.identity().join("key.pem"));
        let way_out = format!("to join afresh, delete {}", state.identity().display());
        let stored = match fs::read(&node_file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            read => Some(read.map_err(anyhow::Error::from).and_then(|json| {
                Ok(Self {
                    key_pem: fs::read_to_string(&key_file)?,
                    ..serde_json::from_slice(&json)?
                })
            })),
        };
        let Some(stored) = stored else {
            let token_file = token_file
                .context("this node has not joined; give --token-file, from `ranq token create`")?;
            let name = name.map_or_else(crate::network::host_name, String::from);
            ranq_spec::check_name("node", &name).map_err(|why| anyhow!("{why}; give --name"))?;
            let identity = join(&read_token(token_file)?, name, &key_file).await?;
            attempt::end_all(state).await;
            state.set_jobs_aside()?;
            write_private(&node_file, &serde_json::to_vec_pretty(&identity)?)?;
            return Ok(identity);
        };
        let mut identity =
            stored.with_context(|| format!("this node's identity is damaged; {way_out}"))?;
        if name.is_some_and(|name| name != identity.name) {
            bail!("this state folder is node {}'s; {way_out}", identity.name);
        }
        // The token is no longer needed, but a newer one may know where the scheduler has moved.
        if let Some(token) = token_file.and_then(|file| read_token(file).ok()) {
            if token.ca_fingerprint != identity.ca_fingerprint {
                bail!("the token is for another cluster than this node has joined; {way_out}");
            } else if token.addresses != identity.addresses {
                identity.addresses = token.addresses;
                write_private(&node_file, &serde_json::to_vec_pretty(&identity)?)?;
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

fn read_token(file: &Path) -> Result<Token> {
    let text = fs::read_to_string(file).map_err(anyhow::Error::from);
    let token = text.and_then(|text| Ok(Token::parse_as(&text, TokenKind::Join)?));
    token.with_context(|| format!("cannot use the token in {}", file.display()))
}

async fn join(token: &Token, name: String, key_file: &Path) -> Result<Identity> {
    // Stored first, so that a join whose answer is lost can be repeated.
    let key = match fs::read_to_string(key_file).ok().and_then(|pem| KeyPair::from_pem(&pem).ok()) {
        Some(key) => key,
        None => KeyPair::generate()?,
    };
    write_private(key_file, key.serialize_pem().as_bytes())?;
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
    Ok(Identity { name, addresses, ca_fingerprint, certificate_pem, key_pem: key.serialize_pem() })
}
