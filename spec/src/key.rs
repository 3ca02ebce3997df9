//! Reads a storage's key file.

use crate::Source;
use std::collections::BTreeMap;

const SETTINGS: &str = "lines of the form `name = value`";

/// The settings that a key stands for, by rclone's names. No error repeats the key.
pub fn key_settings(source: &Source, key: &str) -> Result<BTreeMap<String, String>, String> {
    let key = key.trim_start_matches('\u{feff}').trim();
    let is_one_line = !key.contains(['\n', '\r']);
    let one = |name: &str, value: &str| Ok(BTreeMap::from([(name.to_owned(), value.to_owned())]));
    let wanted = |form: &str| Err(format!("the key for this source must be {form}"));
    match source {
        _ if key.is_empty() => Err("the key is empty".into()),
        Source::Folder(_) | Source::Nfs { .. } => Err("this source takes no key".into()),
        Source::Fstab { .. } | Source::Command(_) => Ok(BTreeMap::new()),
        Source::AzBlob { .. } if is_one_line && key.starts_with("http") => one("sas_url", key),
        Source::AzBlob { .. } | Source::AzFiles { .. } => {
            let is_base64 = |c: char| c.is_ascii_alphanumeric() || "+/=".contains(c);
            let mut in_connection_string = key.split(';').map(str::trim);
            match in_connection_string
                .find_map(|part| part.strip_prefix("AccountKey="))
                .unwrap_or(key)
            {
                key if key.chars().all(is_base64) => one("key", key),
                _ => {
                    wanted("the account's key or connection string; for Blob, a SAS URL also works")
                }
            }
        }
        Source::Smb { .. } => match settings(key).filter(|all| all.contains_key("pass")) {
            Some(all) => Ok(all),
            None if is_one_line => one("pass", key),
            None => wanted("the password alone, or `username=` and `password=` lines"),
        },
        Source::S3 { .. } => match (settings(key), key.split_once(':')) {
            (Some(all), _) if all.contains_key("secret_access_key") => Ok(all),
            (_, Some((id, secret))) if is_one_line => Ok(BTreeMap::from([
                ("access_key_id".into(), id.trim().into()),
                ("secret_access_key".into(), secret.trim().into()),
            ])),
            _ => wanted("ID:SECRET, or one profile of AWS's credentials file"),
        },
        Source::Rclone { .. } => settings(key).map_or_else(|| wanted(SETTINGS), Ok),
    }
}

/// `None` unless every line is a setting, and each is set once.
fn settings(text: &str) -> Option<BTreeMap<String, String>> {
    let lines = text.split(['\n', '\r']).map(str::trim);
    let mut all = BTreeMap::new();
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with(['#', ';', '['])) {
        let (name, value) = line.split_once('=')?;
        let name = match name.trim().to_ascii_lowercase().trim_start_matches("aws_") {
            "username" => "user".to_owned(),
            "password" => "pass".to_owned(),
            name if name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') => name.to_owned(),
            _ => return None,
        };
        if all.insert(name, value.trim().to_owned()).is_some() {
            return None;
        }
    }
    Some(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_read_as_their_tools_write_them() {
        for (source, key, expected) in [
            ("azblob://a", "\u{feff}c2Vr+/==\r\n", "key:c2Vr+/=="),
            ("azfiles://a", "AccountName=a;AccountKey=c2Vr==;EndpointSuffix=x", "key:c2Vr=="),
            ("azblob://a/c", "https://a.example/c?sig=x", "sas_url:https://a.example/c?sig=x"),
            ("smb://h/s", "a=b,c\n", "pass:a=b,c"),
            ("smb://h/s", "username=ada\r\npassword=a=b\r\n", "pass:a=b user:ada"),
            ("s3://b", "ID:se/cret", "access_key_id:ID secret_access_key:se/cret"),
            (
                "s3://b",
                "[default]\naws_access_key_id = ID\naws_secret_access_key = S\n",
                "access_key_id:ID secret_access_key:S",
            ),
        ] {
            let found = key_settings(&source.parse().unwrap(), key).unwrap();
            let found: Vec<_> =
                found.iter().map(|(name, value)| format!("{name}:{value}")).collect();
            assert_eq!(found.join(" "), expected);
        }
    }

    #[test]
    fn two_profiles_are_not_mixed() {
        let two = "[a]\naws_secret_access_key=1\n[b]\naws_secret_access_key=2";
        assert!(key_settings(&"s3://b".parse().unwrap(), two).is_err());
    }
}
