//! PMI's messages. Version 1 has a line of `key=value` words, and version 2 has its length in six
//! characters, and then `key=value;` pairs in which `;;` stands for a semicolon.

use std::{collections::BTreeMap, io};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

const LONGEST_MESSAGE_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    One,
    Two,
}

#[derive(Debug, PartialEq)]
pub struct Fields(BTreeMap<String, String>);

impl Fields {
    /// Empty if it is absent.
    pub fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", String::as_str)
    }
}

impl Version {
    pub async fn read(self, reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Fields> {
        let mut text = String::new();
        let length = match self {
            Self::One => reader.take(LONGEST_MESSAGE_BYTES).read_line(&mut text).await?,
            Self::Two => {
                reader.take(6).read_to_string(&mut text).await?;
                let length = std::mem::take(&mut text).trim().parse().map_err(io::Error::other)?;
                reader.take(LONGEST_MESSAGE_BYTES.min(length)).read_to_string(&mut text).await?
            }
        };
        if length == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(self.parse(&text)) }
    }

    fn parse(self, text: &str) -> Fields {
        let pairs: Vec<String> = match self {
            Self::One => {
                // A value comes last, and may have spaces.
                let (words, value) = text.split_at(text.find(" value=").unwrap_or(text.len()));
                words.split_whitespace().chain([value.trim()]).map(String::from).collect()
            }
            Self::Two => {
                text.replace(";;", "\0").split(';').map(|it| it.replace('\0', ";")).collect()
            }
        };
        let pairs = pairs.iter().filter_map(|pair| pair.split_once('='));
        Fields(pairs.map(|(key, value)| (key.into(), value.into())).collect())
    }

    pub fn write(self, fields: &[(&str, &str)]) -> String {
        let pairs = fields.iter().map(|(key, value)| format!("{key}={value}"));
        match self {
            Self::One => Vec::from_iter(pairs).join(" ") + "\n",
            Self::Two => {
                let text = String::from_iter(pairs.map(|pair| pair.replace(';', ";;") + ";"));
                format!("{:<6}{text}", text.len())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_value_keeps_its_spaces_and_semicolons() {
        for version in [Version::One, Version::Two] {
            let text =
                version.write(&[("cmd", "put"), ("key", "k"), ("value", "a b;c=d;")]).repeat(2);
            let mut reader = text.as_bytes();
            for _ in 0..2 {
                let read = version.read(&mut reader).await.unwrap();
                assert_eq!(
                    [read.get("cmd"), read.get("key"), read.get("value")],
                    ["put", "k", "a b;c=d;"]
                );
            }
            assert!(version.read(&mut reader).await.is_err());
        }
    }
}
