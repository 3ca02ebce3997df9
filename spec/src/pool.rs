use crate::{
    Command, Containers, Duration, Eviction, Invalid, Mount, Power, check_labels, check_name,
    check_user_name,
    place::check_mounts,
    scalar::{self, words},
};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// The pool that always exists.
pub const DEFAULT_POOL: &str = "default";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prep: Option<Command>,
    pub prep_time_limit: Duration,
    #[serde(deserialize_with = "scalar::whole")]
    pub prep_retries: u32,
    /// Whether Ethernet RDMA ports are a fabric.
    #[serde(deserialize_with = "scalar::switch")]
    pub roce: bool,
    pub expect: Expect,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<Check>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub mounts: BTreeMap<String, Mount>,
    pub containers: Containers,
    /// Of all its nodes.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// For each user.
    pub limits: Limits,
    /// These win over `limits`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub user_limits: BTreeMap<String, Limits>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eviction: Option<Eviction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power: Option<Power>,
}

/// The most that one user holds of a pool at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub gpus: Option<u32>,
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub cpus: Option<u32>,
    #[serde(deserialize_with = "scalar::optional_whole", skip_serializing_if = "Option::is_none")]
    pub tasks: Option<u32>,
}

/// The least that a healthy node has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Expect {
    #[serde(deserialize_with = "scalar::whole")]
    pub gpus: u32,
    #[serde(deserialize_with = "scalar::whole")]
    pub fabric_ports: u32,
    /// Of each port.
    #[serde(deserialize_with = "scalar::whole")]
    pub fabric_gbps: u32,
}

/// An admin's health script.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub name: String,
    pub command: Command,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub every: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<Before>,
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
            roce: false,
            expect: Expect::default(),
            checks: Vec::new(),
            mounts: BTreeMap::new(),
            containers: Containers::default(),
            labels: BTreeMap::new(),
            limits: Limits::default(),
            user_limits: BTreeMap::new(),
            eviction: None,
            power: None,
        }
    }
}

impl Pool {
    pub fn limits_of(&self, user: &str) -> Limits {
        let (own, usual) = (self.user_limits.get(user).copied().unwrap_or_default(), self.limits);
        Limits {
            gpus: own.gpus.or(usual.gpus),
            cpus: own.cpus.or(usual.cpus),
            tasks: own.tasks.or(usual.tasks),
        }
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
        if self.prep_retries > 100 {
            return Err(Invalid::new("prep_retries", "must be at most 100"));
        }
        if self.checks.len() > 64 {
            return Err(Invalid::new(
                "checks",
                "has more than 64 entries; join some in one script",
            ));
        }
        check_mounts(&self.mounts).map_err(|why| Invalid::new("mounts", why))?;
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

impl Check {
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
