//! How a job names a folder on storage. A user can name nothing else of a node's disk.

use crate::{check_name, scalar::serde_as_text};
use std::{collections::BTreeMap, fmt, str::FromStr};

pub(crate) const MOUNT_VARIABLE_PREFIX: &str = "RANQ_MOUNT_";
const MOST_MOUNTS: usize = 64;

/// `STORAGE[/PATH]`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StoragePath {
    pub storage: String,
    /// Relative, with no `.` or `..` in it. Empty for the whole storage.
    pub path: String,
}

impl StoragePath {
    pub fn join(&self, name: &str) -> Self {
        let path = if self.path.is_empty() { name.into() } else { format!("{}/{name}", self.path) };
        Self { storage: self.storage.clone(), path }
    }

    /// Container runtimes split their bind flags at these.
    pub(crate) fn check_mountable(&self) -> Result<(), String> {
        match self.path.chars().find(|&c| ":,\"\\".contains(c) || c.is_control()) {
            Some(c) => Err(format!("has {c:?} in a path; name the folder above that")),
            None => Ok(()),
        }
    }
}

impl FromStr for StoragePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.starts_with(['/', '~', '.']) || text.contains("://") {
            return Err(format!(
                "`{text}` is not on a named storage; write STORAGE/PATH, with a name from \
                 `ranq storage list`. An admin adds one with `ranq storage add`"
            ));
        }
        let (storage, path) = text.split_once('/').unwrap_or((text, ""));
        check_name("storage", storage)?;
        let parts: Vec<_> = path.split('/').filter(|part| !["", "."].contains(part)).collect();
        if parts.contains(&"..") || path.contains('\0') || path.len() > 1024 {
            return Err(format!(
                "`{text:.200}` must stay within its storage, with no `..` and at most 1024 bytes"
            ));
        }
        Ok(Self { storage: storage.into(), path: parts.join("/") })
    }
}

impl fmt::Display for StoragePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.storage, if self.path.is_empty() { "" } else { "/" }, self.path)
    }
}

/// `STORAGE[/PATH][:ro]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub place: StoragePath,
    pub read_only: bool,
}

impl FromStr for Mount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (place, read_only) = match text.rsplit_once(':').filter(|_| !text.contains("://")) {
            None => (text, false),
            Some((place, mode)) if mode.eq_ignore_ascii_case("ro") => (place, true),
            Some((place, mode)) if mode.eq_ignore_ascii_case("rw") => (place, false),
            Some((_, mode)) => {
                return Err(format!(
                    "`:{mode}` is not `:ro`, the one option that a job can give; \
                     an admin sets others with `ranq storage add`"
                ));
            }
        };
        Ok(Self { place: place.parse()?, read_only })
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.place, if self.read_only { ":ro" } else { "" })
    }
}

serde_as_text!(StoragePath, Mount);

/// The variable that holds a mount's path.
pub fn mount_variable(name: &str) -> String {
    format!("{MOUNT_VARIABLE_PREFIX}{}", name.to_ascii_uppercase().replace(['-', '.'], "_"))
}

pub(crate) fn check_mounts(mounts: &BTreeMap<String, Mount>) -> Result<(), String> {
    if mounts.len() > MOST_MOUNTS {
        return Err(format!("has more than {MOST_MOUNTS} entries; mount a folder above some"));
    }
    let mut names = BTreeMap::new();
    for (name, mount) in mounts {
        check_name("mount", name).map_err(|why| format!("is wrong: {why}"))?;
        mount.place.check_mountable()?;
        if let Some(other) = names.insert(mount_variable(name), name) {
            let variable = mount_variable(name);
            return Err(format!("has {other} and {name}, which are both ${variable}; rename one"));
        }
    }
    Ok(())
}
