//! Storage, as an admin defines it.

use crate::{
    Invalid, check_name, check_user_name,
    scalar::{self, serde_as_text, words},
};
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

const FORMS: &str = "write /PATH, nfs://HOST/EXPORT, smb://[USER@]HOST/SHARE, azfiles://ACCOUNT[/SHARE], \
    azblob://ACCOUNT[/CONTAINER], s3://BUCKET, rclone://BACKEND/PATH, fstab:LINE or command:TEXT";

/// Its key is kept apart, so that this can be shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Storage {
    pub name: String,
    pub source: Source,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub with: Option<Mounter>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub options: Vec<String>,
    /// Who may use it beside admins. Absent means everyone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub users: Option<Vec<String>>,
    #[serde(default, deserialize_with = "scalar::switch")]
    pub read_only: bool,
}

words! { Mounter { #[default] Kernel = "kernel", Rclone = "rclone", Blobfuse2 = "blobfuse2" } }

/// Each `path` is relative, and starts with the share, container or bucket.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Folder(String),
    Nfs { host: String, export: String },
    Smb { user: Option<String>, host: String, path: String },
    AzFiles { account: String, path: String },
    AzBlob { account: String, path: String },
    S3 { path: String },
    Rclone { backend: String, path: String },
    Fstab { device: String, kind: String, options: String },
    Command(String),
}

impl Source {
    /// `share` or `container`, if a path on it must start by naming one.
    pub fn missing_part(&self) -> Option<&'static str> {
        match self {
            Self::AzFiles { path, .. } if path.is_empty() => Some("share"),
            Self::AzBlob { path, .. } if path.is_empty() => Some("container"),
            _ => None,
        }
    }

    /// What is mounted to reach a path on it, and the rest of that path.
    pub fn locate<'a>(&self, within: &'a str) -> (Self, &'a str) {
        match self.clone() {
            mut source if self.missing_part().is_some() => {
                let (first, rest) = within.split_once('/').unwrap_or((within, ""));
                if let Self::AzFiles { path, .. } | Self::AzBlob { path, .. } = &mut source {
                    *path = first.into();
                }
                (source, rest)
            }
            source => (source, within),
        }
    }

    /// The first is the default.
    fn mounters(&self) -> &'static [Mounter] {
        match self {
            Self::Smb { .. } | Self::AzFiles { .. } => &[Mounter::Kernel, Mounter::Rclone],
            Self::AzBlob { .. } => &[Mounter::Rclone, Mounter::Blobfuse2],
            Self::S3 { .. } | Self::Rclone { .. } => &[Mounter::Rclone],
            _ => &[Mounter::Kernel],
        }
    }

    fn from_url(scheme: &str, rest: &str) -> Result<Self, String> {
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (user, host) =
            authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
        let has_login = rest.split_once('@').is_some_and(|(login, _)| login.contains(':'))
            || (host.contains(':') && !matches!(scheme, "smb" | "nfs"));
        if has_login || path.contains('?') {
            return Err("a source holds no password or token; give that with --key-file".into());
        }
        let is_host = |c: char| c.is_ascii_alphanumeric() || ".-_:[]".contains(c);
        if host.trim_end_matches(':').is_empty()
            || host.starts_with('-')
            || !host.chars().all(is_host)
        {
            return Err(format!("{host:?} is no host, account or bucket; {FORMS}"));
        }
        let (host, path) = (host.to_owned(), path.trim_end_matches('/').to_owned());
        Ok(match (scheme.to_ascii_lowercase().as_str(), user) {
            ("smb", _) if path.is_empty() => return Err("name the share: smb://HOST/SHARE".into()),
            ("smb", _) => Self::Smb { user: user.map(String::from), host, path },
            ("nfs", None) => {
                Self::Nfs { host: host.trim_end_matches(':').into(), export: format!("/{path}") }
            }
            ("azfiles", None) => Self::AzFiles { account: host, path },
            ("azblob", None) => Self::AzBlob { account: host, path },
            ("s3", None) => Self::S3 { path: rest.trim_end_matches('/').into() },
            ("rclone", None) => Self::Rclone { backend: host, path },
            _ => return Err(format!("{scheme}:// is no kind of storage in this form; {FORMS}")),
        })
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(command) = text.strip_prefix("command:").filter(|rest| !rest.trim().is_empty())
        {
            return Ok(Self::Command(command.trim().into()));
        } else if let Some(line) = text.strip_prefix("fstab:") {
            return match line.split_whitespace().collect::<Vec<_>>()[..] {
                [device, _, kind, options, ..] => Ok(Self::Fstab {
                    device: device.into(),
                    kind: kind.into(),
                    options: options.into(),
                }),
                _ => {
                    Err("an fstab line reads DEVICE FOLDER TYPE OPTIONS; FOLDER may be `-`".into())
                }
            };
        } else if text.contains(char::is_control) || text.split('/').any(|part| part == "..") {
            return Err("a source has no `..` or control characters".into());
        }
        match text.split_once("://") {
            _ if text.starts_with('/') && !text.starts_with("//") => {
                Ok(Self::Folder(format!("/{}", text.trim_matches('/'))))
            }
            Some((scheme, rest)) => Self::from_url(scheme, rest),
            None => Err(format!("this is no source of storage; {FORMS}")),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = |path: &str| if path.is_empty() { String::new() } else { format!("/{path}") };
        match self {
            Self::Folder(path) => f.write_str(path),
            Self::Nfs { host, export } => write!(f, "nfs://{host}{export}"),
            Self::Smb { user: Some(user), host, path } => write!(f, "smb://{user}@{host}/{path}"),
            Self::Smb { user: None, host, path } => write!(f, "smb://{host}/{path}"),
            Self::AzFiles { account, path } => write!(f, "azfiles://{account}{}", slash(path)),
            Self::AzBlob { account, path } => write!(f, "azblob://{account}{}", slash(path)),
            Self::S3 { path } => write!(f, "s3://{path}"),
            Self::Rclone { backend, path } => write!(f, "rclone://{backend}{}", slash(path)),
            Self::Fstab { device, kind, options } => write!(f, "fstab:{device} - {kind} {options}"),
            Self::Command(text) => write!(f, "command:{text}"),
        }
    }
}

