//! Readers of other tools' files. They translate into the one model, and drop nothing silently.

pub mod batchai;
mod fields;
pub mod shell;
pub mod shipyard;
pub mod slurm;

use crate::{FileError, Job, Pool};
use fields::{Fields, Read};
use serde_json::{Map, Value};
use std::collections::{BTreeMap, BTreeSet};

/// The pool's mount for folders that a job's nodes share.
const SCRATCH_MOUNT: &str = "scratch";
/// Starts the names of the secrets that were made from a file's values.
const OWN_SECRET: &str = "FROM_FILE_";

/// With the least and the most nodes, if its file has them.
pub type SizedPool = (Pool, Option<(u32, u32)>);

/// A job or a pool, with what its file said beyond that.
#[derive(Debug)]
pub struct Translated<T> {
    pub spec: T,
    pub notes: Notes,
}

#[derive(Debug, Default)]
pub struct Notes {
    pub warnings: Vec<String>,
    /// `check` warns of these, and a submit is refused.
    pub refusals: Vec<String>,
    /// For each mount, the source that an admin would add its storage with.
    pub sources: BTreeMap<String, String>,
    /// Mounts that the pool must have, and what for.
    pub pool_mounts: BTreeMap<String, String>,
    /// Mounts of the pool that the file mentions.
    pub mentioned_mounts: BTreeSet<String>,
    /// Values from the file, to be stored as the user's secrets.
    pub secrets: BTreeMap<String, String>,
}

/// The secrets that were made for this job alone.
pub fn own_secrets(job: &Job) -> impl Iterator<Item = &String> {
    job.secrets.iter().chain(&job.image_login).filter(|name| name.starts_with(OWN_SECRET))
}

fn translate<T>(
    name: &str,
    top: Read<Map<String, Value>>,
    read: impl FnOnce(&mut Fields, &mut Notes) -> Read<T>,
) -> Result<Translated<T>, FileError> {
    let mut notes = Notes::default();
    let (spec, unread) = top
        .and_then(|top| Fields::read_all(top, |fields| read(fields, &mut notes)))
        .map_err(|why| FileError(format!("{name}: {why}")))?;
    notes.warnings.extend(unread);
    for list in [&mut notes.warnings, &mut notes.refusals] {
        list.sort();
        list.dedup();
    }
    Ok(Translated { spec, notes })
}
