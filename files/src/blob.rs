//! Naming contents by their SHA-256.

use prost::Message;
use ranq_proto::{
    sha256_hex,
    v1::{Blob, Manifest},
};
use ring::digest::{Context, SHA256};
use std::io::{self, Read};

pub fn blob_of_bytes(bytes: &[u8]) -> Blob {
    Blob { sha256: sha256_hex(bytes), size: bytes.len() as u64 }
}

pub fn blob_of_manifest(manifest: &Manifest) -> Blob {
    blob_of_bytes(&manifest.encode_to_vec())
}

pub fn blob_of_reader(reader: impl Read) -> io::Result<Blob> {
    let mut digest = Context::new(&SHA256);
    let size = feed(&mut digest, reader)?;
    Ok(Blob { sha256: hex::encode(digest.finish()), size })
}

pub(crate) fn feed(digest: &mut Context, mut reader: impl Read) -> io::Result<u64> {
    let mut buffer = vec![0; 128 << 10];
    let mut size = 0;
    loop {
        match reader.read(&mut buffer) {
            Ok(0) => return Ok(size),
            Ok(length) => {
                digest.update(&buffer[..length]);
                size += length as u64;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// A digest names a file, so one from a peer is checked first.
pub fn check_blob(blob: &Blob) -> io::Result<()> {
    let is_hex = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    if blob.sha256.len() == 64 && blob.sha256.bytes().all(is_hex) {
        return Ok(());
    }
    Err(io::Error::new(
        io::ErrorKind::InvalidInput,
        "a blob's sha256 must be 64 lower-case hex digits",
    ))
}
