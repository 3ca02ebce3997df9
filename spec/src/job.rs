use crate::{
    AfterMode, Array, Command, Count, DEFAULT_POOL, Duration, Image, JobInput, Mount, Priority,
    Pull, RanksPerNode, Role, SignalName, SignalTarget, Size, Slurm, StoragePath, Sweep, SweepMode,
    command::one_or_many,
    place::MOUNT_VARIABLE_PREFIX,
    scalar::{self, words},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// A job file. It needs only `command`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Job {
    /// For listings. By default, the command's first word.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Where it runs.
    pub pool: String,
    /// How many nodes, granted together or not at all; or `all` of the pool.
    pub nodes: Count,
    /// GPUs on each node; or `all`, with `exclusive`.
    pub gpus: Count,
    /// Only GPUs with these words in their name, such as H100.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_model: Option<String>,
    /// The least memory that each GPU has, such as 75G for an 80 GB card.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory: Option<Size>,
    /// CPUs on each node. By default one for each rank, or the GPUs' share of the node.
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub cpus: Option<u32>,
    /// Memory on each node, such as 16G. There is no limit unless this or the pool sets one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    /// Memory for each of its CPUs, unless `memory` is set. By default the pool's `default_memory`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_per_cpu: Option<Size>,
    /// Share no node with another job.
    #[serde(deserialize_with = "scalar::switch")]
    pub exclusive: bool,
    /// `ib` waits for InfiniBand or EFA, `tcp` turns it off, and `auto` uses it if the nodes share it.
    pub fabric: Fabric,
    /// `ranks` starts the command once for each rank, `mpi` as the ranks of one MPI program, and `leader` once.
    pub launch: Launch,
    /// The command gets your terminal or input, through `ranq run` or `ranq attach`.
    #[serde(deserialize_with = "scalar::switch", skip_serializing_if = "std::ops::Not::not")]
    pub interactive: bool,
    /// The launcher for `launch: mpi`, with any arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mpirun: Option<Command>,
    /// A number, `gpus` or `cpus`. By default 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks_per_node: Option<RanksPerNode>,
    /// Take whole nodes, and pin this many ranks to each socket.
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub ranks_per_socket: Option<u32>,
    /// Ranks in all, spread evenly over the nodes.
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub ranks: Option<u32>,
    /// Files and folders for every node's working folder, relative to the job file.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Command")]
    pub send: Vec<String>,
    /// URLs by path, to download into each working folder before `prep`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub fetch: BTreeMap<String, String>,
    /// Run in this container image, or in this .sif.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
    /// Pull the image if it is `missing`, as by default, or `always`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull: Option<Pull>,
    /// The secret that holds USER:PASSWORD for the image's registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_login: Option<String>,
    /// Be root in the container, if the pool allows it.
    #[serde(deserialize_with = "scalar::switch", skip_serializing_if = "std::ops::Not::not")]
    pub as_root: bool,
    /// Run the node's mpirun, and each rank through `apptainer exec`.
    #[serde(deserialize_with = "scalar::switch", skip_serializing_if = "std::ops::Not::not")]
    pub host_mpirun: bool,
    /// Flags for the container runtime, which the pool must allow.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Command")]
    pub container_options: Vec<String>,
    /// `NAME: STORAGE[/PATH][:ro]`, found at `$RANQ_MOUNT_NAME`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub mounts: BTreeMap<String, Mount>,
    /// `NAME: JOB[/PATH]`: wait for that job, and find its outputs at `$RANQ_INPUT_NAME`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub inputs: BTreeMap<String, JobInput>,
    /// Runs on every node. Ranks start once it has passed on all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prep: Option<Command>,
    /// Text runs in a shell, and a list runs as it is.
    #[serde(skip_serializing_if = "Command::is_empty")]
    pub command: Command,
    /// Groups of ranks with a command each, in place of `command`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub roles: Vec<Role>,
    /// Variables, passed byte for byte and never expanded.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// Names of secrets to get as variables.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Command")]
    pub secrets: Vec<String>,
    /// `STORAGE[/PATH]` to make `$RANQ_OUTPUT` beneath. By default the pool's, or else the scheduler keeps outputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_to: Option<StoragePath>,
    /// Stop each attempt this long after its `prep` starts, such as 90m or 1:30:00.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_limit: Option<Duration>,
    /// Stop and retry it if it neither logs nor touches `$RANQ_PROGRESS` for this long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stall_limit: Option<Duration>,
    /// The signal that asks ranks to stop.
    pub stop_signal: StopSignal,
    /// The time between `stop_signal` and KILL.
    pub grace: Duration,
    /// A signal to send shortly before `time_limit`, such as USR1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub early_signal: Option<SignalName>,
    /// How long before. By default 60s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub early_by: Option<Duration>,
    /// Who gets it: the `ranks`, as by default, the `steps`, the `command` or `all` processes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub early_to: Option<SignalTarget>,
    /// Whether a lost node, a preemption or `ranq requeue` starts it again.
    #[serde(deserialize_with = "scalar::switch", skip_serializing_if = "Clone::clone")]
    pub requeue: bool,
    /// More attempts after the job's own failures.
    #[serde(deserialize_with = "scalar::whole")]
    pub retries: u32,
    /// How often to go on from its files at its `time_limit`, without spending `retries`.
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub continuations: Option<u32>,
    /// What a retry gets back: `all` files, as by default, only the `outputs`, or `nothing`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore: Option<Restore>,
    /// Whether ranks `pause` or `keep` running on a node that has lost the scheduler.
    pub on_lost: OnLost,
    /// From -1000 to 1000. The higher goes first among your jobs.
    pub priority: Priority,
    /// Give way to a higher priority, and start again later.
    #[serde(deserialize_with = "scalar::switch")]
    pub preemptible: bool,
    /// Only nodes that have all of these.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Names of nodes that must be among its nodes.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Command")]
    pub on_nodes: Vec<String>,
    /// Names of nodes that it must not get.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Command")]
    pub not_on_nodes: Vec<String>,
    /// For admins: the nodes of `on_nodes` may be drained, or new and not yet verified.
    #[serde(deserialize_with = "scalar::switch", skip_serializing_if = "std::ops::Not::not")]
    pub on_drained: bool,
    /// A task for each index, such as 0-99, 0-99:10, or 0-99%8 for 8 at a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array: Option<Array>,
    /// Variables with their values, for a task with each combination.
    #[serde(skip_serializing_if = "Sweep::is_empty")]
    pub sweep: Sweep,
    /// `grid`, as by default, `zip` or `random`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sweep_mode: Option<SweepMode>,
    /// How many tasks a random sweep draws.
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub sweep_samples: Option<u32>,
    /// The same seed draws the same values.
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub sweep_seed: Option<u32>,
    /// `STORAGE/PATTERN`: a task for each file that matches, found at `$RANQ_FILE`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub each_file: Option<String>,
    /// Run at most this many tasks at once.
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub parallel: Option<u32>,
    /// Ids of jobs that must first succeed.
    #[serde(deserialize_with = "scalar::job_ids", skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "crate::schema::job_ids")]
    pub after: Vec<u64>,
    /// Ids of jobs that must first end, however.
    #[serde(deserialize_with = "scalar::job_ids", skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "crate::schema::job_ids")]
    pub after_any: Vec<u64>,
    /// Ids of jobs that must first start, or end without starting.
    #[serde(deserialize_with = "scalar::job_ids", skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "crate::schema::job_ids")]
    pub after_start: Vec<u64>,
    /// Ids of jobs that must first fail or be cancelled.
    #[serde(deserialize_with = "scalar::job_ids", skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "crate::schema::job_ids")]
    pub after_failure: Vec<u64>,
    /// Ids of arrays. Each task waits for their task of the same index to succeed.
    #[serde(deserialize_with = "scalar::job_ids", skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "crate::schema::job_ids")]
    pub after_each: Vec<u64>,
    /// Wait for `all` of those jobs, as by default, or for `any` one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after_mode: Option<AfterMode>,
    /// Wait until your earlier jobs of the same name have ended.
    #[serde(deserialize_with = "scalar::switch", skip_serializing_if = "std::ops::Not::not")]
    pub singleton: bool,
    /// Wait in the queue until `ranq release`.
    #[serde(deserialize_with = "scalar::switch", skip_serializing_if = "std::ops::Not::not")]
    pub hold: bool,
    /// Names of jobs in the same file that must first succeed.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Command")]
    pub needs: Vec<String>,
    /// A Slurm script, as `ranq check` translates it. The job gets Slurm's variables and commands.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slurm: Option<Slurm>,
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
            memory_per_cpu: None,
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
            inputs: BTreeMap::new(),
            secrets: Vec::new(),
            output_to: None,
            prep: None,
            command: Command::default(),
            env: BTreeMap::new(),
            time_limit: None,
            stop_signal: StopSignal::default(),
            grace: Duration::from_secs(10),
            early_signal: None,
            early_by: None,
            early_to: None,
            requeue: true,
            retries: 0,
            continuations: None,
            restore: None,
            on_lost: OnLost::default(),
            stall_limit: None,
            priority: Priority(0),
            preemptible: false,
            labels: BTreeMap::new(),
            on_nodes: Vec::new(),
            not_on_nodes: Vec::new(),
            on_drained: false,
            array: None,
            sweep: Sweep::default(),
            sweep_mode: None,
            sweep_samples: None,
            sweep_seed: None,
            each_file: None,
            parallel: None,
            after: Vec::new(),
            after_any: Vec::new(),
            after_start: Vec::new(),
            after_failure: Vec::new(),
            after_each: Vec::new(),
            after_mode: None,
            singleton: false,
            hold: false,
            needs: Vec::new(),
            slurm: None,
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
    /// Which of an earlier attempt's files a retry starts with.
    Restore { #[default] All = "all", Outputs = "outputs", Nothing = "nothing" }
}

words! {
    Fabric { #[default] Auto = "auto", Ib = "ib" | "infiniband" | "efa", Tcp = "tcp" }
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
        RANQ_FILE RANQ_FILE_NAME RANQ_GPUS RANQ_MOUNTS RANQ_ROLE RANQ_ROLE_RANK RANK LOCAL_RANK WORLD_SIZE \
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

    /// How long before its time limit it gets `early_signal`.
    pub fn early_signal_lead(&self) -> Duration {
        self.early_by.unwrap_or(Duration::from_secs(60))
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
