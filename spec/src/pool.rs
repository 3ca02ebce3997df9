use crate::{Command, Duration, Invalid, check_name, scalar};
use serde::{Deserialize, Serialize};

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
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            name: String::new(),
            prep: None,
            prep_time_limit: Duration::from_secs(30 * 60),
            prep_retries: 2,
        }
    }
}

impl Pool {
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
        Ok(())
    }
}
