//! All that it takes to mount a volume, so that a new agent can mend one with no scheduler.

use anyhow::{Context, Result, anyhow};
use ranq_proto::{sha256_hex, v1};
use ranq_spec::{Mounter, Source, Storage, key_settings};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Shorter text is no secret, and blanking it would only garble a message.
const SHORTEST_SECRET: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
pub struct Definition {
    pub storage: Storage,
    pub revision: String,
    pub key: Option<String>,
    pub private: Option<Private>,
    /// Jobs with `on_lost: keep` get a daemon apart, which other jobs' leases do not pause.
    #[serde(default)]
    pub is_for_kept_jobs: bool,
}

/// For one attempt's `$RANQ_OUTPUT`, so that its cache can be paused and set aside with it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Private {
    pub folder: String,
}

impl Definition {
    pub fn of(mount: &v1::Mount) -> Result<Self> {
        Self::of_volume(mount.volume.as_ref().context("the mount names no storage")?)
    }

    pub fn of_volume(volume: &v1::Volume) -> Result<Self> {
        Ok(Self {
            storage: serde_json::from_str(&volume.storage)
                .context("the agent is too old for this storage")?,
            revision: volume.revision.clone(),
            key: volume.key.clone().map(|key| key.value),
            private: None,
            is_for_kept_jobs: false,
        })
    }

    pub fn id(&self) -> String {
        let digest = sha256_hex(format!("{} {}", self.revision, self.storage.source).as_bytes());
        let kind = if self.is_for_kept_jobs { "-keep" } else { "" };
        format!("{}-{}{kind}", self.storage.name, &digest[..12])
    }

    /// Whether a process of ours serves the mount, and keeps writes in a cache of its own.
    pub fn has_daemon(&self) -> bool {
        self.storage.mounter() != Mounter::Kernel
    }

    pub fn folder(&self) -> Option<&str> {
        if let Source::Folder(path) = &self.storage.source { Some(path) } else { None }
    }

    /// For messages, which the job's owner sees.
    pub fn label(&self) -> String {
        match &self.storage.source {
            Source::Command(_) => format!("storage {}", self.storage.name),
            Source::Fstab { device, .. } => format!("storage {} ({device})", self.storage.name),
            source => format!("storage {} ({source})", self.storage.name),
        }
    }

    pub fn key_settings(&self) -> Result<BTreeMap<String, String>> {
        let settings = self.key.as_ref().map(|key| key_settings(&self.storage.source, key));
        Ok(settings.transpose().map_err(|why| anyhow!(why))?.unwrap_or_default())
    }

    /// A helper may repeat what it was given.
    pub fn redact(&self, text: &str) -> String {
        let lines = self.key.iter().flat_map(|key| key.lines()).map(str::trim);
        let values =
            lines.flat_map(|line| [line].into_iter().chain(line.split(['=', '&', ';']).skip(1)));
        let settings = self.key_settings().unwrap_or_default();
        let mut secrets: Vec<_> =
            values.map(str::trim).chain(settings.values().map(String::as_str)).collect();
        secrets.retain(|secret| secret.len() >= SHORTEST_SECRET);
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        secrets.into_iter().fold(text.to_owned(), |text, secret| text.replace(secret, "[hidden]"))
    }
}
