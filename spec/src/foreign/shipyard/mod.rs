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
use serde_json::{Map, Value};
use std::path::{Path, PathBuf};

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
        let holds = |key: &str| {
            let document =
                given.filter(|path| path.is_file()).and_then(|path| Document::open(path).ok());
            given.filter(|_| {
                document.is_some_and(|it| {
                    it.text
                        .lines()
                        .any(|line| line.trim_start_matches(['{', '"', ' ', '\t']).starts_with(key))
                })
            })
        };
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
        let image = self
            .top
            .get("pool_specification")
            .map(|pool| pool["vm_configuration"].to_string().to_lowercase());
        if image.is_some_and(|image| image.contains("windows")) {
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

/// `[d.]HH:MM:SS`.
fn duration(fields: &mut Fields, key: &'static str) -> Read<Option<crate::Duration>> {
    let parsed = fields.text(key)?.map(|text| text.replacen('.', "-", 1).parse()).transpose();
    parsed.map_err(|_| format!("{} must read like 01:30:00 or 2.00:00:00", fields.name(key)))
}