serde_as_text!(Source);

impl Storage {
    pub fn mounter(&self) -> Mounter {
        self.with.unwrap_or(self.source.mounters()[0])
    }

    pub fn check(&self) -> Result<(), Invalid> {
        check_name("storage", &self.name)
            .map_err(|why| Invalid::new("name", format!("is wrong: {why}")))?;
        for user in self.users.iter().flatten() {
            check_user_name(user)
                .map_err(|why| Invalid::new("users", format!("is wrong: {why}")))?;
        }
        if !self.source.mounters().contains(&self.mounter()) {
            let fitting: Vec<_> = self.source.mounters().iter().map(Mounter::to_string).collect();
            return Err(Invalid::new("with", format!("must be {} here", fitting.join(" or "))));
        }
        let own_text = match &self.source {
            Source::Fstab { options: text, .. } | Source::Command(text) => Some(text),
            _ => None,
        };
        if let Some(name) = self.options.iter().chain(own_text).find_map(|text| secret_in(text)) {
            let why = format!(
                "holds `{name}`, which every process on a node could read; give it with --key-file"
            );
            return Err(Invalid::new("options", why));
        }
        let is_setting = |option: &String| option.contains('=') || option.starts_with("--");
        let why = match &self.source {
            _ if self.options.iter().any(|option| option.contains(char::is_control)) => {
                "must each be one line"
            }
            Source::Folder(_) | Source::Command(_) if !self.options.is_empty() => {
                "mean nothing for a folder or a command; leave them out"
            }
            _ if self.mounter() == Mounter::Rclone && !self.options.iter().all(is_setting) => {
                "for rclone are each a backend's NAME=VALUE, or a --flag of `rclone mount`"
            }
            _ => return Ok(()),
        };
        Err(Invalid::new("options", why))
    }
}

/// The name of a setting whose value is a secret, and is written out.
fn secret_in(text: &str) -> Option<&str> {
    const ENDINGS: &str = "pass password password2 passwd secret token sas_url sig connection_string _key _key_base64";
    let settings = text.split([',', ' ', '&', '?']).filter_map(|word| word.split_once('='));
    let written_out = settings.filter(|(_, value)| !value.trim_start_matches('"').starts_with('$'));
    written_out.map(|(name, _)| name).find(|name| {
        let name = name.to_ascii_lowercase().replace('-', "_");
        name == "key" || ENDINGS.split_whitespace().any(|ending| name.ends_with(ending))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sources_read_back() {
        for text in [
            "/mnt/data",
            "nfs://10.0.0.4/srv/nfs",
            "smb://ada@files:4450/share/sub",
            "azfiles://acct",
            "azblob://acct/data",
            "s3://bucket/prefix",
            "rclone://hdfs//user/ada",
            "fstab:10.0.0.4@tcp:/lustre - lustre flock,noatime",
            "command:mount -t glusterfs 10.0.0.4:/gv0",
        ] {
            assert_eq!(text.parse::<Source>().unwrap().to_string(), text);
        }
        for text in ["data", "//host/share", "gs://b", "smb://host", "nfs://-o/x", "/a/../b"] {
            assert!(text.parse::<Source>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_secret_in_plain_sight_is_refused_and_not_repeated() {
        let refusal = |source: &str, option: &str| {
            let options = option.split_whitespace().map(String::from).collect();
            let source = source.parse()?;
            let storage = Storage {
                name: "a".into(),
                source,
                with: None,
                options,
                users: None,
                read_only: false,
            };
            storage.check().map_err(|invalid| invalid.to_string())
        };
        for (source, option) in [
            ("smb://ada:hunter2@host/share", ""),
            ("azblob://acct/data?sig=hunter2", ""),
            ("s3://ID:hunter2/more@bucket", ""),
            ("azblob://acct", "--azureblob-key=hunter2"),
            ("smb://host/share", "vers=3.0,password=hunter2"),
            ("s3://bucket", "--s3-secret-access-key=hunter2"),
            ("fstab://h/s /mnt cifs user=a,pass=hunter2 0 0", ""),
            ("command:mount -o password=hunter2 //h/s", ""),
        ] {
            let why = refusal(source, option).unwrap_err();
            assert!(why.contains("--key-file") && !why.contains("hunter2"), "{why}");
        }
        refusal("command:PASSWD=$(cat $RANQ_KEY_FILE) mount.cifs //h/s", "").unwrap();
    }
}
