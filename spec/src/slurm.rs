//! What a Slurm script needs while it runs, beyond the job's other fields.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Slurm {
    /// Its text, from the `#!` line on.
    pub script: String,
}

impl Slurm {
    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}
