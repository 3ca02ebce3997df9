//! A site's settings for NCCL. NCCL reads the file itself, but lets any variable win over it.

use std::{collections::BTreeMap, fs};

pub const FILE: &str = "/etc/nccl.conf";

/// As NCCL reads it, which trims nothing and takes the first line for a name.
pub fn read() -> BTreeMap<String, String> {
    let text = String::from_utf8_lossy(&fs::read(FILE).unwrap_or_default()).into_owned();
    let settings = text.lines().rev().filter_map(|line| line.split_once('='));
    let settings = settings.filter(|(name, _)| name.starts_with("NCCL_"));
    settings.map(|(name, value)| (name.into(), value.into())).collect()
}
