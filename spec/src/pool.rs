use crate::{
    Command, Containers, Duration, Eviction, Invalid, Mount, Power, Size, StoragePath,
    check_labels, check_name, check_user_name,
    command::one_or_many,
    place::check_mounts,
    scalar::{self, words},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// The pool that always exists.
pub const DEFAULT_POOL: &str = "default";

/// Those that `private_tmp` makes a job's own.
pub const TEMPORARY_FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

/// A pool file. It needs only `name`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    /// What jobs and join tokens call it.
    pub name: String,
    /// Runs on each node before it takes work: once for each boot, and again when it changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prep: Option<Command>,
    /// For each try of `prep`.
    pub prep_time_limit: Duration,
    /// More tries after `prep` fails.
    #[serde(deserialize_with = "scalar::whole")]
    pub prep_retries: u32,
    /// How many nodes take a change or a reboot at once, after the first. By default a tenth of them.
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub rollout_batch: Option<u32>,
    /// How long a node may be away for a reboot or a change before that stops. By default 20m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reboot_time_limit: Option<Duration>,
    /// Whether Ethernet RDMA ports are a fabric.
    #[serde(deserialize_with = "scalar::switch")]
    pub roce: bool,
    /// The RDMA ports that are the fabric, each as `DEVICE` or `DEVICE:PORT`, if not all are.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Command")]
    pub ports: Vec<String>,
    /// False gives jobs the node's /tmp, /var/tmp, /dev/shm and System V objects, and not their own.
    #[serde(deserialize_with = "scalar::switch", skip_serializing_if = "Clone::clone")]
    pub private_tmp: bool,
    /// The least that a healthy node has.
    pub expect: Expect,
    /// Health scripts. A node that fails one gets no jobs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<Check>,
    /// A node that joins takes no jobs until it has passed `ranq pool verify`, which the scheduler runs.
    #[serde(deserialize_with = "scalar::switch", skip_serializing_if = "std::ops::Not::not")]
    pub verify_new_nodes: bool,
    /// Flags of `ranq pool verify` for those runs, such as `--image=IMAGE`.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Command")]
    pub verify_flags: Vec<String>,
    /// `NAME: STORAGE[/PATH][:ro]`, for all its jobs.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub mounts: BTreeMap<String, Mount>,
    /// `STORAGE[/PATH]`, for its jobs that name no `output_to` of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_to: Option<StoragePath>,
    /// Variables for all its jobs. A job's own `env` wins.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// The runtime, and what jobs may ask of it.
    pub containers: Containers,
    /// Of all its nodes.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Labels that say where a node is, widest first, such as [zone, rack]. Gangs are kept close.
    #[serde(deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Command")]
    pub topology: Vec<String>,
    /// Who may run jobs here, beside admins. By default everyone may.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub users: Option<Vec<String>>,
    /// The memory for each CPU of a job that asks for none, such as 4G.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_memory: Option<Size>,
    /// The `time_limit` of a job that sets none. By default that is `max_time_limit`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_time_limit: Option<Duration>,
    /// The longest `time_limit` that a user's job may have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_time_limit: Option<Duration>,
    /// The most that each user holds at a time.
    pub limits: Limits,
    /// By user. These win over `limits`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub user_limits: BTreeMap<String, Limits>,
    /// Watch for the cloud's notice that it takes a spot VM back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eviction: Option<Eviction>,
    /// Switch VMs on for waiting jobs, and off when they are idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power: Option<Power>,
}

/// The most that one user holds of a pool at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// GPUs, over all of the user's jobs.
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub gpus: Option<u32>,
    /// CPUs, over all of the user's jobs.
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub cpus: Option<u32>,
    /// Running tasks. A plain job is one.
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub tasks: Option<u32>,
}

