//! A job's image, and what a pool says of containers.

use crate::{
    Command, check_secret_name,
    command::one_or_many,
    place::MOUNT_VARIABLE_PREFIX,
    scalar::{self, serde_as_text, words},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fmt, str::FromStr};

const DOCKER_HUB: &str = "docker.io";
/// Before a colon these make Podman or Apptainer read the node's own disk.
const HOST_TRANSPORTS: &str = "dir oci oci-archive docker-archive docker-daemon containers-storage sif tarball ostree instance";

#[derive(Clone, Debug, PartialEq)]
pub enum Image {
    /// In a registry, such as `pytorch/pytorch:2.5.1`.
    Named(String),
    /// For Apptainer, such as `docker://ubuntu` or `oras://...`.
    Url(String),
    /// A `.sif` in the working folder, beneath `$RANQ_MOUNT_NAME`, or at a path of the node.
    File(String),
}

impl Image {
    /// What Docker and Podman call it, if they can run it.
    pub fn reference(&self) -> Option<&str> {
        match self {
            Self::Named(name) => Some(name),
            Self::Url(url) => url.strip_prefix("docker://"),
            Self::File(_) => None,
        }
    }

    pub fn registry(&self) -> Option<&str> {
        let name = match self {
            Self::Named(name) => name,
            Self::Url(url) => url.split_once("://")?.1,
            Self::File(_) => return None,
        };
        let is_host = |first: &&str| first.contains(['.', ':']) || *first == "localhost";
        Some(name.split_once('/').map(|(first, _)| first).filter(is_host).unwrap_or(DOCKER_HUB))
    }

    pub fn is_host_path(&self) -> bool {
        matches!(self, Self::File(path) if path.starts_with('/'))
    }

    /// The variable of the mount that it lies on, and its path there.
    pub fn on_mount(&self) -> Option<(&str, &str)> {
        let Self::File(path) = self else { return None };
        let (variable, rest) = path.strip_prefix('$')?.split_once('/')?;
        Some((variable.trim_matches(['{', '}']), rest.trim_start_matches('/')))
            .filter(|(variable, _)| variable.starts_with(MOUNT_VARIABLE_PREFIX))
    }
}

impl FromStr for Image {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_reference = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c))
                && !name.split_once(':').is_some_and(|(first, _)| {
                    HOST_TRANSPORTS.split(' ').any(|transport| transport == first)
                })
        };
        let is_file = [".sif", ".simg"].iter().any(|ending| text.ends_with(ending))
            && !text.contains([':', '\0'])
            && !text.split('/').any(|part| part == "..");
        match text.split_once("://") {
            _ if text.len() > 1024 => Err("an image's name has at most 1024 bytes".into()),
            Some(("docker" | "library" | "oras" | "shub", name)) if is_reference(name) => {
                Ok(Self::Url(text.into()))
            }
            None if is_file => Ok(Self::File(text.into())),
            None if is_reference(text) => Ok(Self::Named(text.into())),
            _ => Err(format!(
                "`{text}` is not an image; write a name such as ubuntu:24.04, a docker:// URL, \
                 or a .sif that the job sends or mounts"
            )),
        }
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Named(text) | Self::Url(text) | Self::File(text)) = self;
        f.write_str(text)
    }
}

serde_as_text!(Image);

words! { Pull { #[default] Missing = "missing", Always = "always" } }

words! {
    Runtime {
        #[default]
        Auto = "auto",
        Docker = "docker",
        Podman = "podman",
        Apptainer = "apptainer" | "singularity",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Containers {
    /// `auto` takes one that the node has.
    pub runtime: Runtime,
    /// Let jobs set `as_root`.
    #[serde(deserialize_with = "scalar::switch")]
    pub allow_root: bool,
    /// Flags for the runtime's `run` or `exec`.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Command")]
    pub options: Vec<String>,
    /// The flags that a job may add, to the letter.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Command")]
    pub allowed_options: Vec<String>,
    /// Flags for the runtime's `pull`.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Command")]
    pub pull_options: Vec<String>,
    /// Pulled ahead. Any user's job may name a file of the node that is listed here.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Image>,
    /// For each registry, the secret that holds `USER:PASSWORD`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub logins: BTreeMap<String, String>,
}

impl Containers {
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.logins.values().any(|secret| check_secret_name(secret).is_err()) {
            return Err(
                "has a login that is not a secret's name; `ranq secret set NAME` first".into()
            );
        }
        match self.images.iter().find(|image| image.registry().is_none() && !image.is_host_path()) {
            Some(image) => Err(format!("has the image {image}; give a file's whole path")),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_never_a_flag_or_a_path_of_the_node() {
        for text in [
            "--privileged",
            "a -v /:/x",
            "dir:etc",
            "oci-archive:/a",
            "../a.sif",
            "/etc",
            "file://a",
        ] {
            assert!(text.parse::<Image>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_second_slash_does_not_leave_the_mount() {
        let image: Image = "$RANQ_MOUNT_A//opt/a.sif".parse().unwrap();
        assert_eq!(image.on_mount(), Some(("RANQ_MOUNT_A", "opt/a.sif")));
    }

    #[test]
    fn a_login_goes_to_the_images_own_registry() {
        for (text, registry) in [
            ("ubuntu:24.04", "docker.io"),
            ("pytorch/pytorch", "docker.io"),
            ("nvcr.io/nvidia/pytorch", "nvcr.io"),
            ("docker://127.0.0.1:5000/a", "127.0.0.1:5000"),
        ] {
            assert_eq!(text.parse::<Image>().unwrap().registry(), Some(registry));
        }
    }
}
