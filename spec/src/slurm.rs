//! What a Slurm script needs while it runs, beyond the job's other fields.

use crate::{Job, Size};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, ops::Not};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Slurm {
    /// The `SLURM_*` variables that do not depend on which nodes the job gets.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub variables: BTreeMap<String, String>,
    /// As `--output`, with Slurm's patterns. It counts only where the script runs in place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    /// As `--error`, likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// As `--input`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<String>,
    /// As `--open-mode=append`.
    #[serde(skip_serializing_if = "Not::not")]
    pub append: bool,
    /// The script's streams stay the job's own, since an `srun` waits for them.
    #[serde(skip_serializing_if = "Not::not")]
    pub attached: bool,
    /// As `--chdir`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chdir: Option<String>,
    /// As `--export`: `ALL`, which is the default, `NONE`, and names. Their values are in `env`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub export: Vec<String>,
    /// As `--exclusive`, under which every CPU counts as a slot for a task.
    #[serde(skip_serializing_if = "Not::not")]
    pub whole_nodes: bool,
    /// As `--time=0`, which a pool's `default_time_limit` does not replace.
    #[serde(skip_serializing_if = "Not::not")]
    pub unlimited_time: bool,
    /// The rest of a `--partition` list. The first pool that could hold the job is taken.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_pools: Vec<String>,
    /// As `--constraint`. It is matched with the nodes' labels when the job is submitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub constraint: Option<String>,
    /// Set if the script leaves the number of nodes open. The job gets more if it needs them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Request>,
    /// The `--container-image` that the job's `image` stands for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_image: Option<String>,
    /// As `--container-mounts`, each `SRC:DST[:FLAGS]`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub container_mounts: Vec<String>,
    /// The folder on the nodes in which the script runs in place. Submitting sets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    /// The file that the script was read from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// Its text, from the `#!` line on.
    pub script: String,
}

/// A job's size in Slurm's terms, of which some are totals for any number of nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Request {
    /// The upper end of a `--nodes` range.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub most_nodes: Option<u32>,
    /// As `--ntasks`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tasks: Option<u32>,
    /// As `--ntasks-per-node`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tasks_per_node: Option<u32>,
    /// As `--cpus-per-task`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus_per_task: Option<u32>,
    /// As `--cpus-per-gpu`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus_per_gpu: Option<u32>,
    /// As `--mincpus`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub least_cpus: Option<u32>,
    /// As `--gpus`, for the whole job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<u32>,
    /// As `--gpus-per-node` or `--gres`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus_per_node: Option<u32>,
    /// As `--gpus-per-task`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus_per_task: Option<u32>,
    /// As `--mem-per-cpu`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_per_cpu: Option<Size>,
    /// As `--mem-per-gpu`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_per_gpu: Option<Size>,
    /// As `--overcommit`.
    #[serde(skip_serializing_if = "Not::not")]
    pub overcommit: bool,
}

impl Job {
    /// Whether it says how much memory it wants, as a script also does with `--mem=0`.
    pub fn names_its_memory(&self) -> bool {
        let mut variables = self.slurm.iter().flat_map(|slurm| slurm.variables.keys());
        self.memory.or(self.memory_per_cpu).is_some()
            || variables.any(|name| name.starts_with("SLURM_MEM_PER_"))
    }

    /// Its `slurm` section as JSON, with what else the nodes need of the job as it now is. Empty without one.
    pub fn slurm_for_nodes(&self) -> String {
        let Some(mut slurm) = self.slurm.clone() else { return String::new() };
        let mut set =
            |name: &str, value: String| slurm.variables.insert(format!("SLURM_{name}"), value);
        set("JOB_NAME", self.display_name());
        set("JOB_PARTITION", self.pool.clone());
        self.time_limit
            .map(|limit| set("JOB_TIME_LIMIT", limit.millis().div_ceil(1000).to_string()));
        self.image.as_ref().map(|image| set("CONTAINER_IMAGE", image.to_string()));
        if let Some(count @ 1..) = self.task_count().filter(|_| self.has_many_tasks()) {
            let [least, second, most] =
                [0, 1, count - 1].map(|at| self.task_index_at(at.min(count - 1)));
            let step = second.saturating_sub(least).max(1);
            let is_regular =
                u64::from(most) == u64::from(least) + u64::from(step) * u64::from(count - 1);
            let step = if is_regular { step } else { 1 };
            for (name, value) in [("COUNT", count), ("MIN", least), ("MAX", most), ("STEP", step)] {
                set(&format!("ARRAY_TASK_{name}"), value.to_string());
            }
        }
        serde_json::json!(slurm).to_string()
    }
}
