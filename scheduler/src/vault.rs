//! Encrypts secrets and storage keys, so that a copy of the database gives none away.

use ranq_proto::{random_hex, v1::Hidden};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};
use std::io;

pub const KEY_BYTES: usize = 32;

/// A nonce and the ciphertext, in hex.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sealed(String);

impl Sealed {
    pub fn stored_bytes(&self) -> usize {
        self.0.len()
    }
}

#[derive(Clone, Debug)]
pub struct Vault(LessSafeKey);

impl Vault {
    pub fn new(key_in_hex: &str) -> Option<Self> {
        let key =
            UnboundKey::new(&CHACHA20_POLY1305, &hex::decode(key_in_hex.trim()).ok()?).ok()?;
        Some(Self(LessSafeKey::new(key)))
    }

    /// It draws a nonce, so it is not for the core to call.
    pub fn seal(&self, value: &str) -> io::Result<Sealed> {
        let (nonce, mut bytes) = (random_hex(NONCE_LEN)?, value.as_bytes().to_vec());
        nonce_of(&nonce)
            .and_then(|nonce| self.0.seal_in_place_append_tag(nonce, Aad::empty(), &mut bytes).ok())
            .ok_or_else(|| io::Error::other("cannot encrypt the value"))?;
        Ok(Sealed(nonce + &hex::encode(bytes)))
    }

    /// `None` if it was sealed with another key, or is damaged.
    pub fn open(&self, sealed: &Sealed) -> Option<Hidden> {
        let (nonce, rest) = sealed.0.split_at_checked(2 * NONCE_LEN)?;
        let mut bytes = hex::decode(rest).ok()?;
        let value = self.0.open_in_place(nonce_of(nonce)?, Aad::empty(), &mut bytes).ok()?;
        Some(Hidden { value: String::from_utf8(value.to_vec()).ok()? })
    }
}

fn nonce_of(in_hex: &str) -> Option<Nonce> {
    Nonce::try_assume_unique_for_key(&hex::decode(in_hex).ok()?).ok()
}
