//! A job's file, which is held as text while the job waits. Parsed, it takes five times the room.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::{ops::Deref, sync::OnceLock};

#[derive(Clone, Debug, Default)]
pub struct Spec {
    /// Each scrape of the metrics asks every job for this.
    pub pool: String,
    /// Removing a storage asks every job for this.
    storage: Box<[String]>,
    text: Option<Box<str>>,
    parsed: OnceLock<Box<ranq_spec::Job>>,
}

fn parse(text: &str) -> Option<Box<ranq_spec::Job>> {
    serde_json::from_str(text).ok()
}

impl Spec {
    pub fn uses_storage(&self, name: &str) -> bool {
        self.storage.iter().any(|used| used == name)
    }

    /// Holds it as text until it is next looked at.
    pub fn compact(&mut self) {
        if self.text.is_none() {
            let reads_back = |text: &String| parse(text).is_some_and(|read| *read == **self);
            let text = serde_json::to_string(self).ok().filter(reads_back);
            self.text = text.as_deref().map(Box::from);
        }
        if self.text.is_some() {
            self.parsed.take();
        }
    }
}

impl From<ranq_spec::Job> for Spec {
    fn from(spec: ranq_spec::Job) -> Self {
        let storage = spec.storage_names().into_iter().collect();
        Self { pool: spec.pool.clone(), storage, text: None, parsed: Box::new(spec).into() }
    }
}

impl Deref for Spec {
    type Target = ranq_spec::Job;

    fn deref(&self) -> &ranq_spec::Job {
        self.parsed.get_or_init(|| self.text.as_deref().and_then(parse).unwrap_or_default())
    }
}

impl Serialize for Spec {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        ranq_spec::Job::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for Spec {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ranq_spec::Job::deserialize(deserializer).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compacted_job_is_the_same_job() {
        let job = parse(r#"{"pool": "a100", "gpus": 8, "command": ["train"]}"#).unwrap();
        let mut spec = Spec::from((*job).clone());
        spec.compact();
        assert!(spec.pool == "a100" && spec.parsed.get().is_none());
        assert_eq!(*spec, *job);
    }
}
