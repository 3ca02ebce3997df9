//! The `env` of a job or a pool.

use crate::command::MAX_ARGUMENT_BYTES;
use std::collections::BTreeMap;

const MAX_ENV_BYTES: usize = 512 << 10;

pub fn check(env: &BTreeMap<String, String>) -> Result<(), String> {
    let mut total = 0;
    for (name, value) in env {
        total += name.len() + value.len();
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(format!("has {name:?}, which cannot name a variable; write `NAME: value`"));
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
