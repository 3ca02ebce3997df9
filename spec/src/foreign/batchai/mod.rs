//! Azure Batch AI's job.json and cluster.json, in all three versions. docs/batchai.md lists the fields.

mod cluster;
mod folders;
mod job;
mod script;
mod toolkits;
mod volumes;

pub use cluster::read_cluster;
pub use folders::Layout;
pub use job::read_job;

use super::{
    Notes, Translated,
    fields::{Fields, Read},
};
use crate::{Document, FileError};
use serde_json::{Map, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Job,
    Cluster,
}

/// What the command line says beside the file.
#[derive(Clone, Default)]
pub struct Context {
    /// Of the job or the cluster.
    pub name: String,
    /// The resource group, workspace and experiment.
    pub scope: [String; 3],
    pub storage_account: Option<String>,
    /// 20 random hex digits, which keep this job's folders and secrets apart from any other's.
    pub unique: String,
    /// Replaces the `commandLine` of a cluster's.
    pub setup_task: Option<String>,
    /// Entries to add to the lists of `mountVolumes`.
    pub volumes: Vec<(&'static str, Value)>,
}

/// A file that is not JSON is known by its text, so that its mistake is named as one in JSON.
pub fn recognise(document: &Document) -> Option<Kind> {
    let parsed = parse(document).ok();
    let has = |key: &&str| match &parsed {
        Some(fields) => fields.contains_key(*key),
        None => {
            document.text.trim_start().starts_with('{')
                && document.text.contains(&format!("\"{key}\""))
        }
    };
    let cluster = [
        "nodeSetup",
        "vmSize",
        "vmPriority",
        "scaleSettings",
        "userAccountSettings",
        "virtualMachineConfiguration",
    ];
    let job = ["nodeCount", "stdOutErrPathPrefix"];
    cluster.iter().any(has).then_some(Kind::Cluster).or(job.iter().any(has).then_some(Kind::Job))
}

/// The fields, out of their `properties` wrapper, and spelled as the command line's files have them.
fn parse(document: &Document) -> Read<Map<String, Value>> {
    let mut top: Map<_, _> = serde_json::from_str(&document.text).map_err(|error| {
        let hint = if error.to_string().starts_with("control character") {
            "; a string cannot hold a line break"
        } else {
            ""
        };
        format!("this is not valid JSON: {error}{hint}")
    })?;
    if let Some(Value::Object(inner)) = top.remove("properties") {
        top.extend(inner);
    }
    top.remove("$schema");
    let is_snake_case =
        ["node_count", "vm_size", "node_setup"].iter().any(|key| top.contains_key(*key));
    Ok(if is_snake_case { camel_case(top) } else { top })
}

fn camel_case(fields: Map<String, Value>) -> Map<String, Value> {
    fn within(value: Value) -> Value {
        match value {
            Value::Object(fields) => Value::Object(camel_case(fields)),
            Value::Array(items) => items.into_iter().map(within).collect(),
            other => other,
        }
    }
    let join = |key: &str| {
        let capital = |word: &str| {
            word.chars()
                .take(1)
                .flat_map(char::to_uppercase)
                .chain(word.chars().skip(1))
                .collect::<String>()
        };
        key.split('_')
            .enumerate()
            .map(|(at, word)| if at == 0 { word.into() } else { capital(word) })
            .collect()
    };
    fields.into_iter().map(|(key, value)| (join(&key), within(value))).collect()
}

fn translate<T>(
    document: &Document,
    read: impl FnOnce(&mut Fields, &mut Notes) -> Read<T>,
) -> Result<Translated<T>, FileError> {
    super::translate(&document.name, parse(document), read)
}

/// Of a resource id or a URL.
fn last_segment(id: &str) -> &str {
    id.trim_end_matches('/').rsplit('/').next().unwrap_or(id)
}
