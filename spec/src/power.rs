//! What a pool says of its VMs: how they are switched on and off, and where evictions are announced.

use crate::{
    Command, Duration, check_name,
    command::one_or_many,
    scalar::{self, words},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

const MOST_NODES: usize = 10_000;
const NAME: &str = "{node}";

words! { Cloud { #[default] Azure = "azure", Aws = "aws", Gcp = "gcp" } }

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Eviction {
    /// Whose notices to read.
    pub cloud: Cloud,
    /// Replaces the cloud's own address, as `http://HOST[:PORT]`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
}

impl Eviction {
    pub(crate) fn check(&self) -> Result<(), String> {
        match &self.url {
            Some(url) if !url.starts_with("http://") || url.contains(char::is_whitespace) => {
                Err("has a `url` that is not of the form http://HOST[:PORT]".into())
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Power {
    /// Each is a name, or a range such as `gpu[0-7]`.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "Command")]
    pub nodes: Vec<String>,
    /// Keep at least this many on.
    #[serde(deserialize_with = "scalar::whole")]
    pub min: u32,
    /// Have at most this many on. By default, all.
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub max: Option<u32>,
    /// Switch a node off once it has had no job for this long.
    pub idle: Duration,
    /// For each command, and then for the node to connect.
    pub time_limit: Duration,
    /// Switches a VM on: a list of words, with `{node}` for its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<Command>,
    /// Switches a VM off, in the same form as `start`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop: Option<Command>,
    /// Makes a VM, in the same form as `start`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub create: Option<Command>,
    /// Deletes a VM, in the same form as `start`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delete: Option<Command>,
}

impl Default for Power {
    fn default() -> Self {
        let (idle, time_limit) = (Duration::from_secs(600), Duration::from_secs(900));
        Self {
            nodes: Vec::new(),
            min: 0,
            max: None,
            idle,
            time_limit,
            start: None,
            stop: None,
            create: None,
            delete: None,
        }
    }
}

/// `gpu[08-10]` is gpu08, gpu09 and gpu10.
fn expand(entry: &str) -> Vec<String> {
    let range = || {
        let (prefix, rest) = entry.split_once('[')?;
        let (span, suffix) = rest.split_once(']')?;
        let (first, last) = span.split_once('-')?;
        let (numbers, width) =
            (first.parse::<u32>().ok()?..=last.parse().ok()?, first.len().min(63));
        let names = numbers
            .take(MOST_NODES + 1)
            .map(|number| format!("{prefix:.64}{number:0width$}{suffix:.64}"));
        Some(Vec::from_iter(names)).filter(|names| !names.is_empty())
    };
    range().unwrap_or_else(|| vec![entry.into()])
}

impl Power {
    pub fn names(&self) -> Vec<String> {
        self.nodes.iter().flat_map(|entry| expand(entry)).take(MOST_NODES + 1).collect()
    }

    pub fn most(&self) -> u32 {
        self.max.unwrap_or_else(|| self.names().len() as u32)
    }

    /// A command's program and arguments for one node.
    pub fn words(command: &Command, node: &str) -> Vec<String> {
        command.parts().iter().map(|word| word.replace(NAME, node)).collect()
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let names = self.names();
        names
            .iter()
            .try_for_each(|name| check_name("node", name))
            .map_err(|why| format!("is wrong: {why}"))?;
        for (verb, command) in [
            ("start", &self.start),
            ("stop", &self.stop),
            ("create", &self.create),
            ("delete", &self.delete),
        ] {
            match command {
                Some(Command::Script(_)) => {
                    return Err(format!(
                        "needs `{verb}` as a list, such as [az, vm, {verb}, -n, \"{NAME}\"], since no shell runs it"
                    ));
                }
                Some(command) if !command.parts().iter().any(|word| word.contains(NAME)) => {
                    return Err(format!(
                        "has a `{verb}` with no \"{NAME}\" in it, which could act on every VM"
                    ));
                }
                other => other
                    .iter()
                    .try_for_each(Command::check)
                    .map_err(|why| format!("has a `{verb}` that {why}"))?,
            }
        }
        let rules = [
            (
                names.is_empty() || names.len() > MOST_NODES,
                "needs from 1 to 10000 `nodes`, by the names that they join under",
            ),
            (BTreeSet::from_iter(&names).len() < names.len(), "names a node twice"),
            (self.most() as usize > names.len(), "has a `max` above the number of its `nodes`"),
            (self.min > self.most(), "has a `min` above its `max`"),
            (
                self.start.is_some() != self.stop.is_some(),
                "needs both `start` and `stop`, or neither",
            ),
            (
                self.create.is_some() != self.delete.is_some(),
                "needs both `create` and `delete`, or neither",
            ),
            (
                self.start.is_none() && self.create.is_none(),
                "needs `start` and `stop`, or `create` and `delete`",
            ),
            (self.time_limit < Duration::from_secs(1), "needs a `time_limit` of at least 1s"),
        ];
        rules.into_iter().find(|(broken, _)| *broken).map_or(Ok(()), |(_, why)| Err(why.into()))
    }
}
