//! Batch Shipyard's config folders. Each task becomes a job. docs/shipyard.md lists the fields.

mod container;
mod data;
mod factory;
mod jobs;
mod launch;
mod pool;
mod site;
mod task;

pub use jobs::read_jobs;
pub use pool::read_pool;

use super::{
    Notes, Translated,
    fields::{Fields, Read},
};
use crate::{Document, FileError};
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

/// The files of a folder, merged.
pub struct Config {
    name: String,
    top: Map<String, Value>,
}

impl Config {
    /// `None` unless the path is a folder, or a jobs or pool file, whose folder is then read too.
    pub fn open(path: &Path, jobs_file: Option<&Path>) -> Result<Option<Self>, FileError> {
        let (folder, given) = match path.is_dir() {
            true => (path, None),
            false => (path.parent().unwrap_or(path), Some(path)),
        };
        // A pipe can be read only once.
        let keys =
            |path: &Path| Document::open(path).ok()?.parse::<BTreeMap<String, IgnoredAny>>().ok();
        let keys = given.filter(|path| path.is_file()).and_then(keys).unwrap_or_default();
        let holds = |key: &str| given.filter(|_| keys.contains_key(key));
        let (pool, jobs) = (holds("pool_specification"), holds("job_specifications"));
        if given.is_some() && pool.or(jobs).is_none() {
            return Ok(None);
        }
        let in_folder = |file: &Path| {
            Some(folder.join(file)).filter(|path| path.exists()).unwrap_or(file.into())
        };
        let chosen = [
            ("credentials", None),
            ("config", None),
            ("pool", pool.map(PathBuf::from)),
            ("jobs", jobs_file.map(in_folder).or(jobs.map(PathBuf::from))),
        ];
        let mut top = Map::new();
        for (stem, file) in chosen {
            let usual =
                ["yaml", "yml", "json"].map(|ending| folder.join(format!("{stem}.{ending}")));
            if let Some(file) = file.or_else(|| usual.into_iter().find(|file| file.exists())) {
                top.extend(
                    Document::open(&file)?.parse::<Option<Map<_, _>>>()?.unwrap_or_default(),
                );
            }
        }
        Ok(Some(Self { name: path.display().to_string(), top }))
    }

    fn translate<T>(
        self,
        read: impl FnOnce(&mut Fields, &mut Notes) -> Read<T>,
    ) -> Result<Translated<T>, FileError> {
        let pool = self.top.get("pool_specification").unwrap_or(&Value::Null);
        let images = [
            pool,
            &pool["vm_configuration"]["platform_image"],
            &pool["vm_configuration"]["custom_image"],
        ];
        let is_windows = |image: &&Value| {
            ["publisher", "offer", "node_agent"]
                .iter()
                .any(|key| image[key].to_string().to_lowercase().contains("windows"))
        };
        if images.iter().any(is_windows) {
            return Err(FileError(format!(
                "{}: this is a Windows pool, and ranq runs only on Linux",
                self.name
            )));
        }
        super::translate(&self.name, Ok(self.top), read)
    }
}

/// Text such as `<pool id>`, which the recipes leave for their users to fill in.
fn is_placeholder(text: &str) -> bool {
    text.starts_with('<') && text.ends_with('>')
}

fn is_one_command(text: &str) -> bool {
    !text.trim().contains([';', '&', '|', '\n', '`', '('])
}

/// `[d.]HH:MM:SS`.
fn duration(fields: &mut Fields, key: &'static str) -> Read<Option<crate::Duration>> {
    let parsed = fields.text(key)?.map(|text| text.replacen('.', "-", 1).parse()).transpose();
    parsed.map_err(|_| format!("{} must read like 01:30:00 or 2.00:00:00", fields.name(key)))
}
