//! The part of a URL after its `?`. Values are bytes, since a file's name need not be UTF-8.

use percent_encoding::percent_decode_str;
use std::str::FromStr;
use tonic::Status;

pub struct Query<'a>(pub &'a str);

impl Query<'_> {
    pub fn bytes(&self, name: &str) -> Option<Vec<u8>> {
        let value = self.0.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        value.map(|value| percent_decode_str(value).collect())
    }

    pub fn has(&self, name: &str) -> bool {
        self.bytes(name).is_some()
    }

    pub fn optional<T: FromStr>(&self, name: &str) -> Result<Option<T>, Status> {
        let parse = |bytes: Vec<u8>| {
            let text = String::from_utf8_lossy(&bytes);
            text.parse().map_err(|_| bad_address(&format!("{text:.40} is not a valid `{name}`")))
        };
        self.bytes(name).map(parse).transpose()
    }

    pub fn or_default<T: FromStr + Default>(&self, name: &str) -> Result<T, Status> {
        Ok(self.optional(name)?.unwrap_or_default())
    }

    pub fn required<T: FromStr>(&self, name: &str) -> Result<T, Status> {
        self.optional(name)?.ok_or_else(|| bad_address(&format!("`{name}` is missing")))
    }
}

fn bad_address(why: &str) -> Status {
    Status::invalid_argument(format!("{why}; check the address, or go back to the overview"))
}