/// The least that a healthy node has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Expect {
    /// How many GPUs.
    #[serde(deserialize_with = "scalar::whole")]
    pub gpus: u32,
    /// How many active fabric ports.
    #[serde(deserialize_with = "scalar::whole")]
    pub fabric_ports: u32,
    /// The rate of each port, in Gb/s.
    #[serde(deserialize_with = "scalar::whole")]
    pub fabric_gbps: u32,
}

/// An admin's health script.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Check {
    /// A failure shows as `script:NAME`.
    pub name: String,
    /// It fails by its exit code, and its last line becomes part of the reason.
    pub command: Command,
    /// Run it this often, such as 1m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub every: Option<Duration>,
    /// `job` runs it before each job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<Before>,
    /// It fails if it takes longer.
    #[serde(default = "Check::usual_time_limit")]
    pub time_limit: Duration,
}

words! {
    Before { #[default] Job = "job" }
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            name: String::new(),
            prep: None,
            prep_time_limit: Duration::from_secs(30 * 60),
            prep_retries: 2,
            rollout_batch: None,
            reboot_time_limit: None,
            roce: false,
            ports: Vec::new(),
            private_tmp: true,
            expect: Expect::default(),
            checks: Vec::new(),
            verify_new_nodes: false,
            verify_flags: Vec::new(),
            mounts: BTreeMap::new(),
            output_to: None,
            env: BTreeMap::new(),
            containers: Containers::default(),
            labels: BTreeMap::new(),
            topology: Vec::new(),
            users: None,
            default_memory: None,
            default_time_limit: None,
            max_time_limit: None,
            limits: Limits::default(),
            user_limits: BTreeMap::new(),
            eviction: None,
            power: None,
        }
    }
}

impl Pool {
    /// Whether the two agree in all that can take a node out of service. A change of that is rolled out.
    pub fn has_node_settings_of(&self, other: &Self) -> bool {
        fn of(it: &Pool) -> impl PartialEq {
            let prep = it.prep.as_ref().map(|prep| (prep, it.prep_time_limit, it.prep_retries));
            let mounts = Vec::from_iter(it.mounts.iter().map(|(name, it)| (name, &it.place)));
            (prep, it.roce, &it.ports, it.expect, &it.checks, mounts)
        }
        of(self) == of(other)
    }

    pub fn limits_of(&self, user: &str) -> Limits {
        let (own, usual) = (self.user_limits.get(user).copied().unwrap_or_default(), self.limits);
        Limits {
            gpus: own.gpus.or(usual.gpus),
            cpus: own.cpus.or(usual.cpus),
            tasks: own.tasks.or(usual.tasks),
        }
    }

    fn check_policy(&self) -> Result<(), Invalid> {
        let amounts = [
            ("max_time_limit", self.max_time_limit.map(Duration::millis)),
            ("default_time_limit", self.default_time_limit.map(Duration::millis)),
            ("default_memory", self.default_memory.map(|size| size.0)),
        ];
        if let Some((field, _)) = amounts.into_iter().find(|(_, amount)| *amount == Some(0)) {
            return Err(Invalid::new(field, "must be more than zero; leave it out for no limit"));
        } else if let Some(most) = self.max_time_limit
            && self.default_time_limit > Some(most)
        {
            let why = format!("must be at most `max_time_limit`, which is {most}");
            return Err(Invalid::new("default_time_limit", why));
        }
        let users = self.users.iter().flatten().try_for_each(|user| check_user_name(user));
        users.map_err(|why| Invalid::new("users", format!("is wrong: {why}")))?;
        let labels = self.topology.iter().try_for_each(|label| check_name("label", label));
        labels.map_err(|why| Invalid::new("topology", format!("is wrong: {why}")))?;
        let levels = BTreeSet::from_iter(&self.topology).len();
        if levels < self.topology.len() || levels > 8 {
            let why = "may have up to 8 labels, each once and the widest first, as in [zone, rack]";
            return Err(Invalid::new("topology", why));
        }
        Ok(())
    }

