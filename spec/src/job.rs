use crate::{
    Array, Command, Count, DEFAULT_POOL, Duration, Image, Invalid, Mount, Priority, Pull,
    RanksPerNode, Role, Size, StoragePath, Sweep, SweepMode, check_labels, check_name,
    check_secret_name,
    command::{MAX_ARGUMENT_BYTES, one_or_many},
    place::{MOUNT_VARIABLE_PREFIX, check_mounts},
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

pub(crate) const MAX_RANKS_PER_NODE: u32 = 4096;
const MAX_ENV_BYTES: usize = 512 << 10;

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

    /// The launcher and its first arguments, for `launch: mpi`.
    pub fn mpirun_words(&self) -> Vec<String> {
        self.mpirun.as_ref().and_then(Command::words).unwrap_or_else(|| vec!["mpirun".into()])
    }

    pub fn check(&self) -> Result<(), Invalid> {
        if self.command.is_empty() && self.roles.is_empty() {
            return Err(Invalid::new(
                "command",
                "is missing; add a line such as `command: python train.py`",
            ));
        }
        let commands = [
            ("command", Some(&self.command).filter(|_| self.roles.is_empty())),
            ("prep", self.prep.as_ref()),
            ("mpirun", self.mpirun.as_ref()),
        ];
        for (field, command) in commands {
            command.map_or(Ok(()), Command::check).map_err(|why| Invalid::new(field, why))?;
        }
        check_name("pool", &self.pool)
            .map_err(|why| Invalid::new("pool", format!("is wrong: {why}")))?;
        if let Some((_, field, why)) = self.rules().into_iter().find(|(broken, ..)| *broken) {
            return Err(Invalid::new(field, why));
        }
        self.check_roles()?;
        self.check_data()?;
        self.check_tasks()?;
        check_labels(&self.labels)
            .map_err(|why| Invalid::new("labels", format!("is wrong: {why}")))?;
        self.check_env().map_err(|why| Invalid::new("env", why))
    }

    /// Each is whether it is broken, the field at fault, and what to say.
    fn rules(&self) -> impl IntoIterator<Item = (bool, &'static str, &'static str)> {
        let out_of_range = |ranks: u32| !(1..=MAX_RANKS_PER_NODE).contains(&ranks);
        let bad_name =
            |name: &String| name.is_empty() || name.len() > 200 || name.contains(char::is_control);
        let leads_out = |path: &String| {
            path.contains('\0') || path.split('/').any(|part| ["", ".."].contains(&part))
        };
        let is_url = |url: &String| {
            (url.starts_with("http://") || url.starts_with("https://")) && !url.contains('\0')
        };
        let per_node = self.ranks_per_node;
        [
            (
                self.name.as_ref().is_some_and(bad_name),
                "name",
                "must be one line of 1 to 200 bytes",
            ),
            (self.nodes == Count::Exactly(0), "nodes", "must be at least 1"),
            (
                self.gpu_model.as_ref().is_some_and(bad_name),
                "gpu_model",
                "must be one line of 1 to 200 bytes",
            ),
            (
                self.gpus == Count::All && !self.exclusive,
                "gpus",
                "is `all`, which needs `exclusive: true`",
            ),
            (
                self.gpu_model.is_some() && self.gpus == Count::Exactly(0),
                "gpu_model",
                "needs `gpus` too",
            ),
            (
                self.gpu_memory.is_some() && self.gpus == Count::Exactly(0),
                "gpu_memory",
                "needs `gpus` too",
            ),
            (self.cpus == Some(0), "cpus", "must be at least 1; leave it out for one per rank"),
            (
                self.memory == Some(Size(0)),
                "memory",
                "must be more than zero; leave it out for no limit",
            ),
            (
                self.time_limit.is_some_and(|limit| limit.millis() == 0),
                "time_limit",
                "must be more than zero; leave it out for no limit",
            ),
            (
                matches!(per_node, Some(RanksPerNode::Exactly(ranks)) if out_of_range(ranks)),
                "ranks_per_node",
                "must be from 1 to 4096",
            ),
            (
                self.ranks_per_socket.is_some_and(out_of_range),
                "ranks_per_socket",
                "must be from 1 to 4096",
            ),
            (
                per_node.is_some() && self.ranks_per_socket.is_some(),
                "ranks_per_socket",
                "cannot be used with `ranks_per_node`; keep one of them",
            ),
            (
                per_node == Some(RanksPerNode::Gpus) && self.gpus == Count::Exactly(0),
                "ranks_per_node",
                "is `gpus`, but the job asks for none; set `gpus` too",
            ),
            (self.mpirun.is_some() && self.launch != Launch::Mpi, "mpirun", "needs `launch: mpi`"),
            (
                self.mpirun
                    .as_ref()
                    .is_some_and(|mpirun| mpirun.words().is_none_or(|words| words.is_empty())),
                "mpirun",
                "cannot be split into words; check its quotes, or write it as a list",
            ),
            (
                self.send.iter().any(String::is_empty),
                "send",
                "has an empty path; write `.` for the whole folder",
            ),
            (self.image.is_none() && self.pull.is_some(), "pull", "needs an `image`"),
            (self.image.is_none() && self.image_login.is_some(), "image_login", "needs an `image`"),
            (self.image.is_none() && self.as_root, "as_root", "needs an `image`"),
            (
                self.host_mpirun
                    && (self.image.is_none() || self.launch != Launch::Mpi || self.as_root),
                "host_mpirun",
                "needs an `image` and `launch: mpi`, and cannot be `as_root`",
            ),
            (
                self.image.is_none() && !self.container_options.is_empty(),
                "container_options",
                "needs an `image`",
            ),
            (
                self.fetch.keys().any(leads_out),
                "fetch",
                "has a path that is not within the working folder; write `PATH: URL`",
            ),
            (
                !self.fetch.values().all(is_url),
                "fetch",
                "has a URL that does not start with http:// or https://",
            ),
            (self.secrets.len() > 64, "secrets", "may name at most 64"),
            (
                self.secrets.iter().any(|name| self.env.contains_key(name)),
                "secrets",
                "names a variable that `env` also sets; keep one of them",
            ),
            (
                self.stall_limit.is_some_and(|limit| limit < Duration::from_secs(1)),
                "stall_limit",
                "must be at least 1s",
            ),
            (self.retries > 1000, "retries", "must be at most 1000"),
        ]
    }

    fn check_data(&self) -> Result<(), Invalid> {
        check_mounts(&self.mounts).map_err(|why| Invalid::new("mounts", why))?;
        self.output_to
            .iter()
            .try_for_each(StoragePath::check_mountable)
            .map_err(|why| Invalid::new("output_to", why))?;
        for (field, names) in
            [("secrets", &self.secrets[..]), ("image_login", self.image_login.as_slice())]
        {
            names
                .iter()
                .try_for_each(|name| check_secret_name(name))
                .map_err(|why| Invalid::new(field, format!("is wrong: {why}")))?;
        }
        Ok(())
    }

    fn check_env(&self) -> Result<(), String> {
        let mut total = 0;
        for (name, value) in &self.env {
            total += name.len() + value.len();
            if name.is_empty() || name.contains(['=', '\0']) {
                return Err(format!(
                    "has {name:?}, which cannot name a variable; write `NAME: value`"
                ));
            } else if value.contains('\0') {
                return Err(format!("has a NUL character in {name}, which no variable can hold"));
            } else if name.len() + value.len() > MAX_ARGUMENT_BYTES {
                return Err(format!("has more than 127 KiB in {name}; `send` a file instead"));
            } else if total > MAX_ENV_BYTES {
                return Err("is larger than 512 KiB; `send` a file instead".into());
            }
        }
        Ok(())
    }

    /// What is allowed, but probably not meant.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for name in self.env.keys().filter(|name| is_set_by_ranq(name)) {
            warnings.push(format!("{name} in `env` is ignored: ranq sets it for each rank"));
        }
        if matches!(&self.image, Some(Image::File(path)) if !path.starts_with(['/', '$']))
            && self.send.is_empty()
        {
            warnings
                .push("the image is looked for in the working folder, so name it in `send`".into());
        }
        if let Some(index) = self
            .array
            .as_ref()
            .filter(|array| array.count() == 1)
            .and_then(|array| array.index_at(0))
            .filter(|index| *index > 1)
        {
            warnings.push(format!(
                "the array is one task, with index {index}; for {index} tasks write 0-{}",
                index - 1
            ));
        }
        if self.env.get("PATH").is_some_and(|path| path.contains("$PATH")) {
            warnings.push(
                "`env` is not expanded; to add to PATH, put `export PATH=...:$PATH` in `prep`"
                    .into(),
            );
        }
        let runs = |programs: &[&str]| {
            let mut words = self.command.parts().iter().flat_map(|part| part.split_whitespace());
            words.any(|word| programs.contains(&word.rsplit('/').next().unwrap_or(word)))
        };
        let several_per_node = self.ranks_per_socket.is_some()
            || self.ranks_per_node.is_some_and(|ranks| ranks != RanksPerNode::Exactly(1));
        let several = several_per_node || self.nodes != Count::Exactly(1);
        if self.launch != Launch::Leader && several && runs(&["mpirun", "mpiexec", "horovodrun"]) {
            warnings.push(
                "every rank will start an MPI job of its own; to start one, set `launch: leader`"
                    .into(),
            );
        }
        if several_per_node && self.gpus > Count::Exactly(1) && runs(&["torchrun"]) {
            warnings.push(
                "torchrun starts a process for each GPU itself; leave `ranks_per_node` at 1".into(),
            );
        }
        warnings
    }
}
