use crate::{
    Array, Command, Count, DEFAULT_POOL, Duration, Image, Mount, Priority, Pull, RanksPerNode,
    Role, Size, StoragePath, Sweep, SweepMode,
    command::one_or_many,
    place::MOUNT_VARIABLE_PREFIX,
    scalar::{self, words},
};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// A job file. `docs/job-file.md` describes each field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Job {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub pool: String,
    pub nodes: Count,
    pub gpus: Count,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory: Option<Size>,
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub cpus: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    #[serde(deserialize_with = "scalar::switch")]
    pub exclusive: bool,
    pub fabric: Fabric,
    pub launch: Launch,
    /// The command gets your terminal or input, through `ranq run` or `ranq attach`.
    #[serde(deserialize_with = "scalar::switch", skip_serializing_if = "std::ops::Not::not")]
    pub interactive: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mpirun: Option<Command>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks_per_node: Option<RanksPerNode>,
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub ranks_per_socket: Option<u32>,
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub ranks: Option<u32>,
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub send: Vec<String>,
    /// URLs by path.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fetch: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull: Option<Pull>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_login: Option<String>,
    #[serde(deserialize_with = "scalar::switch", skip_serializing_if = "std::ops::Not::not")]
    pub as_root: bool,
    #[serde(deserialize_with = "scalar::switch", skip_serializing_if = "std::ops::Not::not")]
    pub host_mpirun: bool,
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub container_options: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub mounts: BTreeMap<String, Mount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prep: Option<Command>,
    #[serde(skip_serializing_if = "Command::is_empty")]
    pub command: Command,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub roles: Vec<Role>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_to: Option<StoragePath>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_limit: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stall_limit: Option<Duration>,
    pub stop_signal: StopSignal,
    pub grace: Duration,
    #[serde(deserialize_with = "scalar::whole")]
    pub retries: u32,
    pub on_lost: OnLost,
    pub priority: Priority,
    #[serde(deserialize_with = "scalar::switch")]
    pub preemptible: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array: Option<Array>,
    #[serde(skip_serializing_if = "Sweep::is_empty")]
    pub sweep: Sweep,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sweep_mode: Option<SweepMode>,
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub sweep_samples: Option<u32>,
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub sweep_seed: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub each_file: Option<String>,
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub parallel: Option<u32>,
    #[serde(deserialize_with = "scalar::job_ids", skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<u64>,
    #[serde(deserialize_with = "scalar::job_ids", skip_serializing_if = "Vec::is_empty")]
    pub after_any: Vec<u64>,
    /// Names of jobs in the same file, which the client turns into `after`.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub needs: Vec<String>,
}

impl Default for Job {
    fn default() -> Self {
        Self {
            name: None,
            pool: DEFAULT_POOL.into(),
            nodes: Count::Exactly(1),
            gpus: Count::Exactly(0),
            gpu_model: None,
            gpu_memory: None,
            cpus: None,
            memory: None,
            exclusive: false,
            fabric: Fabric::default(),
            launch: Launch::default(),
            interactive: false,
            mpirun: None,
            ranks_per_node: None,
            ranks_per_socket: None,
            ranks: None,
            roles: Vec::new(),
            send: Vec::new(),
            image: None,
            pull: None,
            image_login: None,
            as_root: false,
            host_mpirun: false,
            mounts: BTreeMap::new(),
            secrets: Vec::new(),
            output_to: None,
            prep: None,
            command: Command::default(),
            env: BTreeMap::new(),
            time_limit: None,
            stop_signal: StopSignal::default(),
            grace: Duration::from_secs(10),
            retries: 0,
            on_lost: OnLost::default(),
            stall_limit: None,
            priority: Priority(0),
            preemptible: false,
            labels: BTreeMap::new(),
            array: None,
            sweep: Sweep::default(),
            sweep_mode: None,
            sweep_samples: None,
            sweep_seed: None,
            each_file: None,
            parallel: None,
            after: Vec::new(),
            after_any: Vec::new(),
            needs: Vec::new(),
            fetch: BTreeMap::new(),
            container_options: Vec::new(),
        }
    }
}

words! {
    /// Who starts the command, and how often.
    Launch { #[default] Ranks = "ranks", Mpi = "mpi", Leader = "leader" }
}

words! {
    /// What a node's ranks do when it cannot reach the scheduler for a whole lease.
    OnLost { #[default] Pause = "pause", Keep = "keep" }
}

words! {
    Fabric { #[default] Auto = "auto", Ib = "ib" | "infiniband", Tcp = "tcp" }
}

words! {
    StopSignal {
        #[default]
        Term = "TERM" | "SIGTERM",
        Int = "INT" | "SIGINT",
        Hup = "HUP" | "SIGHUP",
        Quit = "QUIT" | "SIGQUIT",
        Usr1 = "USR1" | "SIGUSR1",
        Usr2 = "USR2" | "SIGUSR2",
        Kill = "KILL" | "SIGKILL",
    }
}

/// Whether ranq gives ranks this variable whatever the job's `env` says.
pub fn is_set_by_ranq(variable: &str) -> bool {
    const NAMES: &str = "RANQ_JOB_ID RANQ_ATTEMPT RANQ_TASK_INDEX RANQ_NODE RANQ_NODE_RANK RANQ_HOSTS \
        RANQ_ADDRESSES RANQ_HOSTFILE RANQ_OUTPUT RANQ_JOB_DIR RANQ_PROGRESS RANQ_TASK_COUNT \
        RANQ_FILE RANQ_FILE_NAME RANQ_MOUNTS RANQ_ROLE RANQ_ROLE_RANK RANK LOCAL_RANK WORLD_SIZE \
        LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT CUDA_VISIBLE_DEVICES";
    NAMES.split_whitespace().any(|name| name == variable)
        || variable.starts_with(MOUNT_VARIABLE_PREFIX)
}

pub(crate) fn json_bytes(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

impl Job {
    /// The given name, or else the command's first word.
    pub fn display_name(&self) -> String {
        let command = self.roles.last().map_or(&self.command, |role| &role.command);
        let first_word = command.parts().first().and_then(|text| text.split_whitespace().next());
        let program = first_word.and_then(|word| word.rsplit('/').next()).unwrap_or_default();
        self.name.clone().unwrap_or_else(|| program.chars().take(40).collect())
    }

    pub fn storage_names(&self) -> BTreeSet<String> {
        let places = self.mounts.values().map(|mount| &mount.place).chain(&self.output_to);
        places
            .map(|place| place.storage.clone())
            .chain(self.files_mount().map(|mount| mount.place.storage))
            .collect()
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Its size as it is submitted and stored.
    pub fn json_bytes(&self) -> usize {
        json_bytes(self)
    }

    /// The launcher and its first arguments, for `launch: mpi`.
    pub fn mpirun_words(&self) -> Vec<String> {
        self.mpirun.as_ref().and_then(Command::words).unwrap_or_else(|| vec!["mpirun".into()])
    }
}