    pub fn check(&self) -> Result<(), Invalid> {
        if self.name.is_empty() {
            return Err(Invalid::new(
                "name",
                "is missing; a pool file needs a line such as `name: a100`",
            ));
        }
        check_name("pool", &self.name)
            .map_err(|why| Invalid::new("name", format!("is wrong: {why}")))?;
        if let Some(prep) = &self.prep {
            prep.check().map_err(|why| Invalid::new("prep", why))?;
        }
        if self.prep_time_limit.millis() == 0 {
            return Err(Invalid::new("prep_time_limit", "must be more than zero"));
        }
        self.check_policy()?;
        if self.prep_retries > 100 {
            return Err(Invalid::new("prep_retries", "must be at most 100"));
        }
        if self.rollout_batch == Some(0) {
            let why = "must be at least 1; leave it out for a tenth of the pool's nodes";
            return Err(Invalid::new("rollout_batch", why));
        }
        if self.reboot_time_limit.is_some_and(|limit| limit.millis() == 0) {
            return Err(Invalid::new("reboot_time_limit", "must be more than zero"));
        }
        if self.checks.len() > 64 {
            return Err(Invalid::new(
                "checks",
                "has more than 64 entries; join some in one script",
            ));
        }
        if let Some(port) = self.ports.iter().find(|port| !is_port(port)) {
            let why = format!("has {port:?}; write a list such as [mlx5_0, \"mlx5_1:1\"]");
            return Err(Invalid::new("ports", why));
        }
        check_mounts(&self.mounts).map_err(|why| Invalid::new("mounts", why))?;
        let output_to = self.output_to.iter().try_for_each(StoragePath::check_mountable);
        output_to.map_err(|why| Invalid::new("output_to", why))?;
        crate::env::check(&self.env).map_err(|why| Invalid::new("env", why))?;
        if let Some(name) = self.env.keys().find(|name| crate::is_set_by_ranq(name)) {
            let why = format!("has {name}, which ranq sets for each rank; remove it");
            return Err(Invalid::new("env", why));
        } else if self.env.get("PATH").is_some_and(|path| path.contains("$PATH")) {
            let why = "is not expanded; add to PATH in a file under the nodes' /etc/profile.d";
            return Err(Invalid::new("env", why));
        }
        self.containers.check().map_err(|why| Invalid::new("containers", why))?;
        check_labels(&self.labels)
            .map_err(|why| Invalid::new("labels", format!("is wrong: {why}")))?;
        self.user_limits
            .keys()
            .try_for_each(|user| check_user_name(user))
            .map_err(|why| Invalid::new("user_limits", format!("is wrong: {why}")))?;
        self.eviction
            .iter()
            .try_for_each(Eviction::check)
            .map_err(|why| Invalid::new("eviction", why))?;
        self.power.iter().try_for_each(Power::check).map_err(|why| Invalid::new("power", why))?;
        let mut names = BTreeSet::new();
        for check in &self.checks {
            let checked = if names.insert(&check.name) {
                check.check()
            } else {
                Err("the name is used twice".into())
            };
            checked.map_err(|why| {
                Invalid::new("checks", format!("has a mistake in {:?}: {why}", check.name))
            })?;
        }
        Ok(())
    }
}

fn is_port(text: &str) -> bool {
    let (device, number) = text.split_once(':').unwrap_or((text, "1"));
    check_name("device", device).is_ok() && number.parse::<u32>().is_ok()
}

impl Check {
    pub fn is_only_before_jobs(&self) -> bool {
        self.every.is_none()
    }

    fn usual_time_limit() -> Duration {
        Duration::from_secs(60)
    }

    fn check(&self) -> Result<(), String> {
        check_name("check", &self.name)?;
        self.command.check().map_err(|why| format!("`command` {why}"))?;
        if self.every.is_none() && self.before.is_none() {
            return Err("say when it runs, with `every: 1m` or `before: job`".into());
        }
        if self.every.unwrap_or(self.time_limit).min(self.time_limit) < Duration::from_millis(100) {
            return Err("`every` and `time_limit` must be at least 100ms".into());
        }
        Ok(())
    }
}
