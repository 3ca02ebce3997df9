//! A token is one word that says where the scheduler is, how to know it, and who is calling.

use crate::v1::{AttemptId, Directions};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use prost::Message;
use ring::rand::{SecureRandom, SystemRandom};
use std::{fmt, io, str::FromStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Join,
    Login,
}

impl TokenKind {
    fn prefix(self) -> &'static str {
        match self {
            Self::Join => "ranq-join-",
            Self::Login => "ranq-login-",
        }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    pub kind: TokenKind,
    /// `HOST:PORT`, tried in order.
    pub addresses: Vec<String>,
    /// SHA-256 of the cluster's CA certificate, in hex.
    pub ca_fingerprint: String,
    /// In hex.
    pub secret: String,
}

#[derive(Message)]
struct Packed {
    #[prost(string, repeated, tag = "1")]
    addresses: Vec<String>,
    #[prost(bytes, tag = "2")]
    ca_fingerprint: Vec<u8>,
    #[prost(bytes, tag = "3")]
    secret: Vec<u8>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TokenError {
    #[error("this is not a ranq token: those start with `ranq-login-` or `ranq-join-`")]
    NotAToken,
    #[error("the token is damaged or cut short; copy it again, whole")]
    Damaged,
    #[error(
        "this is a join token, for nodes; an admin prints a login token with `ranq user add NAME`"
    )]
    LoginWanted,
    #[error(
        "this is a login token, for users; an admin prints a join token with `ranq token create`"
    )]
    JoinWanted,
}

impl Token {
    pub const SECRET_BYTES: usize = 24;

    pub fn parse_as(text: &str, kind: TokenKind) -> Result<Self, TokenError> {
        let token: Self = text.parse()?;
        match kind {
            _ if token.kind == kind => Ok(token),
            TokenKind::Join => Err(TokenError::JoinWanted),
            TokenKind::Login => Err(TokenError::LoginWanted),
        }
    }

    /// Set if it is a job's token. Whether it is a true one is for the scheduler to say.
    pub fn attempt(&self) -> Option<AttemptId> {
        let id = self.secret.get(..32).filter(|_| self.secret.len() == 32 + 64)?;
        let id = u128::from_str_radix(id, 16).ok()?;
        Some(AttemptId { job: (id >> 64) as u64, task: (id >> 32) as u32, number: id as u32 })
    }

    pub fn directions(&self) -> Directions {
        Directions {
            addresses: self.addresses.clone(),
            ca_fingerprint: self.ca_fingerprint.clone(),
        }
    }

    /// The same secret, for a scheduler that has moved or has a new CA.
    pub fn redirected(self, Directions { addresses, ca_fingerprint }: Directions) -> Self {
        Self { addresses, ca_fingerprint, ..self }
    }

    /// What a token is listed as.
    pub fn id_of(secret_hash: &str) -> &str {
        secret_hash.get(..12).unwrap_or(secret_hash)
    }

    /// All that the scheduler stores of it.
    pub fn hash_secret(secret: &str) -> String {
        sha256_hex(secret.as_bytes())
    }
}

impl FromStr for Token {
    type Err = TokenError;

    fn from_str(text: &str) -> Result<Self, TokenError> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let (kind, body) = [TokenKind::Join, TokenKind::Login]
            .into_iter()
            .find_map(|kind| Some((kind, text.strip_prefix(kind.prefix())?)))
            .ok_or(TokenError::NotAToken)?;
        let bytes = URL_SAFE_NO_PAD.decode(body).map_err(|_| TokenError::Damaged)?;
        let packed = Packed::decode(&bytes[..]).map_err(|_| TokenError::Damaged)?;
        if packed.addresses.is_empty()
            || packed.ca_fingerprint.len() != 32
            || packed.secret.is_empty()
        {
            return Err(TokenError::Damaged);
        }
        Ok(Self {
            kind,
            addresses: packed.addresses,
            ca_fingerprint: hex::encode(packed.ca_fingerprint),
            secret: hex::encode(packed.secret),
        })
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let packed = Packed {
            addresses: self.addresses.clone(),
            ca_fingerprint: hex::decode(&self.ca_fingerprint).unwrap_or_default(),
            secret: hex::decode(&self.secret).unwrap_or_default(),
        };
        write!(f, "{}{}", self.kind.prefix(), URL_SAFE_NO_PAD.encode(packed.encode_to_vec()))
    }
}

/// The client's profile file, which is also the form of `admin.yaml`.
#[derive(serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub token: String,
    /// Replaces the token's addresses, as for a tunnel.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
}

/// A job's token names its attempt, so that the scheduler needs no row for it. `proof` is a SHA-256.
pub fn job_token_secret(AttemptId { job, task, number }: AttemptId, proof: &str) -> String {
    format!("{job:016x}{task:08x}{number:08x}{proof}")
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// Fit for secrets.
pub fn random_hex(bytes: usize) -> io::Result<String> {
    let mut random = vec![0; bytes];
    let filled = SystemRandom::new().fill(&mut random);
    filled.map_err(|_| io::Error::other("the system has no source of random numbers"))?;
    Ok(hex::encode(random))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token() -> Token {
        Token {
            kind: TokenKind::Join,
            addresses: vec!["a:1".into(), "[::1]:2".into()],
            ca_fingerprint: sha256_hex(b"ca"),
            secret: random_hex(Token::SECRET_BYTES).unwrap(),
        }
    }

    #[test]
    fn reads_back_from_a_windows_file() {
        let token = token();
        assert!(format!("\u{feff}{token}\r\n").parse::<Token>().unwrap() == token);
    }

    #[test]
    fn every_truncation_is_noticed() {
        let text = token().to_string();
        for length in 0..text.len() {
            assert!(text[..length].parse::<Token>().is_err(), "{length}");
        }
    }

    #[test]
    fn the_wrong_kind_is_named() {
        let refused = Token::parse_as(&token().to_string(), TokenKind::Login);
        assert_eq!(refused.err(), Some(TokenError::LoginWanted));
    }
}
